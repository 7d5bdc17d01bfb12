//! Plans the files: when to issue a leaf, and whether it may replace the one in use.

use std::time::Duration;

use super::action::{Action, Hold, LeafSource, Problem, Reason, Task};
use super::agenda::{Agenda, FRESH, ISSUANCE_BURST};
use super::facts::{
    Acceptance, Candidate, FileState, Leaf, Poll, RoleAccess, RoleState, Slot, Trial,
};
use super::time::Time;
use crate::hashicorp::vault::anchors::{Ca, has, has_any};
use crate::hashicorp::vault::signing::LONGEST_CLOCK_WAIT;
use crate::util::digest::Digest;

/// How far a slot has got with replacing the leaf.
#[derive(PartialEq)]
enum Progress {
    UnderWay,
    Stuck,
}

impl<'a> Agenda<'a> {
    pub(super) fn supply(&mut self) {
        let seen = self.seen;
        let valid = seen.current.valid_leaf(self.now);
        let reason = self.reissue_reason();
        let access = if reason.is_some() { RoleAccess::None } else { RoleAccess::Free };
        let Some(poll) = &seen.poll else {
            // A poll must not use up the quota that a leaf needs.
            if let Some(reason @ (Reason::Due | Reason::NotValid)) = reason
                && seen.candidate(Slot::Preferred).is_none()
                && self.memory.failure(Task::Issue(Slot::Preferred)).is_none()
            {
                self.issue(
                    Slot::Preferred,
                    Action::Issue { slot: Slot::Preferred, issuer: None, reason },
                );
            }
            return self.start(Action::Poll(access));
        };
        if reason != Some(Reason::IssuerChanged) {
            self.poll_again(poll, access);
        } else if poll.role == RoleState::NotAsked {
            // The role may name an issuer of its own, which has not changed.
            return self.start(Action::Poll(RoleAccess::LogIn));
        } else {
            self.poll_again(poll, RoleAccess::LogIn);
        }

        let preferred = reason.and_then(|_| self.usable_candidate(Slot::Preferred));
        if let Some(leaf) = valid {
            self.wake_at(leaf.due(self.spec));
            self.wake_at(leaf.last_stretch());
            self.wake_at(leaf.expires);
            // A new root goes out by itself, before any leaf that needs it.
            self.update_roots(leaf, preferred);
        }
        let Some(reason) = reason else { return };
        if self.advance(Slot::Preferred, None, reason) == Progress::UnderWay {
            return;
        }
        if let Some(leaf) = seen.current.leaf.as_ref().filter(|_| reason != Reason::IssuerChanged)
            && let Some(issuer) = self.stopgap_issuer(leaf, preferred)
        {
            self.advance(Slot::Stopgap, Some(issuer), reason);
        }
        // That leaf may be what we call Vault with.
        let confirmed = seen.confirmed.as_ref().and_then(|set| set.valid_leaf(self.now));
        if let Some(leaf) = confirmed.filter(|leaf| valid.is_none() && !self.is_revoked(leaf)) {
            let roots = self.roots_with_additions(None);
            if has_any(&roots, &leaf.anchors) {
                self.attempt(self.install(LeafSource::Confirmed, roots));
            }
        }
    }

    pub(super) fn is_revoked(&self, leaf: &Leaf) -> bool {
        self.memory.stored.revoked.contains(&leaf.id)
    }

    fn poll_again(&mut self, poll: &Poll, access: RoleAccess) {
        let run = &mut self.memory.run;
        run.polls_fail_since =
            poll.is_worth_repeating().then(|| run.polls_fail_since.unwrap_or(poll.at));
        // While a leaf is wanted, a quota that has refused a poll is left to the issuance.
        let yields = access == RoleAccess::None && poll.has_met_quota();
        let failing_since = run.polls_fail_since.filter(|_| !yields);
        // A quota may block for a while once it is hit, so no poll comes just before an issuance.
        let failed_issuance = self.memory.failure(Task::Issue(Slot::Preferred));
        if yields && failed_issuance.is_some_and(|failure| self.now - failure.at > JUST_AFTER) {
            return;
        }
        let gap = match failing_since {
            Some(since) => self.vault_retry_gap(poll.at - since),
            None => self.vault_poll_gap(),
        };
        let is_routine = self.memory.run.woken_at <= poll.at && poll.at <= self.now;
        let glance = Action::Glance { access, max_age: gap - gap / 20 };
        self.refresh(poll.at, gap, if is_routine { glance } else { Action::Poll(access) });
    }

    fn reissue_reason(&self) -> Option<Reason> {
        let Some(leaf) = &self.seen.current.leaf else { return Some(Reason::NoCertificate) };
        let is_this = |id: Option<Digest>| id == Some(leaf.id);
        let poll = self.seen.poll.as_ref();
        if !leaf.is_valid(self.now) {
            Some(Reason::NotValid)
        } else if is_this(self.memory.run.forced) || is_this(self.memory.stored.replace) {
            Some(Reason::Forced)
        } else if self.is_revoked(leaf) {
            Some(Reason::Revoked)
        } else if !leaf.has_wanted_names {
            Some(Reason::Names)
        } else if !leaf.has_wanted_key || is_this(poll.and_then(|poll| poll.wrong_key)) {
            Some(Reason::KeyType)
        } else if is_this(poll.and_then(|poll| poll.lacks_usage)) {
            Some(Reason::Usage)
        } else if leaf.due(self.spec) <= self.now {
            Some(Reason::Due)
        } else if self.has_other_issuer(leaf) {
            Some(Reason::IssuerChanged)
        } else {
            None
        }
    }

