//! The retry rule. A read is tried again after any passing fault; a write only when the server
//! provably did not act on it.

use std::time::Duration;

use tokio::time::Instant;

use super::Address;
use crate::{Error, ErrorKind, Keyloader};

/// What the retry rule must know of a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    /// Doing it twice is harmless.
    pub(crate) repeatable: bool,
    /// The caller has a better way to retry than sending the same again.
    pub(crate) once: bool,
    /// How long the server was asked to hold the reply.
    pub(crate) wait: Duration,
    /// A limit for the whole call, in place of the client's.
    pub(crate) timeout: Option<Duration>,
}

impl Call {
    /// A read that the server answers at once.
    pub(crate) const READ: Self =
        Self { repeatable: true, once: false, wait: Duration::ZERO, timeout: None };

    /// Servers add up to a sixteenth to a wait.
    pub(super) fn hold(self) -> Duration {
        self.wait.saturating_add(self.wait / 16)
    }
}

/// One server's part of a call's time.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub(super) deadline: Instant,
    pub(super) limit: Duration,
    pub(super) hold: Duration,
    pub(super) others_left: bool,
}

impl Share {
    /// A silent server gets half of what is left beyond `hold`, so that the next has a chance.
    pub(super) fn until(self, hold: Duration) -> Instant {
        if !self.others_left {
            return self.deadline;
        }
        self.deadline - self.deadline.duration_since(Instant::now()).saturating_sub(hold) / 2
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
pub(super) enum Verdict {
    Final,
    /// Another server may do better, but waiting will not help.
    ThisServer,
    Passing,
}

pub(super) fn verdict(error: &Error, call: Call) -> Verdict {
    use ErrorKind::*;
    match error.kind() {
        _ if call.once
            || error.0.last_attempt
            || (error.may_have_been_processed() && !call.repeatable) =>
        {
            Verdict::Final
        }
        CertificateRefused | ServerUntrusted | RedirectRefused => Verdict::ThisServer,
        Unreachable
            if error
                .finding()
                .is_some_and(|finding| finding.fault() == crate::Fault::Plaintext) =>
        {
            Verdict::ThisServer
        }
        _ if error.is_passing() => Verdict::Passing,
        _ => Verdict::Final,
    }
}

/// The latest failure of each server in one call.
#[derive(Default)]
pub(super) struct Failures {
    servers: Vec<(Address, Error, Option<Instant>)>,
    pub(super) search: Option<Error>,
    pub(super) window_end: Option<Instant>,
    /// A new certificate or server earns one more round even after the window.
    pub(super) fresh_start_used: bool,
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
        let wait_until = error.0.retry_after.map(crate::after);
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
            main.0.message +=
                &format!("; also {}: {}", other.server().unwrap_or("discovery"), other.0.message);
        }
        main.0.unprocessed = !self.maybe_processed;
        main
    }
}
