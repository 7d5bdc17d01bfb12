//! Explains the alert of a peer. Peers say little, so this adds what we know.

use rustls::AlertDescription as Alert;

use super::predicted_refusal::predicted_refusal;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::kind::ErrorKind;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::util::time::Timestamp;

/// What a client knows of one kind of server, to explain a failure better.
pub(crate) trait ServerRules: std::fmt::Debug + Send + Sync {
    /// Why such a server would refuse our certificate.
    fn predicted_refusal(&self, ours: &Certificate) -> Option<Finding>;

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
            "name a certificate and its key (`cert` and `key`)",
        );
        let headline =
            format!("the server requires a client certificate (alert: {})", in_words(alert));
        return Some(Error::diagnosed(ErrorKind::CertificateRefused, &headline, finding));
    };
    let now = Timestamp::now();
    let known = (generation.date_faults(now).into_iter().next())
        .or_else(|| match side {
            Side::Client { rules, .. } => (predicted_refusal(generation)
                .filter(|it| it.severity() == Severity::Critical))
            .or_else(|| Some(generation.in_cert(rules?.predicted_refusal(leaf)?))),
            Side::Server => None,
        })
        .or_else(|| generation.unanchored().filter(|_| alert != Alert::CertificateExpired))
        .filter(|_| fault != Fault::Revoked);
    let finding = known.unwrap_or_else(|| generation.in_cert(Finding::critical(fault, cause, fix)));
    let headline = format!(
        "our certificate was refused (alert: {}; {}, serial {}, issued by {}, expiry {} {})",
        in_words(alert),
        leaf.shown_subject(),
        leaf.serial(),
        leaf.shown_issuer(),
        leaf.not_after(),
        leaf.not_after().relative_to(now),
    );
    Some(Error::diagnosed(
        ErrorKind::CertificateRefused,
        &headline,
        finding.with_severity(Severity::Critical),
    ))
}

/// The cause and the fix of an alert that is not about a certificate.
pub(super) fn disagreement(alert: Alert) -> (String, &'static str) {
    let (meaning, fix) = match alert {
        Alert::ProtocolVersion => ("it has neither TLS 1.2 nor 1.3", MODERN_TLS),
        Alert::HandshakeFailure | Alert::InsufficientSecurity => (
            "most likely it shares no cipher suite with rustls, which has no CBC and no RSA key exchange, or its key is of \
             a kind that rustls lacks, such as P-224",
            MODERN_TLS,
        ),
        Alert::NoApplicationProtocol => {
            ("it speaks none of the protocols that we offered", "check that this is the right port")
        }
        Alert::UnrecognisedName => (
            "it has no certificate for the name that we asked for",
            "ask for another (`server_name`)",
        ),
        _ => ("its log has the reason", "check that the server has loaded its certificate and key"),
    };
    (format!("the server sent the alert \"{}\": {meaning}", in_words(alert)), fix)
}

/// Such as "bad certificate", as Go's logs have it.
fn in_words(alert: Alert) -> String {
    let Some(name) = alert.as_str() else { return format!("number {}", u8::from(alert)) };
    let mut words = String::new();
    for (index, letter) in name.char_indices() {
        if letter.is_uppercase() && name[..index].ends_with(char::is_lowercase) {
            words.push(' ');
        }
        words.push(letter.to_ascii_lowercase());
    }
    words
}

pub(super) const MODERN_TLS: &str = "have the server allow TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM, with an ECDSA P-256 or RSA key";
