//! One host: its directory, its process, and its `renew`.

use std::rc::Rc;

use crate::cli::renew::plan::action::LeafSource;
use crate::cli::renew::plan::facts::{
    Condition, FileState, ListenerState, Observed, Served, SetFacts, Slot, Spec, Verdict,
};
use crate::cli::renew::plan::memory::{Memory, Stored};
use crate::cli::renew::plan::simulation::vault::RealLeaf;
use crate::cli::renew::plan::time::Time;
use crate::hashicorp::vault::anchors::{Ca, has_any};

pub(super) struct Host {
    pub(super) spec: Spec,
    /// When `renew` plans next, by the true clock.
    pub(super) wake: Time,
    /// How far its clock is ahead, in milliseconds.
    pub(super) skew: i64,
    pub(super) seen: Observed,
    pub(super) memory: Memory,
    pub(super) candidates: [Option<RealLeaf>; 2],
    pub(super) is_hangup_pending: bool,
    /// The whole set that its client for Vault has loaded last.
    pub(super) client: Rc<CertificateSet>,

    pub(super) current: Rc<CertificateSet>,
    pub(super) confirmed: Option<Rc<CertificateSet>>,
    pub(super) previous: Option<Rc<CertificateSet>>,
    pub(super) stored: Stored,
    pub(super) is_disk_full: bool,
    pub(super) is_extra_ca_cut: bool,

    pub(super) process: Process,
    pub(super) history: History,
}

#[derive(Clone, Debug)]
pub(super) struct CertificateSet {
    pub(super) facts: SetFacts,
    pub(super) leaf: Option<RealLeaf>,
}

pub(super) struct Process {
    pub(super) is_up: bool,
    pub(super) leaf: RealLeaf,
    pub(super) client_cas: Vec<Ca>,
    /// Vault reads them only at its start.
    pub(super) reloads_client_cas: bool,
    pub(super) lists_client_cas: bool,
    pub(super) dies_of_harm: bool,
    pub(super) ignores_signals: bool,
    pub(super) has_failing_command: bool,
}

/// What has truly happened, for the invariants. It outlives a crash. Times are the true clock's.
#[derive(Default)]
pub(super) struct History {
    /// The previous action was a look, and whether the process was up then.
    pub(super) look_before: Option<bool>,
    /// The latest look has seen the leaf that is on disk served.
    pub(super) was_seen_served: bool,
    /// A signal has worked since the files last changed.
    pub(super) was_told: bool,
    /// The files on disk were put back.
    pub(super) has_rolled_back: bool,
    /// The CAs that Vault had at the latest poll, if that poll learnt everything.
    pub(super) polled_cas: Option<Vec<Ca>>,
    /// The anchors of the chain that Vault served at the latest survey.
    pub(super) surveyed: Option<Vec<Ca>>,
    /// For each candidate, Vault's last word on it, if it was tried.
    pub(super) verdicts: [Option<Verdict>; 2],
    pub(super) issuances: Vec<(Time, Slot)>,
    pub(super) last_issue_attempt: Time,
    /// The latest try of a signal, or the latest time at which none was owed.
    pub(super) last_signal_attempt: Time,
    /// The set that did harm, and the time before which none like it may be written.
    pub(super) harm: Option<(Rc<CertificateSet>, Time)>,
    /// Since when it has been healthy, and has only looked and waited.
    pub(super) at_rest_since: Option<Time>,
}

impl Host {
    pub(super) fn new(spec: Spec, set: CertificateSet, process: Process, now: Time) -> Self {
        let set = Rc::new(set);
        let seen = Observed {
            needs_adoption: true,
            current: set.facts.clone(),
            is_confirmed: false,
            confirmed: None,
            previous: None,
            poll: None,
            candidates: [None, None],
            survey: None,
            look: None,
        };
        Self {
            spec,
            wake: now,
            skew: 0,
            seen,
            memory: Memory::default(),
            candidates: [None, None],
            is_hangup_pending: false,
            client: set.clone(),
            current: set,
            confirmed: None,
            previous: None,
            stored: Stored::default(),
            is_disk_full: false,
            is_extra_ca_cut: false,
            process,
            history: History { last_signal_attempt: now, ..History::default() },
        }
    }

    pub(super) fn clock(&self, now: Time) -> Time {
        Time(now.0 + self.skew)
    }

