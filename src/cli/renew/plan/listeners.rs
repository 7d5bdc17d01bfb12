//! Judges what a look at the listeners has shown.

use super::action::ListenerFault;
use super::agenda::Agenda;
use super::facts::{Condition, Leaf, ListenerSnapshot, ListenerState};
use super::memory::RemovedRoot;

impl Agenda<'_> {
    pub(super) fn worst_fault(
        &self,
        look: &ListenerSnapshot,
        leaf: &Leaf,
    ) -> Option<(usize, ListenerFault)> {
        let mut worst: Option<(u8, usize, ListenerFault)> = None;
        for (index, listener) in look.listeners.iter().enumerate() {
            // An old leaf that has run out meanwhile is not the doing of the new files.
            let has_run_out = listener.served.as_ref().is_some_and(|it| it.expires <= self.now);
            let before = self.condition_before(index);
            let is_worse = before.is_some_and(|before| listener.condition < before) && !has_run_out;
            let (rank, fault) = if is_worse {
                (4, ListenerFault::Harmed)
            } else if let Some(fault) = self.chain_fault(listener, leaf) {
                (3, fault)
            } else if listener.served.is_none() {
                (2, ListenerFault::Silent)
            } else if listener.served.as_ref().is_some_and(|served| served.is_unfit) {
                (2, ListenerFault::UnfitLeaf)
            } else if let Some(fault) = self.ca_fault(listener) {
                (1, fault)
            } else {
                continue;
            };
            if worst.is_none_or(|(worst, ..)| rank > worst) {
                worst = Some((rank, index, fault));
            }
        }
        worst.map(|(_, index, fault)| (index, fault))
    }

    pub(super) fn chain_fault(
        &self,
        listener: &ListenerState,
        leaf: &Leaf,
    ) -> Option<ListenerFault> {
        let served = listener.served.as_ref()?;
        if served.leaf != leaf.id {
            return Some(ListenerFault::OldLeaf);
        }
        (!served.has_intermediates).then_some(ListenerFault::NoIntermediates)
    }

    fn ca_fault(&self, listener: &ListenerState) -> Option<ListenerFault> {
        let mut lacking = None;
        let mut lists_ours = false;
        for root in &self.seen.current.roots {
            if listener.listed_cas.contains(&root.subject) {
                lists_ours = true;
            } else {
                lacking.get_or_insert(ListenerFault::LacksCa(root.id));
            }
        }
        let removed = &self.memory.stored.removed_roots;
        let kept = removed.iter().find(|root| self.is_kept_by(listener, root));
        // If it lists none of ours, its clients have another CA file.
        lacking.filter(|_| lists_ours).or(kept.map(|root| ListenerFault::KeepsCa(root.subject)))
    }

    /// A root that has left the file is remembered until each listener is seen without it.
    pub(super) fn remember_removed_roots(&mut self) {
        let seen = self.seen;
        let removed = &mut self.memory.stored.removed_roots;
        for (_, set) in seen.earlier() {
            let Some(set) = set else { continue };
            for root in &set.roots {
                let is_gone = !seen.current.roots.contains(root);
                if is_gone && !removed.iter().any(|known| known.subject == root.subject) {
                    removed.push(RemovedRoot {
                        subject: root.subject,
                        expires: root.not_after.into(),
                    });
                }
            }
        }
    }

    pub(super) fn forget_unloaded_roots(&mut self, look: &ListenerSnapshot) {
        let mut removed = std::mem::take(&mut self.memory.stored.removed_roots);
        removed.retain(|root| {
            // A handshake that we break off shows no list.
            let may_keep = |listener: &ListenerState| {
                listener.condition < Condition::Refusing || self.is_kept_by(listener, root)
            };
            look.listeners.iter().any(may_keep)
        });
        self.memory.stored.removed_roots = removed;
    }

    /// Whether `listener` shows that it has not loaded the CA file since `root` has left it.
    fn is_kept_by(&self, listener: &ListenerState, root: &RemovedRoot) -> bool {
        let current = &self.seen.current;
        let lists = |subject| listener.listed_cas.contains(&subject);
        let has_expired = root.expires <= self.now;
        let is_telling = if current.roots.iter().any(|kept| kept.subject == root.subject) {
            // Its successor has the same name, so only a refusal tells them apart.
            let is_for_clients = current.leaf.as_ref().is_some_and(|leaf| leaf.is_for_clients);
            has_expired && is_for_clients && listener.condition == Condition::Refusing
        } else {
            // An expired root lets nobody in, so it matters only where it is all that there is.
            !has_expired || !current.roots.iter().any(|kept| lists(kept.subject))
        };
        lists(root.subject) && is_telling
    }
}
