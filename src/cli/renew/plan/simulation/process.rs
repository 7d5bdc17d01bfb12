//! The server whose files `renew` writes. It goes by the true clock.

use std::rc::Rc;

use super::vault::RealLeaf;
use crate::cli::renew::plan::facts::{Acceptance, Condition, ListenerState, Served, SetFacts};
use crate::cli::renew::plan::time::Time;
use crate::hashicorp::vault::anchors::Ca;

#[derive(Clone, Debug)]
pub(super) struct CertificateSet {
    pub(super) facts: SetFacts,
    pub(super) leaf: Option<Rc<RealLeaf>>,
}

pub(super) struct Process {
    pub(super) is_up: bool,
    /// One or two. Clients and peers call the first.
    pub(super) listeners: Vec<Listener>,
    pub(super) client_cas: Vec<Ca>,
    /// Vault reads them only at its start.
    pub(super) reloads_client_cas: bool,
    pub(super) lists_client_cas: bool,
    pub(super) dies_of_harm: bool,
    /// It goes down after its next reload, through no fault of the files.
    pub(super) is_doomed: bool,
    pub(super) has_failing_command: bool,
}

#[derive(Clone)]
pub(super) struct Listener {
    pub(super) leaf: Rc<RealLeaf>,
    pub(super) is_closed: bool,
    pub(super) ignores_signals: bool,
}

impl Process {
    /// It reads the files, as on SIGHUP or at its start.
    pub(super) fn load(&mut self, set: &CertificateSet, is_start: bool) {
        let Some(leaf) = set.leaf.as_ref().filter(|_| set.is_whole()) else { return };
        let mut has_reloaded = false;
        for listener in self.listeners.iter_mut().filter(|it| is_start || !it.ignores_signals) {
            listener.leaf = leaf.clone();
            has_reloaded = true;
        }
        if is_start || (has_reloaded && self.reloads_client_cas) {
            self.client_cas = set.facts.roots.clone();
        }
        let is_doomed = !is_start && std::mem::take(&mut self.is_doomed);
        self.is_up = !(is_doomed || (has_reloaded && leaf.is_harmful && self.dies_of_harm));
    }

    /// What each listener that answers serves.
    pub(super) fn served(&self) -> impl Iterator<Item = &RealLeaf> {
        self.listeners.iter().filter(|it| self.is_up && !it.is_closed).map(|it| &*it.leaf)
    }

    pub(super) fn serves_everywhere(&self, set: &CertificateSet) -> bool {
        let id = set.leaf.as_ref().map(|leaf| leaf.facts.id);
        self.served().filter(|leaf| Some(leaf.facts.id) == id).count() == self.listeners.len()
    }

    /// What a client learns that has these roots and this clock, and shows `leaf`.
    pub(super) fn call(&self, roots: &[Ca], clock: Time, leaf: &RealLeaf, now: Time) -> Acceptance {
        if !self.is_up || !self.listeners[0].is_trusted_by(roots, clock) {
            return Acceptance::Unknown;
        }
        if self.accepts(leaf, now) { Acceptance::Accepts } else { Acceptance::Refuses }
    }

    /// `own` are the leaves of the current set, and of the one before.
    pub(super) fn look(
        &self,
        listener: &Listener,
        roots: &[Ca],
        own: &[&RealLeaf],
        (clock, now): (Time, Time),
    ) -> ListenerState {
        if !self.is_up || listener.is_closed {
            let condition = Condition::of(Acceptance::Unknown, false, false);
            return ListenerState { condition, served: None, listed_cas: Vec::new() };
        }
        let leaf = &listener.leaf.facts;
        let served = Served {
            leaf: leaf.id,
            has_intermediates: true,
            is_unfit: false,
            expires: leaf.expires,
            anchors: leaf.anchors.clone(),
        };
        let is_verified = listener.is_trusted_by(roots, clock);
        let mut listed_cas = Vec::new();
        if is_verified && self.lists_client_cas {
            listed_cas.extend(self.client_cas.iter().map(|ca| ca.subject));
        }
        let is_accepted = is_verified && own.iter().any(|leaf| self.accepts(leaf, now));
        let verdict = if is_accepted { Acceptance::Accepts } else { Acceptance::Refuses };
        let condition = Condition::of(verdict, is_verified, true);
        ListenerState { condition, served: Some(served), listed_cas }
    }

    fn accepts(&self, client: &RealLeaf, now: Time) -> bool {
        client.facts.is_for_clients && client.is_valid_at(now) && client.chains_to(&self.client_cas)
    }
}

impl Listener {
    fn is_trusted_by(&self, roots: &[Ca], clock: Time) -> bool {
        !self.leaf.is_harmful && self.leaf.is_valid_at(clock) && self.leaf.chains_to(roots)
    }
}
