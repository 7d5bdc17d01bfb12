//! What the loop of one host reads from the model, and what its actions do to it.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;

use super::bugs::Bug;
use super::host::Login;
use super::process::CertificateSet;
use super::rules::Rule;
use super::vault::{Listing, RealLeaf, end_of};
use super::world::World;
use crate::cli::renew::plan::action::{Action, LeafSource, Reason};
use crate::cli::renew::plan::driver::{self, Change, Next, Outdated, Reading};
use crate::cli::renew::plan::facts::{
    Acceptance, Candidate, Earlier, FileState, ListenerSnapshot, Observed, PeerVerdict, Poll,
    RoleAccess, RoleState, SetFacts, Slot, Spec, Survey, Trial,
};
use crate::cli::renew::plan::memory::Stored;
use crate::cli::renew::plan::planner::Plan;
use crate::cli::renew::plan::time::Time;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::anchors::Ca;
use crate::util::digest::Digest;

impl World {
    pub(super) fn step(&mut self, index: usize) -> Result<(), Rule> {
        let now = self.now;
        let host = &mut self.hosts[index];
        let mut driver = std::mem::take(&mut host.driver);
        host.wake = now;
        if let Some(bug) = self.bug {
            bug.spoil_memory(&mut driver.memory);
        }
        let mut machine = Machine::new(self, index);
        // A step that does not end is a crash.
        let next = driver.step(&mut machine).now_or_never().map(Result::unwrap);
        machine.verdict?;
        if matches!(next, Some(Next::Rest(_))) && machine.take_hangup() {
            driver.hang_up(&mut machine, Change { of_request: false, of_listeners: false });
            self.hosts[index].driver = driver;
            return Ok(());
        }
        let host = &mut self.hosts[index];
        host.driver = driver;
        match next {
            None => host.restart_renew(false),
            Some(Next::Step) => {}
            Some(Next::Rest(_)) if host.spec.is_once => {
                // A timer starts the next run.
                host.wake.0 += (self.vault.lifetime / 20).min(30_000);
                host.restart_renew(false);
            }
            Some(Next::Sleep(pause) | Next::Rest(pause)) => host.wake.0 += pause.as_millis() as i64,
        }
        Ok(())
    }
}

/// One host for one step.
struct Machine<'a> {
    world: &'a mut World,
    index: usize,
    /// What a planted bug has the planner see.
    spoilt: Option<(Spec, Observed)>,
    verdict: Result<(), Rule>,
}

impl<'a> Machine<'a> {
    fn new(world: &'a mut World, index: usize) -> Self {
        Self { world, index, spoilt: None, verdict: Ok(()) }
    }

    fn take_hangup(&mut self) -> bool {
        let host = &mut self.world.hosts[self.index];
        let has_come = std::mem::take(&mut host.is_hangup_pending) && !host.spec.is_once;
        host.history.harm.take_if(|_| has_come);
        has_come
    }

    async fn may_crash(&mut self) {
        let world = &mut *self.world;
        if self.verdict.is_err() || world.crash_odds.is_some_and(|odds| world.rng.u32(..odds) == 0)
        {
            pending().await
        }
    }
}

impl driver::Host for Machine<'_> {
    async fn read(&mut self) -> Result<Reading<'_>, Error> {
        let now = self.now();
        let host = &mut self.world.hosts[self.index];
        let stored = std::mem::take(&mut host.is_starting).then(|| host.stored.clone());
        self.spoilt = self.world.bug.map(|bug| bug.spoil_facts(&host.spec, &host.seen));
        let (spec, seen) = match &self.spoilt {
            Some((spec, seen)) => (spec, seen),
            None => (&host.spec, &host.seen),
        };
        Ok(Reading { spec, seen, stored, is_guest: false, now })
    }

    async fn store(&mut self, stored: &Stored) {
        let host = &mut self.world.hosts[self.index];
        if !host.is_disk_full && host.stored != *stored {
            host.stored = stored.clone();
        }
    }

    fn show(&mut self, plan: &Plan) {
        let world = &mut *self.world;
        if world.is_traced {
            let Plan { action, state, problems, memory, .. } = plan;
            let (now, index, stage) = (world.now.0, self.index, memory.stored.delivery.stage);
            println!("{now} host {index}: {action:?} {state:?} {stage:?} {problems:?}");
        }
        let state = world.bug.map_or(plan.state, |bug| bug.spoil_state(plan.state));
        if world.load.is_none() {
            self.verdict = world.check(self.index, plan, state);
        }
    }

    async fn act(&mut self, action: &Action, _is_retry: bool) -> Result<(), Error> {
        if !matches!(action, Action::Wait { .. }) {
            self.world.hosts[self.index].wake.0 += 5;
        }
        self.may_crash().await;
        self.world.count_load(action);
        let result = self.world.act(self.index, action);
        self.may_crash().await;
        result
    }

    fn discard(&mut self, outdated: Outdated) {
        let host = &mut self.world.hosts[self.index];
        match outdated {
            Outdated::Candidate(slot) => {
                host.candidates[slot as usize] = None;
                host.seen.candidates[slot as usize] = None;
            }
            Outdated::Poll => host.seen.poll = None,
            Outdated::Survey => host.seen.survey = None,
            Outdated::Look => host.seen.look = None,
        }
    }

    fn now(&self) -> Time {
        let host = &self.world.hosts[self.index];
        host.clock(host.wake)
    }
}

