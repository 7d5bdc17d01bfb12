//! A certificate at rest, which each test disturbs in one way.

use std::time::Duration;

use crate::cli::renew::plan::action::{Action, Outcome};
use crate::cli::renew::plan::facts::{
    Acceptance, Candidate, Condition, FileState, Leaf, ListenerSnapshot, ListenerState, Observed,
    PeerVerdict, Poll, RoleState, Served, SetFacts, Slot, Spec, Trial,
};
use crate::cli::renew::plan::memory::Memory;
use crate::cli::renew::plan::planner::{Plan, plan};
use crate::cli::renew::plan::stage::Stage;
use crate::cli::renew::plan::time::Time;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::anchors::{Ca, Issuer};
use crate::util::digest::Digest;
use crate::util::time::Timestamp;

pub(super) struct Scene {
    pub(super) spec: Spec,
    pub(super) seen: Observed,
    pub(super) memory: Memory,
    pub(super) now: Time,
    steps: u32,
}

/// The root that all begins under.
pub(super) const OLD: u64 = 1;
pub(super) const NEW: u64 = 2;

pub(super) fn id(number: u64) -> Digest {
    Digest::numbered(number)
}

/// Seconds after the first leaf was issued.
pub(super) fn at(seconds: f64) -> Time {
    Time(1_200_000_000 + (seconds * 1000.0).round() as i64)
}

pub(super) fn root(number: u64) -> Ca {
    Ca {
        id: id(number),
        subject: id(number),
        is_root: true,
        not_after: Timestamp::from_unix(1 << 40),
    }
}

pub(super) fn intermediate(number: u64) -> Ca {
    Ca { is_root: false, ..root(number) }
}

pub(super) fn issuer(chain: &[Ca], is_in_use: bool) -> Issuer {
    let tops = Vec::from_iter(chain.last().copied());
    Issuer {
        chain: chain.into(),
        tops,
        anchors: chain.into(),
        can_sign: true,
        is_brand_new: false,
        is_in_use,
    }
}

/// It lasts for 6000 s, and is due after 4200.
pub(super) fn leaf(number: u64, ca: u64, issued_at: Time) -> Leaf {
    let ends = issued_at + Duration::from_secs(6000);
    Leaf {
        id: id(number),
        kind: id(ca),
        valid_from: issued_at,
        issued_at,
        expires: ends,
        ends,
        spread: 1.0,
        anchors: vec![root(ca)],
        issuers: vec![id(ca)],
        expected_issuer: None,
        default_issuer: None,
        has_wanted_names: true,
        has_wanted_key: true,
        is_for_clients: true,
    }
}

pub(super) fn serving(leaf: &Leaf, condition: Condition) -> ListenerState {
    let anchors = leaf.anchors.clone();
    let served = Served {
        leaf: leaf.id,
        has_intermediates: true,
        is_unfit: false,
        expires: leaf.expires,
        anchors,
    };
    ListenerState { condition, served: Some(served), listed_cas: Vec::new() }
}

pub(super) fn silent() -> ListenerState {
    ListenerState { condition: Condition::Silent, served: None, listed_cas: Vec::new() }
}

impl Scene {
    /// It has a command and no listener, and has just polled.
    pub(super) fn at(seconds: f64) -> Self {
        let spec = Spec {
            writes: true,
            delivers: true,
            signals: true,
            is_once: false,
            listeners: Vec::new(),
            has_named_peers: false,
            verify_timeout: Duration::from_secs(10),
            turn: None,
            renew_at: None,
            trust: None,
            spread: 1.0,
        };
        let current = SetFacts {
            id: id(100),
            leaf: Some(leaf(10, OLD, at(0.0))),
            roots: vec![root(OLD)],
            ca_file: FileState::Good,
            own_roots: vec![id(OLD)],
            stand_ins: Vec::new(),
            roots_changed_at: None,
        };
        let poll = Poll {
            at: at(seconds),
            issuers: vec![issuer(&[root(OLD)], true)],
            list_error: None,
            role: RoleState::Read,
            revoked: Vec::new(),
            lacks_usage: None,
            wrong_key: None,
            extra_roots: Some(Vec::new()),
            errors: Vec::new(),
        };
        let seen = Observed {
            needs_adoption: false,
            current,
            is_confirmed: true,
            confirmed: None,
            previous: None,
            poll: Some(poll),
            candidates: [None, None],
            survey: None,
            look: None,
        };
        Self { spec, seen, memory: Memory::default(), now: at(seconds), steps: 0 }
    }

