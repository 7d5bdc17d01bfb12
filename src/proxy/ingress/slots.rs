//! A local connection's place in its route's limits, and what ends it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending};
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::budget::{Budget, Shortage};
use crate::proxy::route::RouteConfig;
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
pub(crate) struct Slots {
    route: Arc<str>,
    max_connections: usize,
    budget: Arc<Budget>,
    make_room: Notify,
    warned: Once,
    /// Those of these settings alone, which a drain waits for.
    open: AtomicUsize,
}

impl Slots {
    pub(crate) fn new(config: &RouteConfig, budget: &Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            route: config.name.as_str().into(),
            max_connections: config.max_connections as usize,
            budget: budget.clone(),
            make_room: Notify::new(),
            warned: Once::new(),
            open: AtomicUsize::new(0),
        })
    }

    pub(crate) fn open(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// Waits for a slot for a client that has connected.
    pub(crate) async fn acquire(self: &Arc<Self>, shutdown: &Shutdown) -> Slot {
        let mut has_asked_for_room = false;
        loop {
            // Made first, so that no change falls between the look and the wait.
            let changed = self.budget.changed.notified();
            match self.budget.take(&self.route, self.max_connections) {
                Ok(()) => break,
                Err(Shortage::Descriptors) if !has_asked_for_room => {
                    has_asked_for_room = true;
                    self.ask_for_room();
                }
                Err(Shortage::Descriptors | Shortage::OwnLimit) => {}
            }
            changed.await;
        }
        self.open.fetch_add(1, Relaxed);
        Slot(Arc::new(Held { slots: self.clone(), shutdown: shutdown.clone(), ends_watch: None }))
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

    fn ask_for_room(&self) {
        self.warned.call_once(|| {
            tracing::warn!(
                route = &*self.route,
                "{} connections are all that the limit on open files allows, so idle ones are \
                 closed and new ones may wait. Fix: raise that limit (LimitNOFILE)",
                self.open()
            );
        });
        self.make_room.notify_one();
    }
}

/// One local connection's share of the limits. Draining waits for the last clone.
#[derive(Clone)]
pub(crate) struct Slot(Arc<Held>);

struct Held {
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
        if slots.budget.share() >= slots.max_connections {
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
        self.slots.budget.give_back(&self.slots.route);
    }
}

/// A client that is busy could lose a request to the close.
const MIN_IDLE: Duration = Duration::from_secs(1);