impl World {
    fn act(&mut self, index: usize, action: &Action) -> Result<(), Error> {
        let host = &mut self.hosts[index];
        host.history.look_before = None;
        // A link needs no block, so only a new set fails on a full disk.
        if host.is_disk_full && matches!(action, Action::Adopt | Action::Install { .. }) {
            return Err(Error::new(ErrorKind::Io, ""));
        }
        match action {
            Action::Adopt => {
                host.seen.needs_adoption = false;
                host.read_directory();
            }
            Action::Poll(access) | Action::Glance { access, .. } => self.poll(index, *access),
            Action::Survey => self.survey(index),
            Action::ProbeListeners => self.look(index),
            Action::Issue { slot, issuer, reason } => self.issue(index, *slot, *issuer, *reason)?,
            Action::Try(slot) => self.try_on_peers(index, *slot),
            Action::Install { leaf, roots, own_roots, stand_ins } => {
                self.install(index, *leaf, roots, own_roots, stand_ins)
            }
            Action::Signal => self.signal(index)?,
            Action::Confirm => {
                host.confirmed = Some(host.current.clone());
                host.read_directory();
            }
            Action::RollBack(to) => self.roll_back(index, *to),
            Action::Wait { .. } => {}
        }
        Ok(())
    }

    /// A call that gets no answer takes a while.
    fn call_vault(&mut self, index: usize) -> Result<(), Error> {
        let kind = match self.handshake_with_vault(index) {
            Acceptance::Accepts if self.vault.is_sealed => ErrorKind::Sealed,
            Acceptance::Accepts => return Ok(()),
            Acceptance::Refuses => ErrorKind::CertificateRefused,
            Acceptance::Unknown if self.hosts[0].process.is_up => ErrorKind::ServerUntrusted,
            Acceptance::Unknown => ErrorKind::Unreachable,
        };
        self.hosts[index].wake.0 += self.rng.i64(0..2_000);
        Err(Error::new(kind, ""))
    }

    fn poll(&mut self, index: usize, access: RoleAccess) {
        let answer = self.call_vault(index);
        let Self { vault, now, .. } = self;
        let host = &mut self.hosts[index];
        let mut issuers = vault.list();
        let list_error = match (&answer, vault.listing) {
            (Ok(()), Listing::Whole) => None,
            (Ok(()), Listing::Partial) => {
                issuers.drain(..issuers.len() - 1);
                Some(answered(ErrorKind::Rejected, 500))
            }
            (Ok(()), Listing::Denied) | (Err(_), _) => {
                issuers.clear();
                Some(answer.clone().err().unwrap_or(answered(ErrorKind::Rejected, 400)))
            }
        };
        let has_token = match (access, host.login) {
            (_, Login::Limited) | (RoleAccess::Free, Login::Costly) | (RoleAccess::None, _) => {
                false
            }
            (RoleAccess::Free | RoleAccess::LogIn, _) => answer.is_ok() && !host.is_secret_dead,
        };
        let role = match (has_token, access) {
            (true, _) => RoleState::Read,
            (false, RoleAccess::LogIn) => RoleState::Unknown,
            (false, RoleAccess::Free | RoleAccess::None) => RoleState::NotAsked,
        };
        let mut sets = vec![&host.current];
        sets.extend(
            host.confirmed.iter().chain(&host.previous).filter(|_| !host.seen.is_confirmed),
        );
        let mut revoked = Vec::new();
        for leaf in sets.iter().filter_map(|set| set.leaf.as_ref()) {
            if !issuers.is_empty() && vault.is_revoked(leaf, *now) {
                revoked.push(leaf.facts.id);
            }
        }
        let leaf = host.current.leaf.as_ref().map(|leaf| &leaf.facts);
        let lacks_usage =
            leaf.filter(|it| has_token && vault.has_client_flag && !it.is_for_clients);

        let history = &mut host.history;
        history.last_poll = host.wake;
        history.lacks_usage = lacks_usage.is_some();
        history.polled_cas = (list_error.is_none() && !host.are_further_cas_cut).then(|| {
            issuers
                .iter()
                .flat_map(|issuer| &issuer.chain)
                .chain(&host.further_cas)
                .copied()
                .collect()
        });
        if let (None, Some(candidate)) = (&host.seen.poll, &mut host.seen.candidates[0]) {
            let guess = issuers.iter().find(|it| it.is_in_use).map(|it| it.chain[0].id);
            let leaf = &mut candidate.leaf;
            (leaf.expected_issuer, leaf.default_issuer) =
                (leaf.expected_issuer.or(guess), leaf.default_issuer.or(guess));
            if let Some(real) = &mut host.candidates[0] {
                Rc::make_mut(real).facts = leaf.clone();
            }
        }
        let mut errors = Vec::from_iter(list_error.clone());
        errors.extend(host.are_further_cas_cut.then(|| Error::new(ErrorKind::Load, "")));
        host.seen.poll = Some(Poll {
            at: host.clock(host.wake),
            issuers,
            list_error,
            role,
            revoked,
            lacks_usage: lacks_usage.map(|leaf| leaf.id),
            wrong_key: None,
            extra_roots: (!host.are_further_cas_cut).then(|| host.further_cas.clone()),
            errors,
        });
    }

