//! The guarantees of docs/renew.md, checked before each action against what is truly so.

use crate::cli::renew::plan::action::{Action, LeafSource};
use crate::cli::renew::plan::facts::{FileState, Slot, Verdict};
use crate::cli::renew::plan::planner::{Plan, State};
use crate::cli::renew::plan::simulation::host::Host;
use crate::cli::renew::plan::simulation::vault::Layout;
use crate::cli::renew::plan::simulation::world::{Violation, World};
use crate::cli::renew::plan::time::Time;
use crate::hashicorp::vault::anchors::{Ca, has, has_any};

fn require(holds: bool, invariant: u8, otherwise: &'static str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation(invariant, otherwise)) }
}

impl World {
    pub(super) fn check(&mut self, index: usize, plan: &Plan) -> Result<(), Violation> {
        let host = &self.hosts[index];
        let clock = host.clock(self.now);
        let adopts = matches!(plan.action, Action::Adopt | Action::Wait { .. });
        require(
            !host.seen.needs_adoption || adopts,
            1,
            "it goes on with names that are not its own",
        )?;
        if plan.state == State::Confirmed && plan.problems.is_empty() {
            let leaf = host.current.facts.usable_leaf(clock);
            require(leaf.is_some(), 7, "it is healthy with files that are not valid")?;
            // It may be wrong about a process that has changed since the last look.
            let is_known = host.spec.listeners.is_empty() || host.history.was_seen_served;
            require(host.seen.is_confirmed && is_known, 7, "it is healthy and not confirmed")?;
        }
        self.steps += 1;
        require(self.steps < MAX_STEPS, 10, "it never waits")?;
        if self.is_calm {
            let is_valid = host.process.leaf.facts.is_valid(self.now);
            require(is_valid, 10, "a certificate has expired though Vault could renew it")?;
        }
        match &plan.action {
            Action::Install { leaf, roots, .. } => {
                self.check_roots(host, *leaf, roots)?;
                self.check_leaf(host, *leaf, roots)
            }
            Action::Signal => self.check_signal(host),
            Action::Confirm if host.spec.listeners.is_empty() => {
                require(host.history.was_told, 8, "a failed command has counted as a signal")
            }
            Action::Confirm => {
                require(host.history.was_seen_served, 2, "it confirms what it has not seen")
            }
            Action::Issue { slot, .. } => {
                // A burst of ten, and one in each interval.
                let is_recent = |(at, of): &&(Time, Slot)| of == slot && at.0 > self.now.0 - 30_000;
                let count = host.history.issuances.iter().filter(is_recent).count();
                self.hosts[index].history.last_issue_attempt = self.now;
                require(count < 14, 9, "it floods Vault")
            }
            Action::Wait { is_busy: false, .. } => self.check_rest(index),
            _ => Ok(()),
        }
    }

    fn check_roots(&self, host: &Host, source: LeafSource, roots: &[Ca]) -> Result<(), Violation> {
        let leaf = host.leaf_from(source);
        let is_whole = leaf.is_some_and(|leaf| has_any(roots, &leaf.facts.anchors));
        require(is_whole, 1, "it writes a set that is not whole")?;
        let old = &host.current.facts.roots;
        for root in old.iter().filter(|root| !has(roots, root.id)) {
            require(root.id != self.foreign_root.id, 3, "a foreign root leaves")?;
            let (Some(polled), Some(surveyed)) = (&host.history.polled_cas, &host.history.surveyed)
            else {
                return Err(Violation(2, "a root leaves though an input is unknown"));
            };
            require(!has(polled, root.id), 3, "a root leaves that Vault has")?;
            let needs = |anchors: &[Ca]| has(anchors, root.id) && !has_any(roots, anchors);
            require(!needs(surveyed), 3, "a root leaves that Vault's chain needs")?;
            let is_seen = !host.spec.listeners.is_empty();
            require(
                !is_seen || !needs(&host.process.leaf.facts.anchors),
                3,
                "a root leaves that the listener needs",
            )?;
        }
        for root in roots.iter().filter(|root| !has(old, root.id)) {
            match self.vault.layout {
                Layout::Narrow => require(!root.is_root, 4, "trust widens")?,
                Layout::Roots | Layout::Wide | Layout::OfflineRoot => {
                    // It narrows where it cannot tell what a file says, and then stays narrow.
                    let is_unknown = host.history.polled_cas.is_none()
                        || host.current.facts.ca_file != FileState::Good;
                    let is_narrow = is_unknown || old.iter().any(|ca| !ca.is_root);
                    require(root.is_root || is_narrow, 4, "an intermediate is written as a root")?;
                }
            }
        }
        Ok(())
    }

