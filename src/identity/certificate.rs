use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use x509_parser::error::X509Error;
use x509_parser::nom::Parser;
use x509_parser::prelude::{
    FromDer, GeneralName, ParsedExtension, SubjectPublicKeyInfo, X509Certificate,
    X509CertificateParser, X509Version,
};

use super::key_kind::KeyKind;
use super::parse::item::Item;
use super::validity::Validity;
use crate::error::finding::{Fault, Finding};
use crate::error::printable::printable;
use crate::util::crypto::backend::digest::{SHA256, digest};
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

/// A parsed X.509 certificate. Cloning is cheap.
#[derive(Clone)]
pub struct Certificate(Arc<Parsed>);

struct Parsed {
    der: CertificateDer<'static>,
    subject: String,
    issuer: String,
    raw_subject: Vec<u8>,
    raw_issuer: Vec<u8>,
    raw_public_key: Vec<u8>,
    raw_serial: Vec<u8>,
    key_id: Option<Vec<u8>>,
    serial: String,
    common_name: Option<String>,
    dns_names: Vec<String>,
    uris: Vec<String>,
    #[cfg_attr(not(feature = "commands"), expect(dead_code, reason = "only `renew` asks"))]
    emails: Vec<String>,
    ip_addresses: Vec<IpAddr>,
    validity: Validity,
    key_type: String,
    key_kind: KeyKind,
    is_ca: bool,
    is_v1: bool,
    allows_client_auth: bool,
}

