//! Explains a failed handshake. Servers say little, so this adds what we know.

use rustls::pki_types::UnixTime;
use rustls::{AlertDescription as Alert, CertificateError};

use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::kind::ErrorKind;
use crate::identity::certificate::{Certificate, usage_fault};
use crate::identity::generation::{Generation, date_fault};
use crate::util::time::Timestamp;

/// What a client knows of one kind of server, to explain a failure better.
pub(crate) trait ServerRules: std::fmt::Debug + Send + Sync {
    /// Why such a server would refuse our certificate.
    fn objection(&self, ours: &Certificate) -> Option<Finding>;

    /// Advice for a handshake that failed with `fault` when we asked for `name`.
    fn better_fix(&self, fault: Fault, theirs: Option<&Certificate>, name: &str) -> Option<String>;
}

/// What our certificate was presented as.
#[derive(Clone, Copy)]
pub(super) enum Side<'a> {
    Server,
    Client {
        rules: Option<&'a dyn ServerRules>,
        /// The server's certificate has passed, so ours has been sent.
        verified: bool,
    },
}

impl Side<'_> {
    fn fault(self, leaf: &Certificate) -> Option<Finding> {
        match self {
            Self::Server => None,
            Self::Client { rules, .. } => usage_fault(leaf).or_else(|| rules?.objection(leaf)),
        }
    }
}

/// Set when `alert` means that the peer refused the certificate of `generation`.
pub(super) fn refusal(alert: Alert, generation: &Generation, side: Side<'_>) -> Option<Error> {
    let (fault, cause, fix) = match alert {
        Alert::CertificateRevoked => {
            (Fault::Revoked, "the peer lists it as revoked", "issue a new certificate")
        }
        Alert::CertificateExpired => (
            Fault::Refused,
            "by the peer's clock it, or the peer's copy of its CA, has expired or is not valid yet",
            "compare the two machines' clocks, and check the dates in the peer's CA file",
        ),
        // A new CA with the old one's name shows as a bad signature.
        Alert::UnknownCA
        | Alert::DecryptError
        | Alert::BadCertificate
        | Alert::CertificateUnknown => (
            Fault::Refused,
            "most likely the peer does not trust its issuer, or does not allow its name",
            "check that the peer's CA file holds our CA and was reloaded; the peer's log has the reason",
        ),
        Alert::UnsupportedCertificate | Alert::AccessDenied | Alert::CertificateRequired => (
            Fault::Refused,
            "the peer does not allow its name, usage or key type",
            "see the peer's log for the reason",
        ),
        // How TLS 1.2 servers ask for a certificate that is missing.
        Alert::HandshakeFailure if generation.leaf().is_none() => (Fault::Refused, "", ""),
        // By now the rest has been agreed, so these can only be about our certificate.
        Alert::HandshakeFailure
        | Alert::IllegalParameter
        | Alert::DecodeError
        | Alert::InsufficientSecurity
            if matches!(side, Side::Client { verified: true, .. }) =>
        {
            (
                Fault::Refused,
                "the peer cannot use its key type, size or encoding",
                "see the peer's log for the reason",
            )
        }
        _ => return None,
    };
    let Some(leaf) = generation.leaf() else {
        let finding = Finding::critical(
            Fault::Refused,
            "this identity has no client certificate",
            "name a certificate and its key (--cert and --key)",
        );
        let headline = format!("the server requires a client certificate (alert {alert:?})");
        return Some(Error::diagnosed(ErrorKind::CertificateRefused, &headline, finding));
    };
    let now = Timestamp::now();
    let known = (generation.date_faults(now).into_iter().next())
        .or_else(|| side.fault(leaf).map(|fault| generation.in_cert(fault)))
        .or_else(|| generation.unanchored().filter(|_| alert != Alert::CertificateExpired))
        .filter(|_| fault != Fault::Revoked);
    let finding = known.unwrap_or_else(|| generation.in_cert(Finding::critical(fault, cause, fix)));
    let headline = format!(
        "our certificate was refused (alert {alert:?}; {}, serial {}, issued by {}, expiry {} {})",
        leaf.subject(),
        leaf.serial(),
        leaf.issuer(),
        leaf.not_after(),
        leaf.not_after().relative_to(now),
    );
    Some(Error::diagnosed(
        ErrorKind::CertificateRefused,
        &headline,
        finding.with_severity(Severity::Critical),
    ))
}

