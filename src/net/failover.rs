//! Failover: a call tries each server in turn, in rounds, until its retry window closes.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::field::{Empty, display};
use tracing::{Instrument, Span};

use super::connection::Trace;
use super::long_poll::LongPoll;
use super::pool::{Checkout, Pool};
use super::protocol::Protocol;
use super::retry::{
    Call, ConnectionLosses, Failures, Resend, Retry, blames_server, is_silence, retry_for,
    timed_out,
};
use super::servers::Servers;
use super::sharing::Sharing;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::backoff::Backoff;
use crate::util::time::after;

impl<P: Protocol> Servers<P> {
    /// Runs `attempt` on one server after another. Cancel safe.
    ///
    /// `method` and `endpoint` name the call's span, so they must hold no secret.
    pub(crate) async fn run<T, F>(
        self: &Arc<Self>,
        call: Call,
        (method, endpoint): (&str, &str),
        attempt: impl Fn(Checkout<P>, Resend) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let identity = self.keys().name();
        let span = tracing::info_span!(target: "freshtls::calls", "call", method, endpoint, identity, server = Empty, outcome = Empty);
        let mut run = Run::new(self, call, &span);
        // A call's large futures are pinned where they are made, or each wrapper would copy them.
        let outcome = pin!(run.finish(&attempt)).instrument(span.clone()).await;
        span.record("outcome", outcome.as_ref().map_or_else(|error| error.kind().name(), |_| "ok"));
        outcome
    }
}

/// One call on its way through the servers.
struct Run<'a, P: Protocol> {
    servers: &'a Arc<Servers<P>>,
    call: Call,
    span: &'a Span,
    limit: Duration,
    deadline: Instant,
    first_sent: Option<Instant>,
    failures: Failures,
    losses: ConnectionLosses,
    /// Set by the first round that fails.
    window: Option<Box<RetryWindow>>,
}

struct RetryWindow {
    end: Instant,
    backoff: Backoff,
    /// A new certificate or server earns one more round even after the end.
    fresh_start_used: bool,
}

enum Round<T> {
    Over(Result<T, Error>),
    /// Every server failed, and waiting may help with at least one.
    MayPass,
    /// Every server failed, and only another certificate or server can help.
    Lasting,
}

impl<'a, P: Protocol> Run<'a, P> {
    fn new(servers: &'a Arc<Servers<P>>, call: Call, span: &'a Span) -> Self {
        let limit = servers.limit(call);
        Self {
            servers,
            call,
            span,
            limit,
            deadline: after(limit),
            first_sent: None,
            failures: Failures::default(),
            losses: ConnectionLosses::default(),
            window: None,
        }
    }

    async fn finish<T, F: Future<Output = Result<T, Error>>>(
        &mut self,
        attempt: &impl Fn(Checkout<P>, Resend) -> F,
    ) -> Result<T, Error> {
        // Rare steps are boxed, so that the usual call does not carry room for them.
        if self.servers.awaits_first_search() {
            Box::pin(self.discover()).await;
        }
        loop {
            let generation = self.servers.keys().store().current_number();
            let may_pass = match self.round(attempt).await {
                Round::Over(outcome) => return outcome,
                Round::MayPass => true,
                Round::Lasting => false,
            };
            if !Box::pin(self.wait_for_next_round(generation, may_pass)).await {
                return Err(self.give_up());
            }
        }
    }

    async fn round<T, F: Future<Output = Result<T, Error>>>(
        &mut self,
        attempt: &impl Fn(Checkout<P>, Resend) -> F,
    ) -> Round<T> {
        let pools = self.servers.pools();
        let (first, count) = match self.call.server {
            Some(only) => (only, 1),
            None => (self.servers.preferred(), pools.len()),
        };
        let mut round = if pools.is_empty() { Round::MayPass } else { Round::Lasting };
        for step in 0..count {
            let pool = &pools[(first + step) % pools.len()];
            if self.failures.asked_to_wait(pool.address()).is_some() {
                round = Round::MayPass;
                continue;
            }
            let is_last = step + 1 == count;
            self.span.record("server", display(pool.address()));
            let outcome = self.try_server(pool, is_last, attempt).await;
            pool.dialer().calls.count(outcome.as_ref().err().map(Error::kind));
            let error = match outcome {
                Ok(value) => return Round::Over(Ok(value)),
                Err(error) => self.servers.attribute(error, pool.address()),
            };
            match retry_for(&error, self.call) {
                Retry::Never => {
                    let processed =
                        self.failures.maybe_processed || error.may_have_been_processed();
                    return Round::Over(Err(error.processed(processed)));
                }
                Retry::Later if !self.losses.are_too_many() => round = Round::MayPass,
                Retry::Later | Retry::OnAnotherServer => {}
            }
            tracing::debug!("{error}");
            self.failures.add(pool.address(), error);
            if Instant::now() >= self.deadline {
                return Round::Over(Err(self.give_up()));
            }
        }
        round
    }

