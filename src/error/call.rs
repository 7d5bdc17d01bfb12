//! The error of a handshake or a call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::finding::{Fault, Finding, LoadError};
use super::printable::printable;

/// Why a handshake or a call failed. Match on [`kind`](Self::kind); the message names the
/// identity, the server, the cause and, where we know one, the fix.
#[derive(Clone, Debug)]
pub struct Error(pub(crate) Box<Details>);

#[derive(Clone, Debug)]
pub(crate) struct Details {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
    pub(crate) identity: Option<Arc<str>>,
    pub(crate) server: Option<String>,
    pub(crate) status: Option<u16>,
    pub(crate) finding: Option<Finding>,
    pub(crate) source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// The server provably did not act on the request.
    pub(crate) unprocessed: bool,
    pub(crate) retry_after: Option<Duration>,
    /// The request cannot be sent again, since its body was a stream.
    pub(crate) last_attempt: bool,
}

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The address of the server that it concerns.
    pub fn server(&self) -> Option<&str> {
        self.0.server.as_deref()
    }

    /// The HTTP status, or the like code of a Nomad RPC, if the server sent one.
    pub fn status(&self) -> Option<u16> {
        self.0.status
    }

    /// The diagnosis of a certificate or TLS fault.
    pub fn finding(&self) -> Option<&Finding> {
        self.0.finding.as_ref()
    }

    /// Whether the server may have acted on the request. If not, even a write is safe to repeat.
    pub fn may_have_been_processed(&self) -> bool {
        !self.0.unprocessed
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        use ErrorKind::*;
        let unprocessed = matches!(
            kind,
            CertificateRefused
                | ServerUntrusted
                | Unreachable
                | NoServers
                | TokenDead
                | TokenTooWeak
                | Sealed
                | Leaderless
                | RateLimited
                | RedirectRefused
                | InvalidInput
        );
        Self(Box::new(Details {
            kind,
            message: printable(message),
            identity: None,
            server: None,
            status: None,
            finding: None,
            source: None,
            unprocessed,
            retry_after: None,
            last_attempt: false,
        }))
    }

    /// Whether the same call may well work a little later.
    pub(crate) fn is_passing(&self) -> bool {
        use ErrorKind::*;
        matches!(
            self.kind(),
            Unreachable
                | ConnectionLost
                | TimedOut
                | Sealed
                | Leaderless
                | RateLimited
                | Unavailable
        )
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn diagnosed(kind: ErrorKind, headline: &str, finding: Finding) -> Self {
        let mut error = Self::new(kind, format!("{headline}: {finding}"));
        error.0.finding = Some(finding);
        error
    }

    /// Keeps `source`, whose text the message is expected to carry already.
    pub(crate) fn caused_by(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    pub(crate) fn of(mut self, identity: &Arc<str>) -> Self {
        self.0.identity.get_or_insert_with(|| identity.clone());
        self
    }

    pub(crate) fn unprocessed(mut self) -> Self {
        self.0.unprocessed = true;
        self
    }

    /// This error as `check` reports it.
    pub(crate) fn to_finding(&self) -> Finding {
        let server = self.server().unwrap_or("the server");
        let Some(finding) = self.finding() else {
            let fix = "check the address, that the server runs, and any firewall between";
            return Finding::critical(
                Fault::Unreachable,
                format!("{server}: {}", self.0.message),
                fix,
            );
        };
        let headline = self.0.message.strip_suffix(&finding.to_string()).unwrap_or_default();
        let fault = if self.kind() == ErrorKind::CertificateRefused {
            Fault::Refused
        } else {
            finding.fault()
        };
        let told = Finding::critical(
            fault,
            format!("{server}: {headline}{}", finding.cause()),
            finding.fix(),
        );
        finding.path().into_iter().fold(told, Finding::at)
    }
}

impl From<LoadError> for Error {
    fn from(load: LoadError) -> Self {
        let mut error = Self::new(ErrorKind::Load, &load).unprocessed();
        error.0.finding = Some(load.finding().clone());
        error.caused_by(load)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.0.identity, &self.0.server) {
            (Some(identity), Some(server)) => {
                write!(f, "identity \"{identity}\" calling {server}: ")?
            }
            (Some(identity), None) => write!(f, "identity \"{identity}\": ")?,
            (None, Some(server)) => write!(f, "{server}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The peer refused our certificate.
    CertificateRefused,
    /// We refused the server's certificate.
    ServerUntrusted,
    /// We refused a client: it had no certificate, or one that is not trusted or not allowed.
    ClientUntrusted,
    /// The server does not know our token: it has expired, was revoked, or never existed.
    TokenDead,
    /// The token is missing, or its policies do not allow the call.
    TokenTooWeak,
    /// No connection could be made.
    Unreachable,
    /// Discovery found no server.
    NoServers,
    /// The connection broke during the call.
    ConnectionLost,
    /// The call took longer than its timeout.
    TimedOut,
    /// Vault is sealed.
    Sealed,
    /// The cluster has no leader, or Vault no active node.
    Leaderless,
    /// The server asks us to slow down.
    RateLimited,
    /// The server cannot serve the call just now, for another reason.
    Unavailable,
    /// The server has no such path or object.
    NotFound,
    /// The server answered with another error.
    Rejected,
    /// The server sent us to an origin that is neither listed nor allowed.
    RedirectRefused,
    /// The reply is larger or deeper than the limits.
    ReplyTooLarge,
    /// The reply cannot be understood.
    InvalidReply,
    /// An address, name or argument that was given to freshtls is not valid.
    InvalidInput,
    /// An identity, a token or a setting could not be loaded. See [`Error::finding`].
    Load,
    /// A local address cannot be listened on, or a local file cannot be written.
    Io,
    /// Something that must be known for certain could not be found out.
    Unconfirmed,
}
