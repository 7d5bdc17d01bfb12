//! Revocation lists.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rustls::pki_types::CertificateRevocationListDer;
use x509_parser::num_bigint::BigUint;
use x509_parser::prelude::{ASN1Time, CertificateRevocationList, FromDer};

use super::parse::item::Kind;
use crate::error::finding::{Fault, Finding};
use crate::error::printable::printable;
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

#[derive(PartialEq, Eq)]
pub(super) struct Crl {
    pub(super) der: CertificateRevocationListDer<'static>,
    pub(super) next_update: Timestamp,
    /// When it was issued, and its number for lists of the same second.
    age: (Timestamp, Option<BigUint>),
    pub(super) issuer: String,
}

/// The content of one file of lists. It is parsed only once, however many generations use it.
pub(crate) struct CrlFile {
    source: NamedBytes,
    parsed: OnceLock<Result<Crls, Finding>>,
}

impl CrlFile {
    pub(crate) fn new(source: NamedBytes) -> Self {
        Self { source, parsed: OnceLock::new() }
    }

    pub(crate) fn content(&self) -> &NamedBytes {
        &self.source
    }

    pub(crate) fn validate(&self) -> Result<(), Finding> {
        self.parsed().map(drop)
    }

    fn parsed(&self) -> Result<&Crls, Finding> {
        self.parsed.get_or_init(|| parse(&self.source)).as_ref().map_err(Finding::clone)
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
    /// The newest of each issuer comes first, since the verifier consults only the first.
    pub(super) lists: Vec<Arc<Crl>>,
    pub(super) notes: Vec<Finding>,
}

impl Crls {
    pub(super) fn load(files: &[Arc<CrlFile>]) -> Result<Self, Finding> {
        let mut all = Self::default();
        for file in files {
            let parsed = file.parsed()?;
            all.lists.extend_from_slice(&parsed.lists);
            all.notes.extend_from_slice(&parsed.notes);
        }
        Ok(all.sorted())
    }

    /// With the lists of `earlier` whose issuers have none here.
    pub(super) fn also_covering(&self, earlier: &Self) -> Self {
        let mut lists = self.lists.clone();
        for old in &earlier.lists {
            if self.lists.iter().all(|new| new.issuer != old.issuer) {
                lists.push(old.clone());
            }
        }
        Self { lists, notes: self.notes.clone() }.sorted()
    }

    /// Order and repeats mean nothing, so they must not make a new generation.
    fn sorted(mut self) -> Self {
        self.lists.sort_by(|a, b| (&b.age, b.der.as_ref()).cmp(&(&a.age, a.der.as_ref())));
        self.lists.dedup();
        self
    }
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
    Ok(Crls { lists, notes })
}

/// The list in use that is due for an update first.
pub(super) fn first_due(crls: &[Arc<Crl>]) -> Option<&Crl> {
    let in_use = crls
        .iter()
        .enumerate()
        .filter(|(index, crl)| crls[..*index].iter().all(|newer| newer.issuer != crl.issuer));
    in_use.map(|(_, crl)| &**crl).min_by_key(|crl| crl.next_update)
}

impl Crl {
    fn new(der: &[u8]) -> Result<Self, String> {
        // The owned form reads every entry, as the verifier will.
        webpki::OwnedCertRevocationList::from_der(der).map_err(|error| error.to_string())?;
        let (_, list) =
            CertificateRevocationList::from_der(der).map_err(|error| error.to_string())?;
        let timestamp = |time: ASN1Time| Timestamp::from_unix(time.timestamp());
        Ok(Self {
            der: der.to_vec().into(),
            next_update: list.next_update().map_or(Timestamp::MAX, timestamp),
            age: (timestamp(list.last_update()), list.crl_number().cloned()),
            issuer: printable(list.issuer()),
        })
    }

    /// Whether it has the serial of this certificate. In doubt, it does.
    pub(super) fn lists(&self, certificate: &[u8]) -> bool {
        let list = webpki::BorrowedCertRevocationList::from_der(&self.der);
        let (Ok(list), Ok((_, certificate))) =
            (list, x509_parser::parse_x509_certificate(certificate))
        else {
            return true;
        };
        !matches!(
            webpki::CertRevocationList::from(list).find_serial(certificate.raw_serial()),
            Ok(None)
        )
    }

    /// An overdue list is still enforced. Refusing every peer would turn a late refresh into an outage.
    pub(super) fn overdue(&self, now: Timestamp) -> Option<Finding> {
        (self.next_update <= now).then(|| {
            let cause = format!(
                "the revocation list of {} was due for an update at {}; it is still enforced, but later revocations are unknown",
                self.issuer, self.next_update
            );
            Finding::warning(Fault::Expired, cause, "fetch it again, and find out why its writer has stopped")
        })
    }
}

pub(crate) const MAX_CRL_MIB: u64 = 64;