    fn survey(&mut self, index: usize) {
        let mut served = Vec::new();
        for server in (index > 0).then_some(0).into_iter().chain(self.hosts[index].peer) {
            let process = &self.hosts[server].process;
            served.push(process.is_up.then(|| process.listeners[0].leaf.clone()));
        }
        let anchors = served.iter().map(|it| Some(it.as_ref()?.facts.anchors.clone())).collect();
        let host = &mut self.hosts[index];
        host.history.surveyed = served.into_iter().collect();
        host.seen.survey = Some(Survey { at: host.clock(host.wake), anchors });
    }

    fn look(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        let at = host.clock(host.wake);
        let earlier = host.confirmed.as_ref().filter(|it| !Rc::ptr_eq(it, &host.current));
        let sets = [Some(&host.current), earlier.or(host.previous.as_ref())];
        let own: Vec<_> = sets.into_iter().filter_map(|set| set?.leaf.as_deref()).collect();
        let process = &host.process;
        let mut listeners = Vec::new();
        for listener in &process.listeners {
            listeners.push(process.look(listener, &host.current.facts.roots, &own, (at, self.now)));
        }
        let history = &mut host.history;
        history.seen_served = process.served().cloned().collect();
        history.look_before = Some(!history.seen_served.is_empty());
        let has_list = listeners.iter().any(|listener| !listener.listed_cas.is_empty());
        history.seen_listed = has_list.then(|| process.client_cas.clone());
        let (took, set) = (Duration::from_millis(5), host.current.facts.id);
        host.seen.look = Some(ListenerSnapshot { at, took, set, listeners });
    }

    fn signal(&mut self, index: usize) -> Result<(), Error> {
        let host = &mut self.hosts[index];
        host.history.last_signal_attempt = self.now;
        if !host.process.is_up {
            return Err(Error::new(ErrorKind::Io, "").unprocessed());
        }
        if host.process.has_failing_command {
            let is_overlooked = matches!(self.bug, Some(Bug::TakesFailureForASignal));
            return if is_overlooked { Ok(()) } else { Err(Error::new(ErrorKind::Io, "")) };
        }
        host.process.load(&host.current, false);
        host.history.was_told = true;
        Ok(())
    }

    fn issue(
        &mut self,
        index: usize,
        slot: Slot,
        issuer: Option<Digest>,
        reason: Reason,
    ) -> Result<(), Error> {
        self.call_vault(index)?;
        let Self { vault, now, .. } = self;
        let host = &mut self.hosts[index];
        let named = vault.issuers.iter().position(|it| Some(it.own.id) == issuer);
        let signer = named.unwrap_or(vault.default);
        let allows_stopgaps = vault.allows_stopgaps && !matches!(self.bug, Some(Bug::HasNoStopgap));
        let is_gone =
            !vault.issuers[signer].is_listed || end_of(&vault.issuers[signer].own) <= *now;
        if host.is_secret_dead || is_gone || (named.is_some() && !allows_stopgaps) {
            return Err(answered(ErrorKind::Rejected, 400));
        }
        // What cannot be stored cannot be counted across restarts.
        host.history.issuances.extend((!host.is_disk_full).then_some((*now, slot)));
        if vault.loses_replies {
            let lost = answered(ErrorKind::Unavailable, 504);
            return Err(lost.processed(!matches!(self.bug, Some(Bug::TakesALostReplyForARefusal))));
        }
        let at = host.clock(host.wake);
        let mut leaf = vault.sign(signer, *now, self.rng.f64());
        if leaf.facts.expires <= at {
            return Err(Error::new(ErrorKind::Load, "").processed(true));
        }
        leaf.date_by_a_clock(host.skew);
        if let Some(lease) = vault.lease {
            if reason == Reason::Due || host.token_end.0 < now.0 + lease / 3 {
                host.token_end = Time(now.0 + lease);
            }
            leaf.lease_end = Some(host.token_end);
            leaf.is_capped |= host.token_end < leaf.facts.expires;
            leaf.facts.ends = leaf.facts.ends.min(host.clock(host.token_end));
        }
        let listed = host.seen.poll.as_ref().map_or(&[][..], |poll| &poll.issuers);
        let guess = listed.iter().find(|it| it.is_in_use).map(|it| it.chain[0].id);
        leaf.facts.expected_issuer = issuer.or(guess);
        leaf.facts.default_issuer = guess.filter(|_| issuer.is_none());
        let issuer = vault.issuers[signer].facts(true);
        host.seen.candidates[slot as usize] =
            Some(Candidate { at, leaf: leaf.facts.clone(), issuer, trial: None });
        host.candidates[slot as usize] = Some(Rc::new(leaf));
        host.history.verdicts[slot as usize] = None;
        Ok(())
    }

