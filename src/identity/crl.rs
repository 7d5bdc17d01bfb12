//! The revocation lists that are in force.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rustls::crypto::CryptoProvider;

use super::certificate::Certificate;
use super::parse::item::Kind;
use super::revocation_list::Crl;
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;
use crate::util::task::on_heavy_thread;

/// The content of one file of lists. It is parsed only once, however many generations use it.
pub(crate) struct CrlFile {
    source: Arc<NamedBytes>,
    parsed: OnceLock<Result<Crls, Finding>>,
}

impl CrlFile {
    pub(crate) fn new(source: NamedBytes) -> Self {
        Self { source: Arc::new(source), parsed: OnceLock::new() }
    }

    pub(crate) fn content(&self) -> &NamedBytes {
        &self.source
    }

    pub(crate) fn validate(&self) -> Result<(), Finding> {
        self.parsed().map(drop)
    }

    fn parsed(&self) -> Result<&Crls, Finding> {
        let parsed = self.parsed.get_or_init(|| {
            let source = self.source.clone();
            if source.bytes.len() < LARGE_BYTES {
                parse(&source)
            } else {
                on_heavy_thread(move || parse(&source))
            }
        });
        parsed.as_ref().map_err(Finding::clone)
    }
}

impl PartialEq for CrlFile {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Eq for CrlFile {}

impl fmt::Debug for CrlFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

/// The lists of an identity.
#[derive(Default, PartialEq)]
pub(crate) struct Crls {
    /// Those that the source has now, newest first.
    pub(super) lists: Vec<Arc<Crl>>,
    /// Earlier ones that nothing newer has replaced. They only ever add revocations.
    pub(super) kept: Vec<Arc<Crl>>,
    pub(super) notes: Vec<Finding>,
}

/// What the lists say of one certificate.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Revocation {
    NotListed,
    Revoked,
    /// Its issuer's only list has a signature that is not that issuer's.
    Unverifiable,
}

impl Crls {
    pub(super) fn load(files: &[Arc<CrlFile>]) -> Result<Self, Finding> {
        let mut all = Self::default();
        for file in files {
            let parsed = file.parsed()?;
            all.lists.extend_from_slice(&parsed.lists);
            all.notes.extend_from_slice(&parsed.notes);
        }
        sort(&mut all.lists);
        Ok(all)
    }

    /// With the newest list that `earlier` has of each issuer, unless one here is as new. A list that
    /// is missing or older must let nobody back in. `dropped` are roots that vouch for nobody any more.
    pub(super) fn following(&self, earlier: &Self, dropped: &[&Certificate]) -> Self {
        let mut candidates = [&earlier.kept[..], &earlier.lists].concat();
        sort(&mut candidates);
        let mut kept: Vec<Arc<Crl>> = Vec::new();
        for old in candidates {
            let is_replaced = self.lists.iter().chain(&kept).any(|new| new.replaces(&old));
            if !is_replaced && !dropped.iter().any(|root| old.names(root)) {
                kept.push(old);
            }
        }
        kept.truncate(MAX_KEPT);
        let mut notes = self.notes.clone();
        for list in &kept {
            let cause = format!(
                "the revocation list of {} is now missing or older, so the newest that was seen stays \
                 in force, but only until a restart",
                list.issuer
            );
            let fix =
                "give the present list of each issuer, as from Vault's MOUNT/issuer/NAME/crl/pem";
            notes.push(Finding::warning(Fault::Stale, cause, fix));
        }
        Self { lists: self.lists.clone(), kept, notes }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lists.is_empty() && self.kept.is_empty()
    }

    /// An issuer is a name and a key. Where the key is not known, the name has to do.
    pub(super) fn status(
        &self,
        certificate: &Certificate,
        issuer: Option<&Certificate>,
        provider: &CryptoProvider,
    ) -> Revocation {
        let is_named = |list: &&Arc<Crl>| list.has_issuer_of(certificate);
        let is_signed =
            |list: &Crl| issuer.is_none_or(|issuer| list.is_signed_by(issuer, provider));
        let mut in_force: Vec<&Crl> = Vec::new();
        let mut has_forgery = false;
        for list in self.lists.iter().filter(is_named) {
            if !is_signed(list) {
                has_forgery |= issuer.is_some_and(|issuer| list.names(issuer));
            } else if !in_force.iter().any(|newer| newer.replaces(list)) {
                in_force.push(list);
            }
        }
        let kept = self.kept.iter().filter(is_named).map(|list| &**list).filter(|it| is_signed(it));
        if in_force.iter().copied().chain(kept).any(|list| list.has(certificate)) {
            Revocation::Revoked
        } else if has_forgery && in_force.is_empty() {
            Revocation::Unverifiable
        } else {
            Revocation::NotListed
        }
    }

    /// Of the lists that the source has, the one in use that is due for an update first.
    pub(super) fn first_due(&self) -> Option<&Crl> {
        let is_newest = |(index, list): &(usize, &Arc<Crl>)| {
            !self.lists[..*index].iter().any(|newer| newer.replaces(list))
        };
        let in_use = self.lists.iter().enumerate().filter(is_newest);
        in_use.map(|(_, list)| &**list).min_by_key(|list| list.next_update)
    }
}

/// Order and repeats mean nothing, so they must not make a new generation.
fn sort(lists: &mut Vec<Arc<Crl>>) {
    lists.sort_by(|a, b| (&b.age, &b.der).cmp(&(&a.age, &a.der)));
    lists.dedup();
}

fn parse(source: &NamedBytes) -> Result<Crls, Finding> {
    let mut notes = Vec::new();
    let (items, others): (Vec<_>, Vec<_>) =
        source.items(None, &mut notes)?.into_iter().partition(|item| item.kind == Kind::Crl);
    if items.is_empty() {
        return Err(source.lacks("revocation list", &others));
    }
    notes.extend(others.iter().map(|item| source.skipped(item, "it is not a revocation list")));
    let mut lists = Vec::new();
    for item in items {
        let crl = Crl::new(&item.der).map_err(|why| {
            let fix = "use a complete version 2 list with a next update and a CRL number, not a \
                delta or an indirect one";
            source.fault(
                Fault::Unsupported,
                format!("holds {item} that cannot be used ({why})"),
                fix,
            )
        })?;
        lists.push(Arc::new(crl));
    }
    Ok(Crls { lists, notes, kept: Vec::new() })
}

pub(crate) const MAX_CRL_MIB: u64 = 64;
/// Parsing takes about ten times the size of the file.
const LARGE_BYTES: usize = 256 << 10;
/// Beyond this, the oldest go.
const MAX_KEPT: usize = 64;
