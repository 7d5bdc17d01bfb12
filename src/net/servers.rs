//! Failover: a call tries each server in turn, in rounds, until its retry window closes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::retry::{Failures, Share, Verdict, timed_out, verdict};
use super::{Address, Backoff, Call, Lease, Options, Pool, Protocol};
use crate::{Error, ErrorKind, Keyloader};

/// Looks for servers. An empty result is an error that says where it looked.
pub(crate) type Finder =
    Box<dyn Fn() -> BoxFuture<'static, Result<Vec<Address>, Error>> + Send + Sync>;

pub(crate) struct Servers<P: Protocol> {
    keys: Keyloader,
    protocol: Arc<P>,
    options: Arc<Options>,
    /// Discovered servers, then the listed ones.
    pools: ArcSwap<Vec<Arc<Pool<P>>>>,
    listed: Vec<Address>,
    /// The index of the server to try first. It moves on when that one fails.
    preferred: AtomicUsize,
    finder: Option<Finder>,
    /// When the finder last ended, and why it found nothing.
    search: tokio::sync::Mutex<Option<(Instant, Option<Error>)>>,
    /// A search has ended, or run out of time. Later ones wait until no server answers.
    searched: AtomicBool,
}

impl<P: Protocol> Servers<P> {
    pub(crate) fn new(
        keys: &Keyloader,
        protocol: P,
        listed: Vec<Address>,
        finder: Option<Finder>,
        options: Options,
    ) -> Self {
        let servers = Self {
            keys: keys.clone(),
            protocol: Arc::new(protocol),
            options: Arc::new(options),
            pools: ArcSwap::default(),
            listed,
            preferred: AtomicUsize::new(0),
            finder,
            search: tokio::sync::Mutex::default(),
            searched: AtomicBool::new(false),
        };
        servers.set_discovered(Vec::new());
        servers
    }

