//! What a server would hold against our own chain, although it loads.

use rustls::CertificateError;
use rustls::pki_types::UnixTime;

use super::distrust::{distrust, webpki_error};
use crate::error::finding::{Fault, Finding, Severity};
use crate::identity::certificate::{Certificate, usage_fault};
use crate::identity::generation::Generation;
use crate::identity::profile::Profile;
use crate::util::time::Timestamp;

/// It is critical if Go would refuse the chain, and a warning if only rustls would.
pub(crate) fn objection(generation: &Generation) -> Option<Finding> {
    let leaf = generation.leaf()?;
    let sent = || [leaf].into_iter().chain(generation.path());
    let found = usage_fault(leaf)
        .or_else(|| sent().find_map(go_objection))
        .or_else(|| generation.path().iter().chain(generation.anchor()).find_map(issuer_objection))
        .or_else(|| webpki_objection(generation, &Vec::from_iter(sent().cloned())))?;
    Some(generation.in_cert(found))
}

/// Why Go would refuse any chain that has this certificate.
pub(crate) fn go_objection(certificate: &Certificate) -> Option<Finding> {
    let profile = Profile::of(certificate);
    let (cause, fix) = if profile.has_negative_serial {
        ("has a negative serial number".into(), "issue it again with a positive one")
    } else if profile.repeats_an_extension {
        ("has one extension twice".into(), "issue it with each extension once")
    } else if let Some(name) = profile.critical_for_go {
        (format!("marks {name} as critical"), "issue it with that extension not critical")
    } else {
        let hash = profile.weak_hash.filter(|_| certificate.subject() != certificate.issuer())?;
        (format!("is signed with {hash}"), "issue it again with SHA-256")
    };
    Some(refused_by_go(certificate, &cause, fix))
}

fn issuer_objection(issuer: &Certificate) -> Option<Finding> {
    let profile = Profile::of(issuer);
    let rsa_bits = issuer.key_type().strip_prefix("RSA ").and_then(|bits| bits.parse::<u32>().ok());
    let go_has_key =
        issuer.has_usual_key() || issuer.key_type() == "ECDSA P-224" || rsa_bits >= Some(1024);
    let (cause, fix) = if profile.usage.is_some_and(|usage| !usage.client && !usage.any) {
        (
            "is an issuer whose extended key usage lacks clientAuth".into(),
            "issue from a CA that has it, or that has no such limit",
        )
    } else if profile.may_not_issue {
        (
            "is an issuer whose key usage lacks keyCertSign".into(),
            "issue that CA again with keyCertSign",
        )
    } else if !issuer.is_ca() && !issuer.is_v1() {
        ("is an issuer without CA:TRUE".into(), "issue from a CA")
    } else if !go_has_key {
        (
            format!("is an issuer whose key is {}", issuer.key_type()),
            "issue from an ECDSA P-256 or RSA 2048 CA",
        )
    } else {
        return go_objection(issuer);
    };
    Some(refused_by_go(issuer, &cause, fix))
}

fn refused_by_go(certificate: &Certificate, cause: &str, fix: &str) -> Finding {
    let cause = format!("{} {cause}, which current Go servers refuse", certificate.subject());
    Finding::critical(Fault::Nonconforming, cause, fix)
}

/// Why a rustls server with our roots would refuse `chain`, which is not empty.
fn webpki_objection(generation: &Generation, chain: &[Certificate]) -> Option<Finding> {
    let (now, sent) = (UnixTime::now(), &generation.certified_key()?.cert);
    let verifier = generation.trust().client_verifier(Timestamp::from_rustls(now))?;
    let Err(rustls::Error::InvalidCertificate(error)) =
        verifier.verify_client_cert(&sent[0], &sent[1..], now)
    else {
        return None;
    };
    let finding = distrust(&error, chain, "", generation);
    let go_agrees = match webpki_error(&error) {
        Some(webpki::Error::PathLenConstraintViolated) => true,
        Some(webpki::Error::NameConstraintViolation) => chain[0].uris().is_empty(),
        _ => error == CertificateError::Revoked,
    };
    match finding.fault() {
        // The first is reported as a missing intermediate, and dates have their own check.
        Fault::UnknownIssuer | Fault::Expired | Fault::NotYetValid => None,
        _ if go_agrees => Some(finding),
        _ => Some(finding.with_severity(Severity::Warning)),
    }
}