/// Why we refused `chain`, which the peer presented when we asked for `name`.
pub(super) fn distrust(
    error: &CertificateError,
    chain: &[Certificate],
    name: &str,
    ours: &Generation,
) -> Finding {
    let now = Timestamp::now();
    let (Some(leaf), Some(top)) = (chain.first(), chain.last()) else {
        return Finding::critical(
            Fault::Malformed,
            format!("it cannot be verified ({error})"),
            "issue it again",
        );
    };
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
            Finding::critical(
                Fault::WrongUsage,
                error,
                "issue it with both serverAuth and clientAuth, named as such",
            )
        }
        _ => chain
            .iter()
            .find_map(|link| date_fault("the peer's certificate", link, now))
            .unwrap_or_else(|| nonconforming(error, leaf)),
    }
}

/// Why a rustls server with our roots would refuse our chain, where Go's may not.
#[cfg_attr(not(feature = "check"), expect(dead_code, reason = "only it asks"))]
pub(crate) fn own_chain_fault(generation: &Generation) -> Option<Finding> {
    let (leaf, chain) = (generation.leaf()?, &generation.certified_key()?.cert);
    let now = UnixTime::now();
    let verifier = generation.trust().client_verifier(Timestamp::from_rustls(now))?;
    match verifier.verify_client_cert(leaf.der(), chain.get(1..)?, now).err()? {
        // The first two are reported as a missing intermediate, and dates have their own check.
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer
            | CertificateError::BadSignature
            | CertificateError::ExpiredContext { .. }
            | CertificateError::NotValidYetContext { .. },
        ) => None,
        rustls::Error::InvalidCertificate(error) => {
            Some(distrust(&error, std::slice::from_ref(leaf), "", generation))
        }
        _ => None,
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
    let Some(first) = leaf.dns_names().iter().find(|name| !name.starts_with('*')).or(names.first())
    else {
        let cause = format!(
            "it has no subject alternative name, and its subject ({}) does not count",
            leaf.subject()
        );
        return Finding::critical(
            Fault::NameMismatch,
            cause,
            format!("issue it with {wanted} as a subject alternative name"),
        );
    };
    let cause = format!("it is valid for [{}], but not for {wanted}", names.join(", "));
    Finding::critical(
        Fault::NameMismatch,
        cause,
        format!("ask for one of those names (--server-name {first}), or issue it for {wanted} too"),
    )
}

/// What webpki refuses, much of which Go lets pass.
fn nonconforming(error: &CertificateError, leaf: &Certificate) -> Finding {
    let detail = format!("{error:?}");
    let (cause, fix) = if leaf.is_v1() {
        ("it is X.509 version 1", "issue it as version 3, with a subject alternative name")
    } else if leaf.is_ca() {
        (
            "it is a CA certificate (CA:TRUE) in use as a leaf, which Go allows and rustls does not",
            "issue a leaf from that CA",
        )
    } else if detail.contains("CriticalExtension") {
        (
            "its chain has a critical extension that rustls does not handle, such as certificatePolicies",
            "issue it with that extension not critical",
        )
    } else if detail.contains("NameConstraint") || detail.contains("NameType") {
        (
            "its CA's name constraints forbid one of its names, or are for URIs, which rustls cannot match",
            "drop that name, or use a CA without that constraint",
        )
    } else if detail.contains("SignatureAlgorithm") {
        (
            "its chain is signed with SHA-1, a short RSA key or another unsupported algorithm",
            "issue it with SHA-256 or better, from an RSA 2048 or ECDSA CA",
        )
    } else {
        return Finding::critical(
            Fault::Nonconforming,
            format!("rustls does not accept it ({error})"),
            "issue it again",
        );
    };
    Finding::critical(Fault::Nonconforming, cause, fix)
}
