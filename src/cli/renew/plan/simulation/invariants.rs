//! Checks each plan against what is truly so, before its action begins.

use super::host::Host;
use super::process::CertificateSet;
use super::rules::{Checks, Rule};
use super::vault::{Layout, RealLeaf, end_of};
use super::world::World;
use crate::cli::renew::plan::action::{Action, Hold, LeafSource, Problem};
use crate::cli::renew::plan::facts::{Acceptance, Earlier, FileState, Slot};
use crate::cli::renew::plan::planner::{Plan, State};
use crate::cli::renew::plan::time::Time;
use crate::hashicorp::vault::anchors::Ca;

impl World {
    pub(super) fn check(&mut self, index: usize, plan: &Plan, state: State) -> Result<(), Rule> {
        self.steps += 1;
        self.checks.require(Rule::Waits, self.steps < MAX_STEPS)?;
        self.note(index, plan, state);
        self.check_reports(index, plan, state)?;
        let Self { hosts, checks, vault, now, .. } = self;
        let host = &hosts[index];
        if host.seen.needs_adoption {
            let adopts = matches!(plan.action, Action::Adopt | Action::Wait { .. });
            checks.require(Rule::TakesOverTheNamesFirst, adopts)?;
        }
        if self.is_calm {
            let works = |leaf: &RealLeaf| {
                leaf.is_valid_at(*now) && leaf.lease_end.is_none_or(|end| *now < end)
            };
            checks.require(Rule::LetsNothingExpire, host.process.served().all(works))?;
        }
        if host.history.lacks_usage && !host.seen.needs_adoption {
            let is_idle = matches!(plan.action, Action::Wait { is_busy: false, .. });
            checks.require(Rule::FollowsTheRolesUsage, !is_idle || !plan.problems.is_empty())?;
        }
        let clock = host.clock(*now);
        for slot in [Slot::Preferred, Slot::Stopgap] {
            if let (Some([Acceptance::Unknown, _]), Some(_), Some(old)) = (
                host.history.verdicts[slot as usize],
                &host.candidates[slot as usize],
                &host.current.leaf,
            ) && old.is_valid_at(clock)
                && !is_late(old, clock)
            {
                let source = LeafSource::Candidate(slot);
                let writes = matches!(plan.action, Action::Install { leaf, .. } if leaf == source);
                checks.require(Rule::WaitsForVaultsVerdict, !writes)?;
            }
        }
        match &plan.action {
            Action::Install { leaf: source, roots, .. } => {
                let leaf = host.leaf_from(*source);
                checks
                    .require(Rule::WritesWholeSets, leaf.is_some_and(|it| it.chains_to(roots)))?;
                if *source == LeafSource::Confirmed {
                    check_restored_leaf(checks, host, leaf.unwrap())?;
                }
                check_leaf(checks, host, *source, roots, *now)?;
                self.check_removed_roots(index, roots)?;
                self.check_added_roots(index, roots)
            }
            Action::RollBack(to) => {
                let set = if *to == Earlier::Confirmed { &host.confirmed } else { &host.previous };
                let set = set.as_ref().unwrap();
                if vault.is_revoked(set.leaf.as_ref().unwrap(), *now) {
                    let has_asked = now.0 - host.history.last_poll.0 <= 5_000;
                    checks.require(Rule::RestoresNoRevokedLeaf, has_asked)?;
                }
                check_rollback(checks, host, set, *now)
            }
            Action::Signal => check_signal(checks, host, *now),
            Action::Confirm if host.spec.listeners.is_empty() => {
                checks.require(Rule::TakesNoFailureForASignal, host.history.was_told)
            }
            Action::Confirm => {
                checks.require(Rule::ConfirmsWhatItHasSeen, host.has_seen_served(&host.current))
            }
            Action::Issue { slot, .. } => {
                // A burst of ten, and one in each polling interval.
                let window = 3 * (host.history.shortest_lifetime / 10).clamp(1_000, 60_000);
                let is_recent = |(at, of): &&(Time, Slot)| of == slot && at.0 > now.0 - window;
                let count = host.history.issuances.iter().filter(is_recent).count();
                if count < 10 { Ok(()) } else { checks.require(Rule::BoundsIssuances, count < 14) }
            }
            Action::Wait { is_busy: false, .. } => self.check_rest(index),
            Action::Wait { is_busy: true, .. }
            | Action::Adopt
            | Action::Poll(_)
            | Action::Glance { .. }
            | Action::Survey
            | Action::ProbeListeners
            | Action::Try(_) => Ok(()),
        }
    }

