//! The raw bytes of an identity.

use std::sync::Arc;

use super::crl::CrlFile;
use crate::error::finding::Finding;
use crate::util::named_bytes::Source;

/// Everything that was read for one identity, not yet parsed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Material {
    pub(crate) cert: Option<Source>,
    /// `None` when the certificate's file holds the key.
    pub(crate) key: Option<Source>,
    pub(crate) key_password: Option<Source>,
    pub(crate) roots: Vec<Source>,
    pub(crate) crls: Vec<Arc<CrlFile>>,
    /// What the reader left out.
    pub(crate) notes: Vec<Finding>,
}
