//! Logs when the identity in use nears its expiry, and when it passes it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;

use super::generation::Generation;
use super::store::Store;
use crate::util::task::spawn_logged;
use crate::util::time::Timestamp;

impl Store {
    /// Logs from now on when the identity in use nears its expiry, or passes it.
    pub(crate) fn log_expiries(self: &Arc<Self>) {
        spawn_logged(log_expiries(Arc::downgrade(self), self.published.subscribe()));
    }
}

/// Runs for as long as the store exists.
async fn log_expiries(store: Weak<Store>, mut published: watch::Receiver<u64>) {
    while let Some((name, generation)) = current(&store) {
        let log_then_rest = async {
            log_expiry(&name, &generation).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            changed = published.changed() => if changed.is_err() { return },
            () = log_then_rest => {}
        }
    }
}

fn current(store: &Weak<Store>) -> Option<(Arc<str>, Arc<Generation>)> {
    store.upgrade().map(|store| (store.name().clone(), store.current()))
}

async fn log_expiry(identity: &str, generation: &Generation) -> Option<()> {
    let in_use = generation.leaf().into_iter().chain(generation.path()).chain(generation.ca());
    let first = in_use.min_by_key(|certificate| certificate.not_after())?;
    let subject = first.shown_subject();
    let serial = first.serial();
    let end = first.not_after();
    until(first.validity().late_from()).await;
    if end.remaining().is_some() {
        tracing::warn!(
            identity,
            "the certificate in use ({subject}, serial {serial}) expires {}, at {end}, and no \
             newer one has been loaded. Fix: find out why its renewal is late",
            end.relative_to(Timestamp::now())
        );
    }
    until(end).await;
    tracing::error!(
        identity,
        "the certificate in use ({subject}, serial {serial}) expired at {end}, so new connections \
         fail. Fix: renew it, and find out why its writer has stopped"
    );
    Some(())
}

/// In steps, since the wall clock can jump and the machine can sleep.
async fn until(time: Timestamp) {
    while let Some(left) = time.remaining().filter(|left| !left.is_zero()) {
        tokio::time::sleep(left.min(Duration::from_secs(60))).await;
    }
}
