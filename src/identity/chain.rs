//! Our own certificate: finds the leaf that the key belongs to, and orders its issuers.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::sign::{CertifiedKey, SigningKey};

use super::certificate::Certificate;
use super::material::Material;
use super::parse::item::{Item, Kind};
use super::parse::key::private_keys;
use super::profile::unparsable;
use super::signer::{ExternalKey, owners};
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

/// A generation's own half: a leaf with its key and the intermediates to send.
pub(crate) struct Chain {
    pub(super) leaf: Certificate,
    pub(super) intermediates: Vec<Certificate>,
    pub(super) certified: Arc<CertifiedKey>,
    external_key: Option<ExternalKey>,
    pub(super) path: PathBuf,
    pub(super) notes: Vec<Finding>,
}

impl Chain {
    pub(super) fn parse(
        cert: &NamedBytes,
        material: &Material,
        provider: &CryptoProvider,
        now: Timestamp,
    ) -> Result<Self, Finding> {
        let mut notes = Vec::new();
        let cert_items = cert.items(material.key_password.as_ref(), &mut notes)?;
        let certificates = certificates(cert, &cert_items)?;
        note_strangers(cert, &cert_items, &mut notes);
        let presumed = presumed_leaf(&certificates);
        let keys = match &material.signer {
            Some(external) => vec![external.0.clone()],
            None => load_keys(cert, &cert_items, presumed, material, provider, &mut notes)?,
        };

        let mut pairs = Vec::new();
        for key in &keys {
            pairs.extend(
                owners(&**key, &certificates, provider)?.into_iter().map(|leaf| (leaf, key)),
            );
        }
        // A certificate renewed with the same key is at times appended to the old one.
        let best = pairs
            .into_iter()
            .max_by_key(|(leaf, _)| (leaf.validity().contains(now), leaf.not_after()));
        let (leaf, key) = best.ok_or_else(|| mismatch(cert, material, presumed))?;
        check_form(cert, leaf)?;

        let intermediates = issuers(leaf, &certificates, now);
        for other in &certificates {
            if other != leaf && !intermediates.contains(other) && !other.is_self_signed() {
                let why = "it is not on the path from our certificate to a root";
                notes.push(cert.skipped(other.shown_subject(), why));
            }
        }
        let ders =
            [leaf].into_iter().chain(&intermediates).map(|each| each.der().clone()).collect();
        #[expect(clippy::disallowed_methods, reason = "the leaf was chosen by its key")]
        let certified = Arc::new(CertifiedKey::new(ders, key.clone()));
        Ok(Self {
            leaf: leaf.clone(),
            intermediates,
            certified,
            external_key: material.signer.clone(),
            path: cert.path.clone(),
            notes,
        })
    }
}

/// A leaf stands for its key, but a new handle to an external key may replace one that has died.
impl PartialEq for Chain {
    fn eq(&self, other: &Self) -> bool {
        self.certified.cert == other.certified.cert && self.external_key == other.external_key
    }
}

/// The keys in the key's file, or else in the certificate's.
fn load_keys(
    cert: &NamedBytes,
    cert_items: &[Item],
    presumed: &Certificate,
    material: &Material,
    provider: &CryptoProvider,
    notes: &mut Vec<Finding>,
) -> Result<Vec<Arc<dyn SigningKey>>, Finding> {
    let own_items;
    let (file, items) = match &material.key {
        Some(file) if file.path != cert.path => {
            own_items = file.items(material.key_password.as_ref(), notes)?;
            note_strangers(file, &own_items, notes);
            note_misplaced(cert, cert_items, Kind::is_key, &own_items, notes);
            note_misplaced(file, &own_items, Kind::is_certificate, cert_items, notes);
            (file, own_items.as_slice())
        }
        _ => (cert, cert_items),
    };
    let keys = private_keys(file, items, material.key_password.as_ref())?;
    if keys.len() > 1 {
        notes.push(
            file.skipped("a private key", "only the one that matches the certificate is used"),
        );
    }
    let loaded = keys.iter().map(|key| provider.key_provider.load_private_key(key.clone_key()));
    loaded.collect::<Result<_, _>>().map_err(|_| unusable_key(file, presumed))
}

fn check_form(cert: &NamedBytes, leaf: &Certificate) -> Result<(), Finding> {
    if leaf.is_v1() {
        let cause = "the certificate is X.509 version 1, with no extensions";
        let fix = "issue it again as version 3; with `openssl x509 -req`, add `-extfile` with a subjectAltName";
        return Err(cert.fault(Fault::Unsupported, cause, fix));
    }
    match unparsable(leaf) {
        Some((cause, fix)) => {
            Err(cert.fault(Fault::Nonconforming, format!("the certificate {cause}"), fix))
        }
        None => Ok(()),
    }
}

