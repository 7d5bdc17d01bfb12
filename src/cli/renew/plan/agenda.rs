//! The work of one call of the planner: its inputs, and the actions that its parts ask for.
//!
//! New work comes first, in the order in which it is asked for. Repeats come after it, and the one
//! that has waited longest goes next, so a step that fails slowly starves no other.

use std::time::Duration;

use super::action::{Action, Need, Problem, Task};
use super::facts::{Observed, Spec};
use super::memory::Memory;
use super::time::Time;
use crate::util::digest::Digest;

pub(super) struct Agenda<'a> {
    pub(super) spec: &'a Spec,
    pub(super) seen: &'a Observed,
    pub(super) memory: Memory,
    pub(super) now: Time,
    /// How often the listeners are looked at: ten times in a lifetime, within limits.
    pub(super) interval: Duration,
    /// How often Vault is. A whole fleet asks it, so this grows with the lifetime.
    pub(super) vault_interval: Duration,
    pub(super) new_work: Vec<Action>,
    pub(super) problems: Vec<Problem>,
    pub(super) kept_roots: Vec<(Digest, Need)>,
    /// A signal or its verdict is still to come.
    pub(super) is_delivering: bool,
    /// A signal is wanted for files that are not new.
    pub(super) wants_another_signal: bool,
    next_repeat: Option<(Time, Action)>,
    wake: Time,
}

impl<'a> Agenda<'a> {
    pub(super) fn new(spec: &'a Spec, seen: &'a Observed, memory: &Memory, now: Time) -> Self {
        let lifetime = seen.current.leaf.as_ref().map_or(i64::MAX, |it| it.ends.0 - it.issued_at.0);
        let interval = Duration::from_millis((lifetime / 10).clamp(1_000, 60_000) as u64);
        let long = seen.current.leaf.as_ref().map_or(Duration::ZERO, |leaf| leaf.lifetime() / 240);
        let vault_interval = long.clamp(interval, LONGEST_VAULT_INTERVAL);
        let mut memory = memory.clone();
        memory.advance_to(now, interval * ISSUANCE_BURST);
        let revoked = &mut memory.stored.revoked;
        revoked.extend(seen.poll.iter().flat_map(|poll| &poll.revoked));
        revoked.sort();
        revoked.dedup();
        if revoked.len() > MAX_REVOKED {
            revoked.retain(|id| seen.sets().any(|set| set.leaf.iter().any(|leaf| leaf.id == *id)));
        }
        Self {
            spec,
            seen,
            memory,
            now,
            interval,
            vault_interval,
            new_work: Vec::new(),
            problems: Vec::new(),
            kept_roots: Vec::new(),
            is_delivering: false,
            wants_another_signal: false,
            next_repeat: None,
            wake: now + vault_interval,
        }
    }

    pub(super) fn start(&mut self, action: Action) {
        self.new_work.push(action);
    }

    /// Nothing that is asked for after this is done before `until`.
    pub(super) fn block_until(&mut self, until: Time) {
        self.start(Action::Wait { until, is_busy: true });
    }

    pub(super) fn repeat_at(&mut self, at: Time, action: Action) {
        if !self.spec.is_once && self.next_repeat.as_ref().is_none_or(|(next, _)| at < *next) {
            self.next_repeat = Some((at, action));
        }
    }

    /// Repeats an observation that was last made at `last`.
    pub(super) fn refresh(&mut self, last: Time, gap: Duration, action: Action) {
        let is_outdated = last > self.now || last < self.memory.run.woken_at;
        self.repeat_at(if is_outdated { last.min(self.now) } else { last + gap }, action);
    }

    /// The plan may be another one at that time.
    pub(super) fn wake_at(&mut self, at: Time) {
        if at.0 > self.now.0 && at.0 < self.wake.0 {
            self.wake = at;
        }
    }

    /// Starts `action`, or if it has failed, reports that and repeats it after a pause.
    /// Returns whether it has failed.
    pub(super) fn attempt(&mut self, action: Action) -> bool {
        self.attempt_after(None, action)
    }

    /// The same, with an observation that must come first.
    pub(super) fn attempt_after(&mut self, first: Option<Action>, action: Action) -> bool {
        let failure = action.task().and_then(|task| self.memory.failure(task));
        let next = first.unwrap_or(action);
        let Some(failure) = failure else {
            self.start(next);
            return false;
        };
        self.report(Problem::Failed(failure.task));
        let longest = match failure.task {
            Task::Issue(_) => self.longest_vault_retry_gap(),
            Task::Adopt | Task::Install | Task::Signal | Task::Confirm | Task::RollBack => {
                self.retry_gap()
            }
        };
        self.repeat_at(failure.next_try(longest), next);
        true
    }

    pub(super) fn report(&mut self, problem: Problem) {
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    /// The gap between routine observations.
    pub(super) fn poll_gap(&self) -> Duration {
        self.spread(self.interval)
    }

    /// The longest gap between two tries of something that is in the way.
    pub(super) fn retry_gap(&self) -> Duration {
        self.spread(self.interval.min(LONGEST_RETRY_GAP))
    }

    pub(super) fn vault_poll_gap(&self) -> Duration {
        if self.vault_interval == self.interval {
            self.poll_gap()
        } else {
            self.narrow_spread(self.vault_interval)
        }
    }

    /// The gap between two tries at a Vault that has been in the way for `so_far`.
    pub(super) fn vault_retry_gap(&self, so_far: Duration) -> Duration {
        (so_far / 2).clamp(self.retry_gap(), self.longest_vault_retry_gap())
    }

    /// Minutes while the leaf has hours left, and less as its end nears.
    fn longest_vault_retry_gap(&self) -> Duration {
        let leaf = self.seen.current.valid_leaf(self.now).filter(|leaf| !self.is_revoked(leaf));
        let left = leaf.map_or(Duration::ZERO, |leaf| leaf.ends - self.now);
        let longest = (left / 40).min(LONGEST_VAULT_RETRY_GAP).min(self.vault_interval);
        self.narrow_spread(longest).max(self.retry_gap())
    }

    fn narrow_spread(&self, gap: Duration) -> Duration {
        Duration::from_millis((gap.as_millis() as f64 * (0.75 + self.spec.spread / 4.0)) as u64)
    }

    pub(super) fn next_action(&self) -> Action {
        if let Some(action) = self.new_work.first() {
            return action.clone();
        }
        match &self.next_repeat {
            Some((at, action)) if *at <= self.now => action.clone(),
            Some((at, _)) => Action::Wait { until: self.wake.min(*at), is_busy: false },
            None => Action::Wait { until: self.wake, is_busy: false },
        }
    }

    fn spread(&self, gap: Duration) -> Duration {
        Duration::from_millis((gap.as_millis() as f64 * (0.5 + self.spec.spread / 2.0)) as u64)
    }
}

/// An observation that allows a write counts for this long.
pub(super) const FRESH: Duration = Duration::from_secs(5);
const LONGEST_RETRY_GAP: Duration = Duration::from_secs(10);
const LONGEST_VAULT_RETRY_GAP: Duration = Duration::from_secs(300);
const LONGEST_VAULT_INTERVAL: Duration = Duration::from_secs(3600);
/// So many leaves may be issued in as many intervals. After that there is one in each.
pub(super) const ISSUANCE_BURST: u32 = 10;
/// Those that are not on disk are kept for a while, in case a file is only damaged.
const MAX_REVOKED: usize = 8;
