use std::fmt;
use std::sync::Arc;

use super::generation::Generation;
use super::status::Status;
use super::store::Store;
use crate::error::finding::LoadError;
use crate::refresh::requests::{Reload, Reloader};

/// An identity that stays current: it holds the latest good [`Generation`] of a certificate,
/// its key and the trust roots.
///
/// Clones share one identity. Reloading stops when the last clone, including those inside
/// clients, is dropped. Begin with [`Keyloader::builder`].
#[derive(Clone)]
pub struct Keyloader {
    store: Arc<Store>,
    reloader: Reloader,
}

impl Keyloader {
    pub(crate) fn new(store: Arc<Store>, reloader: Reloader) -> Self {
        Self { store, reloader }
    }

    /// The name that logs, errors and metrics give this identity.
    pub fn name(&self) -> &str {
        self.store.name()
    }

    /// The generation in use.
    pub fn current(&self) -> Arc<Generation> {
        self.store.current()
    }

    /// A snapshot of what is loaded, how reloads have gone and which connections are open.
    pub fn status(&self) -> Status {
        Status::new(&self.store)
    }

    /// Reloads now. Once this returns, no new request uses an older certificate.
    ///
    /// Dropping the future does not stop the reload.
    ///
    /// # Errors
    /// When the new content is not usable, or reading it hangs for 10 s. The last good generation
    /// stays in use. If only a revocation list is at fault, the other files have been taken.
    pub async fn reload(&self) -> Result<Reload, LoadError> {
        self.reloader.reload(self.store.record().subject()).await
    }

    /// Tells of each generation after the present one.
    pub fn subscribe(&self) -> Changes {
        Changes {
            store: self.store.clone(),
            seen: self.store.current_number(),
            _alive: self.reloader.clone(),
        }
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.store
    }
}

impl fmt::Debug for Keyloader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyloader")
            .field("name", &self.name())
            .field("current", &self.current())
            .finish()
    }
}

/// A subscription to a [`Keyloader`]. It keeps the keyloader running.
#[derive(Debug)]
pub struct Changes {
    store: Arc<Store>,
    seen: u64,
    _alive: Reloader,
}

impl Changes {
    /// Waits for a generation that this subscription has not seen. If several were published
    /// meanwhile, it returns the latest. Cancel safe.
    pub async fn changed(&mut self) -> Arc<Generation> {
        self.store.superseded(self.seen).await;
        let latest = self.store.current();
        self.seen = latest.number;
        latest
    }
}
