//! Plans the signals: when to send one, whether it took, and when to take the files back.

use std::time::Duration;

use super::action::{Action, ListenerFault, Outcome, Problem, Task};
use super::agenda::{Agenda, FRESH};
use super::facts::{Condition, Earlier, Leaf, ListenerSnapshot, RoleAccess, SetFacts};
use super::memory::Pause;
use super::stage::{Event, Stage};
use super::time::Time;
use crate::hashicorp::vault::anchors::{Ca, has_any};

impl<'a> Agenda<'a> {
    pub(super) fn deliver(&mut self) {
        let seen = self.seen;
        // Also with no leaf to deliver: the set that had the root may be gone by the next look.
        if !self.spec.listeners.is_empty() {
            self.remember_removed_roots();
        }
        // A process must never be told to read files that are torn.
        let Some(leaf) = seen.current.usable_leaf(self.now) else { return };
        if self.memory.stored.delivery.set != Some(seen.current.id) {
            self.memory.run.signals = None;
        }
        self.note(Event::Files { set: seen.current.id, is_confirmed: seen.is_confirmed });
        if let Stage::RollingBack { was_tried: false, .. } = self.stage() {
            self.is_delivering = true;
            return self.start(Action::Signal);
        }
        if self.spec.listeners.is_empty() {
            self.note(Event::Verdict);
            if self.needs_signal(leaf) {
                self.is_delivering = true;
                self.wants_another_signal = seen.is_confirmed;
                if !seen.is_confirmed {
                    self.signal(leaf, None);
                }
            } else if !seen.is_confirmed {
                self.attempt(Action::Confirm);
            }
            return;
        }
        // The command has failed for the whole timeout, so do not blame later outages on these files.
        if let Some(failure) = self.memory.failure(Task::Signal)
            && !failure.first_at.is_within(self.spec.verify_timeout, failure.at)
            && self.stage().since() == Some(failure.first_at)
        {
            self.note(Event::Verdict);
        }
        let Some(look) = self.current_look() else {
            self.is_delivering = true;
            self.report_failed_signal();
            return self.look_after(self.memory.run.signals.map(|signals| signals.at));
        };
        self.forget_unloaded_roots(look);
        let fault = self.worst_fault(look, leaf);
        self.is_delivering = fault.is_some() || self.needs_signal(leaf);
        self.count(look, fault);
        match fault {
            None if self.is_delivering => self.signal(leaf, Some(look)),
            None => self.confirm(look),
            Some((index, ListenerFault::Harmed)) => self.judge_harm(index, leaf, look),
            Some((index, fault)) => self.pursue(index, fault, leaf, look),
        }
        let gap = if self.is_delivering { self.retry_gap() } else { self.poll_gap() };
        self.refresh(look.at, gap, Action::ProbeListeners);
    }