/// Every certificate in a file of any kind, of which there is at least one.
#[cfg(any(feature = "check", feature = "vault-pki"))]
pub(crate) fn certificates_in(
    source: &NamedBytes,
    password: Option<&NamedBytes>,
) -> Result<Vec<Certificate>, Finding> {
    let items = source.items(password, &mut Vec::new())?;
    let mut found = Vec::new();
    for item in items.iter().filter(|item| item.kind.is_certificate()) {
        found.push(Certificate::from_item(item, source)?.0);
    }
    if found.is_empty() { Err(source.lacks("certificate", &items)) } else { Ok(found) }
}

fn certificates(source: &NamedBytes, items: &[Item]) -> Result<Vec<Certificate>, Finding> {
    let found: Vec<_> = items.iter().filter(|item| item.kind.is_certificate()).collect();
    match found.len() {
        0 => Err(source.lacks("certificate", items)),
        1..=MAX_CERTIFICATES => {
            found.into_iter().map(|item| Ok(Certificate::from_item(item, source)?.0)).collect()
        }
        many => Err(source.fault(
            Fault::WrongContent,
            format!("holds {many} certificates, and a chain may have {MAX_CERTIFICATES}"),
            "name the file with our own certificate; this one looks like a CA bundle",
        )),
    }
}

/// The certificates that lead from `leaf` towards a root, nearest first. Cross-signed ones stay,
/// as a peer may need either. Roots go: a peer has its own copy or does not trust it.
fn issuers(leaf: &Certificate, pool: &[Certificate], now: Timestamp) -> Vec<Certificate> {
    let mut chain = vec![leaf.clone()];
    let mut next = 0;
    while let Some(child) = chain.get(next) {
        let mut parents: Vec<_> = pool.iter().filter(|parent| child.is_issued_by(parent)).collect();
        if parents.iter().any(|parent| parent.validity().contains(now)) {
            parents.retain(|parent| parent.validity().contains(now));
        }
        parents
            .sort_by_key(|parent| (std::cmp::Reverse(parent.not_after()), parent.der().as_ref()));
        for parent in parents {
            if !chain.contains(parent) && !parent.is_self_signed() {
                chain.push(parent.clone());
            }
        }
        next += 1;
    }
    chain.split_off(1)
}

fn note_strangers(source: &NamedBytes, items: &[Item], notes: &mut Vec<Finding>) {
    let belongs = |item: &&Item| {
        item.kind.is_certificate() || item.kind.is_key() || item.kind == Kind::EcParameters
    };
    let strangers = items.iter().filter(|item| !belongs(item));
    notes.extend(
        strangers.map(|item| source.skipped(item, "it is neither a certificate nor a private key")),
    );
}

/// With two files, keys come only from one and certificates only from the other. A copy of what
/// is used loses nothing.
fn note_misplaced(
    source: &NamedBytes,
    items: &[Item],
    is_misplaced: fn(&Kind) -> bool,
    used: &[Item],
    notes: &mut Vec<Finding>,
) {
    let used: HashSet<&[u8]> = used.iter().map(|item| item.der.as_slice()).collect();
    let lost =
        items.iter().filter(|item| is_misplaced(&item.kind) && !used.contains(item.der.as_slice()));
    notes.extend(lost.map(|item| source.skipped(item, "another file is named for that")));
}

/// The certificate to talk about when no key points at one. `certificates` is never empty.
pub(crate) fn presumed_leaf(certificates: &[Certificate]) -> &Certificate {
    certificates.iter().find(|certificate| !certificate.is_ca()).unwrap_or(&certificates[0])
}

fn unusable_key(key: &NamedBytes, leaf: &Certificate) -> Finding {
    let fix = if cfg!(feature = "aws-lc-rs") {
        "issue a new certificate for an ECDSA P-256, P-384 or P-521, Ed25519, or RSA 2048 to 8192 key"
    } else {
        "use an ECDSA P-256 or P-384 key with its public half, Ed25519, or RSA 2048 to 4096, which is \
         all that ring takes; or build freshtls with the feature `aws-lc-rs`"
    };
    if leaf.has_weak_key() {
        return key.fault(
            Fault::WeakKey,
            format!("the key is too weak ({})", leaf.key_type()),
            fix,
        );
    }
    let cause = format!(
        "the key is damaged or of an unsupported type (the certificate's is {})",
        leaf.key_type()
    );
    key.fault(Fault::Unsupported, cause, fix)
}

fn mismatch(cert: &NamedBytes, material: &Material, leaf: &Certificate) -> Finding {
    let subject = leaf.shown_subject();
    let serial = leaf.serial();
    let unmatched = format!("the certificate ({subject}, serial {serial}) does not match");
    if material.signer.is_some() {
        let fix = "push the chain that was issued for this key";
        return cert.fault(Fault::KeyMismatch, format!("{unmatched} the signing key"), fix);
    }
    let key = material.key.as_ref().unwrap_or(cert);
    let cause = format!("{unmatched} the key in {}", key.path.display());
    let fix = if leaf.is_ca() {
        "this is a CA certificate; the certificate and CA arguments may be swapped"
    } else {
        "write both from one issuance; in consul-template, the `secret` calls must have identical arguments"
    };
    cert.fault(Fault::KeyMismatch, cause, fix)
}

const MAX_CERTIFICATES: usize = 32;
