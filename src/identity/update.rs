//! New values for some parts of an identity, and the faults of those that have none.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;

use super::chain::Chain;
use super::crl::Crls;
use super::material::Material;
use super::roots::Roots;
use crate::error::finding::Finding;
use crate::refresh::part::Part;
use crate::util::time::Timestamp;

/// What it leaves out stays as it is.
#[derive(Clone, Default)]
pub(crate) struct Update {
    pub(super) chain: Option<Arc<Chain>>,
    /// The CAs that came with the chain from its issuer. They are trusted beside `roots`.
    pub(super) issuers: Option<Arc<Roots>>,
    pub(super) roots: Option<Arc<Roots>>,
    pub(super) crls: Option<Arc<Crls>>,
    pub(super) faults: BTreeMap<Part, Finding>,
    /// The read of the CA file has not ended, so that file may have changed.
    pub(crate) is_ca_unknown: bool,
    /// The CA file has come by a rename, so it is not half written.
    pub(crate) is_ca_whole: bool,
    /// Earlier revocation lists are to be forgotten.
    pub(super) drops_crls: bool,
}

impl Update {
    /// Parses each part that `material` has. Blocks.
    pub(crate) fn parse(material: &Material, provider: &CryptoProvider, now: Timestamp) -> Self {
        let mut update = Self::default();
        if let Some(cert) = &material.cert {
            let chain = Chain::parse(cert, material, provider, now);
            update.chain = update.value_of(Part::Certificate, chain);
        }
        if !material.issuers.is_empty() {
            let issuers = Roots::parse(&material.issuers, material, Vec::new());
            update.issuers = update.value_of(Part::Certificate, issuers);
        }
        if !material.roots.is_empty() {
            let roots = Roots::parse(&material.roots, material, material.notes.clone());
            update.roots = update.value_of(Part::Ca, roots);
        }
        if !material.crls.is_empty() {
            update.crls = update.value_of(Part::Crls, Crls::load(&material.crls));
        }
        update
    }

    pub(crate) fn failed(part: Part, fault: Finding) -> Self {
        Self { faults: BTreeMap::from([(part, fault)]), ..Self::default() }
    }

    fn value_of<T>(&mut self, part: Part, parsed: Result<T, Finding>) -> Option<Arc<T>> {
        match parsed {
            Ok(value) => return Some(Arc::new(value)),
            Err(fault) => self.add_fault(part, fault),
        }
        None
    }

    /// Ends the use of all revocation lists but those that it brings.
    pub(crate) fn drop_crls(&mut self) {
        self.crls.get_or_insert_default();
        self.drops_crls = true;
    }

    /// A part keeps its first fault.
    pub(crate) fn add_fault(&mut self, part: Part, fault: Finding) {
        self.faults.entry(part).or_insert(fault);
    }

    /// All of it, or its first fault.
    pub(crate) fn whole(mut self) -> Result<Self, Finding> {
        match self.faults.pop_first() {
            Some((_, fault)) => Err(fault),
            None => Ok(self),
        }
    }

    /// Those that it has a value for.
    pub(super) fn parts(&self) -> Vec<Part> {
        let mut parts = Vec::new();
        parts.extend((self.chain.is_some() || self.issuers.is_some()).then_some(Part::Certificate));
        parts.extend(self.roots.is_some().then_some(Part::Ca));
        parts.extend(self.crls.is_some().then_some(Part::Crls));
        parts
    }

    pub(super) fn remove(&mut self, part: Part) {
        match part {
            Part::Certificate => (self.chain, self.issuers) = (None, None),
            Part::Ca => self.roots = None,
            Part::Crls => self.crls = None,
        }
    }
}

/// The new value, unless it equals the old, which then keeps its allocation.
pub(super) fn newer<T: PartialEq>(old: &Arc<T>, new: Option<&Arc<T>>) -> Arc<T> {
    new.filter(|new| *new != old).unwrap_or(old).clone()
}
