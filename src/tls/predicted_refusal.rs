//! What a server would hold against our own chain, although it loads.

use rustls::CertificateError;
use rustls::pki_types::UnixTime;

use super::distrust::{SECOND_OPINION, distrust};
use super::go_rules::GoRefusal;
use super::nonconforming::{cannot_match, webpki_error};
use super::verify::verify_client;
use crate::error::finding::{Fault, Finding, Severity};
use crate::identity::certificate::{Certificate, usage_fault};
use crate::identity::generation::Generation;
use crate::identity::name_constraints::NameConstraints;
use crate::identity::profile::unknown_cause;
use crate::identity::roots::Purpose;

/// It is critical if Go would refuse the chain, and a warning if only rustls would.
pub(crate) fn predicted_refusal(generation: &Generation) -> Option<Finding> {
    let leaf = generation.leaf()?;
    let mut sent = vec![leaf.clone()];
    sent.extend_from_slice(generation.intermediates());
    let by_go = || {
        GoRefusal::of_path(leaf, generation.path(), generation.anchor(), Purpose::Clients)
            .or_else(|| sent.iter().find_map(GoRefusal::of_encoding))
    };
    let found = usage_fault(leaf)
        .or_else(|| Some(by_go()?.by("servers")))
        .or_else(|| webpki_refusal(generation, &sent))?;
    Some(generation.in_cert(found))
}

/// Why a rustls server with our roots would refuse `chain`, which is all that we send.
fn webpki_refusal(generation: &Generation, chain: &[Certificate]) -> Option<Finding> {
    let now = UnixTime::now();
    let sent = &generation.certified_key()?.cert;
    let error = match verify_client(generation, &sent[0], &sent[1..], now) {
        Ok(_) => return None,
        Err(rustls::Error::InvalidCertificate(error)) => error,
        Err(other) => {
            let cause = format!("rustls refuses the chain, and {}", unknown_cause(&other));
            return Some(Finding::warning(Fault::Nonconforming, cause, SECOND_OPINION));
        }
    };
    let finding = distrust(&error, chain, "", generation);
    let go_agrees = match webpki_error(&error) {
        Some(webpki::Error::PathLenConstraintViolated) => true,
        Some(webpki::Error::NameConstraintViolation) => {
            let issuers = generation.path().iter().chain(generation.anchor());
            !issuers.filter_map(NameConstraints::of).any(|it| cannot_match(&it, &chain[0]))
        }
        _ => error == CertificateError::Revoked,
    };
    match finding.fault() {
        // The first is reported as a missing intermediate, and dates have their own check.
        Fault::UnknownIssuer | Fault::Expired | Fault::NotYetValid => None,
        _ if go_agrees => Some(finding),
        _ => Some(finding.with_severity(Severity::Warning)),
    }
}