    /// Makes the call on one server, or on one node of its name after another. If that server is
    /// to blame for a failure, later calls begin at the next, whether or not this one can be sent again.
    async fn try_server<T, F: Future<Output = Result<T, Error>>>(
        &mut self,
        shared: &Arc<Pool<P>>,
        is_last: bool,
        attempt: &impl Fn(Checkout<P>, Resend) -> F,
    ) -> Result<T, Error> {
        let mut stale_connections = 0;
        let mut nodes_left = 0;
        loop {
            let sharing = self.sharing(shared);
            let checkout = match shared.try_acquire(sharing) {
                Some(checkout) => checkout,
                None => Box::pin(self.wait_for_connection(shared, sharing, is_last)).await?,
            };
            let pool = &checkout.pool().clone();
            let mut trace = checkout.trace();
            let sent = Instant::now();
            let error = match self.send(pool, checkout, &mut trace, is_last, attempt).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            self.failures.maybe_processed |= error.may_have_been_processed();
            self.losses.note(&error, &trace, sent);
            // A pooled connection that has died says nothing about its server.
            let stale =
                trace.reused && error.kind() == ErrorKind::ConnectionLost && !is_silence(&error);
            stale_connections += 1;
            if stale_connections <= MAX_STALE_CONNECTIONS
                && pool.dialer().may_fall_back_from(&error)
            {
                continue;
            }
            if !stale || stale_connections > MAX_STALE_CONNECTIONS {
                if !blames_server(&error) {
                    return Err(error);
                }
                self.servers.move_on_from(pool.address());
                nodes_left += 1;
                let must_wait =
                    error.kind() == ErrorKind::TimedOut || error.retry_after().is_some();
                if !trace.leave_node().await || must_wait || nodes_left > MAX_NODES_LEFT {
                    return Err(error);
                }
            }
            if retry_for(&error, self.call) == Retry::Never {
                return Err(error);
            }
        }
    }

    fn sharing(&self, shared: &Arc<Pool<P>>) -> Sharing {
        // When a server restarts, many calls look suspect, and it limits our connections.
        let is_suspect = self.call.sharing == Sharing::Shared
            && self.losses.is_suspect()
            && shared.pool_for(Sharing::Unshared).size() < MAX_SUSPECTS;
        if is_suspect { Sharing::Unshared } else { self.call.sharing }
    }

    async fn wait_for_connection(
        &self,
        pool: &Arc<Pool<P>>,
        sharing: Sharing,
        is_last: bool,
    ) -> Result<Checkout<P>, Error> {
        let until = self.turn_end(is_last, Duration::ZERO);
        let outcome = timeout_at(until, pool.acquire_for(sharing)).await;
        let late = || timed_out("no connection", self.limit).unprocessed();
        let error = match outcome {
            // The caller was not polled meanwhile, which is no fault of the server's.
            Ok(Ok(_)) if Instant::now() >= self.deadline => return Err(late()),
            Ok(Ok(checkout)) => return Ok(checkout),
            Ok(Err(error)) => error,
            Err(_) => late(),
        };
        self.servers.move_on_from(pool.address());
        Err(error)
    }

    async fn send<T, F: Future<Output = Result<T, Error>>>(
        &mut self,
        pool: &Arc<Pool<P>>,
        checkout: Checkout<P>,
        trace: &mut Trace,
        is_last: bool,
        attempt: &impl Fn(Checkout<P>, Resend) -> F,
    ) -> Result<T, Error> {
        let sent = Instant::now();
        let first_sent = *self.first_sent.get_or_insert(sent);
        let waited = sent - first_sent;
        // A write cannot move on once it is sent, so it may as well have all the time.
        let hold = self.call.hold().saturating_sub(waited);
        let until = self.turn_end(is_last || !self.call.repeatable, hold);
        let answers = pool.answers();
        let outcome = if self.call.repeatable && !self.call.wait.is_zero() {
            let store = self.servers.keys().store();
            let poll = LongPoll { pool, store, first_sent, wait: self.call.wait };
            let first = Box::pin(attempt(checkout, Resend::retry(waited)));
            timeout_at(until, poll.follow(first, trace, attempt)).await
        } else {
            let is_quick = self.call.repeatable && self.call.sharing == Sharing::Shared;
            let mut unanswered = Unanswered {
                servers: self.servers,
                pool,
                trace,
                answers,
                sent: is_quick.then_some(sent),
            };
            let outcome =
                timeout_at(until, pin!(attempt(checkout, Resend::retry(Duration::ZERO)))).await;
            unanswered.sent = None;
            outcome
        };
        let Ok(outcome) = outcome else {
            pool.note_timeout(answers);
            return Err(timed_out("no complete reply", self.limit));
        };
        outcome.inspect(|_| pool.note_answer())
    }

