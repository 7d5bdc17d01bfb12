//! The error of a handshake or a call.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::finding::{Fault, Finding, LoadError};
use super::kind::ErrorKind;
use super::printable::printable;

/// Why a handshake or a call failed. Match on [`kind`](Self::kind); the message names the
/// identity, the server, the call, the cause and, where we know one, the fix.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// What to do, where the message does not end with that itself.
    fix: Option<String>,
    identity: Option<Arc<str>>,
    server: Option<String>,
    /// The method and the path, without secrets.
    call: Option<String>,
    status: Option<u16>,
    server_message: Option<String>,
    finding: Option<Finding>,
    /// What the message says before the finding.
    #[cfg(feature = "check")]
    headline: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// What the server meant, in a type of the client that understood it.
    #[cfg_attr(
        not(any(feature = "consul", feature = "vault")),
        expect(dead_code, reason = "only those clients")
    )]
    cause: Option<Arc<dyn Any + Send + Sync>>,
    /// The server provably did not act on the request.
    unprocessed: bool,
    retry_after: Option<Duration>,
    /// The request cannot be sent again, since its body was a stream.
    #[cfg_attr(
        not(any(feature = "http", feature = "nomad")),
        expect(dead_code, reason = "only clients retry")
    )]
    last_attempt: bool,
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

    /// Whether the same call may well work a little later. The client has retried it
    /// for its retry window already. Repeat a write only if it [was not processed](Self::may_have_been_processed).
    pub fn is_transient(&self) -> bool {
        use ErrorKind::*;
        matches!(
            self.kind(),
            Unreachable
                | NoServers
                | ConnectionLost
                | TimedOut
                | Sealed
                | Leaderless
                | RateLimited
                | Unavailable
                | RedirectRefused
        )
    }

    /// How long the server has asked us to wait before the next try.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// The words of Nomad, Consul or Vault, on one line and cut to 400 characters.
    pub fn server_message(&self) -> Option<&str> {
        self.0.server_message.as_deref()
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
            fix: None,
            identity: None,
            server: None,
            call: None,
            status: None,
            server_message: None,
            finding: None,
            #[cfg(feature = "check")]
            headline: String::new(),
            source: None,
            cause: None,
            unprocessed,
            retry_after: None,
            last_attempt: false,
        }))
    }

    pub(crate) fn fault_kind(&self) -> FaultKind {
        FaultKind { kind: self.kind(), fault: self.finding().map(Finding::fault) }
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn diagnosed(kind: ErrorKind, headline: &str, finding: Finding) -> Self {
        let mut error = Self::new(kind, format!("{headline}: {finding}"));
        error.0.finding = Some(finding);
        #[cfg(feature = "check")]
        error.0.headline.push_str(&format!("{headline}: "));
        error
    }

    pub(crate) fn with_fix(mut self, fix: impl fmt::Display) -> Self {
        self.0.fix = Some(printable(fix));
        self
    }

    /// As a mistake in the settings.
    #[cfg(feature = "commands")]
    pub(crate) fn to_mistake(&self, default_fix: &str) -> Finding {
        let fix = self.0.fix.as_deref().unwrap_or(default_fix);
        Finding::critical(Fault::Setting, &self.0.message, fix)
    }

    #[cfg(feature = "check")]
    pub(crate) fn headline(&self) -> &str {
        &self.0.headline
    }

    /// Keeps `source`, whose text the message is expected to carry already.
    pub(crate) fn caused_by(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    pub(crate) fn caused_by_boxed(
        mut self,
        source: Box<dyn std::error::Error + Send + Sync>,
    ) -> Self {
        self.0.source = Some(source.into());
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

    /// Overrides what the kind suggests.
    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(crate) fn processed(mut self, may_have_been: bool) -> Self {
        self.0.unprocessed = !may_have_been;
        self
    }

    /// Puts `context` before the message.
    #[cfg(any(feature = "consul", feature = "proxy", feature = "vault"))]
    pub(crate) fn within(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{}: {}", printable(context), self.0.message);
        self
    }
}

/// What the clients record of a call, and read back to decide on a retry.
#[cfg(any(feature = "http", feature = "nomad"))]
impl Error {
    /// The message without the identity and the server.
    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    pub(crate) fn adding(mut self, text: &str) -> Self {
        self.0.message += text;
        self
    }

    #[cfg(any(feature = "consul", feature = "nomad", feature = "proxy", feature = "vault"))]
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Names the server, unless one is named already.
    pub(crate) fn at_server(mut self, server: impl fmt::Display) -> Self {
        self.0.server.get_or_insert_with(|| server.to_string());
        self
    }

    /// Names the call, unless one is named already. `call` must hold no secret.
    #[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
    pub(crate) fn in_call(mut self, call: impl fmt::Display) -> Self {
        self.0.call.get_or_insert_with(|| printable(call));
        self
    }

    #[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
    pub(crate) fn with_status(mut self, status: Option<u16>) -> Self {
        self.0.status = status;
        self
    }

    #[cfg(any(feature = "consul", feature = "vault"))]
    pub(crate) fn with_cause(mut self, cause: Option<impl Any + Send + Sync>) -> Self {
        self.0.cause = cause.map(|cause| Arc::new(cause) as _);
        self
    }

    #[cfg(any(feature = "consul", feature = "vault"))]
    pub(crate) fn typed_cause<T: Any + Copy>(&self) -> Option<T> {
        self.0.cause.as_ref()?.downcast_ref().copied()
    }

    #[cfg(any(feature = "consul", feature = "vault"))]
    pub(crate) fn with_retry_after(mut self, pause: Option<Duration>) -> Self {
        self.0.retry_after = pause;
        self
    }

    #[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
    pub(crate) fn with_server_message(mut self, words: &str) -> Self {
        self.0.server_message = Some(printable(words)).filter(|words| !words.is_empty());
        self
    }

    /// Says it in other words, for a caller that knows better what the failure means.
    #[cfg(feature = "vault")]
    pub(crate) fn with_message(mut self, message: impl fmt::Display) -> Self {
        self.0.message = printable(message);
        self
    }

    /// Takes out a secret that a server may have quoted.
    #[cfg(feature = "vault")]
    pub(crate) fn without(mut self, secret: &str) -> Self {
        for text in [&mut self.0.message].into_iter().chain(&mut self.0.server_message) {
            *text = text.replace(secret, "<secret>");
        }
        self
    }

    /// Says that the request cannot be sent again, since its body was a stream.
    #[cfg(feature = "http")]
    pub(crate) fn last_attempt(mut self) -> Self {
        self.0.last_attempt = true;
        self
    }

    pub(crate) fn was_last_attempt(&self) -> bool {
        self.0.last_attempt
    }
}

/// A fault that goes on is logged again only when this changes, since its text holds times and serials.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FaultKind {
    pub(crate) kind: ErrorKind,
    fault: Option<Fault>,
}

impl FaultKind {
    /// Of a failure that the program tells us of.
    pub(crate) const REPORTED: Self = Self { kind: ErrorKind::Load, fault: Some(Fault::Renewal) };
}

impl From<LoadError> for Error {
    fn from(load: LoadError) -> Self {
        let mut error = Self::new(ErrorKind::Load, load.without_fix()).unprocessed();
        error = error.with_fix(load.finding().fix());
        error.0.finding = Some(load.finding().clone());
        error.caused_by(load)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = self.0.call.as_ref().map(|call| format!(" ({call})")).unwrap_or_default();
        match (&self.0.identity, &self.0.server) {
            (Some(identity), Some(server)) => {
                write!(f, "identity \"{identity}\" calling {server}{call}: ")?
            }
            (Some(identity), None) => write!(f, "identity \"{identity}\"{call}: ")?,
            (None, Some(server)) => write!(f, "{server}{call}: ")?,
            (None, None) => {
                if let Some(call) = &self.0.call {
                    write!(f, "{call}: ")?;
                }
            }
        }
        f.write_str(&self.0.message)?;
        match &self.0.fix {
            Some(fix) => write!(f, ". Fix: {fix}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
