//! The replaced certificates and keys that a client may fall back to. It reads no clock.

#![cfg_attr(
    not(any(feature = "http", feature = "nomad")),
    expect(dead_code, reason = "only clients fall back")
)]

use std::fmt;
use std::time::Duration;

use tokio::time::Instant;

pub(crate) struct FallBackKeys<K> {
    /// Newest first.
    replaced: Vec<ReplacedKey<K>>,
    /// The longest fall-back that a client has asked for. While it is zero, no old key is kept.
    keep_for: Duration,
    /// For the log, which names it even if no key is kept.
    pub(crate) previous_serial: Option<String>,
}

pub(crate) struct ReplacedKey<K> {
    pub(crate) key: K,
    pub(crate) chain: u64,
    pub(crate) at: Instant,
    /// How long its certificate was still valid then.
    pub(crate) time_left: Duration,
}

impl<K> FallBackKeys<K> {
    pub(crate) fn keep_for(&mut self, limit: Duration) {
        self.keep_for = self.keep_for.max(limit);
    }

    /// However many renewals a server refuses, its `proven` chain stays.
    pub(crate) fn add(&mut self, newest: ReplacedKey<K>, proven: &[u64]) {
        let now = newest.at;
        self.replaced.insert(0, newest);
        let mut newer = 0;
        self.replaced.retain(|key| {
            newer += 1;
            now - key.at < self.keep_for && (newer <= MAX_UNPROVEN || proven.contains(&key.chain))
        });
    }

    /// The chains before `current`, newest first, and when a fall-back of `limit` to each would end.
    pub(crate) fn ends(&self, current: u64, limit: Duration) -> Vec<(u64, Instant)> {
        let earlier = self.replaced.iter().filter(|key| key.chain < current);
        let span = |key: &ReplacedKey<K>| limit.min(key.time_left).min(LONGEST);
        earlier.map(|key| (key.chain, key.at + span(key))).collect()
    }

    pub(crate) fn key(&self, chain: u64) -> Option<&K> {
        self.replaced.iter().find(|key| key.chain == chain).map(|key| &key.key)
    }
}

impl<K> Default for FallBackKeys<K> {
    fn default() -> Self {
        Self { replaced: Vec::new(), keep_for: Duration::ZERO, previous_serial: None }
    }
}

impl<K> fmt::Debug for FallBackKeys<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.replaced.iter().map(|key| key.chain)).finish()
    }
}

/// Kept for servers that were not called while they were current.
const MAX_UNPROVEN: usize = 3;
/// Ten years, which no clock overflows on.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);