    fn note(&mut self, index: usize, plan: &Plan, state: State) {
        let Host { history, current, seen, .. } = &mut self.hosts[index];
        for id in seen.poll.iter().flat_map(|poll| &poll.revoked) {
            if !history.heard_revoked.contains(id) {
                history.heard_revoked.push(*id);
            }
        }
        let is_acting = plan.action.task().is_some();
        let is_at_rest = state == State::Confirmed && plan.problems.is_empty() && !is_acting;
        history.at_rest_since = is_at_rest.then(|| history.at_rest_since.unwrap_or(self.now));
        if let Some(leaf) = &current.facts.leaf {
            history.shortest_lifetime =
                history.shortest_lifetime.min(leaf.ends.0 - leaf.issued_at.0);
        }
        if matches!(plan.action, Action::Issue { .. }) {
            history.last_issue_attempt = self.now;
        }
    }

    fn check_reports(&mut self, index: usize, plan: &Plan, state: State) -> Result<(), Rule> {
        let Self { hosts, checks, now, .. } = self;
        let host = &hosts[index];
        let history = &host.history;
        let clock = host.clock(*now);
        let is_good = |leaf: &RealLeaf| {
            leaf.is_valid_at(clock) && !history.heard_revoked.contains(&leaf.facts.id)
        };
        if matches!(state, State::Confirmed | State::Renewing) && plan.problems.is_empty() {
            let leaf = host.current.usable_leaf(clock);
            checks.require(Rule::IsHealthyWithValidFiles, leaf.is_some())?;
            // It may be wrong about a process that has changed since the last look.
            let is_served = if state == State::Confirmed {
                host.seen.is_confirmed && host.has_seen_served(&host.current)
            } else {
                history.seen_served.len() == host.spec.listeners.len()
                    && history.seen_served.iter().all(|leaf| is_good(leaf) || history.has_lost_data)
                    && host.confirmed.iter().any(|set| set.usable_leaf(clock).is_some())
            };
            checks.require(Rule::IsHealthyWhenServed, is_served)?;
            if let Some(listed) = &history.seen_listed
                && state == State::Confirmed
                && !history.has_lost_data
            {
                let lets_us_in = leaf.is_some_and(|leaf| leaf.chains_to(listed));
                checks.require(Rule::IsHealthyWithCurrentCas, lets_us_in)?;
            }
        }
        let is_in_renewal = matches!(plan.action, Action::Wait { is_busy: true, .. })
            && plan.problems.is_empty()
            && !host.seen.is_confirmed
            && !history.was_told
            && host.current.usable_leaf(clock).is_some_and(is_good);
        if let Some(confirmed) = host.confirmed.as_ref().filter(|_| self.is_calm && is_in_renewal)
            && confirmed.usable_leaf(clock).is_some_and(is_good)
            && host.has_seen_served(confirmed)
        {
            checks.require(Rule::StaysHealthyInARenewal, state == State::Renewing)?;
        }
        let is_held = |wanted: fn(&Hold) -> bool| {
            let is_it =
                |it: &Problem| matches!(it, Problem::Held(Slot::Preferred, hold) if wanted(hold));
            plan.problems.iter().any(is_it)
        };
        if let (Some(new), Some(old)) = (&host.candidates[0], &host.current.leaf) {
            if history.was_forced_since_harm {
                let is_paused = is_held(|hold| matches!(hold, Hold::Paused(_)));
                checks
                    .require(Rule::EndsThePauseWhenForced, !is_paused || history.has_lost_data)?;
            }
            if !new.is_capped && new.facts.ends.0 < old.facts.ends.0 - 3_000 {
                let is_spurned = is_held(|hold| *hold == Hold::EndsNoLater);
                checks.require(Rule::TakesAShorterLifetime, !is_spurned)?;
            }
        }
        Ok(())
    }

