//! The traits of a certificate over which verifiers differ. They explain a verdict, and decide none.

use std::collections::HashSet;

use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::oid_registry as oids;
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate, X509Extension};

use super::certificate::Certificate;
use super::roots::Purpose;

#[derive(Default)]
pub(crate) struct Profile {
    pub(crate) has_negative_serial: bool,
    pub(crate) repeats_an_extension: bool,
    /// The algorithm of its signature and the fix, if neither rustls nor Go takes that.
    pub(crate) weak_signature: Option<(&'static str, &'static str)>,
    pub(crate) is_signed_with_pss: bool,
    /// How many intermediates may follow it.
    pub(crate) path_length: Option<u32>,
    /// The name of a key identifier that is marked critical, which Go cannot even parse.
    pub(crate) critical_key_identifier: Option<String>,
    /// The first extension that is marked critical and that rustls does not know.
    pub(crate) critical_for_rustls: Option<String>,
    /// The same for Go.
    pub(crate) critical_for_go: Option<String>,
    /// `None` without an extended key usage, which allows everything.
    pub(crate) usage: Option<Usage>,
    /// It has a key usage, and that does not include signing certificates.
    pub(crate) may_not_issue: bool,
    /// The extensions that say what it may be used for and who has signed it, as they are encoded.
    #[cfg(feature = "commands")]
    pub(crate) constraints: Vec<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub(crate) server: bool,
    pub(crate) client: bool,
    pub(crate) any: bool,
}

impl Usage {
    /// Whether it names `purpose` itself, and not only "any".
    pub(crate) fn lists(self, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Servers => self.server,
            Purpose::Clients => self.client,
        }
    }
}

impl Profile {
    pub(crate) fn of(certificate: &Certificate) -> Self {
        let Ok((_, x509)) = X509Certificate::from_der(certificate.der()) else {
            return Self::default();
        };
        let mut profile = Self {
            has_negative_serial: x509.raw_serial().first().is_some_and(|first| *first >= 0x80),
            weak_signature: weak_signature(&x509.signature_algorithm.algorithm.to_id_string()),
            is_signed_with_pss: x509.signature_algorithm.algorithm == oids::OID_PKCS1_RSASSAPSS,
            ..Self::default()
        };
        let mut seen = HashSet::new();
        for extension in x509.extensions() {
            profile.repeats_an_extension |= !seen.insert(&extension.oid);
            profile.note(extension);
            #[cfg(feature = "commands")]
            if ![oids::OID_X509_EXT_SUBJECT_KEY_IDENTIFIER, oids::OID_X509_EXT_SUBJECT_ALT_NAME]
                .contains(&extension.oid)
            {
                profile.constraints.push(extension.value.to_vec());
            }
        }
        profile
    }

    fn note(&mut self, extension: &X509Extension<'_>) {
        match extension.parsed_extension() {
            ParsedExtension::ExtendedKeyUsage(it) => {
                self.usage =
                    Some(Usage { server: it.server_auth, client: it.client_auth, any: it.any });
            }
            ParsedExtension::KeyUsage(usage) => self.may_not_issue = !usage.key_cert_sign(),
            ParsedExtension::BasicConstraints(it) => self.path_length = it.path_len_constraint,
            _ => {}
        }
        if !extension.critical || KNOWN_TO_BOTH.contains(&extension.oid) {
            return;
        }
        let name = match oid2sn(&extension.oid, oid_registry()) {
            Ok(name) => format!("the extension {name}"),
            Err(_) => format!("a private extension (number {})", extension.oid),
        };
        if KEY_IDENTIFIERS.contains(&extension.oid) {
            self.critical_key_identifier.get_or_insert(name.clone());
        }
        if !KNOWN_TO_GO.contains(&extension.oid) {
            self.critical_for_go.get_or_insert(name.clone());
        }
        self.critical_for_rustls.get_or_insert(name);
    }
}

/// Why webpki cannot parse it, to follow "the certificate", and the fix.
pub(crate) fn unparsable(certificate: &Certificate) -> Option<(String, &'static str)> {
    use webpki::Error as Webpki;
    let error = webpki::EndEntityCert::try_from(certificate.der()).err()?;
    let profile = Profile::of(certificate);
    let reissue = "issue it again, with a current tool";
    Some(match (&error, profile.critical_for_rustls) {
        (Webpki::UnsupportedCriticalExtension, Some(name)) => (
            format!("marks {name} as critical, and rustls does not handle it"),
            "issue it with that extension not critical",
        ),
        (Webpki::ExtensionValueInvalid, _) if profile.repeats_an_extension => {
            ("has one extension twice".into(), "issue it with each extension once")
        }
        (Webpki::UnsupportedCertVersion, _) => (
            "is X.509 version 1 or 2".into(),
            "issue it as version 3, with a subject alternative name",
        ),
        (Webpki::BadDer | Webpki::BadDerTime | Webpki::TrailingData(_), _) => {
            ("is not in strict DER, or has a damaged field".into(), reissue)
        }
        _ => (format!("cannot be read, and {}", unknown_cause(&error)), reissue),
    })
}

/// What to say where we have no explanation for a verifier's error.
pub(crate) fn unknown_cause(error: &dyn std::fmt::Display) -> String {
    format!("the cause is not known. The verifier says \"{error}\"")
}

fn weak_signature(algorithm: &str) -> Option<(&'static str, &'static str)> {
    let rehash = "issue it again with SHA-256";
    let dsa = ("DSA", "issue it from a CA that has an ECDSA P-256 or RSA 2048 key");
    match algorithm {
        "1.2.840.113549.1.1.4" => Some(("MD5", rehash)),
        "1.2.840.113549.1.1.5" | "1.3.14.3.2.29" | "1.2.840.10045.4.1" => Some(("SHA-1", rehash)),
        "1.2.840.113549.1.1.14" | "1.2.840.10045.4.3.1" => Some(("SHA-224", rehash)),
        "1.2.840.10040.4.3" => Some(dsa),
        // NIST numbers unrelated algorithms in one series.
        other => match other.strip_prefix("2.16.840.1.101.3.4.3.")?.parse::<u32>() {
            Ok(1..=8) => Some(dsa),
            Ok(9..=16) => Some(("SHA-3", rehash)),
            Ok(_) | Err(_) => None,
        },
    }
}

const KEY_IDENTIFIERS: [oids::Oid<'static>; 2] =
    [oids::OID_X509_EXT_SUBJECT_KEY_IDENTIFIER, oids::OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER];
const KNOWN_TO_BOTH: [oids::Oid<'static>; 6] = [
    oids::OID_X509_EXT_KEY_USAGE,
    oids::OID_X509_EXT_SUBJECT_ALT_NAME,
    oids::OID_X509_EXT_BASIC_CONSTRAINTS,
    oids::OID_X509_EXT_NAME_CONSTRAINTS,
    oids::OID_X509_EXT_CRL_DISTRIBUTION_POINTS,
    oids::OID_X509_EXT_EXTENDED_KEY_USAGE,
];
const KNOWN_TO_GO: [oids::Oid<'static>; 4] = [
    oids::OID_X509_EXT_CERTIFICATE_POLICIES,
    oids::OID_X509_EXT_POLICY_MAPPINGS,
    oids::OID_X509_EXT_POLICY_CONSTRAINTS,
    oids::OID_X509_EXT_INHIBIT_ANY_POLICY,
];
