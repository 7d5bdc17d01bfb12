//! Runs each host's loop, and does to the model what its actions would do.

use std::time::Duration;

use fastrand::Rng;

use crate::cli::renew::plan::action::{Action, LeafSource, Outcome};
use crate::cli::renew::plan::facts::{
    Candidate, Earlier, FileState, ListenerSnapshot, PeerVerdict, Poll, RoleAccess, RoleState,
    SetFacts, Slot, Spec, Survey, Trial, Verdict,
};
use crate::cli::renew::plan::planner::{Plan, State};
use crate::cli::renew::plan::simulation::bugs::{Bug, plan_with};
use crate::cli::renew::plan::simulation::host::{CertificateSet, Host, Process};
use crate::cli::renew::plan::simulation::vault::{Layout, Vault};
use crate::cli::renew::plan::time::{Time, Turn};
use crate::hashicorp::vault::anchors::{Ca, Issuer};
use crate::util::digest::Digest;

pub(super) struct World {
    pub(super) rng: Rng,
    pub(super) now: Time,
    pub(super) vault: Vault,
    /// The first is Vault's own, and reaches it by a Unix socket. The others call it with the files
    /// that they renew.
    pub(super) hosts: Vec<Host>,
    /// A root in each CA file that neither Vault nor `--ca` has given.
    pub(super) foreign_root: Ca,
    /// One action in this many is followed by a crash, and as many are preceded by one.
    pub(super) crash_odds: Option<u32>,
    /// Nothing happens that could keep Vault from issuing a leaf that is accepted.
    pub(super) is_calm: bool,
    pub(super) bug: Option<Bug>,
    pub(super) is_traced: bool,
    pub(super) steps: u32,
}

