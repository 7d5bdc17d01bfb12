use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::generation::Generation;
use super::store::Store;
use super::traffic::{CallCount, HandshakeResult};
use super::verdicts::ServerRefusal;
use crate::refresh::health::Health;
use crate::util::time::Timestamp;

/// A snapshot of one identity: everything that the metrics export, as plain values.
#[derive(Clone, Debug)]
pub struct Status {
    name: Arc<str>,
    generation: Arc<Generation>,
    health: Health,
    refusals: Vec<ServerRefusal>,
    current_connections: u64,
    draining_connections: u64,
    handshakes: [u64; HandshakeResult::ALL.len()],
    calls: Vec<CallCount>,
}

impl Status {
    pub(super) fn new(store: &Store) -> Self {
        let generation = store.current();
        let current_connections = generation.connections.load(Relaxed);
        Self {
            name: store.name().clone(),
            health: store.record().health(),
            refusals: store.servers().refusals(&generation),
            current_connections,
            draining_connections: store
                .traffic
                .connections
                .load(Relaxed)
                .saturating_sub(current_connections),
            handshakes: store.traffic.handshakes.each_ref().map(|count| count.load(Relaxed)),
            calls: store.traffic.calls(),
            generation,
        }
    }

    /// The keyloader's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The current generation.
    pub fn generation(&self) -> &Arc<Generation> {
        &self.generation
    }

    /// How reloads have gone.
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// The servers that refuse the current certificate, as far as this crate's clients have met them.
    pub fn refusals(&self) -> &[ServerRefusal] {
        &self.refusals
    }

    /// The current generation, and then the fall-back of each server that has one.
    pub fn in_use(&self) -> impl Iterator<Item = &Arc<Generation>> {
        [&self.generation]
            .into_iter()
            .chain(self.refusals.iter().filter_map(ServerRefusal::fall_back))
    }

    /// Of those, the one that stops working first.
    pub(crate) fn first_to_expire(&self) -> &Generation {
        self.in_use().min_by_key(|generation| generation.not_after()).unwrap_or(&self.generation)
    }

    /// Seconds until the identity, or a fall-back that is in use, stops working. Negative afterwards.
    pub fn expires_in_seconds(&self) -> i64 {
        self.first_to_expire().not_after().unix() - Timestamp::now().unix()
    }

    /// Open connections that were made with the generation in use.
    pub fn current_connections(&self) -> u64 {
        self.current_connections
    }

    /// Open connections that were made with an older generation.
    pub fn draining_connections(&self) -> u64 {
        self.draining_connections
    }

    /// The calls of this identity's clients, by server and outcome.
    pub fn calls(&self) -> &[CallCount] {
        &self.calls
    }

    /// How many handshakes ended with `result`.
    pub fn handshakes(&self, result: HandshakeResult) -> u64 {
        self.handshakes[result as usize]
    }
}