    /// The latest look, unless the files have changed or a signal has gone out since.
    pub(super) fn current_look(&self) -> Option<&'a ListenerSnapshot> {
        let look = self.seen.look.as_ref()?;
        let is_after_signal = self.memory.run.signals.is_none_or(|signals| look.at > signals.at);
        (look.set == self.seen.current.id && is_after_signal && look.at <= self.now).then_some(look)
    }

    /// Whether our process has loaded one of `roots`, which are on disk. `None` if nothing shows that.
    pub(super) fn has_loaded_any(&self, roots: &[Ca]) -> Option<bool> {
        let seen = self.seen;
        let was_confirmed = seen.is_confirmed
            || seen.confirmed.as_ref().is_some_and(|set| has_any(&set.roots, roots));
        if !self.spec.delivers {
            let has_process = self.spec.signals || !self.spec.listeners.is_empty();
            return (was_confirmed || !has_process).then_some(true);
        }
        if self.spec.listeners.is_empty() {
            return Some(was_confirmed);
        }
        let mut is_known = true;
        for listener in &self.current_look()?.listeners {
            let lists = |root: &Ca| listener.listed_cas.contains(&root.subject);
            if seen.current.roots.iter().any(lists) && !roots.iter().any(lists) {
                return Some(false);
            }
            is_known &= listener.condition != Condition::Silent;
        }
        (was_confirmed || is_known).then_some(was_confirmed)
    }

    pub(super) fn before_signalling(&mut self) {
        let Some(look) = self.current_look() else { return };
        // What a rollback's signal leaves is no worse than what it found.
        if let Stage::RollingBack { .. } = self.stage() {
            return;
        }
        let mut before = Vec::new();
        for (index, listener) in look.listeners.iter().enumerate() {
            // Harm that has not been undone stays harm.
            let earlier = self.condition_before(index).unwrap_or(Condition::Silent);
            before.push((self.spec.listeners[index], listener.condition.max(earlier)));
        }
        self.memory.stored.delivery.baseline = before;
        self.note(Event::Signalling { at: self.now });
    }

    pub(super) fn before_rolling_back(&mut self, to: Earlier) {
        let current = &self.seen.current;
        let target = self.seen.earlier()[to as usize].1;
        let (Some(harmful), Some(target)) = (&current.leaf, target) else { return };
        let left = target.leaf.as_ref().map_or(Duration::ZERO, |leaf| leaf.ends - self.now);
        let roots = current.roots.iter().map(|root| root.id).collect();
        let until = self.now + (left / 2).clamp(Duration::from_secs(1), LONGEST_PAUSE);
        let stored = &mut self.memory.stored;
        stored.pauses.retain(|pause| pause.leaf_kind != harmful.kind || pause.roots != roots);
        stored.pauses.push(Pause { leaf_kind: harmful.kind, roots, since: self.now, until });
        self.note(Event::RollingBack { to: target.id });
    }

    /// Whether only a signal, and no look, can show that the process has the files.
    fn needs_signal(&self, leaf: &Leaf) -> bool {
        let stage = self.stage();
        let is_blind = self.spec.signals && self.spec.listeners.is_empty();
        if matches!(stage, Stage::RollingBack { .. }) || (is_blind && stage == Stage::Untold) {
            return true;
        }
        if !self.spec.signals || self.seen.is_confirmed || stage.is_told() {
            return false;
        }
        // A listener need not show which CA file it has.
        let mut is_old_leaf = false;
        for (_, set) in self.seen.earlier() {
            is_old_leaf |= set.and_then(|set| set.leaf.as_ref()).is_some_and(|it| it.id == leaf.id);
        }
        is_old_leaf || self.spec.listeners.is_empty()
    }

    /// Old workers of a server can answer for a moment, so one good look is not enough.
    fn confirm(&mut self, look: &ListenerSnapshot) {
        if self.seen.is_confirmed && self.memory.stored.delivery.baseline.is_empty() {
            return;
        }
        if self.memory.run.tally.good_in_a_row < LOOKS_FOR_A_VERDICT {
            self.is_delivering = true;
            return self.look_after(Some(look.at));
        }
        self.note(Event::Verdict);
        if !self.seen.is_confirmed {
            self.attempt(Action::Confirm);
        }
    }

    fn judge_harm(&mut self, index: usize, leaf: &Leaf, look: &ListenerSnapshot) {
        if !self.is_judging() {
            // Other files did this harm, and these may undo it.
            return self.pursue(index, ListenerFault::Harmed, leaf, look);
        }
        if self.memory.run.tally.harmed < LOOKS_FOR_A_VERDICT {
            return self.look_after(Some(look.at));
        }
        self.report(Problem::Listener(index, ListenerFault::Harmed));
        for (which, set) in self.seen.earlier() {
            let Some(set) = set.filter(|set| set.id != self.seen.current.id) else { continue };
            // Never roll back from a confirmed set.
            if self.spec.writes && !self.seen.is_confirmed && self.may_restore(set, leaf) {
                // Its leaf may have been revoked since it was replaced.
                let is_fresh = self.seen.poll.iter().any(|poll| poll.at.is_within(FRESH, self.now));
                let first = (!is_fresh).then_some(Action::Poll(RoleAccess::None));
                self.attempt_after(first, Action::RollBack(which));
                return;
            }
        }
        self.report(Problem::NoWayBack);
        self.pursue(index, ListenerFault::Harmed, leaf, look);
    }

    /// What was withdrawn stays so: a revoked leaf, and a root that has left the CA file. A file
    /// that does not even cover our own `leaf` is a mistake, and withdraws nothing.
    fn may_restore(&self, set: &SetFacts, leaf: &Leaf) -> bool {
        let roots = &self.seen.current.roots;
        let has_left = |root: &Ca| !roots.contains(root) && self.now < root.not_after.into();
        let widens_trust = set.roots.iter().any(has_left) && has_any(roots, &leaf.anchors);
        !widens_trust && set.usable_leaf(self.now).is_some_and(|leaf| !self.is_revoked(leaf))
    }

    /// Whether the process is still seen to work with the confirmed files, or already with the new.
    pub(super) fn is_served_meanwhile(&self) -> bool {
        let seen = self.seen;
        let is_good = |leaf: &&Leaf| self.now < leaf.ends && !self.is_revoked(leaf);
        let confirmed = seen.confirmed.as_ref().and_then(|set| set.usable_leaf(self.now));
        let Some(confirmed) = confirmed.filter(is_good) else { return false };
        let ids = [Some(confirmed.id), seen.current.leaf.as_ref().map(|leaf| leaf.id)];
        let listeners = seen.look.as_ref().map_or(&[][..], |look| &look.listeners);
        for (index, listener) in listeners.iter().enumerate() {
            let is_worse = self.condition_before(index).is_some_and(|it| listener.condition < it);
            if is_worse || listener.served.as_ref().is_none_or(|it| !ids.contains(&Some(it.leaf))) {
                return false;
            }
        }
        listeners.len() == self.spec.listeners.len()
    }

    /// A listener is not where it should be.
    fn pursue(&mut self, index: usize, fault: ListenerFault, leaf: &Leaf, look: &ListenerSnapshot) {
        let has_failed = self.memory.failure(Task::Signal).is_some();
        let signals = self.memory.run.signals;
        if (self.is_judging() || signals.is_some()) && self.is_awaited(look) && !has_failed {
            return self.look_after(Some(look.at));
        }
        let count = signals.map_or(0, |signals| signals.count);
        let was_signalled = count > 0 || (self.is_judging() && !has_failed);
        // The verdict is in. If the listener fails from now on, that is not the doing of these files.
        if fault != ListenerFault::Harmed && !self.is_awaited(look) {
            self.note(Event::Verdict);
        }
        let is_about_cas = matches!(fault, ListenerFault::LacksCa(_) | ListenerFault::KeepsCa(_));
        if is_about_cas && was_signalled && !self.seen.is_confirmed {
            // Vault never reloads its client CAs. It works with these files, so they are the way back.
            self.attempt(Action::Confirm);
        }
        let is_up = look.listeners.iter().any(|listener| listener.condition != Condition::Silent);
        let is_behind = look.listeners.iter().any(|it| self.chain_fault(it, leaf).is_some());
        // A process that is starting may die of SIGHUP, and will read the files anyway.
        let may_help = is_up && (is_behind || is_about_cas || self.needs_signal(leaf));
        let allowed = if self.spec.signals { MAX_SIGNALS } else { 1 };
        if may_help && count < allowed {
            if was_signalled || self.seen.is_confirmed {
                self.wants_another_signal = true;
            } else {
                self.signal(leaf, Some(look));
            }
            return;
        }
        self.report(Problem::Listener(index, fault));
        if let Some(signals) = signals.filter(|_| is_behind && !self.spec.is_once) {
            // Half of what its certificate has left, so that there is always another try in time.
            let left = self.served_until(leaf, Some(look)) - signals.at;
            let pause = if left.is_zero() { self.interval } else { left / 2 };
            let next = signals.at + pause.max(self.spec.verify_timeout).min(LONGEST_PAUSE);
            self.wake_at(next);
            self.wants_another_signal = next <= self.now;
        }
    }

    /// It comes after other new work, so that a deaf process holds up no renewal.
    pub(super) fn signal_again(&mut self) {
        if let Some(leaf) = self.seen.current.leaf.as_ref().filter(|_| self.wants_another_signal) {
            self.signal(leaf, self.current_look());
        }
    }

    /// Sends a signal as soon as the pause after a failure, our turn and a fresh look allow it.
    fn signal(&mut self, leaf: &Leaf, look: Option<&ListenerSnapshot>) {
        let Self { spec, now, .. } = *self;
        let failure = self.memory.failure(Task::Signal);
        if let Some(failure) = failure {
            self.report_failed_signal();
            let next = failure.next_try(self.retry_gap());
            let is_patient = failure.outcome == Outcome::Failed
                && next <= failure.first_at + spec.verify_timeout;
            if spec.is_once && !is_patient {
                return;
            } else if spec.is_once && now < next {
                return self.block_until(next);
            } else if now < next {
                return self.wake_at(next);
            }
        }
        let wait_from = |start: Time| {
            let wait =
                spec.turn.map_or(Duration::ZERO, |turn| turn.wait(spec.verify_timeout, start));
            // A turn must not hold a renewal until it is too late.
            let is_in_time = start + wait + spec.verify_timeout < self.served_until(leaf, look);
            if is_in_time { wait } else { Duration::ZERO }
        };
        let is_fresh = look.is_none() || self.memory.run.has_just_looked;
        if is_fresh && wait_from(now).is_zero() {
            return self.start(Action::Signal);
        }
        // A slow look begins early, so that it ends within the turn.
        let took = look.map_or(Duration::ZERO, |look| look.took);
        let wait = wait_from(now + took.saturating_sub(spec.verify_timeout / 4));
        if wait.is_zero() {
            self.start(Action::ProbeListeners)
        } else {
            self.block_until(now + wait)
        }
    }

    fn report_failed_signal(&mut self) {
        if self.memory.failure(Task::Signal).is_some() {
            self.report(Problem::Failed(Task::Signal));
        }
    }

    fn look_after(&mut self, last: Option<Time>) {
        match last {
            Some(last) if last.is_within(LOOK_GAP, self.now) => self.block_until(last + LOOK_GAP),
            Some(_) | None => self.start(Action::ProbeListeners),
        }
    }

    fn count(&mut self, look: &ListenerSnapshot, fault: Option<(usize, ListenerFault)>) {
        let is_late = !self.is_awaited(look);
        let tally = &mut self.memory.run.tally;
        if tally.counted == look.at {
            return;
        }
        tally.counted = look.at;
        tally.good_in_a_row =
            if fault.is_none() { tally.good_in_a_row.saturating_add(1) } else { 0 };
        if is_late && matches!(fault, Some((_, ListenerFault::Harmed))) {
            tally.harmed = tally.harmed.saturating_add(1);
        }
    }

    pub(super) fn note(&mut self, event: Event) {
        self.memory.stored.delivery.note(event);
    }

    fn stage(&self) -> Stage {
        self.memory.stored.delivery.stage
    }

    /// Whether harm that shows now is the doing of the current set.
    fn is_judging(&self) -> bool {
        matches!(self.stage(), Stage::Awaited { .. })
    }

    /// Whether the process still had time to reload when `look` was taken.
    fn is_awaited(&self, look: &ListenerSnapshot) -> bool {
        self.stage().since().is_some_and(|since| look.at < since + self.spec.verify_timeout)
    }

    pub(super) fn condition_before(&self, index: usize) -> Option<Condition> {
        let baseline = &self.memory.stored.delivery.baseline;
        let (_, condition) = baseline.iter().find(|(url, _)| *url == self.spec.listeners[index])?;
        Some(*condition)
    }

    /// When the certificate that the process has now expires.
    fn served_until(&self, leaf: &Leaf, look: Option<&ListenerSnapshot>) -> Time {
        let confirmed = self.seen.confirmed.as_ref().and_then(|set| set.leaf.as_ref());
        let listeners = look.map_or(&[][..], |look| &look.listeners);
        let served =
            listeners.iter().filter_map(|it| it.served.as_ref()).map(|it| it.expires).min();
        served.unwrap_or(confirmed.unwrap_or(leaf).expires)
    }
}

const MAX_SIGNALS: u32 = 3;
const LOOKS_FOR_A_VERDICT: u32 = 3;
const LOOK_GAP: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
