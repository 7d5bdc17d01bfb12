//! The one place where generations are admitted and published.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tokio::time::Instant;

use super::admission::{Admitted, admit, check_dates};
use super::chain::Chain;
use super::fall_back_keys::{FallBackKeys, ReplacedKey};
use super::generation::Generation;
use super::traffic::{OpenConnection, Traffic};
use super::trust::Trust;
use super::verdicts::KnownServers;
use crate::error::finding::Finding;
use crate::error::printable::printable;
use crate::refresh::follow::Judgement;
use crate::refresh::health::HealthRecord;
use crate::refresh::requests::Reload;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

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
    replaced_trust: Mutex<Weak<Trust>>,
    pub(super) published: watch::Sender<u64>,
    record: HealthRecord,
    servers: KnownServers,
    earlier_keys: Mutex<FallBackKeys<Arc<Chain>>>,
    pub(super) traffic: Arc<Traffic>,
}

impl Store {
    /// Admits the first generation. With revocation lists it blocks.
    pub(crate) fn open(name: &str, first: Generation) -> Result<Arc<Self>, Finding> {
        check_dates(&first, Timestamp::now())?;
        let store = Self::fixed(name, first);
        store.log(&store.current(), &[]);
        Ok(store)
    }

    /// Holds a generation that never changes, and is judged by whoever uses it.
    pub(crate) fn fixed(name: &str, first: Generation) -> Arc<Self> {
        first.trust().prepare(first.trust());
        Arc::new(Self {
            name: printable(name).into(),
            published: watch::Sender::new(first.number),
            record: HealthRecord::new(Self::subject(name), Some(first.not_after())),
            current: ArcSwap::from_pointee(first),
            replaced_trust: Mutex::default(),
            servers: KnownServers::default(),
            earlier_keys: Mutex::default(),
            traffic: Arc::default(),
        })
    }

    /// How messages call the identity of this name.
    pub(crate) fn subject(name: &str) -> String {
        format!("identity \"{}\"", printable(name))
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub(crate) fn record(&self) -> &HealthRecord {
        &self.record
    }

    pub(crate) fn servers(&self) -> &KnownServers {
        &self.servers
    }

    pub(crate) fn earlier_keys(&self) -> MutexGuard<'_, FallBackKeys<Arc<Chain>>> {
        lock(&self.earlier_keys)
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

    /// Waits until `generation` may start no more calls: it is superseded, or it is a fall-back
    /// that has ended.
    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(crate) async fn retired(&self, generation: &Generation) {
        let superseded = self.superseded(generation.number);
        let Some(term) = &generation.term else { return superseded.await };
        let _ =
            tokio::time::timeout_at(term.end, term.withdrawn.run_until_cancelled(superseded)).await;
    }

    /// Counts a connection that uses `generation`.
    pub(crate) fn open_connection(&self, generation: &Generation) -> OpenConnection {
        OpenConnection::new(&self.traffic, generation)
    }

    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(crate) fn call_counter(&self, server: String) -> Arc<super::traffic::CallCounter> {
        self.traffic.counter_for(server)
    }

    /// Judges a source's candidate against what is in use.
    pub(crate) fn admit(
        &self,
        next: Generation,
        judgement: Judgement,
    ) -> Result<Admitted, Finding> {
        admit(next, &self.current(), judgement)
    }

    /// A source makes one call at a time. With revocation lists it blocks.
    pub(crate) fn publish(&self, next: Admitted, source: SourceHealth) -> Reload {
        let mut next = next.into_generation();
        let previous = self.current();
        if next.same_content(&previous) {
            if source == SourceHealth::Sound {
                self.record.unchanged();
            }
            return Reload::Unchanged;
        }
        next.trust().prepare(previous.trust());
        next.number = previous.number + 1;
        if next.chain == previous.chain {
            next.chain_number = previous.chain_number;
        } else {
            next.chain_number = next.number;
            self.keep_for_fall_back(&previous);
        }
        let next = Arc::new(next);
        self.current.store(next.clone());
        match source {
            SourceHealth::Sound => self.record.changed(Some(next.not_after())),
            SourceHealth::Faulty => self.record.changed_despite_fault(Some(next.not_after())),
        }
        self.log(&next, previous.notes());
        self.published.send_replace(next.number);
        if !Arc::ptr_eq(&next.trust, &previous.trust) {
            self.retire_trust(&previous.trust);
        }
        Reload::Changed
    }

    fn keep_for_fall_back(&self, replaced: &Generation) {
        let Some(key) = replaced.chain.clone() else { return };
        let proven = self.servers.proven_chains();
        let time_left = key.leaf.not_after().remaining().unwrap_or_default();
        let mut keys = self.earlier_keys();
        keys.previous_serial = Some(key.leaf.serial().into());
        keys.add(
            ReplacedKey { key, chain: replaced.chain_number, at: Instant::now(), time_left },
            &proven,
        );
    }

    /// A long connection keeps its generation, but only handshakes need the verifiers. Some may still
    /// be under way with the trust that has just been replaced, so it is the one before that loses them.
    fn retire_trust(&self, replaced: &Arc<Trust>) {
        let earlier = std::mem::replace(&mut *lock(&self.replaced_trust), Arc::downgrade(replaced));
        if let Some(earlier) = earlier.upgrade() {
            earlier.release_verifiers();
        }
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
