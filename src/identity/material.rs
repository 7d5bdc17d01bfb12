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
    pub(crate) roots: Vec<NamedBytes>,
    pub(crate) crls: Vec<Arc<CrlFile>>,
    /// What the reader left out.
    pub(crate) notes: Vec<Finding>,
}