    /// Only what is on disk is left.
    pub(super) fn restart_renew(&mut self) {
        self.memory = Memory { stored: self.stored.clone(), ..Memory::default() };
        self.candidates = [None, None];
        self.seen.candidates = [None, None];
        self.seen.poll = None;
        self.seen.survey = None;
        self.seen.look = None;
        self.client = self.current.clone();
        self.history.look_before = None;
    }

    pub(super) fn add_set(&mut self, set: CertificateSet) {
        self.previous = Some(std::mem::replace(&mut self.current, Rc::new(set)));
        self.files_changed();
    }

    pub(super) fn files_changed(&mut self) {
        self.history.was_told = false;
        self.history.was_seen_served &= self.serves_current();
        if self.current.is_whole() {
            self.client = self.current.clone();
        }
        self.read_directory();
    }

    pub(super) fn read_directory(&mut self) {
        let is = |set: &Rc<CertificateSet>, other: &Option<Rc<CertificateSet>>| {
            other.iter().any(|it| Rc::ptr_eq(it, set))
        };
        let is_confirmed = is(&self.current, &self.confirmed);
        let previous = self.previous.as_ref().filter(|it| !Rc::ptr_eq(it, &self.current));
        let previous = previous.filter(|it| !is(it, &self.confirmed));
        self.seen.current = self.current.facts.clone();
        self.seen.is_confirmed = is_confirmed && !self.seen.needs_adoption;
        self.seen.previous = previous.map(|set| set.facts.clone());
        self.seen.confirmed =
            self.confirmed.as_ref().filter(|_| !is_confirmed).map(|it| it.facts.clone());
    }

    /// The process reads the files, as on SIGHUP or at its start.
    pub(super) fn load_files(&mut self, is_start: bool) {
        let process = &mut self.process;
        let Some(leaf) = self.current.leaf.as_ref().filter(|_| self.current.is_whole()) else {
            return;
        };
        process.leaf = leaf.clone();
        if is_start || process.reloads_client_cas {
            process.client_cas = self.current.facts.roots.clone();
        }
        process.is_up = !(leaf.is_harmful && process.dies_of_harm);
    }

    pub(super) fn leaf_from(&self, source: LeafSource) -> Option<&RealLeaf> {
        match source {
            LeafSource::Current => self.current.leaf.as_ref(),
            LeafSource::Confirmed => self.confirmed.as_ref()?.leaf.as_ref(),
            LeafSource::Candidate(slot) => self.candidates[slot as usize].as_ref(),
        }
    }

    pub(super) fn serves_current(&self) -> bool {
        self.current.leaf.as_ref().is_some_and(|leaf| leaf.facts.id == self.process.leaf.facts.id)
    }

    pub(super) fn look_at_process(&self, now: Time) -> ListenerState {
        let process = &self.process;
        if !process.is_up {
            return ListenerState {
                condition: Condition::Silent,
                served: None,
                listed_cas: Vec::new(),
            };
        }
        let leaf = &process.leaf.facts;
        let served = Served {
            leaf: leaf.id,
            has_intermediates: true,
            is_unfit: false,
            expires: leaf.expires,
            anchors: leaf.anchors.clone(),
        };
        let is_verified = process.is_trusted_by(&self.current.facts.roots, self.clock(now));
        let mut listed_cas = Vec::new();
        if is_verified && process.lists_client_cas {
            listed_cas.extend(process.client_cas.iter().map(|ca| ca.subject));
        }
        let condition = if is_verified { Condition::Working } else { Condition::Unverified };
        ListenerState { condition, served: Some(served), listed_cas }
    }
}

impl CertificateSet {
    pub(super) fn is_whole(&self) -> bool {
        self.leaf.is_some() && self.facts.ca_file == FileState::Good
    }
}

impl Process {
    pub(super) fn is_trusted_by(&self, roots: &[Ca], now: Time) -> bool {
        let leaf = &self.leaf;
        !leaf.is_harmful && leaf.facts.is_valid(now) && has_any(roots, &leaf.facts.anchors)
    }

    pub(super) fn accepts(&self, client: &RealLeaf, now: Time) -> bool {
        let leaf = &client.facts;
        client.has_client_flag && leaf.is_valid(now) && has_any(&self.client_cas, &leaf.anchors)
    }
}
