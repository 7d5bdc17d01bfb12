//! A local connection's place in its route's limits, and what ends it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::budget::{Account, Budget, Charge, Shortage};
use crate::proxy::route::RouteConfig;
use crate::tls::http_policy::MIN_IDLE;
use crate::util::task::spawn_logged;

/// The two steps of a route's end.
#[derive(Clone, Debug, Default)]
pub(crate) struct Shutdown {
    pub(crate) draining: CancellationToken,
    pub(crate) cut: CancellationToken,
}

impl Shutdown {
    pub(crate) fn child(&self) -> Self {
        Self { draining: self.draining.child_token(), cut: self.cut.child_token() }
    }
}

#[derive(Debug)]
pub(crate) struct RouteLimits {
    route: Arc<str>,
    max_connections: usize,
    budget: Arc<Budget>,
    /// Only the first of the streams that wait watches the budget.
    stream_queue: Mutex<()>,
    warned: Once,
    /// Those of these settings alone, which a drain waits for.
    open: AtomicUsize,
}

impl RouteLimits {
    pub(crate) fn new(config: &RouteConfig, budget: &Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            route: config.name.as_str().into(),
            max_connections: config.max_connections as usize,
            budget: budget.clone(),
            stream_queue: Mutex::new(()),
            warned: Once::new(),
            open: AtomicUsize::new(0),
        })
    }

    pub(crate) fn open(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// Waits for a permit for a client that has connected.
    pub(crate) async fn acquire(self: &Arc<Self>, shutdown: &Shutdown) -> ConnectionPermit {
        let account = Account::Connections(self.route.clone());
        let charge = self.charge(account, self.max_connections).await;
        self.open.fetch_add(1, Relaxed);
        let shutdown =
            Shutdown { draining: shutdown.draining.clone(), cut: shutdown.cut.child_token() };
        ConnectionPermit(Arc::new(Held {
            limits: self.clone(),
            shutdown,
            ends_watch: None,
            charge,
        }))
    }

    /// Waits until every connection has ended.
    pub(crate) async fn all_free(&self) {
        loop {
            let changed = self.budget.changed.notified();
            if self.open() == 0 {
                return;
            }
            changed.await;
        }
    }

    async fn charge(&self, account: Account, limit: usize) -> Charge {
        loop {
            // Made first, so that no change falls between the look and the wait.
            let changed = self.budget.changed.notified();
            match self.budget.charge(&account, limit) {
                Ok(charge) => return charge,
                Err(Shortage::OwnLimit) => changed.await,
                Err(Shortage::Descriptors) => {
                    self.warn_of_shortage();
                    // The connection that was asked to make room may not have been able to.
                    let _ = timeout(ASK_AGAIN, changed).await;
                }
            }
        }
    }

    fn warn_of_shortage(&self) {
        self.warned.call_once(|| {
            tracing::warn!(
                route = &*self.route,
                "with {} connections, this route has all that the limit on open files allows, so idle \
                 ones are closed, and new connections and requests may wait. Fix: raise that limit \
                 (LimitNOFILE)",
                self.open()
            );
        });
    }
}

/// One local connection's share of the limits. Draining waits for the last clone.
#[derive(Clone)]
pub(crate) struct ConnectionPermit(Arc<Held>);

struct Held {
    limits: Arc<RouteLimits>,
    shutdown: Shutdown,
    ends_watch: Option<DropGuard>,
    charge: Charge,
}

impl ConnectionPermit {
    pub(crate) fn draining(&self) -> &CancellationToken {
        &self.0.shutdown.draining
    }

    pub(crate) fn route(&self) -> &str {
        &self.0.limits.route
    }

    /// Cuts this connection alone, with anything that was upgraded from it.
    pub(crate) fn cut(&self) {
        self.0.shutdown.cut.cancel();
    }

    /// The same, when `cause` ends.
    pub(crate) fn cut_after(mut self, cause: impl Future<Output = ()> + Send + 'static) -> Self {
        if let Some(held) = Arc::get_mut(&mut self.0) {
            let cut = held.shutdown.cut.clone();
            held.ends_watch = Some(cut.clone().drop_guard());
            spawn_logged(async move {
                // The cause comes first, as it may have closed the connection before this task runs.
                tokio::select! {
                    biased;
                    () = cause => cut.cancel(),
                    () = cut.cancelled() => {}
                }
            });
        }
        self
    }

    pub(crate) fn until_cut<F: Future>(&self, work: F) -> impl Future<Output = Option<F::Output>> {
        self.0.shutdown.cut.run_until_cancelled(work)
    }

    /// For a connection that has just become idle: ends when another client needs its descriptors.
    pub(crate) fn evicted(&self) -> BoxFuture<'_, ()> {
        let limits = &self.0.limits;
        if limits.budget.share() >= limits.max_connections {
            return pending().boxed();
        }
        async {
            sleep(MIN_IDLE).await;
            self.room_wanted().await;
        }
        .boxed()
    }

    /// The same, for one that has been idle for long enough.
    pub(crate) async fn room_wanted(&self) {
        self.0.charge.room_wanted().await;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.limits.open.fetch_sub(1, Relaxed);
    }
}

/// The requests of one HTTP/2 connection, each of which takes a connection to the backend.
#[derive(Clone)]
pub(crate) struct Streams {
    /// The connection's own charge covers one, so no client is ever left with none.
    covered: Arc<Semaphore>,
    limits: Arc<RouteLimits>,
}

pub(crate) type StreamPermit = Either<OwnedSemaphorePermit, Charge>;

impl Streams {
    pub(crate) fn of(permit: &ConnectionPermit) -> Self {
        Self { covered: Arc::new(Semaphore::new(1)), limits: permit.0.limits.clone() }
    }

    /// `None` if there is no room within `patience`.
    pub(crate) async fn acquire(&self, patience: Duration) -> Option<StreamPermit> {
        if let Ok(covered) = self.covered.clone().try_acquire_owned() {
            return Some(Either::Left(covered));
        }
        let charged = async {
            let _turn = self.limits.stream_queue.lock().await;
            self.limits.charge(Account::Streams(self.limits.route.clone()), usize::MAX).await
        };
        // Boxed, so that a request's future has no room for the wait.
        Box::pin(async {
            tokio::select! {
                biased;
                charge = charged => Some(Either::Right(charge)),
                Ok(covered) = self.covered.clone().acquire_owned() => Some(Either::Left(covered)),
                () = sleep(patience) => None,
            }
        })
        .await
    }
}

const ASK_AGAIN: Duration = Duration::from_millis(100);
