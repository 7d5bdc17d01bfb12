//! Vault's PKI mount. Its listener is the process of the first host.

use std::time::Duration;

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

pub(super) struct Vault {
    pub(super) layout: Layout,
    /// All that there have been.
    pub(super) issuers: Vec<MountIssuer>,
    pub(super) default: usize,
    pub(super) lifetime: Duration,
    pub(super) revoked: Vec<Digest>,
    pub(super) is_sealed: bool,
    pub(super) hides_issuers: bool,
    pub(super) allows_stopgaps: bool,
    /// No client can verify what the role issues.
    pub(super) has_harmful_role: bool,
    pub(super) has_client_flag: bool,
    last_id: u64,
}

pub(super) struct MountIssuer {
    pub(super) facts: Issuer,
    pub(super) is_listed: bool,
}

/// A leaf, and what the planner cannot know of it.
#[derive(Clone, Debug)]
pub(super) struct RealLeaf {
    pub(super) facts: Leaf,
    pub(super) issuer: usize,
    pub(super) is_harmful: bool,
    pub(super) has_client_flag: bool,
}

impl Vault {
    pub(super) fn new(layout: Layout, lifetime: Duration) -> Self {
        let mut vault = Self {
            layout,
            issuers: Vec::new(),
            default: 0,
            lifetime,
            revoked: Vec::new(),
            is_sealed: false,
            hides_issuers: false,
            allows_stopgaps: true,
            has_harmful_role: false,
            has_client_flag: true,
            last_id: 0,
        };
        vault.add_issuer(true);
        vault
    }

    pub(super) fn new_id(&mut self) -> Digest {
        self.last_id += 1;
        Digest::numbered(self.last_id)
    }

    pub(super) fn new_ca(&mut self, is_root: bool) -> Ca {
        let id = self.new_id();
        Ca { id, subject: id, is_root, not_after: Timestamp::from_unix(i64::from(i32::MAX)) }
    }

    pub(super) fn add_issuer(&mut self, has_new_root: bool) {
        let own = self.new_ca(self.layout == Layout::Roots);
        let last_root = self.issuers.last().and_then(|it| it.facts.anchors.last().copied());
        let root = match last_root {
            _ if self.layout == Layout::Roots => own,
            Some(root) if self.layout == Layout::OfflineRoot || !has_new_root => root,
            Some(_) | None => self.new_ca(true),
        };
        let anchors = if root == own { vec![own] } else { vec![own, root] };
        let chain = if self.layout == Layout::OfflineRoot { vec![own] } else { anchors.clone() };
        let tops = Vec::from_iter(chain.last().copied());
        let facts =
            Issuer { chain, tops, anchors, can_sign: true, is_brand_new: false, is_in_use: false };
        self.issuers.push(MountIssuer { facts, is_listed: true });
    }

    pub(super) fn list(&self) -> Vec<Issuer> {
        let mut list = Vec::new();
        for (index, issuer) in self.issuers.iter().enumerate() {
            if issuer.is_listed {
                list.push(Issuer { is_in_use: index == self.default, ..issuer.facts.clone() });
            }
        }
        list
    }

    /// The CA that an operator gives a new host.
    pub(super) fn first_ca(&self) -> Ca {
        let anchors = &self.issuers[0].facts.anchors;
        anchors[if self.layout == Layout::Narrow { 0 } else { anchors.len() - 1 }]
    }

    pub(super) fn sign(&mut self, issuer: usize, now: Time, spread: f64) -> RealLeaf {
        let signer = &self.issuers[issuer].facts;
        let anchors = signer.anchors.clone();
        let issuers = vec![signer.chain[0].id];
        let flags = 2 * u64::from(self.has_harmful_role) + u64::from(self.has_client_flag);
        let facts = Leaf {
            id: self.new_id(),
            kind: Digest::numbered(4 * issuer as u64 + flags),
            valid_from: Time(now.0 - 30_000),
            issued_at: now,
            expires: now + self.lifetime,
            ends: now + self.lifetime,
            spread,
            anchors,
            issuers,
            expected_issuer: None,
            default_issuer: None,
            has_wanted_names: true,
            has_wanted_key: true,
        };
        RealLeaf {
            facts,
            issuer,
            is_harmful: self.has_harmful_role,
            has_client_flag: self.has_client_flag,
        }
    }
}
