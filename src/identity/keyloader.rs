use std::fmt;
use std::sync::Arc;

use super::generation::Generation;
use super::provider::default_provider;
use super::status::Status;
use super::store::Store;
use crate::error::finding::LoadError;
use crate::refresh::requests::{Reload, Reloader};

/// An identity that stays current: it holds the latest good [`Generation`] of a certificate,
/// its key and the trust roots.
///
/// Clones share one identity. Reloading stops when the last clone, including those inside
/// clients, is dropped. Begin with [`Keyloader::builder`] for files, or with
/// [`Keyloader::pushed`] for anything else.
#[derive(Clone)]
pub struct Keyloader {
    store: Arc<Store>,
    /// They ask each source to look again, and keep it running. A pushed source has none.
    reloaders: Vec<Reloader>,
}

impl Keyloader {
    /// An identity with no certificate and no CA, for clients of `http://` and `unix://`
    /// addresses. A client refuses to pair it with a TLS address.
    ///
    /// ```
    /// # #[cfg(feature = "consul")] {
    /// let consul = freshtls::Consul::builder(&freshtls::Keyloader::without_tls(), "http://127.0.0.1:8500");
    /// assert!(consul.build().is_ok());
    /// # }
    /// ```
    pub fn without_tls() -> Self {
        Self::empty("default")
    }

    pub(crate) fn empty(name: &str) -> Self {
        Self::fixed(name, Generation::empty(default_provider()))
    }

    /// An identity that is never reloaded.
    pub(crate) fn fixed(name: &str, generation: Generation) -> Self {
        Self::new(Store::fixed(name, generation))
    }

    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self { store, reloaders: Vec::new() }
    }

    /// A reload asks this source before those that were added earlier.
    pub(crate) fn with_source(mut self, reloader: Reloader) -> Self {
        self.reloaders.insert(0, reloader);
        self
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

    /// Reloads now. Once this returns, no new request uses an older certificate. It says
    /// `Unchanged` if the watcher has taken the files first.
    ///
    /// Dropping the future does not stop the reload. A [pushed](Self::pushed) identity has nothing
    /// to look at, and stays unchanged.
    ///
    /// # Errors
    /// When a [part](crate::Part) is not usable, or reading it hangs for 10 s. Its last good value
    /// stays in use, and the other parts have been taken.
    pub async fn reload(&self) -> Result<Reload, LoadError> {
        let mut outcome = Ok(Reload::Unchanged);
        for reloader in &self.reloaders {
            match (&outcome, reloader.reload(self.store.record().subject()).await) {
                (Err(_), _) | (Ok(_), Ok(Reload::Unchanged)) => {}
                (Ok(_), news) => outcome = news,
            }
        }
        outcome
    }

    /// Tells of each generation after the present one.
    pub fn subscribe(&self) -> Changes {
        Changes {
            store: self.store.clone(),
            seen: self.store.current_number(),
            _alive: self.reloaders.clone(),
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
    _alive: Vec<Reloader>,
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
