//! Who a peer must be, beyond having a valid chain.

use rustls::client::verify_server_name;
use rustls::pki_types::{DnsName, ServerName};
use rustls::server::ParsedCertificate;

use crate::error::call::Error;
use crate::error::redact::holds_secret;
use crate::identity::certificate::Certificate;

/// The clients that an [`Acceptor`](crate::tls::Acceptor) lets in.
///
/// A valid chain is not authorisation: one CA usually issues to many services. Names are those
/// of the subject alternative names and match exactly, so a wildcard certificate stands for none.
#[derive(Clone, Debug)]
#[must_use]
pub struct Peers(Option<Vec<String>>);

impl Peers {
    /// Clients with one of these DNS names or URIs, such as `spiffe://example.org/web`. A name that
    /// no certificate can have is logged as an error.
    pub fn named(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        for mistake in names.iter().filter_map(|name| check_peer_name(name).err()) {
            tracing::error!("{mistake}");
        }
        Self(Some(names))
    }

    /// Every client with a valid chain, for handlers that authorise by themselves.
    pub fn any() -> Self {
        Self(None)
    }

    pub(super) fn allow(&self, client: &Certificate) -> bool {
        let has = |name: &String| match name.contains("://") {
            true => client.uris().contains(name),
            false => client
                .dns_names()
                .iter()
                .any(|own| !own.contains('*') && own.eq_ignore_ascii_case(name)),
        };
        self.0.as_ref().is_none_or(|names| names.iter().any(has))
    }
}

/// Refuses what could never match.
pub(crate) fn check_peer_name(name: &str) -> Result<(), Error> {
    let is_valid = match name.contains("://") {
        true => name.bytes().all(|byte| byte.is_ascii_graphic() && !b",*".contains(&byte)),
        false => DnsName::try_from(name).is_ok() && !name.ends_with('.'),
    };
    if is_valid {
        return Ok(());
    }
    let cause =
        format!("the peer \"{name}\" is not one whole DNS name or URI, so it lets nobody in");
    Err(Error::invalid(cause).with_fix("give the names one by one, as the certificates have them"))
}

/// What a server is verified as.
#[derive(Clone, Debug)]
pub(crate) enum ServerId {
    Name(ServerName<'static>),
    Uri(String),
}

impl ServerId {
    pub(crate) fn names(&self, server: &Certificate) -> bool {
        match self {
            Self::Name(name) => ParsedCertificate::try_from(server.der())
                .and_then(|it| verify_server_name(&it, name))
                .is_ok(),
            Self::Uri(uri) => server.uris().contains(uri),
        }
    }

    /// A URI cannot be sent as SNI, and rustls sends none for an IP address.
    pub(super) fn sni(&self) -> ServerName<'static> {
        match self {
            Self::Name(name) => name.clone(),
            Self::Uri(_) => std::net::Ipv4Addr::UNSPECIFIED.into(),
        }
    }
}

pub(crate) fn server_name(name: &str) -> Result<ServerId, Error> {
    if name
        .strip_prefix("spiffe://")
        .is_some_and(|id| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_graphic()))
    {
        return Ok(ServerId::Uri(name.into()));
    }
    match ServerName::try_from(name.to_owned()) {
        // A token is a valid DNS name, and SNI would send it in the clear.
        Ok(valid) if !holds_secret(name) => Ok(ServerId::Name(valid)),
        _ => Err(Error::invalid(format!(
            "the server name \"{name}\" is not a DNS name, an IP address or a SPIFFE ID"
        ))),
    }
}
