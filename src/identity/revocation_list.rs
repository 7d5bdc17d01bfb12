//! One revocation list.

use std::ops::Range;
use std::sync::Mutex;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::SubjectPublicKeyInfoDer;
use x509_parser::extensions::ParsedExtension;
use x509_parser::num_bigint::BigUint;
use x509_parser::prelude::{ASN1Time, CertificateRevocationList, FromDer};

use super::certificate::Certificate;
use crate::error::finding::{Fault, Finding};
use crate::error::printable::printable;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

pub(super) struct Crl {
    pub(super) der: Vec<u8>,
    pub(super) next_update: Timestamp,
    /// When it was issued, and its number for lists of the same second.
    pub(super) age: (Timestamp, Option<BigUint>),
    pub(super) issuer: String,
    scope: Scope,
    /// Places in `der`, in the order of the serials there. A list may have millions.
    serials: Vec<Range<u32>>,
    signed_part: Range<u32>,
    signature: Vec<u8>,
    /// The keys that it was tried against. They are those of CAs that we trust, and so few.
    signers: Mutex<Vec<(Vec<u8>, bool)>>,
}

/// The certificates that a list is about.
#[derive(Default, PartialEq)]
struct Scope {
    issuer: Vec<u8>,
    key_id: Option<Vec<u8>>,
    /// An issuer may divide its certificates among several lists.
    partition: Option<Vec<u8>>,
}

impl Crl {
    pub(super) fn new(der: &[u8]) -> Result<Self, String> {
        let place = |part: &[u8]| {
            let start = (part.as_ptr().addr() - der.as_ptr().addr()) as u32;
            start..start + part.len() as u32
        };
        let entries =
            webpki::BorrowedCertRevocationList::from_der(der).map_err(|error| error.to_string())?;
        let mut serials = Vec::new();
        for entry in &entries {
            serials.push(place(entry.map_err(|error| error.to_string())?.serial_number));
        }
        serials.sort_unstable_by_key(|serial| at(der, serial));
        serials.shrink_to_fit();

        let (_, list) =
            CertificateRevocationList::from_der(der).map_err(|error| error.to_string())?;
        let mut scope = Scope { issuer: list.issuer().as_raw().to_vec(), ..Scope::default() };
        for extension in list.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::AuthorityKeyIdentifier(key) => {
                    scope.key_id = key.key_identifier.as_ref().map(|id| id.0.to_vec());
                }
                ParsedExtension::IssuingDistributionPoint(_) => {
                    scope.partition = Some(extension.value.to_vec());
                }
                _ => {}
            }
        }
        let timestamp = |time: ASN1Time| Timestamp::from_unix(time.timestamp());
        Ok(Self {
            der: der.to_vec(),
            next_update: list.next_update().map_or(Timestamp::MAX, timestamp),
            age: (timestamp(list.last_update()), list.crl_number().cloned()),
            issuer: printable(list.issuer()),
            scope,
            serials,
            signed_part: place(list.tbs_cert_list.as_ref()),
            signature: list.signature_value.data.to_vec(),
            signers: Mutex::default(),
        })
    }

    /// Whether it is about the same certificates as `other`, and no older.
    pub(super) fn replaces(&self, other: &Self) -> bool {
        self.scope == other.scope && self.age >= other.age
    }

    /// By name alone.
    pub(super) fn has_issuer_of(&self, certificate: &Certificate) -> bool {
        self.scope.issuer == certificate.raw_issuer()
    }

    /// Whether it claims to be from `ca`, as far as the name and the key identifiers tell.
    pub(super) fn names(&self, ca: &Certificate) -> bool {
        let key_ids = self.scope.key_id.as_deref().zip(ca.key_id());
        self.scope.issuer == ca.raw_subject() && key_ids.is_none_or(|(ours, theirs)| ours == theirs)
    }

    pub(super) fn is_signed_by(&self, ca: &Certificate, provider: &CryptoProvider) -> bool {
        let mut signers = lock(&self.signers);
        if let Some((_, known)) = signers.iter().find(|(key, _)| key == ca.raw_public_key()) {
            return *known;
        }
        let key = SubjectPublicKeyInfoDer::from(ca.raw_public_key());
        let message = at(&self.der, &self.signed_part);
        let is_signed = webpki::RawPublicKeyEntity::try_from(&key).is_ok_and(|key| {
            let mut algorithms = provider.signature_verification_algorithms.all.iter();
            algorithms.any(|it| key.verify_signature(*it, message, &self.signature).is_ok())
        });
        signers.push((ca.raw_public_key().to_vec(), is_signed));
        is_signed
    }

    /// Whether it has the serial of this certificate.
    pub(super) fn has(&self, certificate: &Certificate) -> bool {
        let wanted = certificate.raw_serial();
        self.serials.binary_search_by_key(&wanted, |serial| at(&self.der, serial)).is_ok()
    }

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

impl PartialEq for Crl {
    fn eq(&self, other: &Self) -> bool {
        self.der == other.der
    }
}

fn at<'a>(der: &'a [u8], place: &Range<u32>) -> &'a [u8] {
    &der[place.start as usize..place.end as usize]
}
