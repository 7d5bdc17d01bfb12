//! Which roots the CA file should hold.

use super::action::{Action, Need};
use super::agenda::{Agenda, FRESH};
use super::facts::{Candidate, FileState, Leaf};
use super::time::Time;
use crate::hashicorp::vault::anchors::{
    Ca, Issuer, TrustLevel, cas_to_add, has, has_any, is_only_anchor, mount_needs,
};
use crate::util::digest::Digest;

impl Agenda<'_> {
    /// The roots on disk that have not expired, and those that Vault and `--ca` add. Sorted by ID.
    pub(super) fn roots_with_additions(&self, candidate: Option<&Candidate>) -> Vec<Ca> {
        let current = &self.seen.current;
        let mut roots = current.roots.clone();
        let mut issuers = Vec::new();
        let named = self.named_cas();
        roots.extend_from_slice(named);
        if let Some(poll) = &self.seen.poll {
            issuers.extend(poll.issuers.iter().filter(|_| self.is_our_mount(candidate)));
        }
        issuers.extend(candidate.map(|candidate| &candidate.issuer));
        let ours = current.leaf.as_ref().map_or(&[][..], |leaf| &leaf.anchors);
        // An intermediate that only stands in for its root must not keep that root out.
        let mut held = roots.clone();
        held.retain(|ca| !current.stand_ins.contains(&ca.id) || has(named, ca.id));
        let cautious = self.cautious_level(&held, ours, &issuers).filter(|_| held == roots);
        roots.extend(cas_to_add(self.spec.trust.or(cautious), &held, ours, &issuers));
        roots.retain(|root| Time::from(root.not_after).0 > self.now.0);
        roots.sort_by_key(|root| root.id);
        roots.dedup();
        roots
    }

    /// Takes out of `roots` those that Vault has dropped and nobody needs. Returns the observation
    /// that must be made again just before they are written.
    pub(super) fn remove_dropped_roots(
        &mut self,
        roots: &mut Vec<Ca>,
        leaf: &Leaf,
        candidate: Option<&Candidate>,
    ) -> Option<Action> {
        let seen = self.seen;
        let poll = seen
            .poll
            .as_ref()
            .filter(|poll| poll.has_all_issuers() && self.is_our_mount(candidate))?;
        poll.extra_roots.as_ref()?;
        let wanted = roots.len();
        for root in &seen.current.roots {
            if self.is_given(root.id) || !seen.current.own_roots.contains(&root.id) {
                continue;
            }
            let Some(place) = roots.iter().position(|kept| kept.id == root.id) else { continue };
            roots.remove(place);
            let is_needed_by = |anchors: &[Ca]| is_only_anchor(root.id, roots, anchors);
            let mut leaves = vec![leaf];
            leaves.extend(seen.confirmed.as_ref().and_then(|set| set.valid_leaf(self.now)));
            leaves.extend(candidate.map(|candidate| &candidate.leaf));
            let need = if leaves.iter().any(|leaf| is_needed_by(&leaf.anchors)) {
                Some(Need::OurLeaf)
            } else if mount_needs(root.id, roots, &poll.issuers) {
                Some(Need::Issuer)
            } else if let Some(need) = self.listener_in_need(is_needed_by) {
                Some(need)
            } else if let Some(survey) = &seen.survey {
                let need = server_in_need(&survey.anchors, is_needed_by);
                if need.is_some() {
                    self.refresh(survey.at, self.vault_poll_gap(), Action::Survey);
                }
                need
            } else {
                self.start(Action::Survey);
                roots.insert(place, *root);
                continue;
            };
            if let Some(need) = need {
                roots.insert(place, *root);
                self.kept_roots.push((root.id, need));
            }
        }
        let is_fresh = seen.survey.as_ref().is_some_and(|it| it.at.is_within(FRESH, self.now));
        (roots.len() < wanted && !is_fresh).then_some(Action::Survey)
    }

    /// Those of `roots` that we may take out later. Any other stays until it expires, as peers may
    /// need it.
    pub(super) fn own_among(&self, roots: &[Ca]) -> Vec<Digest> {
        let current = &self.seen.current;
        let mut own = Vec::new();
        for root in roots {
            let is_added = !has(&current.roots, root.id);
            if is_added || current.own_roots.contains(&root.id) || self.is_given(root.id) {
                own.push(root.id);
            }
        }
        own
    }

    /// Those of `roots` that are intermediates, in a file whose trust was seen to end at roots.
    pub(super) fn stand_ins_among(&self, roots: &[Ca]) -> Vec<Digest> {
        let current = &self.seen.current;
        let ours = current.leaf.as_ref().map_or(&[][..], |leaf| &leaf.anchors);
        let is_wide = self.spec.trust != Some(TrustLevel::Issuer)
            && (has_any(&current.roots, ours) || !current.stand_ins.is_empty())
            && current.roots.iter().all(|ca| ca.is_root || current.stand_ins.contains(&ca.id));
        let mut stand_ins = Vec::new();
        for ca in roots.iter().filter(|ca| !ca.is_root) {
            // Whoever names an intermediate with `--ca` wants the trust to end there.
            let is_named = has(self.named_cas(), ca.id);
            if (is_wide || current.stand_ins.contains(&ca.id)) && !is_named {
                stand_ins.push(ca.id);
            }
        }
        stand_ins
    }

    /// Anybody may list a mount's issuers, so one that was named by mistake must first have signed
    /// for us, or share a CA with what we hold.
    fn is_our_mount(&self, candidate: Option<&Candidate>) -> bool {
        let current = &self.seen.current;
        let is_known = |issuer: &Issuer| {
            let has_signed =
                |leaf: &Leaf| issuer.chain.iter().take(1).any(|ca| leaf.issuers.contains(&ca.id));
            has_any(&current.roots, &issuer.anchors)
                || current.leaf.as_ref().is_some_and(has_signed)
        };
        candidate.is_some() || self.seen.poll.iter().flat_map(|poll| &poll.issuers).any(is_known)
    }

    /// Those of `--ca`, as far as they are known.
    fn named_cas(&self) -> &[Ca] {
        self.seen.poll.as_ref().and_then(|poll| poll.extra_roots.as_deref()).unwrap_or_default()
    }

    /// Whether Vault or `--ca` has this CA now.
    fn is_given(&self, id: Digest) -> bool {
        let Some(poll) = &self.seen.poll else { return false };
        for issuer in &poll.issuers {
            if has(&issuer.chain, id) {
                return true;
            }
        }
        has(self.named_cas(), id)
    }

    /// Where nothing that we hold shows the level, and it may have been narrow, it is narrow.
    fn cautious_level(&self, held: &[Ca], ours: &[Ca], issuers: &[&Issuer]) -> Option<TrustLevel> {
        if has_any(held, ours) {
            return None;
        }
        let current = &self.seen.current;
        for issuer in issuers {
            let was_ours = |ca: &Ca| ca.is_root && current.own_roots.contains(&ca.id);
            if has_any(held, &issuer.anchors) || issuer.anchors.iter().any(was_ours) {
                return None;
            }
        }
        let is_unknown = current.ca_file == FileState::Unusable
            || self.seen.poll.as_ref().is_none_or(|poll| poll.extra_roots.is_none());
        (is_unknown || current.roots.iter().any(|ca| !ca.is_root)).then_some(TrustLevel::Issuer)
    }

    fn listener_in_need(&self, is_needed_by: impl Fn(&[Ca]) -> bool) -> Option<Need> {
        if self.spec.listeners.is_empty() {
            return None;
        }
        let Some(look) = self.current_look() else { return Some(Need::SilentListener) };
        for (index, listener) in look.listeners.iter().enumerate() {
            match &listener.served {
                Some(served) if is_needed_by(&served.anchors) => {
                    return Some(Need::Listener(index));
                }
                Some(_) => {}
                None => return Some(Need::SilentListener),
            }
        }
        None
    }
}

fn server_in_need(all: &[Option<Vec<Ca>>], is_needed_by: impl Fn(&[Ca]) -> bool) -> Option<Need> {
    for (index, anchors) in all.iter().enumerate() {
        match anchors {
            Some(anchors) if is_needed_by(anchors) => return Some(Need::Server(index)),
            Some(_) => {}
            None => return Some(Need::SilentServer(index)),
        }
    }
    None
}
