//! One pooled connection, and the task that retires it.
//!
//! A connection takes calls until its generation is superseded, it is old or idle, or a
//! certificate on it is about to expire. It closes when its last call ends.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::options::Options;
use super::protocol::{Capacity, Protocol, TlsInfo};
use crate::identity::store::Store;
use crate::tls::stream::Refusal;
use crate::util::time::{Timestamp, after};

pub(super) struct Connection<P: Protocol> {
    pub(super) sender: P::Sender,
    /// `None` without TLS, as is `refusal`.
    pub(super) generation: Option<u64>,
    pub(super) refusal: Option<Refusal>,
    pub(super) capacity: Capacity,
    pub(super) activity: Arc<Activity>,
    /// This goes up, and `listed` changes, only under the pool's lock.
    pub(super) calls: AtomicUsize,
    pub(super) listed: AtomicBool,
}

/// What can be watched of a connection without holding it open.
#[derive(Default)]
pub(super) struct Activity {
    /// How many calls it has taken.
    pub(super) checkouts: AtomicU64,
    /// Cancelled once it takes no more.
    pub(super) retired: CancellationToken,
}

impl<P: Protocol> Connection<P> {
    pub(super) fn new(sender: P::Sender, capacity: Capacity, tls: Option<&TlsInfo>) -> Arc<Self> {
        Arc::new(Self {
            sender,
            generation: tls.map(|tls| tls.generation),
            refusal: tls.map(|tls| tls.refusal.clone()),
            capacity,
            activity: Arc::default(),
            calls: AtomicUsize::new(0),
            listed: AtomicBool::new(false),
        })
    }

    pub(super) fn takes_calls(&self) -> bool {
        let limit = match &self.capacity {
            Capacity::Multiplexed(streams) => streams.load(Relaxed),
            Capacity::Serial | Capacity::SingleUse => 1,
        };
        self.calls.load(Relaxed) < limit && !self.is_retired()
    }

    pub(super) fn is_older_than(&self, generation: u64) -> bool {
        self.generation.is_some_and(|own| own < generation)
    }

    pub(super) fn is_retired(&self) -> bool {
        self.activity.retired.is_cancelled()
    }

    pub(super) fn retire(&self) {
        self.activity.retired.cancel();
    }
}

/// What the retry rule remembers of the connection that a call was sent on.
pub(super) struct Trace {
    pub(super) activity: Arc<Activity>,
    pub(super) position: u64,
    /// The connection was not dialled for this call.
    pub(super) reused: bool,
    /// The server speaks HTTP/2 or RPC.
    pub(super) multiplexing: bool,
}

impl Trace {
    pub(super) fn is_retired(&self) -> bool {
        self.activity.retired.is_cancelled()
    }

    pub(super) async fn retired(&self) {
        self.activity.retired.cancelled().await;
    }

    /// How many calls the connection took after this one.
    pub(super) fn later_calls(&self) -> u64 {
        self.activity.checkouts.load(Relaxed).saturating_sub(self.position + 1)
    }
}

/// Retires one connection when its time has come. It holds nothing open.
pub(super) struct Supervisor<P: Protocol> {
    pub(super) connection: Weak<Connection<P>>,
    pub(super) activity: Arc<Activity>,
    pub(super) store: Arc<Store>,
    pub(super) options: Arc<Options>,
    /// An unused connection closes after one to two of these.
    pub(super) idle_check: Duration,
}

impl<P: Protocol> Supervisor<P> {
    pub(super) async fn run(
        self,
        mut driver: JoinHandle<()>,
        tls: Option<TlsInfo>,
        on_retirement: impl FnOnce(),
    ) {
        let lifetime =
            lifetime(self.options.max_connection_age, tls.as_ref().map(|tls| tls.expiry));
        let (generation, shutdown) =
            tls.map_or((u64::MAX, None), |tls| (tls.generation, tls.shutdown));
        let closed = tokio::select! {
            _ = &mut driver => true,
            () = self.activity.retired.cancelled() => false,
            () = self.store.superseded(generation) => false,
            () = sleep_until(after(lifetime)) => false,
            () = self.until_idle() => false,
        };
        self.activity.retired.cancel();
        on_retirement();
        if !closed && let Some((shutdown, deadline)) = shutdown.zip(self.options.drain_deadline) {
            let overdue = async {
                self.store.superseded(generation).await;
                sleep(deadline).await;
            };
            tokio::select! {
                _ = driver => {}
                () = overdue => shutdown.shut_down(),
            }
        }
    }

    async fn until_idle(&self) {
        loop {
            let checkouts = self.activity.checkouts.load(Relaxed);
            sleep(self.idle_check).await;
            let busy = self.connection.upgrade().is_some_and(|it| it.calls.load(Relaxed) > 0);
            if !busy && self.activity.checkouts.load(Relaxed) == checkouts {
                return;
            }
        }
    }
}

fn lifetime(max_age: Duration, expiry: Option<Timestamp>) -> Duration {
    let age = max_age - (max_age / 5).mul_f64(fastrand::f64());
    // Inside the margin the connection runs to the expiry itself, or each call would dial anew.
    let margin =
        |left: Duration| if left > EXPIRY_MARGIN * 2 { left - EXPIRY_MARGIN } else { left };
    expiry.and_then(Timestamp::remaining).map_or(age, |left| age.min(margin(left)))
}

const EXPIRY_MARGIN: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maximum_age_is_jittered_downwards() {
        let ages: Vec<_> =
            (0..100).map(|_| lifetime(Duration::from_secs(100), None).as_secs()).collect();
        assert!(
            ages.iter().all(|age| (80..=100).contains(age))
                && ages.iter().any(|age| *age != ages[0]),
            "{ages:?}"
        );
        assert!(lifetime(Duration::MAX, None) > Duration::MAX / 2);
    }
}
