//! Vault's PKI mount. Its listener is the first of the first host.

use crate::cli::renew::plan::facts::Leaf;
use crate::cli::renew::plan::time::Time;
use crate::hashicorp::vault::anchors::{Ca, Issuer};
use crate::util::digest::Digest;
use crate::util::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// Each issuer is a root.
    Roots,
    /// Intermediates, whose roots the mount lists and the hosts trust.
    Wide,
    /// The same, but the hosts trust only the intermediates.
    Narrow,
    /// Intermediates under one root that the hosts trust, and that Vault has never seen.
    OfflineRoot,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Listing {
    Whole,
    /// The newest issuer can be read, and the others cannot.
    Partial,
    Denied,
}

pub(super) struct Vault {
    pub(super) layout: Layout,
    /// All that there have been.
    pub(super) issuers: Vec<MountIssuer>,
    pub(super) default: usize,
    /// The role's, in milliseconds.
    pub(super) lifetime: i64,
    /// The role has `generate_lease`, and a token lasts this long.
    pub(super) lease: Option<i64>,
    pub(super) revoked: Vec<Digest>,
    pub(super) is_sealed: bool,
    pub(super) listing: Listing,
    /// A load balancer answers 504 after it has signed.
    pub(super) loses_replies: bool,
    pub(super) allows_stopgaps: bool,
    /// No client can verify what the role issues.
    pub(super) has_harmful_role: bool,
    pub(super) has_client_flag: bool,
    last_id: u64,
}

pub(super) struct MountIssuer {
    pub(super) own: Ca,
    pub(super) root: Ca,
    /// The mount has the certificate of that root.
    pub(super) has_root: bool,
    pub(super) is_listed: bool,
}

/// A leaf, and what the planner cannot know of it.
#[derive(Clone, Debug)]
pub(super) struct RealLeaf {
    pub(super) facts: Leaf,
    pub(super) issuer: usize,
    pub(super) is_harmful: bool,
    /// Its issuer or its lease has cut it short.
    pub(super) is_capped: bool,
    /// By the true clock.
    pub(super) lease_end: Option<Time>,
}

impl Vault {
    /// `end` is when its first issuer ends, and whether that one's root does too.
    pub(super) fn new(layout: Layout, lifetime: i64, end: Option<(Time, bool)>) -> Self {
        let mut vault = Self {
            layout,
            issuers: Vec::new(),
            default: 0,
            lifetime,
            lease: None,
            revoked: Vec::new(),
            is_sealed: false,
            listing: Listing::Whole,
            loses_replies: false,
            allows_stopgaps: true,
            has_harmful_role: false,
            has_client_flag: true,
            last_id: 0,
        };
        vault.add_issuer(true);
        if let Some((end, with_root)) = end {
            let first = &mut vault.issuers[0];
            first.own.not_after = Timestamp::from_unix(end.0 / 1000);
            if layout == Layout::Roots || (with_root && layout != Layout::OfflineRoot) {
                first.root.not_after = first.own.not_after;
            }
        }
        vault
    }

    pub(super) fn new_id(&mut self) -> Digest {
        self.last_id += 1;
        Digest::numbered(self.last_id)
    }

    pub(super) fn new_ca(&mut self, is_root: bool) -> Ca {
        let id = self.new_id();
        Ca { id, subject: id, is_root, not_after: Timestamp::from_unix(NEVER.0 / 1000) }
    }

    pub(super) fn add_issuer(&mut self, has_new_root: bool) -> &mut MountIssuer {
        let own = self.new_ca(self.layout == Layout::Roots);
        let last = self.issuers.last().filter(|it| end_of(&it.root) == NEVER);
        let (root, has_root) = match (self.layout, last) {
            (Layout::Roots, _) => (own, true),
            (Layout::OfflineRoot, Some(last)) => (last.root, false),
            (_, Some(last)) if !has_new_root => (last.root, last.has_root),
            (layout, _) => (self.new_ca(true), layout != Layout::OfflineRoot),
        };
        self.issuers.push(MountIssuer { own, root, has_root, is_listed: true });
        self.issuers.last_mut().unwrap()
    }

    pub(super) fn list(&self) -> Vec<Issuer> {
        let mut list = Vec::new();
        for (index, issuer) in self.issuers.iter().enumerate() {
            if issuer.is_listed {
                list.push(issuer.facts(index == self.default));
            }
        }
        list
    }

    /// The CA that an operator gives a new host.
    pub(super) fn first_ca(&self) -> Ca {
        if self.layout == Layout::Narrow { self.issuers[0].own } else { self.issuers[0].root }
    }

    pub(super) fn is_revoked(&self, leaf: &RealLeaf, now: Time) -> bool {
        self.revoked.contains(&leaf.facts.id) || leaf.lease_end.is_some_and(|end| end <= now)
    }

    /// For the role's lifetime, or for what the issuer has left. The times are the true clock's.
    pub(super) fn sign(&mut self, issuer: usize, now: Time, spread: f64) -> RealLeaf {
        let id = self.new_id();
        let signer = &self.issuers[issuer];
        let flags = 2 * u64::from(self.has_harmful_role) + u64::from(self.has_client_flag);
        let expires = Time(now.0 + self.lifetime).min(end_of(&signer.own));
        let facts = Leaf {
            id,
            kind: Digest::numbered(4 * issuer as u64 + flags),
            valid_from: Time(now.0 - 30_000),
            issued_at: now,
            expires,
            ends: expires,
            spread,
            anchors: signer.anchors(),
            issuers: vec![signer.own.id],
            expected_issuer: None,
            default_issuer: None,
            has_wanted_names: true,
            has_wanted_key: true,
            is_for_clients: self.has_client_flag,
        };
        let is_capped = expires == end_of(&signer.own);
        RealLeaf { facts, issuer, is_harmful: self.has_harmful_role, is_capped, lease_end: None }
    }
}

impl MountIssuer {
    pub(super) fn facts(&self, is_in_use: bool) -> Issuer {
        let anchors = self.anchors();
        let chain = if self.has_root { anchors.clone() } else { vec![self.own] };
        let tops = Vec::from_iter(chain.last().copied());
        Issuer { chain, tops, anchors, can_sign: true, is_brand_new: false, is_in_use }
    }

    fn anchors(&self) -> Vec<Ca> {
        if self.root == self.own { vec![self.own] } else { vec![self.own, self.root] }
    }
}

impl RealLeaf {
    /// What a host notes when it gets the leaf, with a clock that is so many milliseconds ahead.
    pub(super) fn date_by_a_clock(&mut self, skew: i64) {
        self.facts.issued_at.0 += skew;
        self.facts.ends.0 += skew.min(0);
    }

    pub(super) fn is_valid_at(&self, clock: Time) -> bool {
        (self.facts.valid_from.0..self.facts.expires.0).contains(&clock.0)
    }

    pub(super) fn chains_to(&self, cas: &[Ca]) -> bool {
        self.facts.anchors.iter().any(|anchor| cas.contains(anchor))
    }
}

pub(super) fn end_of(ca: &Ca) -> Time {
    Time(ca.not_after.unix() * 1000)
}

pub(super) const NEVER: Time = Time(2_000_000_000_000);