    fn has_other_issuer(&self, leaf: &Leaf) -> bool {
        let Some(poll) = &self.seen.poll else { return false };
        let Some(signer) = poll.signer() else { return false };
        // A role that we have not read can have another issuer than the mount's default.
        let is_old_guess = poll.role != RoleState::Read && leaf.default_issuer == Some(signer);
        !leaf.issuers.contains(&signer) && leaf.expected_issuer != Some(signer) && !is_old_guess
    }

    fn update_roots(&mut self, leaf: &Leaf, candidate: Option<&Candidate>) {
        let current = &self.seen.current;
        let mut roots = self.roots_with_additions(candidate);
        let first = self.remove_dropped_roots(&mut roots, leaf, candidate);
        let is_good = current.ca_file == FileState::Good;
        if roots.is_empty() || (is_good && roots == current.roots) {
            return;
        }
        match self.memory.pause_of(leaf, &roots) {
            Some(until) if is_good => {
                self.report(Problem::RootsPaused(until));
                self.wake_at(until);
            }
            Some(_) | None => {
                self.attempt_after(first, self.install(LeafSource::Current, roots));
            }
        }
    }

    fn advance(&mut self, slot: Slot, issuer: Option<Digest>, reason: Reason) -> Progress {
        let issue = Action::Issue { slot, issuer, reason };
        let Some(candidate) = self.usable_candidate(slot) else { return self.issue(slot, issue) };
        self.wake_at(candidate.leaf.due(self.spec));
        if self.now < candidate.leaf.valid_from {
            self.await_validity(slot, candidate.leaf.valid_from);
            return Progress::UnderWay;
        }
        let current = &self.seen.current;
        let Some(leaf) = current.valid_leaf(self.now) else {
            return self.replace_invalid(slot, candidate);
        };

        let ends_with_it =
            candidate.leaf.ends <= leaf.ends && leaf.ends - candidate.leaf.ends <= ROUNDING_OF_ENDS;
        let hold = if let Some(until) = self.memory.pause_of(&candidate.leaf, &current.roots) {
            self.wake_at(until);
            Hold::Paused(until)
        } else if reason == Reason::Due && ends_with_it {
            Hold::EndsNoLater
        } else if let Some(trial) = &candidate.trial {
            let Some(hold) = self.hold(candidate, trial, leaf) else {
                let first = (!trial.at.is_within(FRESH, self.now)).then_some(Action::Try(slot));
                let install = self.install(LeafSource::Candidate(slot), current.roots.clone());
                self.attempt_after(first, install);
                return Progress::UnderWay;
            };
            if !trial.verdicts.is_empty() {
                let gap = self.vault_retry_gap(trial.at - candidate.at);
                self.refresh(trial.at, gap, Action::Try(slot));
            }
            hold
        } else {
            self.start(Action::Try(slot));
            return Progress::UnderWay;
        };
        self.report(Problem::Held(slot, hold));
        if let Hold::RootIsNew(until) = hold {
            self.wake_at(until);
        }
        // The fault may be the role's, and only a new leaf shows that it has been mended.
        let may_be_role = matches!(hold, Hold::Paused(_) | Hold::Refused(_) | Hold::EndsNoLater);
        if may_be_role && reason != Reason::IssuerChanged && self.next_issuance(slot).is_none() {
            let failure = issue.task().and_then(|task| self.memory.failure(task));
            let last = failure.map_or(candidate.at, |failure| failure.at.max(candidate.at));
            let gap = (leaf.lifetime() / 10).clamp(Duration::from_secs(1), LONGEST_REISSUE_GAP);
            self.refresh(last, gap, issue);
        }
        Progress::Stuck
    }

    /// Our clock is behind Vault's. The next leaf would be no better, so this one is kept.
    fn await_validity(&mut self, slot: Slot, valid_from: Time) {
        self.report(Problem::Held(slot, Hold::NotYetValid(valid_from)));
        self.wake_at(valid_from);
        if self.spec.is_once && valid_from - self.now <= LONGEST_CLOCK_WAIT {
            self.block_until(valid_from);
        }
    }

