//! Explains why we refused a peer's certificate.

use std::net::IpAddr;

use rustls::CertificateError;
use rustls::server::ParsedCertificate;

use super::names::server_name;
use crate::error::finding::{Fault, Finding};
use crate::identity::certificate::Certificate;
use crate::identity::generation::{Generation, date_fault};
use crate::identity::profile::Profile;
use crate::util::time::Timestamp;

/// Why we refused `chain`, which the peer presented when we asked for `name`. For a client
/// that is empty.
pub(crate) fn distrust(
    error: &CertificateError,
    chain: &[Certificate],
    name: &str,
    ours: &Generation,
) -> Finding {
    let now = Timestamp::now();
    let (Some(leaf), Some(top)) = (chain.first(), chain.last()) else {
        return Finding::critical(
            Fault::Malformed,
            "it is not valid X.509",
            "issue it again, with a current tool",
        );
    };
    if matches!(error, CertificateError::BadSignature) || is_about_an_algorithm(error) {
        let roots = ours.roots().filter(|root| chain.iter().any(|link| link.is_issued_by(root)));
        if let Some(finding) = weak_link(chain, roots) {
            return finding;
        }
    }
    match error {
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            name_mismatch(leaf, name)
        }
        // With two roots of one name, webpki may report the wrong root's failure, not the list's.
        CertificateError::BadSignature
            if ours.crl_next_update().is_some() && issuer_has_twin(top, ours, now) =>
        {
            foreign_list()
        }
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            let issuers =
                || ours.roots().filter(|root| chain.iter().any(|link| link.is_issued_by(root)));
            let lapsed = issuers().find_map(|root| date_fault("the CA that issued it", root, now));
            let why = if issuers().next().is_some() {
                "is in this file, but its trust settings do not allow this use"
            } else if ours.roots().any(|root| root.subject() == top.issuer()) {
                "has the name of a CA in this file, but another key"
            } else {
                "is not in this file"
            };
            let cause = format!("its issuer ({}) {why}", top.issuer());
            let fix = "add that CA to this file; if it is an intermediate, have the peer send its whole chain";
            ours.in_ca(
                lapsed.unwrap_or_else(|| Finding::critical(Fault::UnknownIssuer, cause, fix)),
            )
        }
        CertificateError::ApplicationVerificationFailure => {
            let cause = format!(
                "it is valid, but none of its names [{}] is allowed",
                leaf.names().join(", ")
            );
            Finding::critical(
                Fault::NameMismatch,
                cause,
                "add one of them to the acceptor's peers, if it should get in",
            )
        }
        CertificateError::Revoked => {
            let cause = format!("serial {} or its issuer is on a revocation list", leaf.serial());
            Finding::critical(Fault::Revoked, cause, "give the peer a new certificate")
        }
        CertificateError::UnknownRevocationStatus => foreign_list(),
        CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. } => {
            wrong_usage(chain, name.is_empty())
        }
        _ => chain
            .iter()
            .find_map(|link| date_fault("the peer's certificate", link, now))
            .unwrap_or_else(|| nonconforming(error, chain, name.is_empty())),
    }
}

fn issuer_has_twin(top: &Certificate, ours: &Generation, now: Timestamp) -> bool {
    let named = || ours.roots().filter(|root| root.subject() == top.issuer());
    named().count() > 1
        && named().any(|root| root.validity().contains(now) && top.is_issued_by(root))
}

fn foreign_list() -> Finding {
    Finding::critical(
        Fault::Unsupported,
        "a revocation list names one of its issuers, but that CA did not sign it or may not sign lists",
        "fetch the list again from that CA; two CAs in use with revocation lists need different names",
    )
}

fn name_mismatch(leaf: &Certificate, wanted: &str) -> Finding {
    let names = leaf.names();
    let parent = wanted.split_once('.').map_or("", |(_, parent)| parent);
    let lists = |name: &str| {
        leaf.dns_names().iter().any(|own| own.trim_end_matches('.').eq_ignore_ascii_case(name))
    };
    let is_address = wanted.parse::<IpAddr>().is_ok();
    let cause = if names.is_empty() {
        format!(
            "it has no subject alternative name, and its subject ({}) does not count",
            leaf.subject()
        )
    } else if is_address && lists(wanted) {
        format!("it lists {wanted} as a DNS name, and an address counts only as an IP SAN")
    } else if lists(wanted.trim_end_matches('.')) {
        format!(
            "it lists {wanted} in a form that is not a valid DNS name, such as with a final dot"
        )
    } else if !is_address && !parent.contains('.') && lists(&format!("*.{parent}")) {
        format!(
            "its wildcard *.{parent} does not count for {wanted}, since rustls needs two labels after the star"
        )
    } else {
        format!("it is valid for [{}], but not for {wanted}", names.join(", "))
    };
    let kind = if is_address { "an IP SAN" } else { "a subject alternative name" };
    let reissue = format!("issue it with {wanted} as {kind}");
    // Only a name that would pass is worth suggesting.
    let mut others = names.iter().map(|name| name.replacen('*', "any", 1));
    let fix = match others.find(|other| server_name(other).is_ok_and(|id| id.names(leaf))) {
        Some(other) => format!("verify it as {other} (--server-name {other}), or {reissue}"),
        None => reissue,
    };
    Finding::critical(Fault::NameMismatch, cause, fix)
}

