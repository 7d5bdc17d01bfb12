//! What the planner must know of the past, and the files do not tell.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::action::{Action, Outcome, Task};
use super::facts::Leaf;
use super::stage::{Delivery, Event};
use super::time::Time;
use crate::hashicorp::vault::anchors::Ca;
use crate::util::digest::Digest;

#[derive(Clone, Debug, Default)]
pub(crate) struct Memory {
    pub(crate) stored: Stored,
    pub(crate) run: ThisRun,
}

/// The part that outlives the process. It is written before the action that it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Stored {
    pub(crate) delivery: Delivery,
    pub(crate) pauses: Vec<Pause>,
    /// Roots that we have taken out, and that a listener may still accept.
    pub(crate) removed_roots: Vec<RemovedRoot>,
    /// When the latest leaves were issued, oldest first. Each slot has its own list, so that leaves
    /// which are held back cannot use up the stopgap's share.
    pub(crate) issuances: [Vec<Time>; 2],
    /// A leaf that `--force` has asked a running `renew` to replace.
    pub(crate) replace: Option<Digest>,
    /// Leaves of ours that Vault has revoked. They stay so while Vault does not answer.
    pub(crate) revoked: Vec<Digest>,
}

/// A set that did harm. Another kind of leaf, or other roots, may be tried at once.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Pause {
    pub(crate) leaf_kind: Digest,
    pub(crate) roots: Vec<Digest>,
    pub(crate) since: Time,
    pub(crate) until: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct RemovedRoot {
    pub(crate) subject: Digest,
    pub(crate) expires: Time,
}

/// The part that is safe to lose.
#[derive(Clone, Debug, Default)]
pub(crate) struct ThisRun {
    /// The leaf that was there when `--force` was given.
    pub(crate) forced: Option<Digest>,
    pub(crate) failures: Vec<FailedTask>,
    /// Those for the current set.
    pub(crate) signals: Option<Signals>,
    pub(crate) tally: Tally,
    /// The latest action was a look, so nothing has come between it and a signal.
    pub(crate) has_just_looked: bool,
    /// When the first of the polls that have failed in a row ended.
    pub(crate) polls_fail_since: Option<Time>,
    /// When SIGHUP came. What was learnt before then is asked for again.
    pub(crate) woken_at: Time,
    /// A candidate from before this time may do the harm that has been mended since.
    pub(crate) pause_ended_at: Time,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct FailedTask {
    pub(crate) task: Task,
    pub(crate) outcome: Outcome,
    pub(crate) count: u32,
    pub(crate) first_at: Time,
    pub(crate) at: Time,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Signals {
    /// How many were sent since the files changed, or since SIGHUP.
    pub(crate) count: u32,
    /// When the latest attempt ended.
    pub(crate) at: Time,
}

/// The looks since the latest signal.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) counted: Time,
    pub(crate) good_in_a_row: u32,
    /// Those that showed harm when the time for the reload was up.
    pub(crate) harmed: u32,
}

impl Memory {
    /// Notes how `action` went, which has just ended.
    pub(crate) fn record(&mut self, action: &Action, outcome: Outcome, now: Time) {
        self.run.has_just_looked = *action == Action::ProbeListeners;
        let Some(task) = action.task() else { return };
        let earlier = self.failure(task);
        self.run.failures.retain(|failure| failure.task != task);
        if outcome != Outcome::Done {
            let count = earlier.map_or(1, |earlier| earlier.count.saturating_add(1));
            let first_at = earlier.map_or(now, |earlier| earlier.first_at);
            self.run.failures.push(FailedTask { task, outcome, count, first_at, at: now });
        }
        match (task, outcome) {
            (Task::Issue(slot), Outcome::NotDone) => {
                self.stored.issuances[slot as usize].pop();
            }
            (Task::Signal, _) => self.record_signal(outcome, now),
            (Task::Install | Task::Adopt | Task::RollBack, Outcome::Done) => {
                self.run.failures.retain(|failure| failure.task != Task::Signal);
                self.run.signals = None;
                self.run.tally = Tally::default();
            }
            (Task::Issue(_) | Task::Confirm, _) => {}
            (Task::Install | Task::Adopt | Task::RollBack, Outcome::Failed | Outcome::NotDone) => {}
        }
    }

    /// SIGHUP: an operator has changed something, so everything is worth another try.
    pub(crate) fn wake(&mut self, now: Time) {
        self.run.woken_at = now;
        self.run.failures.clear();
        self.run.polls_fail_since = None;
        for pause in &mut self.stored.pauses {
            pause.until = now;
        }
        if let Some(signals) = &mut self.run.signals {
            signals.count = 0;
        }
    }

    /// `--force`, which neither a pause nor the bound on issuances holds up.
    pub(crate) fn force(&mut self, leaf: Option<&Leaf>) {
        self.run.forced = leaf.map(|leaf| leaf.id);
        self.stored.issuances = Default::default();
        self.stored.pauses.clear();
    }

    pub(crate) fn failure(&self, task: Task) -> Option<FailedTask> {
        self.run.failures.iter().find(|failure| failure.task == task).copied()
    }

    /// Until when a set of this leaf and these roots must not be written.
    pub(crate) fn pause_of(&self, leaf: &Leaf, roots: &[Ca]) -> Option<Time> {
        let matches = |pause: &&Pause| {
            pause.leaf_kind == leaf.kind && pause.roots.iter().eq(roots.iter().map(|ca| &ca.id))
        };
        self.stored.pauses.iter().find(matches).map(|pause| pause.until)
    }

    /// Drops what is over. If the clock was set back, no wait becomes longer than it was meant to be.
    pub(super) fn advance_to(&mut self, now: Time, issuance_window: Duration) {
        let Self { stored, run } = self;
        for pause in &mut stored.pauses {
            if pause.since > now {
                pause.until = now + (pause.until - pause.since);
                pause.since = now;
            }
        }
        if stored.pauses.iter().any(|pause| pause.until <= now) {
            stored.pauses.retain(|pause| now < pause.until);
            run.pause_ended_at = now;
        }
        run.pause_ended_at = run.pause_ended_at.min(now);
        for issuances in &mut stored.issuances {
            issuances.retain_mut(|at| {
                *at = now.min(*at);
                at.is_within(issuance_window, now)
            });
        }
        stored.delivery.note(Event::Clock { now });
        if let Some(signals) = &mut run.signals {
            signals.at = signals.at.min(now);
        }
        for failure in &mut run.failures {
            failure.first_at = failure.first_at.min(now);
            failure.at = failure.at.min(now);
        }
        run.woken_at = run.woken_at.min(now);
    }

    fn record_signal(&mut self, outcome: Outcome, now: Time) {
        self.run.tally = Tally::default();
        let signals = self.run.signals.get_or_insert(Signals { count: 0, at: now });
        signals.at = now;
        signals.count += u32::from(outcome == Outcome::Done);
        // The time for a reload runs from the end of the command. One that keeps failing gets it only
        // once, or whatever befell the process from then on would count as harm.
        let since = self.failure(Task::Signal).map_or(now, |failure| failure.first_at);
        self.stored.delivery.note(Event::Signalled { outcome, since });
    }
}

impl FailedTask {
    /// The pause doubles from half a second up to `longest`.
    pub(super) fn next_try(self, longest: Duration) -> Time {
        self.at + Duration::from_millis(250 << self.count.min(16)).min(longest)
    }
}
