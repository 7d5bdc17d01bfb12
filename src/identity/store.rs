//! The one place where generations are admitted and published.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tokio::time::Instant;

use super::admission::{Merge, admit};
use super::chain::Chain;
use super::fall_back_keys::{FallBackKeys, ReplacedKey};
use super::generation::Generation;
use super::roots::Purpose;
use super::traffic::{OpenConnection, Traffic};
use super::update::Update;
use super::verdicts::KnownServers;
use crate::error::finding::{Finding, LoadError};
use crate::error::printable::printable;
use crate::refresh::follow::Faults;
use crate::refresh::health::{FailedAttempt, HealthRecord};
use crate::refresh::part::Part;
use crate::refresh::requests::Reload;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

/// The state that sources write to and that handshakes read.
#[derive(Debug)]
pub(crate) struct Store {
    name: Arc<str>,
    current: ArcSwap<Generation>,
    /// Held from reading the current generation until the next is published.
    /// It has the number of the attempt that each part in use came from.
    attempts: Mutex<BTreeMap<Part, u64>>,
    /// By [`Purpose`]: whether our certificate is presented on that side of a connection.
    uses: [AtomicBool; 2],
    pub(super) published: watch::Sender<u64>,
    record: HealthRecord,
    servers: KnownServers,
    earlier_keys: Mutex<FallBackKeys<Arc<Chain>>>,
    pub(super) traffic: Arc<Traffic>,
}

impl Store {
    /// Admits the first generation.
    pub(crate) fn open(name: &str, first: Generation) -> Result<Arc<Self>, Finding> {
        if let Some(fault) = first.date_faults(Timestamp::now()).into_iter().next() {
            return Err(fault);
        }
        let store = Self::fixed(name, first);
        store.log(&store.current(), &[]);
        Ok(store)
    }

    /// Holds a generation that never changes, and is judged by whoever uses it.
    pub(crate) fn fixed(name: &str, first: Generation) -> Arc<Self> {
        Arc::new(Self {
            name: printable(name).into(),
            published: watch::Sender::new(first.number),
            record: HealthRecord::new(Self::subject(name), Some(first.not_after())),
            current: ArcSwap::from_pointee(first),
            attempts: Mutex::default(),
            uses: Default::default(),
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
        self.record.log_stop();
        self.current.load_full()
    }

    pub(crate) fn current_number(&self) -> u64 {
        self.current.load().number
    }

    /// Waits until a generation later than `number` is in use.
    pub(crate) async fn superseded(&self, number: u64) {
        let _ = self.published.subscribe().wait_for(|published| *published > number).await;
    }

    /// Ends when this store is gone.
    pub(crate) fn dropped(&self) -> impl Future<Output = ()> + use<> {
        let mut published = self.published.subscribe();
        async move { while published.changed().await.is_ok() {} }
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

    /// From now on, a renewal must be fit for `purpose` too.
    pub(crate) fn note_use(&self, purpose: Purpose) {
        self.uses[purpose as usize].store(true, Relaxed);
    }

    /// Counts a connection that uses `generation`.
    pub(crate) fn open_connection(&self, generation: &Generation) -> OpenConnection {
        OpenConnection::new(&self.traffic, generation)
    }

    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(crate) fn call_counter(&self, server: String) -> Arc<super::traffic::CallCounter> {
        self.traffic.counter_for(server)
    }

    /// Merges, admits and publishes. Each part has one source, which numbers its attempts as they
    /// begin, so that a slow one cannot undo a later one. It may block.
    pub(crate) fn apply(
        &self,
        mut update: Update,
        attempt: u64,
        merge: Merge,
    ) -> Result<Reload, Faults> {
        let mut attempts = lock(&self.attempts);
        let previous = self.current();
        let now = Timestamp::now();
        for (&part, &in_use) in &*attempts {
            if in_use > attempt {
                update.remove(part);
            }
        }
        let mut uses = vec![Purpose::Clients, Purpose::Servers];
        uses.retain(|purpose| self.uses[*purpose as usize].load(Relaxed));
        let update = admit(update, &previous, &uses, merge, now);
        attempts.extend(update.parts().into_iter().map(|part| (part, attempt)));
        let next = self.swap(previous.with(&update, now), &previous);
        // Before the announcement, so that a subscriber finds the status up to date.
        if merge != Merge::Provisional || update.faults.is_empty() {
            self.record_health(&update, attempt);
        }
        if let Some(next) = &next {
            self.log(next, previous.notes());
            self.published.send_replace(next.number);
        }
        let mut faults = update.faults.into_values();
        match (faults.next(), next) {
            (Some(first), _) => Err(Faults { first, others: faults.collect() }),
            (None, Some(_)) => Ok(Reload::Changed),
            (None, None) => Ok(Reload::Unchanged),
        }
    }

    /// Puts `next` to use, unless its content is the same.
    fn swap(&self, mut next: Generation, previous: &Generation) -> Option<Arc<Generation>> {
        if next.same_content(previous) {
            return None;
        }
        next.number = previous.number + 1;
        if next.chain == previous.chain {
            next.chain_number = previous.chain_number;
        } else {
            next.chain_number = next.number;
            self.keep_for_fall_back(previous);
        }
        let next = Arc::new(next);
        self.current.store(next.clone());
        self.record.count_change(Some(next.not_after()));
        Some(next)
    }

    fn record_health(&self, update: &Update, attempt: u64) {
        let mut good = update.parts();
        good.retain(|part| !update.faults.contains_key(part));
        let mut failures = Vec::new();
        for (&part, fault) in &update.faults {
            let error = LoadError::new(self.record.subject(), fault.clone());
            failures.push(FailedAttempt::from(&error).of(part));
        }
        self.record.record_attempt(attempt, &good, failures);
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

    fn log(&self, generation: &Generation, known_notes: &[Finding]) {
        let identity = &*self.name;
        if let Some(leaf) = generation.leaf() {
            let serial = leaf.serial();
            let not_after = generation.not_after();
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