    fn check_removed_roots(&mut self, index: usize, roots: &[Ca]) -> Result<(), Rule> {
        let Self { hosts, checks, .. } = self;
        let host = &hosts[index];
        let history = &host.history;
        for root in &host.current.facts.roots {
            if roots.contains(root) || end_of(root) <= host.clock(self.now) {
                continue;
            }
            checks.require(Rule::KeepsForeignRoots, Some(*root) != self.foreign_root)?;
            let known = history.polled_cas.as_ref().zip(history.surveyed.as_ref());
            checks.require(Rule::RemovesNoRootOnAGuess, known.is_some())?;
            let (polled, surveyed) = known.unwrap();
            checks.require(Rule::KeepsGivenRoots, !polled.contains(root))?;
            for leaf in surveyed.iter().map(|leaf| &**leaf).chain(&history.seen_served) {
                let is_cut_off = leaf.chains_to(&[*root]) && !leaf.chains_to(roots);
                checks.require(Rule::KeepsRootsThatAChainNeeds, !is_cut_off)?;
            }
        }
        Ok(())
    }

    fn check_added_roots(&mut self, index: usize, roots: &[Ca]) -> Result<(), Rule> {
        let Self { hosts, checks, vault, .. } = self;
        let host = &hosts[index];
        let old = &host.current.facts;
        for root in roots.iter().filter(|root| !old.roots.contains(root)) {
            let Some(issuer) = vault.issuers.iter().find(|it| [it.own, it.root].contains(root))
            else {
                continue;
            };
            if vault.layout == Layout::Narrow {
                checks.require(Rule::KeepsTrustNarrow, !root.is_root)?;
                continue;
            }
            // It narrows where it cannot tell what a file says, and then stays narrow.
            let is_unknown = host.history.polled_cas.is_none() || old.ca_file != FileState::Good;
            let is_narrow = is_unknown || old.roots.iter().any(|ca| !ca.is_root);
            let has_heard_of_root =
                host.history.polled_cas.iter().any(|it| it.contains(&issuer.root));
            let stands_in = !roots.contains(&issuer.root) && !has_heard_of_root;
            checks.require(
                Rule::WritesNoIntermediateForARoot,
                root.is_root || is_narrow || stands_in,
            )?;
        }
        Ok(())
    }

    /// It is about to wait, so it must not owe a signal or an issuance.
    fn check_rest(&mut self, index: usize) -> Result<(), Rule> {
        let Self { hosts, checks, now, .. } = self;
        let host = &mut hosts[index];
        let clock = host.clock(*now);
        // Two polling intervals allow for a look, and the rest for calls to a Vault that is silent.
        let slack = 2 * (self.lifetime / 10).min(60_000) + 8_000;
        let leaf = host.current.usable_leaf(clock).filter(|_| !host.seen.needs_adoption);
        let Some(leaf) = leaf.map(|leaf| &leaf.facts) else {
            host.history.last_signal_attempt = *now;
            return Ok(());
        };
        let is_blind = host.spec.listeners.is_empty();
        let is_behind = |it: &&RealLeaf| {
            if is_blind { !host.seen.is_confirmed } else { it.facts.id != leaf.id }
        };
        match host.process.served().filter(is_behind).map(|it| it.facts.expires.0).max() {
            None => host.history.last_signal_attempt = *now,
            Some(end) => {
                let last = host.history.last_signal_attempt.0;
                let left = (end.max(leaf.expires.0) - host.skew - last).max(0);
                checks.require(Rule::KeepsSignalling, now.0 <= last + left / 2 + slack)?;
            }
        }
        let is_issuing =
            host.candidates[0].is_some() || host.history.last_issue_attempt.0 + slack > now.0;
        let due = leaf.issued_at.0 + (leaf.ends.0 - leaf.issued_at.0) * 7 / 10;
        if due + slack < clock.0 {
            checks.require(Rule::IssuesWhenDue, is_issuing)?;
        }
        Ok(())
    }
}