    /// The leaf on disk is damaged, or not valid by our clock. If that clock is wrong, the peers
    /// still accept the leaf, and it must not make way for one that they refuse.
    fn replace_invalid(&mut self, slot: Slot, candidate: &Candidate) -> Progress {
        let roots = self.roots_with_additions(Some(candidate));
        if !has_any(&roots, &candidate.leaf.anchors) {
            self.report(Problem::Held(slot, Hold::Untrusted));
            return Progress::Stuck;
        }
        if self.seen.current.leaf.is_some() {
            let Some(trial) = &candidate.trial else {
                self.start(Action::Try(slot));
                return Progress::UnderWay;
            };
            if let Some(peer) = trial.verdicts.iter().position(|peer| peer.takes_current) {
                self.report(Problem::Held(slot, Hold::Refused(peer)));
                let gap = self.vault_retry_gap(trial.at - candidate.at);
                self.refresh(trial.at, gap, Action::Try(slot));
                return Progress::Stuck;
            }
        }
        self.attempt(self.install(LeafSource::Candidate(slot), roots));
        Progress::UnderWay
    }

    fn issue(&mut self, slot: Slot, action: Action) -> Progress {
        if let Some(at) = self.next_issuance(slot) {
            self.report(Problem::TooManyIssuances);
            self.wake_at(at);
            return Progress::Stuck;
        }
        if self.attempt(action) { Progress::Stuck } else { Progress::UnderWay }
    }

    /// `None` if it may be now.
    fn next_issuance(&self, slot: Slot) -> Option<Time> {
        let issuances = &self.memory.stored.issuances[slot as usize];
        let next = *issuances.last()? + self.interval;
        (issuances.len() >= ISSUANCE_BURST as usize && next > self.now).then_some(next)
    }

    fn usable_candidate(&self, slot: Slot) -> Option<&'a Candidate> {
        let candidate = self.seen.candidate(slot)?;
        let leaf = &candidate.leaf;
        let is_outdated = candidate.at < self.memory.run.pause_ended_at
            || leaf.due(self.spec) <= self.now
            || (slot == Slot::Preferred && self.has_other_issuer(leaf));
        (!is_outdated).then_some(candidate)
    }

    /// The issuer of the leaf in use, if Vault still has it and it is not the one that is stuck.
    fn stopgap_issuer(&self, leaf: &Leaf, preferred: Option<&Candidate>) -> Option<Digest> {
        let poll = self.seen.poll.as_ref()?;
        let stuck = match preferred {
            Some(candidate) => candidate.issuer.chain.first().map(|ca| ca.id),
            None => poll.signer(),
        };
        if stuck.is_some_and(|stuck| leaf.issuers.contains(&stuck)) {
            return None;
        }
        let mut listed = poll.issuers.iter().filter_map(|issuer| issuer.chain.first());
        listed.find(|ca| leaf.issuers.contains(&ca.id)).map(|ca| ca.id)
    }

    /// Why `candidate` may not replace `leaf`, which is valid.
    fn hold(&self, candidate: &Candidate, trial: &Trial, leaf: &Leaf) -> Option<Hold> {
        let place_of = |verdict| trial.verdicts.iter().position(|it| it.verdict == verdict);
        if let Some(peer) = place_of(Acceptance::Refuses) {
            return Some(Hold::Refused(peer));
        }
        let current = &self.seen.current;
        let mut roots = candidate.leaf.anchors.clone();
        roots.retain(|anchor| has(&current.roots, anchor.id));
        if roots.is_empty() {
            let wanted = self.roots_with_additions(Some(candidate));
            let is_coming = has_any(&wanted, &candidate.leaf.anchors);
            return Some(if is_coming { Hold::RootUnconfirmed } else { Hold::Untrusted });
        }
        let is_new_root = !has_any(&roots, &leaf.anchors);
        let is_loaded = if is_new_root { self.has_loaded_any(&roots) } else { Some(true) };
        if is_loaded == Some(false) {
            return Some(Hold::RootUnconfirmed);
        }
        // All that is left is lack of knowledge, which must not let the leaf in use expire.
        if self.now >= leaf.last_stretch() {
            return None;
        }
        let vault = trial.verdicts.iter().position(|peer| peer.is_vault);
        let vault_accepts =
            trial.verdicts.iter().any(|peer| peer.is_vault && peer.verdict == Acceptance::Accepts);
        if let Some(vault) = vault.filter(|_| !vault_accepts) {
            return Some(Hold::NoVerdict(vault));
        }
        if !is_new_root {
            return None;
        }
        if let Some(peer) = place_of(Acceptance::Unknown) {
            return Some(Hold::NoVerdict(peer));
        }
        if is_loaded.is_none() {
            return Some(Hold::RootUnconfirmed);
        }
        let written = current.roots_changed_at.filter(|_| !self.spec.has_named_peers)?;
        let spread_time = self.vault_interval * 2;
        written.is_within(spread_time, self.now).then(|| Hold::RootIsNew(written + spread_time))
    }

    fn install(&self, leaf: LeafSource, roots: Vec<Ca>) -> Action {
        Action::Install {
            leaf,
            own_roots: self.own_among(&roots),
            stand_ins: self.stand_ins_among(&roots),
            roots,
        }
    }
}

const LONGEST_REISSUE_GAP: Duration = Duration::from_secs(600);
/// The end of a lease is worked out from two times in whole seconds.
const ROUNDING_OF_ENDS: Duration = Duration::from_secs(2);
const JUST_AFTER: Duration = Duration::from_millis(100);