/// The number of the invariant, and how it was broken.
#[derive(Debug)]
pub(super) struct Violation(pub(super) u8, pub(super) &'static str);

impl World {
    pub(super) fn new(seed: u64, bug: Option<Bug>, is_traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let now = Time(1_000_000_000 + rng.i64(0..100_000));
        let layouts = [Layout::Roots, Layout::Wide, Layout::Narrow, Layout::OfflineRoot];
        let mut vault = Vault::new(layouts[rng.usize(..4)], LIFETIME);
        let foreign_root = vault.new_ca(true);
        let is_calm = rng.u8(..3) == 0;
        let mut hosts = Vec::new();
        for index in 0..if rng.u8(..4) == 0 { 3 } else { 2 } {
            let leaf = vault.sign(0, Time(now.0 - rng.i64(0..60_000)), rng.f64());
            let roots = vec![vault.first_ca(), foreign_root];
            let facts = SetFacts {
                id: vault.new_id(),
                leaf: Some(leaf.facts.clone()),
                roots: roots.clone(),
                ca_file: FileState::Good,
                own_roots: Vec::new(),
                roots_changed_at: None,
            };
            let has_listener = index == 0 || rng.u8(..4) > 0;
            let spec = Spec {
                writes: true,
                delivers: true,
                signals: true,
                is_once: index > 0 && rng.u8(..5) == 0,
                listeners: Vec::from_iter(has_listener.then(|| vault.new_id())),
                has_named_peers: false,
                verify_timeout: Duration::from_millis(600),
                turn: (rng.u8(..3) == 0).then_some(Turn { index, count: 3 }),
                renew_at: (rng.u8(..20) == 0).then_some(0.1),
                trust: None,
                spread: rng.f64(),
            };
            let process = Process {
                is_up: true,
                leaf: leaf.clone(),
                client_cas: roots,
                reloads_client_cas: index > 0,
                lists_client_cas: index == 0 || rng.bool(),
                dies_of_harm: index > 0 && rng.bool(),
                ignores_signals: false,
                has_failing_command: false,
            };
            hosts.push(Host::new(spec, CertificateSet { facts, leaf: Some(leaf) }, process, now));
        }
        let crash_odds = rng.bool().then_some(30);
        Self { rng, now, vault, hosts, foreign_root, crash_odds, is_calm, bug, is_traced, steps: 0 }
    }

    /// Lets the hosts run until `end`.
    pub(super) fn run_until(&mut self, end: Time) -> Result<(), Violation> {
        loop {
            let mut next = 0;
            for index in 1..self.hosts.len() {
                if self.hosts[index].wake.0 < self.hosts[next].wake.0 {
                    next = index;
                }
            }
            if self.hosts[next].wake.0 >= end.0 {
                self.now = end;
                return Ok(());
            }
            self.now.0 = self.now.0.max(self.hosts[next].wake.0);
            self.step(next)?;
        }
    }

    /// Whether a call of that host's gets an answer from Vault's listener.
    pub(super) fn reaches_vault(&self, index: usize) -> bool {
        let server = &self.hosts[0].process;
        let host = &self.hosts[index];
        let has_handshake = || {
            host.client.is_whole()
                && server.is_trusted_by(&host.client.facts.roots, host.clock(self.now))
                && host.client.leaf.as_ref().is_some_and(|leaf| server.accepts(leaf, self.now))
        };
        server.is_up && (index == 0 || has_handshake())
    }

    fn step(&mut self, index: usize) -> Result<(), Violation> {
        let host = &mut self.hosts[index];
        let clock = host.clock(self.now);
        let plan = plan_with(self.bug, host, clock);
        if self.is_traced {
            println!(
                "{} host {index}: {:?} {:?} {:?}",
                self.now.0, plan.action, plan.state, plan.problems
            );
        }
        self.check(index, &plan)?;
        let Plan { action, memory, new_work, problems, state, .. } = plan;
        let is_acting = action.task().is_some();
        let crashes = |rng: &mut Rng| self.crash_odds.is_some_and(|odds| rng.u32(..odds) == 0);
        let is_lost_before = crashes(&mut self.rng);
        let is_lost_after = crashes(&mut self.rng);

        let host = &mut self.hosts[index];
        let is_at_rest = state == State::Confirmed && problems.is_empty() && !is_acting;
        host.history.at_rest_since =
            is_at_rest.then(|| host.history.at_rest_since.unwrap_or(self.now));
        host.memory = memory;
        if !host.is_disk_full && host.stored != host.memory.stored {
            host.stored = host.memory.stored.clone();
        }
        host.wake = Time(self.now.0 + 5);
        if let Action::Wait { until, is_busy } = action {
            host.wake = Time(until.0 - host.skew);
            if host.spec.is_once && !is_busy {
                // A timer starts the next run.
                host.wake = Time(self.now.0 + 8_000);
                host.restart_renew();
                return Ok(());
            }
        }
        if is_lost_before {
            host.restart_renew();
            return Ok(());
        }
        let outcome = self.act(index, &action);
        let host = &mut self.hosts[index];
        let end = if matches!(action, Action::Wait { .. }) { clock } else { host.clock(host.wake) };
        host.memory.record(&action, outcome, end);
        if !host.is_disk_full && matches!(action, Action::Issue { .. }) && !is_lost_after {
            host.stored = host.memory.stored.clone();
        }
        if is_lost_after {
            host.restart_renew();
        } else if host.is_hangup_pending && new_work.is_empty() {
            host.is_hangup_pending = false;
            host.memory.wake(end);
            host.wake = host.wake.min(Time(self.now.0 + 5));
            host.history.harm = None;
        }
        Ok(())
    }

    fn act(&mut self, index: usize, action: &Action) -> Outcome {
        let now = self.now;
        let host = &mut self.hosts[index];
        host.history.look_before = None;
        // A link needs no block, so only a new set fails on a full disk.
        if host.is_disk_full && matches!(action, Action::Adopt | Action::Install { .. }) {
            return Outcome::Failed;
        }
        let at = host.clock(host.wake);
        match action {
            Action::Adopt => {
                host.seen.needs_adoption = false;
                host.read_directory();
            }
            Action::Poll(access) => self.poll(index, *access),
            Action::Survey => self.survey(index),
            Action::ProbeListeners => {
                let listeners = vec![host.look_at_process(now)];
                let set = host.current.facts.id;
                let took = Duration::from_millis(5);
                host.seen.look = Some(ListenerSnapshot { at, took, set, listeners });
                host.history.look_before = Some(host.process.is_up);
                host.history.was_seen_served = host.process.is_up && host.serves_current();
            }
            Action::Issue { slot, issuer, .. } => return self.issue(index, *slot, *issuer),
            Action::Try(slot) => self.try_on_vault(index, *slot),
            Action::Install { leaf, roots, own_roots } => {
                self.install(index, *leaf, roots, own_roots)
            }
            Action::Signal => {
                host.history.last_signal_attempt = now;
                if !host.process.is_up {
                    return Outcome::NotDone;
                } else if host.process.has_failing_command {
                    return Outcome::Failed;
                } else if !host.process.ignores_signals {
                    host.load_files(false);
                }
                host.history.was_told = true;
            }
            Action::Confirm => {
                host.confirmed = Some(host.current.clone());
                host.read_directory();
            }
            Action::RollBack(to) => {
                let target =
                    if *to == Earlier::Confirmed { &host.confirmed } else { &host.previous };
                let harmful = std::mem::replace(&mut host.current, target.clone().unwrap());
                let left = host.current.facts.leaf.as_ref().unwrap().ends.0 - at.0;
                host.history.harm =
                    (!host.is_disk_full).then_some((harmful, Time(now.0 + left / 3)));
                host.history.has_rolled_back = true;
                host.files_changed();
            }
            Action::Wait { .. } => {}
        }
        Outcome::Done
    }

    /// A call that gets no answer takes a while. Returns whether it got one, and the host's clock then.
    fn call_vault(&mut self, index: usize) -> (bool, Time) {
        let is_answered = self.reaches_vault(index) && !self.vault.is_sealed;
        let host = &mut self.hosts[index];
        if !is_answered {
            host.wake.0 += self.rng.i64(0..2_000);
        }
        (is_answered, host.clock(host.wake))
    }

    fn poll(&mut self, index: usize, access: RoleAccess) {
        let (is_answered, at) = self.call_vault(index);
        let host = &mut self.hosts[index];
        let has_all_issuers = is_answered && !self.vault.hides_issuers;
        let issuers = if has_all_issuers { self.vault.list() } else { Vec::new() };
        host.history.polled_cas = (has_all_issuers && !host.is_extra_ca_cut)
            .then(|| issuers.iter().flat_map(|issuer| issuer.chain.clone()).collect());
        let leaf = host.current.leaf.as_ref().map(|leaf| leaf.facts.id);
        host.seen.poll = Some(Poll {
            at,
            issuers,
            has_all_issuers,
            role: if access == RoleAccess::None { RoleState::NotAsked } else { RoleState::Read },
            revoked: leaf.filter(|leaf| is_answered && self.vault.revoked.contains(leaf)),
            wrong_key: None,
            extra_roots: (!host.is_extra_ca_cut).then(Vec::new),
            is_worth_repeating: !is_answered,
        });
    }

    fn survey(&mut self, index: usize) {
        let server = &self.hosts[0].process;
        let served = server.is_up.then(|| server.leaf.facts.anchors.clone());
        let host = &mut self.hosts[index];
        host.history.surveyed = if index == 0 { Some(Vec::new()) } else { served.clone() };
        let anchors = if index == 0 { Vec::new() } else { vec![served] };
        host.seen.survey = Some(Survey { at: host.clock(host.wake), anchors });
    }

    fn issue(&mut self, index: usize, slot: Slot, issuer: Option<Digest>) -> Outcome {
        let (is_answered, at) = self.call_vault(index);
        let host = &mut self.hosts[index];
        let vault = &mut self.vault;
        let named = vault.issuers.iter().position(|it| Some(it.facts.chain[0].id) == issuer);
        let signer = named.unwrap_or(vault.default);
        let is_allowed = named.is_none() || vault.allows_stopgaps;
        if !is_answered || !is_allowed || !vault.issuers[signer].is_listed {
            return Outcome::NotDone;
        }
        // What cannot be stored cannot be counted across restarts.
        host.history.issuances.extend((!host.is_disk_full).then_some((self.now, slot)));
        let mut leaf = vault.sign(signer, self.now, self.rng.f64());
        if !leaf.facts.is_valid(at) {
            return Outcome::Failed;
        }
        leaf.facts.issued_at = at;
        let guess = host.seen.poll.as_ref().and_then(Poll::signer);
        leaf.facts.expected_issuer = issuer.or(guess);
        leaf.facts.default_issuer = guess.filter(|_| issuer.is_none());
        let issuer = Issuer { is_in_use: true, ..vault.issuers[signer].facts.clone() };
        host.seen.candidates[slot as usize] =
            Some(Candidate { at, leaf: leaf.facts.clone(), issuer, trial: None });
        host.candidates[slot as usize] = Some(leaf);
        host.history.verdicts[slot as usize] = None;
        Outcome::Done
    }

    fn try_on_vault(&mut self, index: usize, slot: Slot) {
        let server = &self.hosts[0].process;
        let host = &self.hosts[index];
        let leaf = host.candidates[slot as usize].as_ref().unwrap();
        let is_heard =
            server.is_up && server.is_trusted_by(&host.client.facts.roots, host.clock(self.now));
        let verdict = match (is_heard, server.accepts(leaf, self.now)) {
            (false, _) => Verdict::Unknown,
            (true, true) => Verdict::Accepts,
            (true, false) => Verdict::Refuses,
        };
        let host = &mut self.hosts[index];
        let last_word = &mut host.history.verdicts[slot as usize];
        if index == 0 {
            *last_word = Some(Verdict::Accepts);
        } else if verdict != Verdict::Unknown || last_word.is_none() {
            *last_word = Some(verdict);
        }
        let at = host.clock(host.wake);
        let candidate = host.seen.candidates[slot as usize].as_mut().unwrap();
        let earlier = candidate.trial.as_ref().and_then(|trial| trial.verdicts.first());
        let verdict = verdict.after(earlier.map_or(Verdict::Unknown, |it| it.verdict));
        let verdicts =
            Vec::from_iter((index > 0).then_some(PeerVerdict { is_vault: true, verdict }));
        candidate.trial = Some(Trial { at, verdicts });
    }

    fn install(&mut self, index: usize, source: LeafSource, roots: &[Ca], own_roots: &[Digest]) {
        let host = &mut self.hosts[index];
        let leaf = host.leaf_from(source).cloned().unwrap();
        if let LeafSource::Candidate(slot) = source {
            for slot in [slot as usize, Slot::Stopgap as usize] {
                host.candidates[slot] = None;
                host.seen.candidates[slot] = None;
            }
        }
        let old = &host.current.facts;
        let facts = SetFacts {
            id: self.vault.new_id(),
            leaf: Some(leaf.facts.clone()),
            roots: roots.to_vec(),
            ca_file: FileState::Good,
            own_roots: own_roots.to_vec(),
            roots_changed_at: if old.roots == roots {
                old.roots_changed_at
            } else {
                Some(host.clock(self.now))
            },
        };
        host.add_set(CertificateSet { facts, leaf: Some(leaf) });
        host.history.has_rolled_back = false;
        host.seen.poll.take_if(|poll| poll.is_worth_repeating);
    }
}

/// So the hosts poll about every 10 s.
pub(super) const LIFETIME: Duration = Duration::from_secs(100);
