//! Explains what webpki holds against the form of a chain, much of which Go lets pass.
//!
//! A `path` is a leaf and its issuers up to `root`, which is in our CA file.

use rustls::CertificateError;

use crate::error::finding::{Fault, Finding};
use crate::identity::certificate::Certificate;
use crate::identity::name_constraints::{NameConstraints, short_list};
use crate::identity::profile::{Profile, unparsable};
use crate::identity::roots::Purpose;

/// `None` if we cannot tell what `error` is about.
pub(super) fn nonconforming(
    error: &CertificateError,
    path: &[Certificate],
    root: Option<&Certificate>,
    purpose: Purpose,
) -> Option<Finding> {
    use webpki::Error as Webpki;
    if is_about_an_algorithm(error) {
        return weak_link(path, root).or_else(|| odd_salt(path));
    }
    let is_client = purpose == Purpose::Clients;
    let (cause, fix) = match webpki_error(error) {
        Some(Webpki::UnsupportedCertVersion) => (
            "it, or an intermediate, is X.509 version 1",
            "issue it as version 3, with a subject alternative name",
        ),
        Some(Webpki::NameConstraintViolation | Webpki::UnsupportedNameType) => {
            return broken_constraint(path, root);
        }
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
            NEARER_THE_ROOT,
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
        _ => return unreadable_link(path),
    };
    Some(Finding::critical(Fault::Nonconforming, cause, fix))
}

pub(super) fn webpki_error(error: &CertificateError) -> Option<&webpki::Error> {
    let CertificateError::Other(other) = error else { return None };
    other.0.downcast_ref()
}

fn is_about_an_algorithm(error: &CertificateError) -> bool {
    matches!(
        error,
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. }
    )
}

/// A signature or a key that rustls cannot check.
pub(super) fn weak_link(path: &[Certificate], root: Option<&Certificate>) -> Option<Finding> {
    for link in path.iter().filter(|link| root.is_some() || !link.is_self_signed()) {
        if let Some((algorithm, fix)) = Profile::of(link).weak_signature {
            let cause = format!("{} is signed with {algorithm}", link.shown_subject());
            return Some(Finding::critical(Fault::Nonconforming, cause, fix));
        }
    }
    let unusual = path.iter().chain(root).find(|link| !link.has_usual_key())?;
    let cause = format!(
        "the key of {} is {}, which rustls cannot verify",
        unusual.shown_subject(),
        unusual.key_type()
    );
    let fix =
        "replace that key with an ECDSA P-256 or RSA 2048 one, and issue anew what it has signed";
    Some(Finding::critical(Fault::Nonconforming, cause, fix))
}

/// An intermediate that has more below it than it allows. webpki ignores the limit of a root.
pub(super) fn too_long(path: &[Certificate]) -> Option<Finding> {
    for (below, issuer) in path.iter().skip(1).enumerate() {
        if let Some(cause) = exceeded_path_length(issuer, below) {
            let cause = format!("{} {cause}", issuer.shown_subject());
            return Some(Finding::critical(Fault::Nonconforming, cause, NEARER_THE_ROOT));
        }
    }
    None
}

/// Words to follow the name of `issuer`, if it does not allow `below` intermediates.
pub(super) fn exceeded_path_length(issuer: &Certificate, below: usize) -> Option<String> {
    let limit = Profile::of(issuer).path_length.filter(|limit| below > *limit as usize)?;
    Some(format!("has more intermediates below it than it allows (pathlen:{limit})"))
}

/// Whether rustls refuses `leaf` under these constraints whatever its names are.
pub(super) fn cannot_match(constraints: &NameConstraints, leaf: &Certificate) -> bool {
    constraints.has_directory_names || (constraints.has_uris && !leaf.uris().is_empty())
}

/// webpki does not say which name has failed, so this gives all that it has compared.
fn broken_constraint(path: &[Certificate], root: Option<&Certificate>) -> Option<Finding> {
    let leaf = path.first()?;
    let mut limits = Vec::new();
    let mut compared = 0;
    for (below, issuer) in path.iter().skip(1).chain(root).enumerate() {
        let Some(constraints) = NameConstraints::of(issuer) else { continue };
        let limit = format!("{} ({})", issuer.shown_subject(), constraints.text);
        if cannot_match(&constraints, leaf) {
            let cause = format!(
                "the name constraints of {limit} include some for URIs or directory names, which rustls cannot match"
            );
            let fix = "issue it from a CA without those";
            return Some(Finding::critical(Fault::Nonconforming, cause, fix));
        }
        limits.push(limit);
        compared = below + 1;
    }
    let names: Vec<_> = path.iter().take(compared).flat_map(Certificate::names).collect();
    let forbidden = match names.as_slice() {
        [] => return None,
        [only] => only.clone(),
        several => format!("at least one of {}", short_list(several)),
    };
    let cause =
        format!("the name constraints of {} do not allow {forbidden}", limits.join(" and "));
    let fix = "issue it without that name, or from a CA without that constraint";
    Some(Finding::critical(Fault::Nonconforming, cause, fix))
}

fn odd_salt(path: &[Certificate]) -> Option<Finding> {
    let link = path.iter().find(|link| Profile::of(link).is_signed_with_pss)?;
    let cause = format!(
        "{} is signed with RSA-PSS, which rustls takes only with SHA-2 and a salt as long as the hash",
        link.shown_subject()
    );
    let fix = "issue it again with a plain SHA-256 signature";
    Some(Finding::critical(Fault::Nonconforming, cause, fix))
}

fn unreadable_link(path: &[Certificate]) -> Option<Finding> {
    path.iter().find_map(|link| {
        let (cause, fix) = unparsable(link)?;
        let cause = format!("{} {cause}", link.shown_subject());
        Some(Finding::critical(Fault::Nonconforming, cause, fix))
    })
}

pub(super) const NEARER_THE_ROOT: &str = "issue it from a CA that is nearer the root";
