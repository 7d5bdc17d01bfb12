use std::fmt;
use std::path::PathBuf;

use zeroize::Zeroizing;

/// The content of one file.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct NamedBytes {
    pub(crate) path: PathBuf,
    pub(crate) bytes: Zeroizing<Vec<u8>>,
}

impl NamedBytes {
    pub(crate) fn new(path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>) -> Self {
        Self { path: path.into(), bytes: Zeroizing::new(bytes.into()) }
    }
}

impl fmt::Debug for NamedBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NamedBytes").field("path", &self.path).finish_non_exhaustive()
    }
}
