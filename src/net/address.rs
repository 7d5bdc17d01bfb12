use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use rustls::pki_types::ServerName;

use super::host::{Host, Node};
use crate::error::call::Error;
use crate::error::printable::printable;
use crate::error::redact::{Redacted, WITHHELD, holds_secret};

/// Where a server is, and whether it speaks TLS there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) endpoint: Endpoint,
    pub(crate) tls: bool,
    /// Goes before every HTTP path. Empty, or `/like/this`.
    pub(crate) prefix: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Tcp {
        host: Host,
        port: u16,
    },
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only HTTP has URLs"))]
    Unix(PathBuf),
}

impl Address {
    /// `https://`, `http://` or `unix://`. A bare `host:port` means `https://`.
    #[cfg(feature = "http")]
    pub(crate) fn url(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
        let (tls, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "https" => (true, 443),
            "http" => (false, 80),
            "unix" if !rest.is_empty() => {
                return Ok(Self {
                    endpoint: Endpoint::Unix(rest.into()),
                    tls: false,
                    prefix: String::new(),
                });
            }
            _ => return Err(invalid(text, "it must begin with https://, http:// or unix://")),
        };
        // A key in base64 can read as a host and a path, of which neither looks like a secret.
        if crate::error::redact::redact(rest).starts_with(WITHHELD) {
            return Err(invalid(text, "it has the form of a key or a token"));
        }
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if !path
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"/-._~%!$&'()*+,;=:".contains(&byte))
        {
            return Err(invalid(
                text,
                "it may have a path of URL characters, but no query or fragment",
            ));
        }
        let endpoint = tcp(authority, default_port).map_err(|why| invalid(text, why))?;
        Ok(Self { endpoint, tls, prefix: path.trim_end_matches('/').to_owned() })
    }

    /// `host`, `host:port` or an IPv6 address, to be spoken to in TLS.
    #[cfg(any(feature = "nomad", feature = "proxy"))]
    pub(crate) fn host_port(text: &str, default_port: u16) -> Result<Self, Error> {
        let endpoint = tcp(text.trim(), default_port).map_err(|why| invalid(text, why))?;
        Ok(Self { endpoint, tls: true, prefix: String::new() })
    }

    pub(crate) fn host(&self) -> &str {
        match &self.endpoint {
            Endpoint::Tcp { host, .. } => host.name(),
            Endpoint::Unix(_) => "localhost",
        }
    }

    /// `None` unless the host is a name.
    pub(super) fn node(&self, peer: Option<IpAddr>) -> Option<Node> {
        match &self.endpoint {
            Endpoint::Tcp { host, .. } => host.node(peer?),
            Endpoint::Unix(_) => None,
        }
    }

    /// A dial to `peer` has failed, so the next one tries another node of the name.
    pub(crate) fn note_failure_of(&self, peer: Option<IpAddr>) {
        if let Some(node) = self.node(peer) {
            node.note_failure();
        }
    }

    /// Whether what is sent to it crosses a network in the clear.
    #[cfg(feature = "http")]
    pub(crate) fn is_exposed(&self) -> bool {
        let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
        !self.tls && self.host() != "localhost" && !self.host().parse().is_ok_and(is_loopback)
    }

    #[cfg(feature = "commands")]
    pub(crate) fn port(&self) -> Option<u16> {
        match self.endpoint {
            Endpoint::Tcp { port, .. } => Some(port),
            Endpoint::Unix(_) => None,
        }
    }

    /// Whether both are one port, if the names of this machine's loopback count as one.
    #[cfg(feature = "commands")]
    pub(crate) fn is_same_port_as(&self, other: &Self) -> bool {
        let is_usual_loopback =
            |address: &Self| ["localhost", "127.0.0.1", "::1"].contains(&address.host());
        self.endpoint == other.endpoint
            || (self.port().is_some()
                && self.port() == other.port()
                && is_usual_loopback(self)
                && is_usual_loopback(other))
    }

    #[cfg(feature = "http")]
    pub(crate) fn same_origin(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint && self.tls == other.tls
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.endpoint {
            Endpoint::Tcp { host, port } if host.name().contains(':') => {
                write!(f, "[{}]:{port}", host.name())
            }
            Endpoint::Tcp { host, port } => write!(f, "{}:{port}", host.name()),
            Endpoint::Unix(path) => write!(f, "unix://{}", printable(path.display())),
        }
    }
}

fn tcp(authority: &str, default_port: u16) -> Result<Endpoint, &'static str> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port))
            if authority.parse::<Ipv6Addr>().is_err() && !authority.ends_with(']') =>
        {
            (host, port.parse().unwrap_or(0))
        }
        _ => (authority, default_port),
    };
    let host = host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(host);
    // A token is a valid host name, and a lookup would tell it to the resolver.
    if ServerName::try_from(host).is_err() || holds_secret(host) {
        return Err(
            "it needs a host that is a DNS name or an IP address, as in host:port or [::1]:port",
        );
    }
    if port == 0 {
        return Err("it needs a port from 1 to 65535");
    }
    Ok(Endpoint::Tcp { host: Host::new(host), port })
}

fn invalid(text: &str, why: &str) -> Error {
    match quotable(text) {
        Some(text) => Error::invalid(format!("the address \"{text}\" is not valid: {why}")),
        None => Error::invalid("an address may not hold a user name or password"),
    }
}

/// An address without its query, which may hold a token. None of it, if it may hold a password.
fn quotable(text: &str) -> Option<&str> {
    text.split('?').next().filter(|_| !text.contains('@'))
}

/// Addresses as a user gave them, so `Debug` must expect secrets in them.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Unparsed(pub(crate) Vec<String>);

impl fmt::Debug for Unparsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.0.iter().map(|text| Redacted(quotable(text).unwrap_or(WITHHELD)));
        f.debug_list().entries(shown).finish()
    }
}

impl Deref for Unparsed {
    type Target = Vec<String>;

    fn deref(&self) -> &Vec<String> {
        &self.0
    }
}

impl DerefMut for Unparsed {
    fn deref_mut(&mut self) -> &mut Vec<String> {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_take_names_and_both_ip_versions() {
        for (text, shown, tls, prefix) in [
            ("https://Vault.example:8200/", "vault.example:8200", true, ""),
            ("https://[::1]:8501/consul/", "[::1]:8501", true, "/consul"),
            ("https://[::1]", "[::1]:443", true, ""),
            ("http://127.0.0.1", "127.0.0.1:80", false, ""),
            ("127.0.0.1:8501", "127.0.0.1:8501", true, ""),
            ("unix:///run/consul.sock", "unix:///run/consul.sock", false, ""),
        ] {
            let address = Address::url(text).unwrap();
            assert_eq!(
                (address.to_string().as_str(), address.tls, address.prefix.as_str()),
                (shown, tls, prefix)
            );
        }
        assert_eq!(Address::host_port("fe80::1", 4647).unwrap().to_string(), "[fe80::1]:4647");
    }

    #[test]
    fn bad_addresses_are_refused_without_repeating_secrets() {
        for text in [
            "",
            "ftp://a",
            "https://a:0",
            "https://a:x",
            "https://a b",
            "https://u:hunter2@a",
            "https://a/?t=hunter2",
        ] {
            assert!(!Address::url(text).unwrap_err().to_string().contains("hunter2"), "{text}");
        }
    }
}