    pub(crate) fn keys(&self) -> &Keyloader {
        &self.keys
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    pub(crate) fn protocol(&self) -> &P {
        &self.protocol
    }

    pub(crate) fn pools(&self) -> Arc<Vec<Arc<Pool<P>>>> {
        self.pools.load_full()
    }

    /// A pool outside the rounds, such as for the target of a redirect.
    pub(crate) fn new_pool(&self, address: Address) -> Arc<Pool<P>> {
        Pool::new(address, self.protocol.clone(), self.keys.store().clone(), self.options.clone())
    }

    /// Sends later calls to `pool` first, if it is one of ours.
    pub(crate) fn prefer(&self, pool: &Arc<Pool<P>>) {
        if let Some(index) = self.pools().iter().position(|known| Arc::ptr_eq(known, pool)) {
            self.preferred.store(index, Relaxed);
        }
    }

    /// Holds `steps`, which may be several runs, to the time of one call.
    pub(crate) async fn within<T>(
        &self,
        call: Call,
        steps: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let limit = self.limit(call);
        // A single run that times out says more, so it gets to end first.
        let outcome = timeout_at(crate::after(limit) + Duration::from_millis(50), steps).await;
        outcome.map_err(|_| timed_out("no complete reply", limit).of(self.keys.store().name()))?
    }

    fn limit(&self, call: Call) -> Duration {
        call.timeout.unwrap_or_else(|| {
            self.options.timeout.unwrap_or(DEFAULT_TIMEOUT).saturating_add(call.hold())
        })
    }

    /// Runs `attempt` on one server after another. Cancel safe.
    pub(crate) async fn run<T, F>(
        &self,
        call: Call,
        attempt: impl Fn(Lease<P>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (hold, limit) = (call.hold(), self.limit(call));
        let deadline = crate::after(limit);
        let mut failures = Failures::default();
        let mut backoff = None;
        if self.finder.is_some() && !self.searched.load(Relaxed) {
            Box::pin(self.discover(deadline, &mut failures)).await;
        }
        loop {
            let generation = self.keys.store().current_number();
            let pools = self.pools.load_full();
            let first = self.preferred.load(Relaxed);
            let mut worth_waiting = pools.is_empty();
            for step in 0..pools.len() {
                let index = (first + step) % pools.len();
                let pool = &pools[index];
                if failures.asked_to_wait(pool.address()).is_some() {
                    worth_waiting = true;
                    continue;
                }
                let share = Share { deadline, limit, hold, others_left: step + 1 < pools.len() };
                let mut error = match self
                    .try_server(pool, call, share, &attempt, &mut failures.maybe_processed)
                    .await
                {
                    Ok(value) => {
                        pool.note_success();
                        return Ok(value);
                    }
                    Err(error) => self.attribute(error, pool.address()),
                };
                let verdict = verdict(&error, call);
                if verdict == Verdict::Final {
                    error.0.unprocessed &= !failures.maybe_processed;
                    return Err(error);
                }
                tracing::debug!("{error}");
                let _ = self.preferred.compare_exchange(
                    index,
                    (index + 1) % pools.len(),
                    Relaxed,
                    Relaxed,
                );
                worth_waiting |= verdict == Verdict::Passing;
                failures.add(pool.address(), error);
                if Instant::now() >= deadline {
                    return Err(failures.into_error(&self.keys));
                }
            }
            let now = Instant::now();
            let window_end = *failures.window_end.get_or_insert_with(|| {
                crate::after(self.options.retry_window.unwrap_or(DEFAULT_RETRY_WINDOW))
            });
            let found_new =
                self.finder.is_some() && Box::pin(self.discover(deadline, &mut failures)).await;
            if (found_new || self.keys.store().current_number() != generation)
                && Instant::now() < deadline
            {
                if std::mem::replace(&mut failures.fresh_start_used, true) && now >= window_end {
                    return Err(failures.into_error(&self.keys));
                }
                continue;
            }
            // The server's own Retry-After may reach beyond the window, though not beyond the timeout.
            let all_asked =
                pools.iter().map(|pool| failures.asked_to_wait(pool.address())).min().flatten();
            let next_round = all_asked
                .unwrap_or_else(|| now + backoff.get_or_insert_with(Backoff::quick).next_pause());
            if !worth_waiting || now >= window_end || next_round >= deadline {
                return Err(failures.into_error(&self.keys));
            }
            match all_asked {
                Some(until) => sleep_until(until).await,
                None => {
                    drop(timeout_at(next_round, self.keys.store().superseded(generation)).await)
                }
            }
        }
    }

    async fn try_server<T, F>(
        &self,
        pool: &Arc<Pool<P>>,
        call: Call,
        share: Share,
        attempt: &impl Fn(Lease<P>) -> F,
        maybe_processed: &mut bool,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut stale_connections = 0;
        loop {
            let lease = match pool.checkout() {
                Some(lease) => lease,
                None => Box::pin(timeout_at(share.until(Duration::ZERO), pool.acquire()))
                    .await
                    .map_err(|_| timed_out("no connection", share.limit).unprocessed())??,
            };
            let reused = lease.is_reused();
            // A write cannot move on once it is sent, so it may as well have all the time.
            let until = if call.repeatable { share.until(share.hold) } else { share.deadline };
            let error = match timeout_at(until, attempt(lease)).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => error,
                Err(_) => {
                    pool.retire_available();
                    return Err(timed_out("no complete reply", share.limit));
                }
            };
            // A pooled connection that has died says nothing about its server.
            let stale = reused
                && error.kind() == ErrorKind::ConnectionLost
                && verdict(&error, call) != Verdict::Final;
            *maybe_processed |= error.may_have_been_processed();
            stale_connections += 1;
            if !stale || stale_connections > MAX_STALE_CONNECTIONS {
                return Err(error);
            }
        }
    }

    /// Returns whether it found a server that was not known.
    async fn discover(&self, deadline: Instant, failures: &mut Failures) -> bool {
        let Some(finder) = &self.finder else { return false };
        let known = self.pools();
        let search = async {
            let mut search = self.search.lock().await;
            if search.as_ref().is_none_or(|(ended, _)| ended.elapsed() >= MIN_SEARCH_GAP) {
                let outcome = finder().await.map(|found| self.set_discovered(found));
                *search = Some((Instant::now(), outcome.err()));
            }
            search.as_ref().and_then(|(_, error)| error.clone())
        };
        // Half of the time stays for the servers that are known already.
        let until = if known.is_empty() {
            deadline
        } else {
            deadline - deadline.duration_since(Instant::now()) / 2
        };
        let late = |_| Some(Error::new(ErrorKind::NoServers, "discovery did not finish in time"));
        failures.search = timeout_at(until, search).await.unwrap_or_else(late);
        self.searched.store(true, Relaxed);
        self.pools().iter().any(|pool| !known.iter().any(|old| Arc::ptr_eq(old, pool)))
    }

    fn set_discovered(&self, found: Vec<Address>) {
        let known = self.pools();
        let mut pools: Vec<Arc<Pool<P>>> = Vec::new();
        for address in found.into_iter().chain(self.listed.iter().cloned()) {
            if !pools.iter().any(|pool| *pool.address() == address) {
                let kept = known.iter().find(|pool| *pool.address() == address).cloned();
                pools.push(kept.unwrap_or_else(|| self.new_pool(address)));
            }
        }
        self.pools.store(Arc::new(pools));
        self.preferred.store(0, Relaxed);
    }

    pub(crate) fn attribute(&self, mut error: Error, address: &Address) -> Error {
        error.0.server.get_or_insert_with(|| address.to_string());
        if address.tls { error.of(self.keys.store().name()) } else { error }
    }
}

impl<P: Protocol> std::fmt::Debug for Servers<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let addresses: Vec<_> =
            self.pools().iter().map(|pool| pool.address().to_string()).collect();
        f.debug_struct("Client")
            .field("identity", &self.keys.name())
            .field("servers", &addresses)
            .finish()
    }
}

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_RETRY_WINDOW: Duration = Duration::from_secs(5);
const MAX_STALE_CONNECTIONS: usize = 3;
const MIN_SEARCH_GAP: Duration = Duration::from_millis(500);
