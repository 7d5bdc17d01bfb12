//! The one decision of `renew`: what to do next.

use std::time::Duration;

use super::action::{Action, Need, Problem};
use super::agenda::Agenda;
use super::facts::{Observed, Slot, Spec};
use super::memory::Memory;
use super::stage::Event;
use super::time::Time;
use crate::util::digest::Digest;

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) action: Action,
    /// To be stored before the action begins.
    pub(crate) memory: Memory,
    /// All that is ready to be done, in order.
    pub(crate) new_work: Vec<Action>,
    pub(crate) problems: Vec<Problem>,
    /// Roots that Vault has dropped, and who needs them.
    pub(crate) kept_roots: Vec<(Digest, Need)>,
    pub(crate) state: State,
}

/// How the files on disk stand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum State {
    /// They are not whole, or the leaf has ended or was revoked.
    Unusable,
    /// The process is not known to use them.
    Unconfirmed,
    /// The same, but it still uses the earlier files, which are good.
    Renewing,
    /// It uses them. With `--write-only` they are in place.
    Confirmed,
}

pub(crate) fn plan(spec: &Spec, seen: &Observed, memory: &Memory, now: Time) -> Plan {
    let mut agenda = Agenda::new(spec, seen, memory, now);
    if seen.needs_adoption {
        // While the names lead elsewhere, a write or a signal would be about the wrong files.
        if agenda.attempt(Action::Adopt) {
            return finish(agenda);
        }
    }
    if spec.delivers {
        agenda.deliver();
    }
    if spec.writes {
        agenda.supply();
    } else if seen.current.usable_leaf(now).is_none() {
        agenda.report(Problem::UnusableFiles);
    }
    agenda.signal_again();
    finish(agenda)
}

impl Plan {
    /// The slots whose candidates are held back.
    pub(crate) fn held_slots(&self) -> impl Iterator<Item = Slot> {
        self.problems.iter().filter_map(|problem| match problem {
            Problem::Held(slot, _) => Some(*slot),
            _ => None,
        })
    }
}

fn finish(mut agenda: Agenda<'_>) -> Plan {
    let Agenda { spec, seen, now, .. } = agenda;
    let state = match seen.current.usable_leaf(now) {
        Some(leaf) if now < leaf.ends && !agenda.is_revoked(leaf) => {
            agenda.wake_at(leaf.ends);
            let is_delivered = seen.is_confirmed && !agenda.is_delivering;
            if !seen.needs_adoption && (is_delivered || !spec.delivers) {
                State::Confirmed
            } else if agenda.is_served_meanwhile() {
                State::Renewing
            } else {
                State::Unconfirmed
            }
        }
        Some(_) | None => State::Unusable,
    };
    let action = agenda.next_action();
    match action {
        Action::Issue { slot, .. } => agenda.memory.stored.issuances[slot as usize].push(now),
        Action::Signal => agenda.before_signalling(),
        Action::Confirm if !spec.signals && spec.listeners.is_empty() => {
            agenda.note(Event::ConfirmingUntold);
        }
        Action::RollBack(to) => agenda.before_rolling_back(to),
        _ => {}
    }
    let Agenda { mut memory, new_work, problems, kept_roots, .. } = agenda;
    if state == State::Confirmed {
        let leaf = seen.current.leaf.as_ref().map(|leaf| leaf.id);
        memory.stored.replace.take_if(|replaced| Some(*replaced) != leaf);
    }
    // A failure that has not mattered for a while must not be reported when its task comes up again.
    memory.run.failures.retain(|failure| {
        problems.contains(&Problem::Failed(failure.task)) || failure.at.is_within(FORGET, now)
    });
    Plan { action, memory, new_work, problems, kept_roots, state }
}

const FORGET: Duration = Duration::from_secs(60);