fn check_leaf(
    checks: &mut Checks,
    host: &Host,
    source: LeafSource,
    roots: &[Ca],
    now: Time,
) -> Result<(), Rule> {
    let clock = host.clock(now);
    let history = &host.history;
    let (Some(old), Some(new)) = (&host.current.leaf, host.leaf_from(source)) else {
        return Ok(());
    };
    if !old.is_valid_at(clock) {
        // The peers go by the true clock.
        if let LeafSource::Candidate(slot) = source
            && old.is_valid_at(now)
        {
            checks.require(Rule::TriesEachLeaf, history.verdicts[slot as usize].is_some())?;
            checks.require(Rule::WritesNoRefusedLeaf, !history.is_worse[slot as usize])?;
        }
        return Ok(());
    }
    if let Some((harmful, until)) = history.harm.as_ref().filter(|_| host.current.is_whole()) {
        let kind = harmful.facts.leaf.as_ref().map(|leaf| leaf.kind);
        if kind == Some(new.facts.kind) && harmful.facts.roots == roots {
            checks.require(Rule::PausesAfterHarm, now >= *until)?;
        }
    }
    let LeafSource::Candidate(slot) = source else { return Ok(()) };
    let verdicts = history.verdicts[slot as usize];
    checks.require(Rule::TriesEachLeaf, verdicts.is_some())?;
    checks.require(Rule::WritesNoRefusedLeaf, !verdicts.unwrap().contains(&Acceptance::Refuses))?;
    let mut its_roots = new.facts.anchors.clone();
    its_roots.retain(|anchor| roots.contains(anchor));
    if old.chains_to(&its_roots) {
        return Ok(());
    }
    let is_confirmed = host.confirmed.as_ref().is_some_and(|set| new.chains_to(&set.facts.roots));
    // A process that is silent must not let the certificate expire.
    let is_excused = is_late(old, clock) && !host.has_seen_served(&host.current);
    checks.require(Rule::HasTheRootLoadedFirst, is_confirmed || is_excused)
}

/// A sixth of its lifetime is left, or less.
fn is_late(leaf: &RealLeaf, clock: Time) -> bool {
    (leaf.facts.ends.0 - clock.0) * 6 <= leaf.facts.ends.0 - leaf.facts.issued_at.0
}

fn check_restored_leaf(checks: &mut Checks, host: &Host, leaf: &RealLeaf) -> Result<(), Rule> {
    let is_known = host.history.heard_revoked.contains(&leaf.facts.id);
    checks.require(Rule::RestoresNoRevokedLeaf, !is_known || host.history.has_lost_data)
}

fn check_rollback(
    checks: &mut Checks,
    host: &Host,
    set: &CertificateSet,
    now: Time,
) -> Result<(), Rule> {
    check_restored_leaf(checks, host, set.leaf.as_ref().unwrap())?;
    let comes_back = |root: &Ca| set.facts.roots.contains(root) && host.clock(now) < end_of(root);
    checks.require(Rule::RestoresNoRemovedRoot, !host.history.removed_roots.iter().any(comes_back))
}

fn check_signal(checks: &mut Checks, host: &Host, now: Time) -> Result<(), Rule> {
    let clock = host.clock(now);
    let leaf = host.current.usable_leaf(clock);
    checks.require(Rule::SignalsForWholeFiles, leaf.is_some())?;
    if host.history.is_rolling_back {
        return Ok(());
    }
    if !host.spec.listeners.is_empty() {
        checks.require(Rule::SignalsAfterAFreshLook, host.history.look_before == Some(true))?;
    }
    let Some(turn) = host.spec.turn else { return Ok(()) };
    let slot = host.spec.verify_timeout.as_millis() as i64;
    let round = slot * i64::from(turn.count);
    let is_ours = (clock.0 / slot) % i64::from(turn.count) == i64::from(turn.index);
    // With no listener, all that it knows is the confirmed set.
    let confirmed = host.confirmed.as_ref().and_then(|set| set.leaf.as_deref());
    let mut known = host.history.seen_served.iter().chain(confirmed).chain(leaf);
    let is_urgent = known.any(|leaf| leaf.facts.expires.0 <= clock.0 + round + slot);
    checks.require(Rule::SignalsInItsTurn, (is_ours && clock.0 % slot < slot / 2) || is_urgent)
}

/// Far more than the longest story takes.
const MAX_STEPS: u32 = 60_000;
