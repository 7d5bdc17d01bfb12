//! The raw bytes of an identity.

use std::sync::Arc;

use super::crl::CrlFile;
use super::signer::ExternalKey;
use crate::error::finding::Finding;
use crate::util::named_bytes::NamedBytes;

/// Everything that was read for one identity, not yet parsed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Material {
    pub(crate) cert: Option<NamedBytes>,
    /// `None` when the certificate's file holds the key.
    pub(crate) key: Option<NamedBytes>,
    /// In place of a key.
    pub(crate) signer: Option<ExternalKey>,
    pub(crate) key_password: Option<NamedBytes>,
    /// CAs that came with the certificate from its issuer.
    pub(crate) issuers: Vec<NamedBytes>,
    pub(crate) roots: Vec<NamedBytes>,
    pub(crate) crls: Vec<Arc<CrlFile>>,
    /// What the reader left out.
    pub(crate) notes: Vec<Finding>,
}

impl Material {
    /// Takes in other parts of the same identity.
    pub(crate) fn add(&mut self, other: Self) {
        let Self { cert, key, signer, key_password, issuers, roots, crls, notes } = other;
        if cert.is_some() {
            self.cert = cert;
            self.key = key;
            self.signer = signer;
        }
        if key_password.is_some() {
            self.key_password = key_password;
        }
        self.issuers.extend(issuers);
        self.roots.extend(roots);
        self.crls.extend(crls);
        self.notes.extend(notes);
    }
}
