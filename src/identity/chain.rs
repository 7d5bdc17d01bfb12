//! Our own certificate: finds the leaf that the key belongs to, and orders its issuers.

use std::collections::HashSet;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::sign::CertifiedKey;

use super::certificate::Certificate;
use super::material::Material;
use super::parse::item::{Item, Kind};
use super::parse::key;
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

/// A leaf with its key and the intermediates to send.
pub(super) struct Chain {
    pub(super) leaf: Certificate,
    pub(super) intermediates: Vec<Certificate>,
    pub(super) certified: Arc<CertifiedKey>,
}

impl Chain {
    pub(super) fn new(
        cert: &NamedBytes,
        material: &Material,
        provider: &CryptoProvider,
        now: Timestamp,
        notes: &mut Vec<Finding>,
    ) -> Result<Self, Finding> {
        let cert_items = cert.items(notes)?;
        let certificates = certificates(cert, &cert_items)?;
        note_strangers(cert, &cert_items, notes);

        let key_file = material.key.as_ref().filter(|key| key.path != cert.path);
        let key_items = key_file.map(|key| key.items(notes)).transpose()?;
        let (key_source, key_items) =
            key_file.zip(key_items.as_ref()).unwrap_or((cert, &cert_items));
        if key_file.is_some() {
            note_strangers(key_source, key_items, notes);
            note_misplaced(cert, &cert_items, Kind::is_key, key_items, notes);
            note_misplaced(key_source, key_items, Kind::is_certificate, &cert_items, notes);
        }
        let keys = key::private_keys(key_source, key_items, material.key_password.as_ref())?;
        if keys.len() > 1 {
            notes.push(
                key_source
                    .skipped("a private key", "only the one that matches the certificate is used"),
            );
        }

        let mut pairs = Vec::new();
        for key in &keys {
            let signer = provider.key_provider.load_private_key(key.clone_key());
            let signer =
                signer.map_err(|_| unusable_key(key_source, presumed_leaf(&certificates)))?;
            let public = signer.public_key();
            let owns = |leaf: &&Certificate| {
                public.as_ref().is_none_or(|key| key.as_ref() == leaf.raw_public_key())
            };
            pairs.extend(certificates.iter().filter(owns).map(|leaf| (leaf, key)));
        }
        // A certificate renewed with the same key is at times appended to the old one.
        let best = pairs
            .into_iter()
            .max_by_key(|(leaf, _)| (leaf.validity().contains(now), leaf.not_after()));
        let (leaf, key) =
            best.ok_or_else(|| mismatch(cert, key_source, presumed_leaf(&certificates)))?;
        if leaf.is_v1() {
            let fix = "issue it again as version 3; with `openssl x509 -req`, add `-extfile` with a subjectAltName";
            return Err(cert.fault(
                Fault::Unsupported,
                "the certificate is X.509 version 1, with no extensions",
                fix,
            ));
        }

        let intermediates = issuers(leaf, &certificates, now);
        for spare in
            certificates.iter().filter(|other| *other != leaf && !intermediates.contains(other))
        {
            if !spare.is_self_signed() {
                notes.push(cert.skipped(
                    spare.subject(),
                    "it is not on the path from our certificate to a root",
                ));
            }
        }
        let ders =
            [leaf].into_iter().chain(&intermediates).map(|each| each.der().clone()).collect();
        let certified =
            CertifiedKey::from_der(ders, key.clone_key(), provider).map_err(|error| {
                let cause = format!("rustls cannot use the certificate ({error})")
                    .replace("invalid peer certificate: ", "");
                cert.fault(
                    Fault::Nonconforming,
                    cause,
                    "issue it again without unusual critical extensions",
                )
            })?;
        Ok(Self { leaf: leaf.clone(), intermediates, certified: Arc::new(certified) })
    }
}

/// For describing a file that does not load.
pub(crate) fn certificates_in(source: &NamedBytes) -> Vec<Certificate> {
    source.items(&mut Vec::new()).and_then(|items| certificates(source, &items)).unwrap_or_default()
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
fn presumed_leaf(certificates: &[Certificate]) -> &Certificate {
    certificates.iter().find(|certificate| !certificate.is_ca()).unwrap_or(&certificates[0])
}

fn unusable_key(key: &NamedBytes, leaf: &Certificate) -> Finding {
    let fix = "issue a new certificate for an ECDSA P-256, P-384 or P-521, Ed25519, or RSA 2048 to 8192 key";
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

fn mismatch(cert: &NamedBytes, key: &NamedBytes, leaf: &Certificate) -> Finding {
    let cause = format!(
        "the certificate ({}, serial {}) does not match the key in {}",
        leaf.subject(),
        leaf.serial(),
        key.path.display()
    );
    let fix = if leaf.is_ca() {
        "this is a CA certificate; the certificate and CA arguments may be swapped"
    } else {
        "write both from one issuance; in consul-template, the `secret` calls must have identical arguments"
    };
    cert.fault(Fault::KeyMismatch, cause, fix)
}

const MAX_CERTIFICATES: usize = 32;
