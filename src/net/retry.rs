//! The retry rule. A read is tried again after any passing fault; a write only when the server
//! provably did not act on it.

use std::io;
use std::time::Duration;

use tokio::time::Instant;

use super::address::Address;
use super::connection::Trace;
use super::sharing::Sharing;
use crate::error::call::Error;
use crate::error::finding::Fault;
use crate::error::kind::ErrorKind;
use crate::identity::keyloader::Keyloader;
use crate::util::time::after;

/// What the retry rule must know of a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    /// Doing it twice is harmless.
    pub(crate) repeatable: bool,
    /// The caller has a better way to retry than sending the same again.
    pub(crate) once: bool,
    pub(crate) sharing: Sharing,
    /// The index of the one server that it may go to.
    pub(crate) server: Option<usize>,
    /// How long the server was asked to hold the reply.
    pub(crate) wait: Duration,
    /// A limit for the whole call, in place of the client's.
    pub(crate) timeout: Option<Duration>,
}

impl Call {
    /// A read that the server answers at once.
    #[cfg(any(feature = "consul", feature = "nomad", feature = "proxy", feature = "vault"))]
    pub(crate) const READ: Self = Self {
        repeatable: true,
        once: false,
        sharing: Sharing::Shared,
        server: None,
        wait: Duration::ZERO,
        timeout: None,
    };

    pub(super) fn hold(self) -> Duration {
        longest_hold(self.wait)
    }
}

/// Servers add up to a sixteenth to a blocking query's wait.
pub(crate) fn longest_hold(wait: Duration) -> Duration {
    wait.saturating_add(wait / 16)
}

/// How one sending of a blocking query differs from the first.
#[derive(Clone, Copy)]
pub(crate) struct Resend {
    waited: Duration,
    is_move: bool,
}

impl Resend {
    pub(super) fn retry(waited: Duration) -> Self {
        Self { waited, is_move: false }
    }

    pub(super) fn moved(waited: Duration) -> Self {
        Self { waited, is_move: true }
    }

    /// What is left of the wait that the caller asked for, or `None` to send it as it is.
    pub(crate) fn wait_left(self, asked: impl FnOnce() -> Duration) -> Option<Duration> {
        if self.waited < Duration::from_millis(100) {
            return None;
        }
        // To the servers, no wait means their default.
        Some(asked().saturating_sub(self.waited).max(Duration::from_millis(1)))
    }

    /// Whether the same query is still waiting on an older connection.
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only HTTP asks"))]
    pub(crate) fn is_move(self) -> bool {
        self.is_move
    }
}

pub(super) fn timed_out(what: &str, limit: Duration) -> Error {
    let limit = humantime::format_duration(limit);
    Error::new(
        ErrorKind::TimedOut,
        format!("timed out: {what} in time (the call's limit is {limit})"),
    )
}

#[derive(PartialEq)]
pub(super) enum Retry {
    Never,
    /// Another server may do better, but waiting will not help.
    OnAnotherServer,
    Later,
}

pub(super) fn retry_for(error: &Error, call: Call) -> Retry {
    use ErrorKind::*;
    match error.kind() {
        _ if call.once
            || error.was_last_attempt()
            || (error.may_have_been_processed() && !call.repeatable) =>
        {
            Retry::Never
        }
        CertificateRefused | ServerUntrusted => Retry::OnAnotherServer,
        Unreachable
            if error.finding().is_some_and(|finding| finding.fault() == Fault::Plaintext) =>
        {
            Retry::OnAnotherServer
        }
        _ if error.is_transient() => Retry::Later,
        _ => Retry::Never,
    }
}

/// Whether another server might have done better.
pub(super) fn blames_server(error: &Error) -> bool {
    use ErrorKind::*;
    error.is_transient() || matches!(error.kind(), CertificateRefused | ServerUntrusted)
}

/// Whether the connection ended because its peer had gone silent.
pub(super) fn is_silence(error: &Error) -> bool {
    let first: &dyn std::error::Error = error;
    let causes = std::iter::successors(Some(first), |cause| cause.source());
    causes
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::TimedOut)
}

/// The multiplexed connections that closed just after one call was sent on them.
///
/// A server may close a whole connection over one request, and a retry would then fail the other
/// calls once more. We cannot know which request it was, so the likely ones go on alone.
#[derive(Default)]
pub(super) struct ConnectionLosses {
    count: u8,
    was_among_last: bool,
}

impl ConnectionLosses {
    pub(super) fn note(&mut self, error: &Error, trace: &Trace, sent: Instant) {
        let lost = error.kind() == ErrorKind::ConnectionLost && error.may_have_been_processed();
        if lost && trace.multiplexing && trace.is_retired() && sent.elapsed() < JUST_AFTER {
            self.count = self.count.saturating_add(1);
            self.was_among_last |= trace.later_calls() < LAST_CALLS;
        }
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.was_among_last || self.count > 1
    }

    pub(super) fn are_too_many(&self) -> bool {
        self.count >= MAX_LOSSES
    }
}

const JUST_AFTER: Duration = Duration::from_secs(1);
const LAST_CALLS: u64 = 4;
const MAX_LOSSES: u8 = 3;

/// The latest failure of each server in one call.
#[derive(Default)]
pub(super) struct Failures {
    servers: Vec<(Address, Error, Option<Instant>)>,
    pub(super) search: Option<Error>,
    /// An earlier attempt may have been acted on, whatever became of the later ones.
    pub(super) maybe_processed: bool,
}

impl Failures {
    pub(super) fn add(&mut self, address: &Address, error: Error) {
        self.maybe_processed |= error.may_have_been_processed();
        let known = self.servers.iter().position(|(known, ..)| known == address);
        // Running out of time while dialling again says less than the failure before it.
        if known.is_some()
            && error.kind() == ErrorKind::TimedOut
            && !error.may_have_been_processed()
        {
            return;
        }
        known.map(|index| self.servers.remove(index));
        let wait_until = error.retry_after().map(after);
        self.servers.push((address.clone(), error, wait_until));
    }

    pub(super) fn asked_to_wait(&self, address: &Address) -> Option<Instant> {
        let (.., until) = self.servers.iter().find(|(known, ..)| known == address)?;
        until.filter(|until| *until > Instant::now())
    }

    /// The most telling failure, with the others after it.
    pub(super) fn into_error(self, keys: &Keyloader) -> Error {
        let mut errors: Vec<_> =
            self.servers.into_iter().map(|(_, error, _)| error).chain(self.search).collect();
        errors.sort_by_key(|error| match error.kind() {
            ErrorKind::NoServers => 2,
            ErrorKind::Unreachable | ErrorKind::ConnectionLost | ErrorKind::TimedOut => 1,
            _ => 0,
        });
        let mut errors = errors.into_iter();
        let mut main = errors.next().unwrap_or_else(|| {
            Error::new(ErrorKind::NoServers, "no server is known").of(keys.store().name())
        });
        for other in errors {
            let server = other.server().unwrap_or("discovery");
            main = main.adding(&format!("; also {server}: {}", other.message()));
        }
        main.processed(self.maybe_processed)
    }
}
