//! How many local connections a route may have, by its own limit and by the descriptors.
//!
//! A connection may need a second descriptor for its upstream. Each route has a share of them to
//! itself, so that a crowd on one route locks out neither another route nor the reloads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::proxy::route::Route;
use crate::util::task::spawn_logged;

/// The connections that the process's descriptors allow. Half are shared out, and half are for
/// whichever route needs them.
pub(crate) struct Budget {
    connections: usize,
    common: Arc<Semaphore>,
}

impl Budget {
    pub(crate) fn new() -> Self {
        let connections = (crate::util::descriptors::available().min(MAX_DESCRIPTORS) / 2) as usize;
        Self { connections, common: Arc::new(Semaphore::new(connections)) }
    }

    /// Takes out the share of one among so many `routes`. It comes back when it is dropped.
    fn share(&self, routes: usize) -> Option<OwnedSemaphorePermit> {
        let share = (self.connections / 2 / routes.max(1)).min(self.common.available_permits() / 2);
        self.common.clone().try_acquire_many_owned(share as u32).ok()
    }
}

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
pub(crate) struct Slots {
    route: String,
    max_connections: u32,
    allowed: Arc<Semaphore>,
    own: Arc<Semaphore>,
    _share: Option<OwnedSemaphorePermit>,
    common: Arc<Semaphore>,
    /// The descriptors can run out before the route's own limit is reached.
    may_run_short: bool,
    make_room: Notify,
    warned: Once,
    open: AtomicUsize,
}

impl Slots {
    pub(crate) fn new(route: &Route, budget: &Budget, routes: usize) -> Arc<Self> {
        let share = budget.share(routes);
        let own = share.as_ref().map_or(0, OwnedSemaphorePermit::num_permits).max(1);
        Arc::new(Self {
            route: route.name.clone(),
            max_connections: route.max_connections,
            allowed: Arc::new(Semaphore::new(route.max_connections as usize)),
            own: Arc::new(Semaphore::new(own)),
            _share: share,
            common: budget.common.clone(),
            may_run_short: own < route.max_connections as usize,
            make_room: Notify::new(),
            warned: Once::new(),
            open: AtomicUsize::new(0),
        })
    }

    pub(crate) fn open(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// Waits for a slot for a client that has connected.
    pub(crate) async fn acquire(self: &Arc<Self>, shutdown: &Shutdown) -> Option<Slot> {
        let allowed = self.allowed.clone().acquire_owned().await.ok()?;
        if self.own.available_permits() + self.common.available_permits() == 0 {
            self.warned.call_once(|| {
                tracing::warn!(
                    route = self.route,
                    "{} connections are all that the limit on open files allows, so idle ones \
                     are closed and new ones may wait. Fix: raise that limit (LimitNOFILE)",
                    self.open()
                );
            });
            self.make_room.notify_one();
        }
        let descriptors = tokio::select! {
            biased;
            own = self.own.clone().acquire_owned() => own.ok()?,
            common = self.common.clone().acquire_owned() => common.ok()?,
        };
        self.open.fetch_add(1, Relaxed);
        let (slots, shutdown) = (self.clone(), shutdown.clone());
        Some(Slot(Arc::new(Held {
            _permits: [allowed, descriptors],
            slots,
            shutdown,
            ends_watch: None,
        })))
    }

    /// Waits until every connection has ended.
    pub(crate) async fn all_free(&self) {
        let _ = self.allowed.acquire_many(self.max_connections).await;
    }
}

/// One local connection's share of the limits. Draining waits for the last clone.
#[derive(Clone)]
pub(crate) struct Slot(Arc<Held>);

struct Held {
    _permits: [OwnedSemaphorePermit; 2],
    slots: Arc<Slots>,
    shutdown: Shutdown,
    ends_watch: Option<DropGuard>,
}

impl Slot {
    pub(crate) fn draining(&self) -> &CancellationToken {
        &self.0.shutdown.draining
    }

    /// Cuts this connection alone, with anything that was upgraded from it, when `cause` ends.
    pub(crate) fn cut_after(mut self, cause: impl Future<Output = ()> + Send + 'static) -> Self {
        if let Some(held) = Arc::get_mut(&mut self.0) {
            let cut = held.shutdown.cut.child_token();
            (held.shutdown.cut, held.ends_watch) = (cut.clone(), Some(cut.clone().drop_guard()));
            spawn_logged(async move {
                cut.run_until_cancelled(cause).await;
                cut.cancel();
            });
        }
        self
    }

    pub(crate) fn until_cut<F: Future>(&self, work: F) -> impl Future<Output = Option<F::Output>> {
        self.0.shutdown.cut.run_until_cancelled(work)
    }

    /// For a connection that is idle: ends when another client needs its descriptors.
    pub(crate) fn evicted(&self) -> BoxFuture<'_, ()> {
        let slots = &self.0.slots;
        if !slots.may_run_short {
            return pending().boxed();
        }
        async {
            tokio::time::sleep(MIN_IDLE).await;
            slots.make_room.notified().await;
        }
        .boxed()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.slots.open.fetch_sub(1, Relaxed);
    }
}

/// A client that is busy could lose a request to the close.
const MIN_IDLE: Duration = Duration::from_secs(1);
const MAX_DESCRIPTORS: u64 = 1 << 26;
