use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::watch;

use super::status::Traffic;
use super::{Generation, Status};
use crate::health::Ledger;
use crate::reload::Reloader;
use crate::text::printable;
use crate::{Finding, LoadError};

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
        &self.store.name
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
        self.reloader.reload(self.store.ledger.subject()).await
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

/// What a reload that worked has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reload {
    /// New content is in use.
    Changed,
    /// The content is the same as before.
    Unchanged,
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

/// Whether all of a source was usable, or an older part had to stand in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SourceHealth {
    Sound,
    Faulty,
}

/// The state that one writer publishes to and that handshakes read.
#[derive(Debug)]
pub(crate) struct Store {
    name: Arc<str>,
    current: ArcSwap<Generation>,
    published: watch::Sender<u64>,
    ledger: Ledger,
    pub(super) traffic: Arc<Traffic>,
}

impl Store {
    pub(crate) fn new(name: &str, first: Generation) -> Arc<Self> {
        first.trust().prepare(first.trust());
        let store = Self {
            name: printable(name).into(),
            published: watch::Sender::new(first.number),
            ledger: Ledger::new(Self::subject(name), Some(first.not_after())),
            current: ArcSwap::from_pointee(first),
            traffic: Arc::default(),
        };
        store.log(&store.current(), &[]);
        Arc::new(store)
    }

    /// How messages call the identity of this name.
    pub(crate) fn subject(name: &str) -> String {
        format!("identity \"{}\"", printable(name))
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn current(&self) -> Arc<Generation> {
        self.current.load_full()
    }

    pub(crate) fn current_number(&self) -> u64 {
        self.current.load().number
    }

    /// Waits until a generation later than `number` is in use.
    pub(crate) async fn superseded(&self, number: u64) {
        let _ = self.published.subscribe().wait_for(|published| *published > number).await;
    }

    /// Logs from now on when the identity in use nears its expiry, or passes it.
    pub(crate) fn log_expiries(self: &Arc<Self>) {
        let logging = super::expiry::log_expiries(Arc::downgrade(self), self.published.subscribe());
        crate::task::spawn_logged(logging);
    }

    /// Only the one task that owns this store's source may call this. With revocation lists it
    /// blocks.
    pub(crate) fn publish(&self, mut next: Generation, source: SourceHealth) -> Reload {
        let previous = self.current();
        if next.same_content(&previous) {
            if source == SourceHealth::Sound {
                self.ledger.unchanged();
            }
            return Reload::Unchanged;
        }
        next.trust().prepare(previous.trust());
        next.number = previous.number + 1;
        let next = Arc::new(next);
        self.current.store(next.clone());
        match source {
            SourceHealth::Sound => self.ledger.changed(Some(next.not_after())),
            SourceHealth::Faulty => self.ledger.changed_despite_fault(Some(next.not_after())),
        }
        self.log(&next, previous.notes());
        self.published.send_replace(next.number);
        Reload::Changed
    }

    fn log(&self, generation: &Generation, known_notes: &[Finding]) {
        let identity = &*self.name;
        if let Some(leaf) = generation.leaf() {
            let (serial, not_after) = (leaf.serial(), generation.not_after());
            tracing::info!(identity, generation = generation.number, serial, %not_after, "loaded a certificate");
        } else if generation.roots().next().is_some() {
            tracing::info!(
                identity,
                generation = generation.number,
                "loaded trust roots, and no client certificate"
            );
        }
        for note in generation.notes().iter().filter(|note| !known_notes.contains(note)) {
            tracing::warn!(identity, "{note}");
        }
    }
}
