//! The one record of how a credential that replaces itself is doing.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::part::Part;
use super::requests::task_stopped;
use crate::error::call::{Error, FaultKind};
use crate::error::finding::LoadError;
use crate::error::printable::printable;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

/// How something that reloads or renews itself is doing.
#[derive(Clone, Debug, Default)]
pub struct Health {
    changes: u64,
    failures: u64,
    /// Oldest first, and one for each part at most.
    faults: Vec<FailedAttempt>,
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

    /// Why the latest attempt failed, or `None` if it worked. An identity has an error for as long
    /// as any of its parts has one.
    pub fn last_error(&self) -> Option<&str> {
        self.faults.last().map(|fault| &*fault.text)
    }

    /// Why the latest attempt at this part of an identity failed, or `None` if it worked.
    pub fn last_error_of(&self, part: Part) -> Option<&str> {
        self.faults.iter().find(|fault| fault.part == Some(part)).map(|fault| &*fault.text)
    }

    /// When what is in use stops working, if that is known.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.expires_at
    }

    fn remove_fault(&mut self, part: Option<Part>) -> Option<FailedAttempt> {
        let index = self.faults.iter().position(|fault| fault.part == part)?;
        Some(self.faults.remove(index))
    }

    /// Returns whether it is worth a line in the log.
    fn set_fault(&mut self, failure: &FailedAttempt) -> bool {
        let earlier = self.remove_fault(failure.part);
        self.faults.push(failure.clone());
        earlier.is_none_or(|earlier| earlier.kind != failure.kind)
    }
}

/// One failed attempt.
#[derive(Clone, Debug)]
pub(crate) struct FailedAttempt {
    /// With `None`, any attempt that works clears it.
    part: Option<Part>,
    kind: FaultKind,
    text: String,
}

impl FailedAttempt {
    /// `attempt` completes "cannot ...".
    #[cfg(any(feature = "consul", feature = "vault"))]
    pub(crate) fn new(attempt: impl Display, error: &Error) -> Self {
        Self { part: None, kind: error.fault_kind(), text: format!("cannot {attempt}: {error}") }
    }

    /// Of a renewal that the program does itself.
    pub(crate) fn reported(subject: &str, cause: impl Display) -> Self {
        let text = format!("cannot renew {subject}: {}", printable(cause));
        Self { part: None, kind: FaultKind::REPORTED, text }
    }

    pub(crate) fn of(self, part: Part) -> Self {
        Self { part: Some(part), ..self }
    }
}

impl From<&LoadError> for FailedAttempt {
    fn from(error: &LoadError) -> Self {
        let kind = Error::from(error.clone()).fault_kind();
        Self { part: None, kind, text: error.to_string() }
    }
}

/// Keeps a [`Health`], and logs each kind of failure and each recovery once.
#[derive(Debug)]
pub(crate) struct HealthRecord {
    /// Such as `identity "consul"`.
    subject: String,
    state: Mutex<State>,
    has_unlogged_stop: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    health: Health,
    /// The number of the latest attempt that has named each part.
    attempts: BTreeMap<Part, u64>,
}

impl HealthRecord {
    pub(crate) fn new(subject: String, expires_at: Option<Timestamp>) -> Self {
        let health = Health { expires_at, ..Health::default() };
        let state = Mutex::new(State { health, ..State::default() });
        Self { subject, state, has_unlogged_stop: AtomicBool::new(false) }
    }

    pub(crate) fn subject(&self) -> &str {
        &self.subject
    }

    pub(crate) fn health(&self) -> Health {
        self.log_stop();
        lock(&self.state).health.clone()
    }

    /// Nothing renews it any more. The log hears of that only if it is still used, since every
    /// program's runtime ends at its exit.
    pub(crate) fn stopped(&self) {
        let health = &mut lock(&self.state).health;
        health.set_fault(&FailedAttempt::from(&task_stopped(&self.subject)));
        health.failures += 1;
        self.has_unlogged_stop.store(true, Relaxed);
    }

    pub(crate) fn log_stop(&self) {
        if self.has_unlogged_stop.load(Relaxed) && self.has_unlogged_stop.swap(false, Relaxed) {
            tracing::error!("{}", task_stopped(&self.subject));
        }
    }

    pub(crate) fn changed(&self, expires_at: Option<Timestamp>) {
        self.count_change(expires_at);
        self.unchanged();
    }

    pub(crate) fn unchanged(&self) {
        self.record_attempt(0, &[], Vec::new());
    }

    pub(crate) fn failed(&self, failure: impl Into<FailedAttempt>) {
        self.record_attempt(0, &[], vec![failure.into()]);
    }

    pub(crate) fn count_change(&self, expires_at: Option<Timestamp>) {
        let health = &mut lock(&self.state).health;
        health.changes += 1;
        health.expires_at = expires_at;
    }

    /// Attempts are numbered as they begin. One that ends late says nothing of a part that a later one
    /// has named, and one that is judged again is not counted again.
    pub(crate) fn record_attempt(&self, number: u64, good: &[Part], failures: Vec<FailedAttempt>) {
        let mut state = lock(&self.state);
        let was_failing = !state.health.faults.is_empty();
        if failures.is_empty() {
            state.health.remove_fault(None);
        }
        for &part in good {
            if state.note_attempt(part, number).is_le() {
                state.health.remove_fault(Some(part));
            }
        }
        let mut is_new_failure = false;
        let mut news = Vec::new();
        // Backwards, so that `last_error` has the first.
        for failure in failures.into_iter().rev() {
            let order = failure.part.map(|part| state.note_attempt(part, number));
            is_new_failure |= order.is_none_or(|order| order.is_lt());
            if order.is_none_or(|order| order.is_le()) && state.health.set_fault(&failure) {
                news.push(failure);
            }
        }
        state.health.failures += u64::from(is_new_failure);
        let has_recovered = was_failing && state.health.faults.is_empty();
        // A subscriber may block, or ask for the status.
        drop(state);
        for FailedAttempt { part, text, .. } in news.iter().rev() {
            match part {
                Some(Part::Certificate) => {
                    tracing::error!("{text} (the last good certificate stays in use)");
                }
                Some(Part::Ca) => tracing::error!("{text} (the last good CAs stay in use)"),
                Some(Part::Crls) => tracing::error!("{text} (the last good lists stay in force)"),
                None => tracing::error!("{text} (the last good {} stays in use)", self.subject),
            }
        }
        if has_recovered {
            tracing::info!("{} has recovered", self.subject);
        }
    }
}

impl State {
    /// Returns how the latest attempt so far compares with this one.
    fn note_attempt(&mut self, part: Part, number: u64) -> std::cmp::Ordering {
        let latest = self.attempts.entry(part).or_default();
        let order = (*latest).cmp(&number);
        *latest = number.max(*latest);
        order
    }
}
