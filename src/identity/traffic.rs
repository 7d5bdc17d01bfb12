//! Counts an identity's connections, handshakes and calls.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::generation::Generation;
use crate::error::kind::ErrorKind;
use crate::util::sync::lock;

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
    pub(super) connections: AtomicU64,
    pub(super) handshakes: [AtomicU64; HandshakeResult::ALL.len()],
    calls: Mutex<BTreeMap<String, Arc<CallCounter>>>,
}

impl Traffic {
    /// Servers that no client has any longer are forgotten once there are many.
    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(super) fn counter_for(&self, server: String) -> Arc<CallCounter> {
        let mut calls = lock(&self.calls);
        if calls.len() >= 256 {
            calls.retain(|_, counter| Arc::strong_count(counter) > 1);
        }
        calls.entry(server).or_default().clone()
    }

    pub(super) fn calls(&self) -> Vec<CallCount> {
        let mut all = Vec::new();
        for (server, counter) in lock(&self.calls).iter() {
            all.push(CallCount {
                server: server.clone(),
                failure: None,
                count: counter.answered.load(Relaxed),
            });
            for (kind, count) in lock(&counter.failed).iter() {
                all.push(CallCount { server: server.clone(), failure: Some(*kind), count: *count });
            }
        }
        all
    }
}

/// How many calls to one server had one outcome. Each retry counts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallCount {
    /// The server's address.
    pub server: String,
    /// `None` for the calls that worked.
    pub failure: Option<ErrorKind>,
    /// How many.
    pub count: u64,
}

#[derive(Debug, Default)]
pub(crate) struct CallCounter {
    answered: AtomicU64,
    failed: Mutex<HashMap<ErrorKind, u64>>,
}

#[cfg(any(feature = "http", feature = "nomad"))]
impl CallCounter {
    pub(crate) fn count(&self, failure: Option<ErrorKind>) {
        match failure {
            None => drop(self.answered.fetch_add(1, Relaxed)),
            Some(kind) => *lock(&self.failed).entry(kind).or_default() += 1,
        }
    }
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
    pub(super) fn new(traffic: &Arc<Traffic>, generation: &Generation) -> Self {
        traffic.connections.fetch_add(1, Relaxed);
        generation.connections.fetch_add(1, Relaxed);
        Self {
            traffic: traffic.clone(),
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