    fn check_leaf(&self, host: &Host, source: LeafSource, roots: &[Ca]) -> Result<(), Violation> {
        let clock = host.clock(self.now);
        let (Some(old), Some(new)) = (host.current.facts.valid_leaf(clock), host.leaf_from(source))
        else {
            return Ok(());
        };
        if let Some((harmful, until)) =
            host.history.harm.as_ref().filter(|_| host.current.is_whole())
        {
            let kind = harmful.facts.leaf.as_ref().map(|leaf| leaf.kind);
            let is_alike = kind == Some(new.facts.kind) && harmful.facts.roots == roots;
            require(
                !is_alike || self.now >= *until,
                9,
                "a set that did harm is written again at once",
            )?;
        }
        let LeafSource::Candidate(slot) = source else { return Ok(()) };
        let is_late = clock >= old.last_stretch();
        match host.history.verdicts[slot as usize] {
            None => return Err(Violation(5, "a leaf is written untried")),
            Some(Verdict::Refuses) => {
                return Err(Violation(5, "a leaf is written that Vault refuses"));
            }
            Some(Verdict::Unknown) => {
                require(is_late, 5, "a leaf is written with no word from Vault")?
            }
            Some(Verdict::Accepts) => {}
        }
        let mut new_roots = new.facts.anchors.clone();
        new_roots.retain(|anchor| has(roots, anchor.id));
        let is_confirmed = has_any(&new_roots, &old.anchors)
            || host.confirmed.as_ref().is_some_and(|set| has_any(&set.facts.roots, &new_roots));
        // A process that is silent must not let the certificate expire.
        let is_excused =
            is_late && !host.spec.listeners.is_empty() && !host.history.was_seen_served;
        require(is_confirmed || is_excused, 5, "a leaf is written before its root is confirmed")
    }

    fn check_signal(&self, host: &Host) -> Result<(), Violation> {
        let clock = host.clock(self.now);
        require(host.current.facts.usable_leaf(clock).is_some(), 6, "it signals for torn files")?;
        if host.history.has_rolled_back && host.memory.stored.rollback.is_some() {
            return Ok(());
        }
        let is_seen_up = host.spec.listeners.is_empty() || host.history.look_before == Some(true);
        require(is_seen_up, 6, "it signals with no fresh look at a listener that is up")?;
        let slot = host.spec.verify_timeout;
        let wait = host.spec.turn.map(|turn| turn.wait(slot, clock)).unwrap_or_default();
        // With no listener, all that it knows is the confirmed set.
        let confirmed = host.confirmed.as_ref().and_then(|set| set.facts.leaf.as_ref());
        let served = host.seen.look.as_ref().and_then(|look| look.listeners[0].served.as_ref());
        let end = served.map(|it| it.expires).or(confirmed.map(|leaf| leaf.expires));
        let is_urgent = clock + wait + slot >= end.unwrap_or(host.process.leaf.facts.expires);
        require(wait.is_zero() || is_urgent, 6, "it signals out of turn")
    }

    /// It is about to wait, so it must not owe a signal or an issuance.
    fn check_rest(&mut self, index: usize) -> Result<(), Violation> {
        let now = self.now;
        let host = &mut self.hosts[index];
        let clock = host.clock(now);
        let leaf = host.current.facts.usable_leaf(clock).filter(|_| !host.seen.needs_adoption);
        let needs_signal = if host.spec.listeners.is_empty() {
            !host.seen.is_confirmed
        } else {
            !host.serves_current()
        };
        if leaf.is_none() || !needs_signal || !host.process.is_up {
            host.history.last_signal_attempt = now;
        }
        // Two intervals allow for a look, and for calls to a Vault that is silent.
        let last = host.history.last_signal_attempt.0;
        let left = (host.process.leaf.facts.expires.0 - host.skew - last).max(0);
        require(now.0 <= last + left / 2 + 25_000, 8, "it has given up on the signal")?;

        let is_due = leaf.is_some_and(|leaf| leaf.due(&host.spec).0 + 15_000 < clock.0);
        let has_tried = host.history.last_issue_attempt.0 + 25_000 > now.0;
        let is_stuck = is_due && !has_tried && host.candidates[0].is_none();
        require(!is_stuck, 2, "something unknown keeps it from issuing")
    }
}

/// Far more than the longest story takes.
const MAX_STEPS: u32 = 30_000;
