//! The one record of how a credential that replaces itself is doing.

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard};

use crate::error::printable::printable;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

/// How something that reloads or renews itself is doing.
#[derive(Clone, Debug, Default)]
pub struct Health {
    changes: u64,
    failures: u64,
    last_error: Option<String>,
    expires_at: Option<Timestamp>,
}

impl Health {
    /// How often it was replaced or renewed. The first load does not count.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// How often that failed. A fault that passes while files are being written does not count.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// Why the latest attempt failed, or `None` if it worked.
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }

    /// When what is in use stops working, if that is known.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.expires_at
    }
}

/// Keeps a [`Health`], and logs each lasting failure and each recovery once.
#[derive(Debug)]
pub(crate) struct HealthRecord {
    /// Such as `identity "consul"`.
    subject: String,
    health: Mutex<Health>,
}

impl HealthRecord {
    pub(crate) fn new(subject: String, expires_at: Option<Timestamp>) -> Self {
        Self { subject, health: Mutex::new(Health { expires_at, ..Health::default() }) }
    }

    pub(crate) fn subject(&self) -> &str {
        &self.subject
    }

    pub(crate) fn health(&self) -> Health {
        lock(&self.health).clone()
    }

    pub(crate) fn changed(&self, expires_at: Option<Timestamp>) {
        let mut health = lock(&self.health);
        health.changes += 1;
        health.expires_at = expires_at;
        self.recover(health);
    }

    /// Counts a change, and leaves the latest failure standing.
    pub(crate) fn changed_despite_fault(&self, expires_at: Option<Timestamp>) {
        let mut health = lock(&self.health);
        health.changes += 1;
        health.expires_at = expires_at;
    }

    pub(crate) fn unchanged(&self) {
        self.recover(lock(&self.health));
    }

    pub(crate) fn failed(&self, error: &dyn Display) {
        let message = error.to_string();
        let mut health = lock(&self.health);
        health.failures += 1;
        let previous = health.last_error.replace(message.clone());
        // A subscriber may block, or ask for the status.
        drop(health);
        if previous.as_ref() != Some(&message) {
            tracing::error!("{message} (the last good {} stays in use)", self.subject);
        }
    }

    pub(crate) fn renewal_failed(&self, cause: &dyn Display) {
        self.failed(&format_args!("cannot renew {}: {}", self.subject, printable(cause)));
    }

    fn recover(&self, mut health: MutexGuard<'_, Health>) {
        let was_failing = health.last_error.take().is_some();
        drop(health);
        if was_failing {
            tracing::info!("{} has recovered", self.subject);
        }
    }
}