impl Certificate {
    /// Parses the certificate at the start of `bytes`, and returns what follows it.
    pub(crate) fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (rest, x509) = X509Certificate::from_der(bytes).ok()?;
        let mut dns_names = Vec::new();
        let mut uris = Vec::new();
        let mut emails = Vec::new();
        let mut ip_addresses = Vec::new();
        for name in x509
            .subject_alternative_name()
            .ok()
            .flatten()
            .iter()
            .flat_map(|names| &names.value.general_names)
        {
            match *name {
                // A blank name matches nothing, and would leave a gap in messages.
                GeneralName::DNSName(name) | GeneralName::URI(name) if name.trim().is_empty() => {}
                GeneralName::DNSName(name) => dns_names.push(printable(name)),
                GeneralName::URI(uri) => uris.push(printable(uri)),
                GeneralName::RFC822Name(address) => emails.push(printable(address)),
                GeneralName::IPAddress(octets) => ip_addresses.extend(ip_address(octets)),
                _ => {}
            }
        }
        let (key_kind, key_type) = KeyKind::of(x509.public_key());
        let usage = x509.extended_key_usage().ok().flatten();
        let serial = x509.raw_serial();
        let parsed = Parsed {
            der: bytes[..bytes.len() - rest.len()].to_vec().into(),
            subject: printable(x509.subject()),
            issuer: printable(x509.issuer()),
            raw_subject: x509.subject().as_raw().to_vec(),
            raw_issuer: x509.issuer().as_raw().to_vec(),
            raw_public_key: x509.public_key().raw.to_vec(),
            raw_serial: serial.to_vec(),
            key_id: x509.extensions().iter().find_map(|it| match it.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
                _ => None,
            }),
            serial: hex(
                serial.strip_prefix(&[0]).filter(|rest| !rest.is_empty()).unwrap_or(serial),
                ":",
            ),
            common_name: x509
                .subject()
                .iter_common_name()
                .find_map(|name| name.as_str().ok().filter(|name| !name.trim().is_empty()))
                .map(printable),
            dns_names,
            uris,
            emails,
            ip_addresses,
            validity: Validity::new(
                Timestamp::from_unix(x509.validity().not_before.timestamp()),
                Timestamp::from_unix(x509.validity().not_after.timestamp()),
            ),
            key_type,
            key_kind,
            is_ca: x509.is_ca(),
            is_v1: x509.version() != X509Version::V3,
            allows_client_auth: usage
                .is_none_or(|usage| usage.value.client_auth || usage.value.any),
        };
        Some((Self(Arc::new(parsed)), rest))
    }

    /// The expiry alone, which is much cheaper than [`parse`](Self::parse).
    pub(crate) fn expiry_of(der: &[u8]) -> Option<Timestamp> {
        let mut parser = X509CertificateParser::new().with_deep_parse_extensions(false);
        Some(Timestamp::from_unix(parser.parse(der).ok()?.1.validity().not_after.timestamp()))
    }

    pub(super) fn from_item<'a>(
        item: &'a Item,
        source: &NamedBytes,
    ) -> Result<(Self, &'a [u8]), Finding> {
        Self::parse(&item.der).ok_or_else(|| {
            let cause = format!("holds {item} that is not valid X.509");
            source.fault(
                Fault::Malformed,
                cause,
                "copy it again from its source; lines may be missing",
            )
        })
    }

    /// The subject, such as `CN=client.global.nomad`.
    pub fn subject(&self) -> &str {
        &self.0.subject
    }

    /// The issuer's name.
    pub fn issuer(&self) -> &str {
        &self.0.issuer
    }

    /// The serial number as Vault writes it: lower-case hex with colons.
    pub fn serial(&self) -> &str {
        &self.0.serial
    }

    /// The SHA-256 of the certificate, in lower-case hex.
    pub fn fingerprint(&self) -> String {
        hex(digest(&SHA256, &self.0.der).as_ref(), "")
    }

    /// The DNS names among the subject alternative names.
    pub fn dns_names(&self) -> &[String] {
        &self.0.dns_names
    }

    /// The URIs among the subject alternative names, such as a SPIFFE ID.
    pub fn uris(&self) -> &[String] {
        &self.0.uris
    }

    /// The IP addresses among the subject alternative names.
    pub fn ip_addresses(&self) -> &[IpAddr] {
        &self.0.ip_addresses
    }

    /// The first second in which it is valid.
    pub fn not_before(&self) -> Timestamp {
        self.0.validity.not_before()
    }

    /// When it expires.
    pub fn not_after(&self) -> Timestamp {
        self.0.validity.not_after()
    }

    /// The key's algorithm and size, such as `ECDSA P-256` or `RSA 2048`.
    pub fn key_type(&self) -> &str {
        &self.0.key_type
    }

    /// The encoded certificate.
    pub fn der(&self) -> &CertificateDer<'static> {
        &self.0.der
    }

    /// What reports and status pages say of it.
    #[cfg(feature = "proxy")]
    pub(crate) fn to_json(&self) -> serde_json::Value {
        serde_json::json!({
            "subject": self.subject(),
            "names": self.names(),
            "issuer": self.issuer(),
            "serial": self.serial(),
            "fingerprint": self.fingerprint(),
            "key_type": self.key_type(),
            "not_before": self.not_before().to_string(),
            "not_after": self.not_after().to_string(),
            "expires_in_seconds": self.not_after().unix() - Timestamp::now().unix(),
        })
    }

    /// Every subject alternative name: DNS names, then URIs, then IP addresses.
    pub fn names(&self) -> Vec<String> {
        let addresses = self.ip_addresses().iter().map(IpAddr::to_string);
        self.dns_names().iter().chain(self.uris()).cloned().chain(addresses).collect()
    }

    #[cfg_attr(not(feature = "nomad"), expect(dead_code, reason = "only its RPC port asks"))]
    pub(crate) fn common_name(&self) -> Option<&str> {
        self.0.common_name.as_deref()
    }

    #[cfg(feature = "commands")]
    pub(crate) fn emails(&self) -> &[String] {
        &self.0.emails
    }

    /// The subject for a message. It may be empty where there are alternative names.
    pub(crate) fn shown_subject(&self) -> &str {
        if self.subject().is_empty() { "a certificate with no subject" } else { self.subject() }
    }

    pub(crate) fn shown_issuer(&self) -> &str {
        if self.issuer().is_empty() { "a CA with no name" } else { self.issuer() }
    }

    /// Whether it may vouch for others from the CA file. webpki would let even a leaf do so.
    pub(crate) fn may_be_anchor(&self) -> bool {
        self.is_ca() || self.is_self_signed()
    }

    pub(crate) fn validity(&self) -> Validity {
        self.0.validity
    }

    pub(crate) fn is_ca(&self) -> bool {
        self.0.is_ca
    }

    pub(crate) fn is_v1(&self) -> bool {
        self.0.is_v1
    }

    pub(crate) fn has_weak_key(&self) -> bool {
        self.key_kind().is_weak()
    }

    pub(crate) fn key_kind(&self) -> KeyKind {
        self.0.key_kind
    }

    /// Whether rustls can check this key's signatures.
    pub(crate) fn has_usual_key(&self) -> bool {
        self.key_kind().is_usual()
    }

    pub(crate) fn raw_subject(&self) -> &[u8] {
        &self.0.raw_subject
    }

    pub(super) fn raw_serial(&self) -> &[u8] {
        &self.0.raw_serial
    }

    pub(super) fn key_id(&self) -> Option<&[u8]> {
        self.0.key_id.as_deref()
    }

    pub(crate) fn raw_issuer(&self) -> &[u8] {
        &self.0.raw_issuer
    }

    pub(crate) fn allows_client_auth(&self) -> bool {
        self.0.allows_client_auth
    }

    pub(crate) fn raw_public_key(&self) -> &[u8] {
        &self.0.raw_public_key
    }

    pub(crate) fn is_self_signed(&self) -> bool {
        self.is_issued_by(self)
    }

    /// For ordering our own chain and for messages. Trust is decided by webpki alone.
    pub(crate) fn is_issued_by(&self, issuer: &Self) -> bool {
        if self.0.raw_issuer != issuer.0.raw_subject {
            return false;
        }
        // Such a signature cannot be checked, and a message must still be able to name its key.
        if !issuer.has_usual_key() {
            return true;
        }
        // A rotated CA often keeps its name, so only the signature tells the two apart.
        match (
            X509Certificate::from_der(&self.0.der),
            SubjectPublicKeyInfo::from_der(issuer.raw_public_key()),
        ) {
            (Ok((_, child)), Ok((_, key))) => {
                matches!(
                    child.verify_signature(Some(&key)),
                    Ok(()) | Err(X509Error::SignatureUnsupportedAlgorithm)
                )
            }
            _ => false,
        }
    }
}

impl PartialEq for Certificate {
    fn eq(&self, other: &Self) -> bool {
        self.0.der == other.0.der
    }
}

impl Eq for Certificate {}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificate")
            .field("subject", &self.subject())
            .field("serial", &self.serial())
            .field("not_after", &self.not_after())
            .finish_non_exhaustive()
    }
}

pub(crate) fn usage_fault(leaf: &Certificate) -> Option<Finding> {
    let cause = "the certificate's extended key usage does not include client authentication";
    let fix = "issue it with clientAuth (`client_flag=true` on a Vault PKI role)";
    (!leaf.allows_client_auth()).then(|| Finding::critical(Fault::WrongUsage, cause, fix))
}

pub(crate) fn ip_address(octets: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()
}

fn hex(bytes: &[u8], separator: &str) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(separator)
}
