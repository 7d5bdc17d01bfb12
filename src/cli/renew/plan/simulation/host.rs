//! One host: its directory, its process, and its `renew`.

use std::rc::Rc;

use super::process::{CertificateSet, Process};
use super::vault::RealLeaf;
use crate::cli::renew::plan::action::LeafSource;
use crate::cli::renew::plan::driver::Driver;
use crate::cli::renew::plan::facts::{Acceptance, FileState, Observed, Slot, Spec};
use crate::cli::renew::plan::memory::Stored;
use crate::cli::renew::plan::time::Time;
use crate::hashicorp::vault::anchors::Ca;
use crate::util::digest::Digest;

pub(super) struct Host {
    pub(super) spec: Spec,
    /// The host whose first listener `--try-on` names.
    pub(super) peer: Option<usize>,
    /// What `--ca` holds.
    pub(super) further_cas: Vec<Ca>,
    pub(super) are_further_cas_cut: bool,
    pub(super) login: Login,
    pub(super) is_secret_dead: bool,
    /// By the true clock, like `wake`.
    pub(super) token_end: Time,
    /// When `renew` plans next.
    pub(super) wake: Time,
    /// How far its clock is ahead, in milliseconds.
    pub(super) skew: i64,

    pub(super) driver: Driver,
    /// This run has not read the memory yet.
    pub(super) is_starting: bool,
    pub(super) is_hangup_pending: bool,
    pub(super) seen: Observed,
    pub(super) candidates: [Option<Rc<RealLeaf>>; 2],
    /// The whole set that its client for Vault has loaded last.
    pub(super) client: Rc<CertificateSet>,

    pub(super) current: Rc<CertificateSet>,
    pub(super) confirmed: Option<Rc<CertificateSet>>,
    pub(super) previous: Option<Rc<CertificateSet>>,
    pub(super) stored: Stored,
    pub(super) is_disk_full: bool,

    pub(super) process: Process,
    pub(super) history: History,
}

/// What it takes to read the role.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Login {
    Free,
    /// A login uses up a secret ID, so only a poll that may spare an issuance makes one.
    Costly,
    /// The token has a few uses, or may not read the role.
    Limited,
}

/// What has truly happened, for the rules. It outlives a crash. Times are the true clock's.
#[derive(Default)]
pub(super) struct History {
    /// The previous action was a look, and whether a listener answered it.
    pub(super) look_before: Option<bool>,
    /// What the latest look has found at each listener that answered.
    pub(super) seen_served: Vec<RealLeaf>,
    /// The client CAs that it saw listed.
    pub(super) seen_listed: Option<Vec<Ca>>,
    /// A signal has worked for the content that the files have now.
    pub(super) was_told: bool,
    /// The files on disk were put back.
    pub(super) is_rolling_back: bool,
    /// The CAs that Vault and `--ca` had at the latest poll, if that poll learnt everything.
    pub(super) polled_cas: Option<Vec<Ca>>,
    pub(super) last_poll: Time,
    /// The leaves that a poll has reported as revoked.
    pub(super) heard_revoked: Vec<Digest>,
    /// The roots that `renew` has taken out, and not put in again.
    pub(super) removed_roots: Vec<Ca>,
    /// The latest poll has shown that the role gives `clientAuth`, and the leaf lacks it.
    pub(super) lacks_usage: bool,
    /// What each server served at the latest survey, if all of them answered.
    pub(super) surveyed: Option<Vec<Rc<RealLeaf>>>,
    /// For each candidate that was tried, the last word of Vault and of the named peer.
    pub(super) verdicts: [Option<[Acceptance; 2]>; 2],
    /// At its latest trial, a peer has refused it and accepted the leaf on disk.
    pub(super) is_worse: [bool; 2],
    pub(super) issuances: Vec<(Time, Slot)>,
    pub(super) shortest_lifetime: i64,
    pub(super) last_issue_attempt: Time,
    /// The latest try of a signal, or the latest time at which none was owed.
    pub(super) last_signal_attempt: Time,
    /// The set that did harm, and the time before which none like it may be written.
    pub(super) harm: Option<(Rc<CertificateSet>, Time)>,
    /// `--force` has come since the latest rollback.
    pub(super) was_forced_since_harm: bool,
    /// Since when it has been healthy, and has only looked and waited.
    pub(super) at_rest_since: Option<Time>,
    /// Its files were damaged, or its memory could not be stored.
    pub(super) has_lost_data: bool,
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
        let history =
            History { last_signal_attempt: now, shortest_lifetime: i64::MAX, ..History::default() };
        Self {
            spec,
            peer: None,
            further_cas: Vec::new(),
            are_further_cas_cut: false,
            login: Login::Free,
            is_secret_dead: false,
            token_end: now,
            wake: now,
            skew: 0,
            driver: Driver::new(false),
            is_starting: true,
            is_hangup_pending: false,
            seen,
            candidates: [None, None],
            client: set.clone(),
            current: set,
            confirmed: None,
            previous: None,
            stored: Stored::default(),
            is_disk_full: false,
            process,
            history,
        }
    }

    pub(super) fn clock(&self, now: Time) -> Time {
        Time(now.0 + self.skew)
    }

    /// Only what is on disk is left.
    pub(super) fn restart_renew(&mut self, force: bool) {
        self.driver = Driver::new(force);
        self.is_starting = true;
        self.token_end = Time(0);
        self.candidates = [None, None];
        self.seen.candidates = [None, None];
        self.seen.poll = None;
        self.seen.survey = None;
        self.seen.look = None;
        self.client = self.current.clone();
        self.history.look_before = None;
        self.history.lacks_usage = false;
    }

    pub(super) fn add_set(&mut self, set: CertificateSet) {
        self.history.was_told &= set.facts.id == self.current.facts.id;
        self.previous = Some(std::mem::replace(&mut self.current, Rc::new(set)));
        self.read_directory();
    }

    pub(super) fn read_directory(&mut self) {
        if self.current.is_whole() {
            self.client = self.current.clone();
        }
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

    pub(super) fn start_process(&mut self) {
        self.process.load(&self.current, true);
    }

    pub(super) fn leaf_from(&self, source: LeafSource) -> Option<&Rc<RealLeaf>> {
        match source {
            LeafSource::Current => self.current.leaf.as_ref(),
            LeafSource::Confirmed => self.confirmed.as_ref()?.leaf.as_ref(),
            LeafSource::Candidate(slot) => self.candidates[slot as usize].as_ref(),
        }
    }

    /// Whether the latest look has found the leaf of `set` at each listener.
    pub(super) fn has_seen_served(&self, set: &CertificateSet) -> bool {
        let id = set.leaf.as_ref().map(|leaf| leaf.facts.id);
        let served = self.history.seen_served.iter().filter(|leaf| Some(leaf.facts.id) == id);
        served.count() == self.spec.listeners.len()
    }
}

impl CertificateSet {
    pub(super) fn is_whole(&self) -> bool {
        self.leaf.is_some() && self.facts.ca_file == FileState::Good
    }

    /// Its leaf, if a process could load all three files and use them.
    pub(super) fn usable_leaf(&self, clock: Time) -> Option<&RealLeaf> {
        self.leaf.as_deref().filter(|leaf| self.is_whole() && leaf.is_valid_at(clock))
    }
}