    fn try_on_peers(&mut self, index: usize, slot: Slot) {
        let host = &self.hosts[index];
        let at = host.clock(host.wake);
        let earlier = host.seen.candidates[slot as usize].as_ref().and_then(|it| it.trial.as_ref());
        let mut last_words =
            host.history.verdicts[slot as usize].unwrap_or([Acceptance::Unknown; 2]);
        let mut verdicts: Vec<PeerVerdict> = Vec::new();
        for (last_word, (server, is_vault)) in
            last_words.iter_mut().zip([((index > 0).then_some(0), true), (host.peer, false)])
        {
            let Some(server) = server else {
                *last_word = Acceptance::Accepts;
                continue;
            };
            let roots = if is_vault { &host.client.facts.roots } else { &host.current.facts.roots };
            let call = |leaf: &Option<Rc<RealLeaf>>| {
                self.hosts[server].process.call(roots, at, leaf.as_ref().unwrap(), self.now)
            };
            let verdict = call(&host.candidates[slot as usize]);
            if verdict != Acceptance::Unknown || *last_word == Acceptance::Accepts {
                *last_word = verdict;
            }
            let takes_current =
                verdict == Acceptance::Refuses && call(&host.current.leaf) == Acceptance::Accepts;
            let earlier =
                earlier.map_or(Acceptance::Unknown, |it| it.verdicts[verdicts.len()].verdict);
            verdicts.push(PeerVerdict { is_vault, verdict: verdict.after(earlier), takes_current });
        }
        let host = &mut self.hosts[index];
        host.history.verdicts[slot as usize] = Some(last_words);
        host.history.is_worse[slot as usize] = verdicts.iter().any(|it| it.takes_current);
        host.seen.candidates[slot as usize].as_mut().unwrap().trial = Some(Trial { at, verdicts });
    }

    fn install(
        &mut self,
        index: usize,
        source: LeafSource,
        roots: &[Ca],
        own_roots: &[Digest],
        stand_ins: &[Digest],
    ) {
        let host = &mut self.hosts[index];
        let leaf = host.leaf_from(source).cloned().unwrap();
        let old = &host.current.facts;
        let is_same = old.roots == roots;
        let facts = SetFacts {
            id: self.vault.new_id(),
            leaf: Some(leaf.facts.clone()),
            roots: roots.to_vec(),
            ca_file: FileState::Good,
            own_roots: own_roots.to_vec(),
            stand_ins: stand_ins.to_vec(),
            roots_changed_at: if is_same {
                old.roots_changed_at
            } else {
                Some(host.clock(self.now))
            },
        };
        let history = &mut host.history;
        history.removed_roots.extend(&old.roots);
        history.removed_roots.retain(|root| !roots.contains(root));
        history.is_rolling_back = false;
        history.lacks_usage = false;
        host.add_set(CertificateSet { facts, leaf: Some(leaf) });
    }

    fn roll_back(&mut self, index: usize, to: Earlier) {
        let host = &mut self.hosts[index];
        let target = if to == Earlier::Confirmed { &host.confirmed } else { &host.previous };
        let harmful = std::mem::replace(&mut host.current, target.clone().unwrap());
        let left = host.current.facts.leaf.as_ref().unwrap().ends.0 - host.clock(host.wake).0;
        let history = &mut host.history;
        history.harm = (!host.is_disk_full).then_some((harmful, Time(self.now.0 + left / 3)));
        history.was_forced_since_harm = false;
        history.was_told = false;
        history.is_rolling_back = true;
        history.lacks_usage = false;
        host.read_directory();
    }
}

fn answered(kind: ErrorKind, status: u16) -> Error {
    Error::new(kind, "").with_status(Some(status))
}
