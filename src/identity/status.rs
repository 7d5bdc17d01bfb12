use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Generation, Store};
use crate::{Health, Timestamp};

/// A snapshot of one identity: everything that the metrics export, as plain values.
#[derive(Clone, Debug)]
pub struct Status {
    name: Arc<str>,
    generation: Arc<Generation>,
    health: Health,
    current_connections: u64,
    draining_connections: u64,
    handshakes: [u64; HandshakeResult::ALL.len()],
}

impl Status {
    pub(super) fn new(store: &Store) -> Self {
        let generation = store.current();
        let current_connections = generation.connections.load(Relaxed);
        Self {
            name: store.name().clone(),
            health: store.ledger().health(),
            current_connections,
            draining_connections: store
                .traffic
                .connections
                .load(Relaxed)
                .saturating_sub(current_connections),
            handshakes: store.traffic.handshakes.each_ref().map(|count| count.load(Relaxed)),
            generation,
        }
    }

    /// The keyloader's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The generation in use.
    pub fn generation(&self) -> &Arc<Generation> {
        &self.generation
    }

    /// How reloads have gone.
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Seconds until the identity stops working. Negative afterwards.
    pub fn expires_in_seconds(&self) -> i64 {
        self.generation.not_after().unix() - Timestamp::now().unix()
    }

    /// Open connections that were made with the generation in use.
    pub fn current_connections(&self) -> u64 {
        self.current_connections
    }

    /// Open connections that were made with an older generation.
    pub fn draining_connections(&self) -> u64 {
        self.draining_connections
    }

    /// How many handshakes ended with `result`.
    pub fn handshakes(&self, result: HandshakeResult) -> u64 {
        self.handshakes[result as usize]
    }
}

/// How a TLS handshake ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HandshakeResult {
    /// Both sides accepted. Under TLS 1.3 a client learns this only from the first reply.
    Ok,
    /// The peer refused our certificate.
    Refused,
    /// We refused the peer's certificate.
    Untrusted,
    /// Anything else, such as a timeout or a reset.
    Failed,
}

impl HandshakeResult {
    pub(crate) const ALL: [Self; 4] = [Self::Ok, Self::Refused, Self::Untrusted, Self::Failed];

    /// The value of the metrics' `result` label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Refused => "refused",
            Self::Untrusted => "untrusted",
            Self::Failed => "failed",
        }
    }
}

/// Counts of one identity's connections, across its generations.
#[derive(Debug, Default)]
pub(super) struct Traffic {
    connections: AtomicU64,
    handshakes: [AtomicU64; HandshakeResult::ALL.len()],
}

/// Counts one connection as open while it lives, and its handshake exactly once.
#[derive(Debug)]
pub(crate) struct OpenConnection {
    traffic: Arc<Traffic>,
    of_generation: Arc<AtomicU64>,
    /// What to count on drop if nothing more is learned. `None` once counted.
    presumed: Option<HandshakeResult>,
}

impl OpenConnection {
    pub(crate) fn new(store: &Store, generation: &Generation) -> Self {
        store.traffic.connections.fetch_add(1, Relaxed);
        generation.connections.fetch_add(1, Relaxed);
        Self {
            traffic: store.traffic.clone(),
            of_generation: generation.connections.clone(),
            presumed: Some(HandshakeResult::Failed),
        }
    }

    pub(crate) fn presume_ok(&mut self) {
        self.presumed = self.presumed.and(Some(HandshakeResult::Ok));
    }

    pub(crate) fn is_counted(&self) -> bool {
        self.presumed.is_none()
    }

    pub(crate) fn count(&mut self, result: HandshakeResult) {
        if self.presumed.take().is_some() {
            self.traffic.handshakes[result as usize].fetch_add(1, Relaxed);
        }
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        if let Some(result) = self.presumed {
            self.count(result);
        }
        self.traffic.connections.fetch_sub(1, Relaxed);
        self.of_generation.fetch_sub(1, Relaxed);
    }
}