    pub(super) fn plan(&self) -> Plan {
        plan(&self.spec, &self.seen, &self.memory, self.now)
    }

    /// Plans, and has the action end at once with `outcome`. A wait moves the clock.
    pub(super) fn step(&mut self, outcome: Outcome) -> Action {
        self.steps += 1;
        assert!(self.steps < 10_000, "what the test waits for never comes");
        let Plan { action, memory, .. } = self.plan();
        self.memory = memory;
        self.memory.record(&action, outcome, self.now);
        if let Action::Wait { until, .. } = action {
            self.now = until;
        }
        action
    }

    /// Answers each look with `listeners`, and returns the first action that is no look, poll or
    /// short wait.
    pub(super) fn look_until_action(
        &mut self,
        listeners: &[ListenerState],
        outcome: Outcome,
    ) -> Action {
        for _ in 0..1000 {
            match self.step(outcome) {
                Action::ProbeListeners => self.look(listeners),
                Action::Poll(_) | Action::Glance { .. } => self.poll().at = self.now,
                Action::Wait { is_busy: true, .. } => {}
                action => return action,
            }
        }
        panic!("it never stops looking");
    }

    /// How many signals it sends before it does something else.
    pub(super) fn count_signals(&mut self, listeners: &[ListenerState]) -> usize {
        let actions = std::iter::repeat_with(|| self.look_until_action(listeners, Outcome::Done));
        actions.take_while(|action| *action == Action::Signal).count()
    }

    pub(super) fn look(&mut self, listeners: &[ListenerState]) {
        self.spec.listeners = (0..listeners.len() as u64).map(id).collect();
        let set = self.seen.current.id;
        let listeners = listeners.into();
        self.seen.look =
            Some(ListenerSnapshot { at: self.now, took: Duration::ZERO, set, listeners });
    }

    pub(super) fn stage(&self) -> Stage {
        self.memory.stored.delivery.stage
    }

    pub(super) fn poll(&mut self) -> &mut Poll {
        self.seen.poll.as_mut().unwrap()
    }

    pub(super) fn leaf(&mut self) -> &mut Leaf {
        self.seen.current.leaf.as_mut().unwrap()
    }

    /// Writes a new set that `change` makes of the current one.
    pub(super) fn write(&mut self, change: impl FnOnce(&mut SetFacts)) {
        self.seen.confirmed = Some(self.seen.current.clone());
        self.seen.is_confirmed = false;
        self.seen.current.id = id(101);
        change(&mut self.seen.current);
    }

    /// Makes `NEW` the default issuer, whose root has been confirmed for long.
    pub(super) fn with_new_issuer(mut self) -> Self {
        self.poll().issuers = vec![issuer(&[root(OLD)], false), issuer(&[root(NEW)], true)];
        self.seen.current.roots.push(root(NEW));
        self.seen.current.own_roots.push(id(NEW));
        self
    }

    /// A leaf from `ca` that has just been tried. Each verdict says whether it is Vault's.
    pub(super) fn offer(&mut self, ca: u64, verdicts: &[(bool, Acceptance)]) -> &mut Candidate {
        let verdicts = verdicts.iter().map(|&(is_vault, verdict)| PeerVerdict {
            is_vault,
            verdict,
            takes_current: false,
        });
        self.seen.candidates[Slot::Preferred as usize].insert(Candidate {
            at: self.now,
            leaf: leaf(11, ca, self.now),
            issuer: issuer(&[root(ca)], true),
            trial: Some(Trial { at: self.now, verdicts: verdicts.collect() }),
        })
    }
}

pub(super) fn timeout() -> Error {
    Error::new(ErrorKind::TimedOut, "")
}

pub(super) fn rest_until(seconds: f64) -> Action {
    Action::Wait { until: at(seconds), is_busy: false }
}

pub(super) fn block_until(seconds: f64) -> Action {
    Action::Wait { until: at(seconds), is_busy: true }
}
