//! An identity that the program supplies. Vault PKI and Consul Connect push through it too.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::credentials::Credentials;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::identity::keyloader::Keyloader;
use crate::identity::store::{SourceHealth, Store};
use crate::refresh::follow::Judgement;
use crate::refresh::requests::Reload;
use crate::util::sync::lock;
use crate::util::task::{blocking, spawn_logged};

impl Keyloader {
    /// An identity that the program replaces through the returned sender, with nothing on disk.
    /// It has the same checks, status and metrics as one from files. `name` is for logs and metrics.
    ///
    /// ```no_run
    /// # async fn run(chain: String, key: String, ca: String) -> Result<(), freshtls::LoadError> {
    /// # let (next_chain, next_key) = (chain.clone(), key.clone());
    /// use freshtls::{Credentials, Keyloader};
    ///
    /// let first = Credentials::new().certificate(chain, key).ca(ca);
    /// let (keys, sender) = Keyloader::pushed("web", first).await?;
    /// sender.set(Credentials::new().certificate(next_chain, next_key)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// When `first` is not usable, or has no CA.
    pub async fn pushed(
        name: &str,
        first: Credentials,
    ) -> Result<(Self, CredentialsSender), LoadError> {
        let owned_name = name.to_owned();
        let store = blocking(move || Store::open(&owned_name, first.first()?)).await;
        let store = store.map_err(|finding| LoadError::new(Store::subject(name), finding))?;
        store.log_expiries();
        let sender = CredentialsSender { store, turns: Arc::default() };
        Ok((Self::new(sender.store.clone(), None), sender))
    }
}

/// Replaces the credentials of a [`Keyloader::pushed`].
#[derive(Clone, Debug)]
pub struct CredentialsSender {
    store: Arc<Store>,
    turns: Arc<Turns>,
}

#[derive(Debug, Default)]
struct Turns {
    /// Held from reading the current generation until the next is published.
    publishing: Mutex<()>,
    /// How many pushes there have been.
    pushes: AtomicU64,
}

impl CredentialsSender {
    /// Checks `next` and puts it to use. Once this returns, no new request uses an older
    /// certificate. A push that is cancelled may still take effect.
    ///
    /// # Errors
    /// When `next` is not usable. The last good generation stays in use, and the fault shows in
    /// the status, the metrics and the log. A certificate that is not valid yet is also held, and
    /// used from the second that it is valid, unless you push again first.
    pub async fn set(&self, next: Credentials) -> Result<Reload, LoadError> {
        let (push, next) = (self.turns.pushes.fetch_add(1, Relaxed) + 1, Arc::new(next));
        let outcome = self.offer(next.clone()).await;
        if let Err(error) = &outcome {
            self.store.record().failed(error);
            if error.fault() == Fault::NotYetValid {
                spawn_logged(hold(Arc::downgrade(&self.store), self.turns.clone(), next, push));
            }
        }
        outcome
    }

    /// Shows in the status, the metrics and the log that the program could not get new
    /// credentials. The next push that works clears it. `cause` must hold no secret.
    pub fn report_failure(&self, cause: impl Display) {
        self.store.record().renewal_failed(&cause);
    }

    /// As [`set`](Self::set), for a source that records its own failures and tries again.
    pub(crate) async fn offer(&self, next: Arc<Credentials>) -> Result<Reload, LoadError> {
        let sender = self.clone();
        let outcome = blocking(move || sender.publish(&next, None)).await;
        outcome.map_err(|finding| LoadError::new(self.store.record().subject(), finding))
    }

    /// Publishes nothing if `only_after` is not the latest push. Blocks.
    fn publish(&self, next: &Credentials, only_after: Option<u64>) -> Result<Reload, Finding> {
        let _turn = lock(&self.turns.publishing);
        if only_after.is_some_and(|push| push != self.turns.pushes.load(Relaxed)) {
            return Ok(Reload::Unchanged);
        }
        let admitted = self.store.admit(next.after(&self.store.current())?, Judgement::Final)?;
        Ok(self.store.publish(admitted, SourceHealth::Sound))
    }
}

/// Offers `next` each second until it is valid, or `push` is no longer the latest.
async fn hold(store: Weak<Store>, turns: Arc<Turns>, next: Arc<Credentials>, push: u64) {
    loop {
        sleep(Duration::from_secs(1)).await;
        let Some(store) = store.upgrade() else { return };
        let (sender, next) = (CredentialsSender { store, turns: turns.clone() }, next.clone());
        let outcome = blocking(move || sender.publish(&next, Some(push))).await;
        if !outcome.is_err_and(|finding| finding.fault() == Fault::NotYetValid) {
            return;
        }
    }
}
