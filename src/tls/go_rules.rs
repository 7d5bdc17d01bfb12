//! What Go's verifier holds against a certificate. These predict its verdict, and decide none of
//! ours. tests/real/against_go.rs compares them with Vault.

use super::nonconforming::{NEARER_THE_ROOT, exceeded_path_length};
use crate::error::finding::{Fault, Finding};
use crate::identity::certificate::Certificate;
use crate::identity::key_kind::KeyKind;
use crate::identity::profile::Profile;
use crate::identity::roots::Purpose;

/// One reason for which Go refuses a certificate.
pub(crate) struct GoRefusal {
    cause: String,
    fix: &'static str,
}

impl GoRefusal {
    /// Go cannot parse it. That ends a handshake even if no path needs this certificate.
    pub(crate) fn of_encoding(certificate: &Certificate) -> Option<Self> {
        let profile = Profile::of(certificate);
        let (cause, fix) = if profile.has_negative_serial {
            ("has a negative serial number".into(), "issue it again with a positive one")
        } else if profile.repeats_an_extension {
            ("has one extension twice".into(), "issue it with each extension once")
        } else {
            (format!("marks {} as critical", profile.critical_key_identifier?), NOT_CRITICAL)
        };
        Some(Self::new(certificate, &cause, fix))
    }

    /// Go refuses any path that has it below the root.
    pub(crate) fn of_link(certificate: &Certificate) -> Option<Self> {
        Self::of_form(certificate).or_else(|| {
            let (algorithm, fix) = Profile::of(certificate).weak_signature?;
            let cause = format!("is signed with {algorithm}");
            (!certificate.is_self_signed()).then(|| Self::new(certificate, &cause, fix))
        })
    }

    /// Go lets it vouch for nobody. The signature of a root is never checked, so that is left out.
    pub(crate) fn of_issuer(issuer: &Certificate) -> Option<Self> {
        if Profile::of(issuer).may_not_issue {
            let cause = "is an issuer whose key usage lacks keyCertSign";
            return Some(Self::new(issuer, cause, "issue that CA again with keyCertSign"));
        }
        if !issuer.is_ca() && !issuer.is_v1() {
            let fix = "issue that CA again with basicConstraints=CA:TRUE, or issue from another";
            return Some(Self::new(issuer, "is an issuer without CA:TRUE", fix));
        }
        Self::of_form(issuer)
    }

    /// Go refuses the path from `leaf` through `intermediates` to `root`, for a peer of that kind.
    pub(crate) fn of_path(
        leaf: &Certificate,
        intermediates: &[Certificate],
        root: Option<&Certificate>,
        purpose: Purpose,
    ) -> Option<Self> {
        let mut issuers = intermediates.iter().chain(root).enumerate();
        Self::of_link(leaf)
            .or_else(|| intermediates.iter().find_map(Self::of_link))
            .or_else(|| issuers.find_map(|(below, it)| Self::of_issuer_on_path(it, below, purpose)))
    }

    /// A critical finding. `who` names the Go programs that would judge it, such as "servers".
    pub(crate) fn by(self, who: &str) -> Finding {
        let cause = format!("{}, which current Go {who} refuse", self.cause);
        Finding::critical(Fault::Nonconforming, cause, self.fix)
    }

    fn new(certificate: &Certificate, cause: &str, fix: &'static str) -> Self {
        Self { cause: format!("{} {cause}", certificate.shown_subject()), fix }
    }

    fn of_form(certificate: &Certificate) -> Option<Self> {
        Self::of_encoding(certificate).or_else(|| {
            let cause = format!("marks {} as critical", Profile::of(certificate).critical_for_go?);
            Some(Self::new(certificate, &cause, NOT_CRITICAL))
        })
    }

    fn of_issuer_on_path(issuer: &Certificate, below: usize, purpose: Purpose) -> Option<Self> {
        if Profile::of(issuer).usage.is_some_and(|usage| !usage.lists(purpose) && !usage.any) {
            let cause =
                format!("is an issuer whose extended key usage lacks {}", purpose.usage_name());
            let fix = "issue from a CA that has it, or that has no such limit";
            return Some(Self::new(issuer, &cause, fix));
        }
        if !go_has_key(issuer) {
            let cause = format!("is an issuer whose key is {}", issuer.key_type());
            return Some(Self::new(issuer, &cause, "issue from an ECDSA P-256 or RSA 2048 CA"));
        }
        if let Some(cause) = exceeded_path_length(issuer, below) {
            return Some(Self::new(issuer, &cause, NEARER_THE_ROOT));
        }
        Self::of_issuer(issuer)
    }
}

fn go_has_key(issuer: &Certificate) -> bool {
    matches!(issuer.key_kind(), KeyKind::Rsa(1024..) | KeyKind::Ecdsa(224..) | KeyKind::Ed25519)
}

const NOT_CRITICAL: &str = "issue it with that extension not critical";