    /// A silent server gets half of what is left beyond `hold`, so that the next has a chance.
    fn turn_end(&self, is_last: bool, hold: Duration) -> Instant {
        if is_last {
            return self.deadline;
        }
        self.deadline - self.deadline.duration_since(Instant::now()).saturating_sub(hold) / 2
    }

    /// Returns whether there is to be another round, after one that used `generation`.
    async fn wait_for_next_round(&mut self, generation: u64, may_pass: bool) -> bool {
        let round_end = Instant::now();
        let store = self.servers.keys().store();
        let length = self.servers.options().retry_window.unwrap_or(DEFAULT_RETRY_WINDOW);
        let window_end = after(length);
        let fresh_start = self.discover().await || store.current_number() != generation;
        let window = self.window.get_or_insert_with(|| {
            let backoff = Backoff::quick();
            Box::new(RetryWindow { end: window_end, backoff, fresh_start_used: false })
        });
        let is_open = round_end < window.end && !length.is_zero();
        if fresh_start && Instant::now() < self.deadline {
            let first_time = !std::mem::replace(&mut window.fresh_start_used, true);
            return first_time || is_open;
        }
        // The servers' own Retry-After may reach beyond the window, though not beyond the timeout.
        let pools = self.servers.pools();
        let asked = pools.iter().map(|pool| self.failures.asked_to_wait(pool.address()));
        let all_asked = asked.min().flatten();
        let next_round = all_asked.unwrap_or_else(|| round_end + window.backoff.next_pause());
        if !may_pass || !is_open || next_round >= self.deadline {
            return false;
        }
        if all_asked.is_some() {
            sleep_until(next_round).await;
        } else {
            let _ = timeout_at(next_round, store.superseded(generation)).await;
        }
        true
    }

    /// Returns whether it found a server that was not known.
    async fn discover(&mut self) -> bool {
        let known = self.servers.pools();
        // Half of the time stays for the servers that are known already.
        let until = self.turn_end(known.is_empty(), Duration::ZERO);
        self.failures.search = self.servers.discover(until).await;
        self.servers.pools().iter().any(|pool| !known.iter().any(|old| Arc::ptr_eq(old, pool)))
    }

    fn give_up(&mut self) -> Error {
        let error = std::mem::take(&mut self.failures).into_error(self.servers.keys());
        if self.losses.are_too_many() {
            return error.adding(
                ". The server closes the connection each time it gets this \
                request. Fix: check the request, such as the size of its headers",
            );
        }
        error
    }
}

/// Blames the server if a read is cancelled after a long silence. A caller whose own time limit is
/// shorter than ours would otherwise never get past a server that hangs.
struct Unanswered<'a, P: Protocol> {
    servers: &'a Servers<P>,
    pool: &'a Pool<P>,
    trace: &'a Trace,
    answers: u64,
    /// `None` once the read has ended by itself.
    sent: Option<Instant>,
}

impl<P: Protocol> Drop for Unanswered<'_, P> {
    fn drop(&mut self) {
        if self.sent.is_some_and(|sent| sent.elapsed() >= LONG_SILENCE)
            && self.pool.answers() == self.answers
        {
            self.servers.move_on_from(self.pool.address());
            if let Some(node) = &self.trace.activity.node {
                node.note_failure();
                self.pool.note_timeout(self.answers);
            }
        }
    }
}

const LONG_SILENCE: Duration = Duration::from_secs(2);
/// In one round of a call. Five servers behind a name are usual.
pub(crate) const MAX_NODES_LEFT: usize = 4;
const DEFAULT_RETRY_WINDOW: Duration = Duration::from_secs(5);
const MAX_STALE_CONNECTIONS: usize = 3;
const MAX_SUSPECTS: usize = 32;
