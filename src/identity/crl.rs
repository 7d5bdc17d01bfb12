//! Revocation lists.

use rustls::pki_types::CertificateRevocationListDer;
use x509_parser::num_bigint::BigUint;
use x509_parser::prelude::{CertificateRevocationList, FromDer};

use super::material::{Kind, Source};
use crate::text::printable;
use crate::{Fault, Finding, Timestamp};

#[derive(PartialEq)]
pub(super) struct Crl {
    pub(super) der: CertificateRevocationListDer<'static>,
    pub(super) next_update: Timestamp,
    /// When it was issued, and its number for lists of the same second.
    age: (Timestamp, Option<BigUint>),
    issuer: String,
}

/// The newest list of each issuer comes first, since the verifier consults only the first.
pub(super) fn load(sources: &[Source], notes: &mut Vec<Finding>) -> Result<Vec<Crl>, Finding> {
    let mut crls = Vec::new();
    for source in sources {
        let (lists, others): (Vec<_>, Vec<_>) =
            source.items(notes)?.into_iter().partition(|item| item.kind == Kind::Crl);
        if lists.is_empty() {
            return Err(source.lacks("revocation list", &others));
        }
        notes.extend(others.iter().map(|item| source.skipped(item, "it is not a revocation list")));
        for item in lists {
            let unusable = |why: String| {
                let fix = "use a complete version 2 list with a next update and a CRL number, not a delta or an indirect one";
                source.fault(
                    Fault::Unsupported,
                    format!("holds {item} that cannot be used ({why})"),
                    fix,
                )
            };
            // The owned form reads every entry, as the verifier will.
            webpki::OwnedCertRevocationList::from_der(&item.der)
                .map_err(|error| unusable(error.to_string()))?;
            let (_, list) = CertificateRevocationList::from_der(&item.der)
                .map_err(|error| unusable(error.to_string()))?;
            crls.push(Crl {
                der: item.der.to_vec().into(),
                next_update: list
                    .next_update()
                    .map_or(Timestamp::MAX, |time| Timestamp::from_unix(time.timestamp())),
                age: (
                    Timestamp::from_unix(list.last_update().timestamp()),
                    list.crl_number().cloned(),
                ),
                issuer: printable(list.issuer()),
            });
        }
    }
    crls.sort_by(|a, b| (&b.age, b.der.as_ref()).cmp(&(&a.age, a.der.as_ref())));
    // Order and repeats mean nothing, so they must not make a new generation.
    crls.dedup();
    Ok(crls)
}

/// The list in use that is due for an update first.
pub(super) fn first_due(crls: &[Crl]) -> Option<&Crl> {
    let in_use = crls
        .iter()
        .enumerate()
        .filter(|(index, crl)| crls[..*index].iter().all(|newer| newer.issuer != crl.issuer));
    in_use.map(|(_, crl)| crl).min_by_key(|crl| crl.next_update)
}

impl Crl {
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