fn wrong_usage(chain: &[Certificate], is_client: bool) -> Finding {
    let wanted = if is_client { "clientAuth" } else { "serverAuth" };
    let lacking = chain.iter().find_map(|link| {
        let usage = Profile::of(link).usage?;
        (!if is_client { usage.client } else { usage.server })
            .then_some((link.subject(), usage.any))
    });
    let (whose, is_any) = lacking.unwrap_or(("its chain", false));
    let cause = match is_any {
        true => format!(
            "the extended key usage of {whose} is \"any\", which Go takes for {wanted} and rustls does not"
        ),
        false => format!("the extended key usage of {whose} does not include {wanted}"),
    };
    Finding::critical(Fault::WrongUsage, cause, format!("issue {whose} again, with {wanted}"))
}

fn is_about_an_algorithm(error: &CertificateError) -> bool {
    matches!(
        error,
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. }
    )
}

/// A signature or a key that rustls cannot check.
fn weak_link<'a>(
    chain: &'a [Certificate],
    roots: impl Iterator<Item = &'a Certificate>,
) -> Option<Finding> {
    for link in chain.iter().filter(|link| link.subject() != link.issuer()) {
        if let Some(hash) = Profile::of(link).weak_hash {
            let cause = format!("{} is signed with {hash}", link.subject());
            return Some(Finding::critical(
                Fault::Nonconforming,
                cause,
                "issue it again with SHA-256",
            ));
        }
    }
    let unusual = chain.iter().chain(roots).find(|link| !link.has_usual_key())?;
    let cause = format!(
        "the key of {} is {}, which rustls cannot verify",
        unusual.subject(),
        unusual.key_type()
    );
    let fix =
        "replace that key with an ECDSA P-256 or RSA 2048 one, and issue anew what it has signed";
    Some(Finding::critical(Fault::Nonconforming, cause, fix))
}

pub(super) fn webpki_error(error: &CertificateError) -> Option<&webpki::Error> {
    let CertificateError::Other(other) = error else { return None };
    other.0.downcast_ref()
}

/// The rest of what webpki refuses, much of which Go lets pass. `chain` is not empty.
fn nonconforming(error: &CertificateError, chain: &[Certificate], is_client: bool) -> Finding {
    use webpki::Error as Webpki;
    let (cause, fix) = match webpki_error(error) {
        Some(Webpki::UnsupportedCertVersion) => (
            "it, or an intermediate, is X.509 version 1",
            "issue it as version 3, with a subject alternative name",
        ),
        Some(Webpki::CaUsedAsEndEntity) if is_client => (
            "it is a CA certificate (CA:TRUE) in use as a leaf, which Go allows and rustls does not",
            "issue a leaf from that CA",
        ),
        Some(Webpki::CaUsedAsEndEntity) => (
            "it is a CA certificate (CA:TRUE) in use as a leaf, and is not itself in our CA file",
            "add this very certificate to the CA file, or give the server a leaf",
        ),
        Some(Webpki::EndEntityUsedAsCa) => {
            ("its issuer is not a CA certificate (CA:TRUE)", "issue it from a CA")
        }
        Some(Webpki::PathLenConstraintViolated) => (
            "its chain has more intermediates than a CA above them allows (pathlen)",
            "issue it from a CA that is nearer the root",
        ),
        Some(Webpki::NameConstraintViolation | Webpki::UnsupportedNameType) => (
            "its CA's name constraints forbid one of its names, or are for URIs or directory names, which rustls cannot match",
            "issue it without that name, or from a CA without that constraint",
        ),
        Some(
            Webpki::MalformedNameConstraint
            | Webpki::InvalidNetworkMaskConstraint
            | Webpki::MalformedDnsIdentifier,
        ) => (
            "one of its names, or one of its CA's name constraints, is not a valid DNS name or network",
            "issue that certificate again without it",
        ),
        Some(
            Webpki::MaximumPathDepthExceeded
            | Webpki::MaximumPathBuildCallsExceeded
            | Webpki::MaximumSignatureChecksExceeded
            | Webpki::MaximumNameConstraintComparisonsExceeded,
        ) => (
            "its chain has more than six intermediates, or too many paths or name constraints to try",
            "add an intermediate that is near it to the CA file",
        ),
        Some(Webpki::EmptyEkuExtension) => {
            ("its extended key usage is empty", "issue it with serverAuth and clientAuth")
        }
        _ if is_about_an_algorithm(error) => (
            "its chain has a signature that rustls cannot check, such as RSA-PSS whose salt is not as long as its hash",
            "issue it again with a plain SHA-256 signature",
        ),
        _ => {
            let culprit = chain
                .iter()
                .find(|link| ParsedCertificate::try_from(link.der()).is_err())
                .unwrap_or(&chain[0]);
            let (cause, fix) = Profile::of(culprit).unparsable();
            return Finding::critical(
                Fault::Nonconforming,
                format!("{} {cause}", culprit.subject()),
                fix,
            );
        }
    };
    Finding::critical(Fault::Nonconforming, cause, fix)
}
