//! When a pooled connection stops taking calls.
//!
//! That is when its generation is superseded, it is old or idle, or a certificate on it is about to
//! expire. It closes when its last call ends.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{sleep, sleep_until};

use super::connection::{Activity, Connection};
use super::options::Options;
use super::protocol::{Protocol, TlsInfo};
use crate::identity::store::Store;
use crate::util::time::{Timestamp, after};

/// Retires one connection when its time has come. It holds nothing open.
pub(super) struct Retirement<P: Protocol> {
    pub(super) connection: Weak<Connection<P>>,
    pub(super) activity: Arc<Activity>,
    pub(super) store: Arc<Store>,
    pub(super) options: Arc<Options>,
    /// An unused connection closes after one to two of these.
    pub(super) idle_check: Duration,
}

impl<P: Protocol> Retirement<P> {
    pub(super) async fn run(
        self,
        mut driver: JoinHandle<()>,
        tls: Option<TlsInfo>,
        on_retirement: impl FnOnce(),
    ) {
        let lifetime = lifetime(self.options.max_connection_age, tls.as_ref().map(first_expiry));
        let (generation, shutdown) =
            tls.map_or((None, None), |tls| (Some(tls.generation), tls.shutdown));
        let outdated = async || match &generation {
            Some(generation) => self.store.retired(generation).await,
            None => std::future::pending().await,
        };
        let closed = tokio::select! {
            _ = &mut driver => true,
            () = self.activity.retired.cancelled() => false,
            () = outdated() => false,
            () = sleep_until(after(lifetime)) => false,
            () = self.until_idle() => false,
        };
        self.activity.retired.cancel();
        on_retirement();
        if !closed && let Some((shutdown, deadline)) = shutdown.zip(self.options.drain_deadline) {
            let overdue = async {
                outdated().await;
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

fn first_expiry(tls: &TlsInfo) -> Timestamp {
    let (ours, theirs) = (tls.generation.not_after(), tls.trust.first_expiry);
    // A server that takes our expired certificate would take it on a new connection too.
    if ours < Timestamp::now() { theirs } else { ours.min(theirs) }
}

fn lifetime(max_age: Duration, expiry: Option<Timestamp>) -> Duration {
    let age = max_age - (max_age / 5).mul_f64(fastrand::f64());
    let Some(expiry) = expiry else { return age };
    age.min(match expiry.remaining() {
        Some(left) if left > EXPIRY_MARGIN * 2 => left - EXPIRY_MARGIN,
        // Inside the margin it runs on, or each call would dial anew.
        Some(left) => left,
        None => expiry.remaining_through(),
    })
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
