use std::fmt;
use std::path::PathBuf;

use crate::error::call::Error;
use crate::hashicorp::nomad::connection::{DEFAULT_PORT, TLS_FOLLOWS};
use crate::net::address::Address;
use crate::tls::names::server_name;

/// A TLS port to examine.
#[derive(Clone, Debug)]
#[must_use]
pub struct Target {
    pub(crate) protocol: Protocol,
    pub(crate) address: Address,
    pub(crate) server_name: Option<String>,
    /// `.nomad` or `.consul`, if it is an agent that may be named by its role instead of its address.
    pub(crate) role_suffix: Option<&'static str>,
    pub(crate) cert_file: Option<PathBuf>,
    pub(crate) ca_file: Option<PathBuf>,
    /// It should refuse a client that has no certificate.
    pub(crate) is_mutual: bool,
    /// It is usual for it to ask for none, as for Consul's gRPC port, whose clients have tokens.
    pub(crate) may_be_open: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Https,
    Tls,
    NomadRpc,
    ConsulRpc,
}

impl Target {
    /// `https://HOST:PORT`, which includes gRPC; `nomad://` or `consul://` for those RPC ports; or
    /// `tls://` for any port. A final `#NAME` is the name to verify the server as.
    ///
    /// # Errors
    /// When it has another form.
    pub fn new(url: &str) -> Result<Self, Error> {
        let (url, name) = url.split_once('#').map_or((url, None), |(url, name)| (url, Some(name)));
        let (protocol, address) = match url.trim_end_matches('/').split_once("://") {
            Some(("https", _)) => (Protocol::Https, Address::url(url)?),
            Some(("tls", rest)) => (Protocol::Tls, Address::host_port(rest, 0)?),
            Some(("nomad", rest)) => (Protocol::NomadRpc, Address::host_port(rest, DEFAULT_PORT)?),
            Some(("consul", rest)) => {
                (Protocol::ConsulRpc, Address::host_port(rest, CONSUL_RPC_PORT)?)
            }
            _ => {
                return Err(Error::invalid(
                    "the address to connect to must be HOST:PORT after https://, tls://, nomad:// or consul://",
                ));
            }
        };
        name.map(server_name).transpose()?;
        Ok(Self { protocol, ..Self::https(address, name.map(Into::into)) })
    }

    pub(crate) fn https(address: Address, server_name: Option<String>) -> Self {
        Self {
            protocol: Protocol::Https,
            address,
            server_name,
            role_suffix: None,
            cert_file: None,
            ca_file: None,
            is_mutual: false,
            may_be_open: false,
        }
    }

    /// The server should present the certificate in this file, and is stale if it does not.
    pub fn serves(self, cert: impl Into<PathBuf>) -> Self {
        Self { cert_file: Some(cert.into()), ..self }
    }

    /// The server should accept just the CAs in this file, and is stale if it names others.
    pub fn serves_ca(self, ca: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(ca.into()), ..self }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.protocol {
            Protocol::Https => "https",
            Protocol::Tls => "tls",
            Protocol::NomadRpc => "nomad",
            Protocol::ConsulRpc => "consul",
        };
        write!(f, "{scheme}://{}", self.address)
    }
}

impl Protocol {
    /// What the port must read before the handshake.
    pub(super) fn opening(self) -> &'static [u8] {
        match self {
            Self::Https | Self::Tls => &[],
            Self::NomadRpc => &[TLS_FOLLOWS],
            Self::ConsulRpc => &[3],
        }
    }

    /// The byte that selects plain RPC, and a `Status.Ping`.
    pub(super) fn ping(self) -> Option<Vec<u8>> {
        let mode = match self {
            Self::Https | Self::Tls => return None,
            Self::NomadRpc => 1,
            Self::ConsulRpc => 0,
        };
        Some([&[mode][..], b"\x82\xadServiceMethod\xabStatus.Ping\xa3Seq\x01\x80"].concat())
    }
}

const CONSUL_RPC_PORT: u16 = 8300;
