//! The raw bytes of an identity, and the items that they hold.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use zeroize::Zeroizing;

use super::CrlFile;
use crate::text::shell_word;
use crate::{Fault, Finding};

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

/// The content of one file.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Source {
    pub(crate) path: PathBuf,
    pub(crate) bytes: Zeroizing<Vec<u8>>,
}

impl Source {
    pub(crate) fn new(path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>) -> Self {
        Self { path: path.into(), bytes: Zeroizing::new(bytes.into()) }
    }

    /// Every item in the file, whether it is PEM or DER. There is at least one.
    pub(super) fn items(&self, notes: &mut Vec<Finding>) -> Result<Vec<Item>, Finding> {
        let mut skipped = Vec::new();
        let items = super::pem::items(&self.bytes, &mut skipped)
            .map_err(|finding| finding.at(&self.path))?;
        notes.extend(skipped.into_iter().map(|note| note.at(&self.path)));
        Ok(items)
    }

    pub(super) fn fault(
        &self,
        fault: Fault,
        cause: impl fmt::Display,
        fix: impl fmt::Display,
    ) -> Finding {
        Finding::critical(fault, cause, fix).at(&self.path)
    }

    pub(super) fn skipped(&self, what: impl fmt::Display, why: &str) -> Finding {
        Finding::skipped(format!("left out {what}: {why}"), "remove it from this file")
            .at(&self.path)
    }

    /// Explains a file that holds `items`, but not the `wanted` thing.
    pub(super) fn lacks(&self, wanted: &str, items: &[Item]) -> Finding {
        let file = shell_word(&self.path);
        let kind =
            items.iter().map(|item| &item.kind).find(|kind| !matches!(kind, Kind::EcParameters));
        let (fault, fix) = match kind {
            Some(Kind::SigningRequest) => (
                Fault::WrongContent,
                "have your CA sign the request, and use the certificate that it returns".into(),
            ),
            Some(Kind::Pkcs12) => (
                Fault::Unsupported,
                format!(
                    "convert it with `openssl pkcs12 -in {file} -nodes -out identity.pem`, and use that file"
                ),
            ),
            Some(Kind::Pkcs7) => (
                Fault::Unsupported,
                format!(
                    "convert it with `openssl pkcs7 -in {file} -print_certs -out certs.pem` (add `-inform DER` if it is binary)"
                ),
            ),
            Some(Kind::Certificate | Kind::TrustedCertificate) if wanted == "private key" => (
                Fault::WrongContent,
                "name the key's file; if you did, the certificate and key arguments may be swapped"
                    .into(),
            ),
            _ => (
                Fault::WrongContent,
                format!("name the file that holds the {wanted}; the arguments may be swapped"),
            ),
        };
        let found = kind.unwrap_or(&Kind::EcParameters);
        self.fault(fault, format!("holds {found}, but no {wanted}"), fix)
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("path", &self.path).finish_non_exhaustive()
    }
}

/// One PEM block or DER value.
pub(super) struct Item {
    pub(super) kind: Kind,
    pub(super) der: Zeroizing<Vec<u8>>,
    /// Where a PEM block begins.
    pub(super) line: Option<usize>,
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{} at line {line}", self.kind),
            None => self.kind.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind {
    Certificate,
    /// A certificate followed by OpenSSL's trust settings.
    TrustedCertificate,
    Key,
    EncryptedKey,
    LegacyEncryptedKey,
    EcParameters,
    Crl,
    SigningRequest,
    Pkcs7,
    Pkcs12,
    Other(String),
}

impl Kind {
    pub(super) fn is_certificate(&self) -> bool {
        matches!(self, Self::Certificate | Self::TrustedCertificate)
    }

    pub(super) fn is_key(&self) -> bool {
        matches!(self, Self::Key | Self::EncryptedKey | Self::LegacyEncryptedKey)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Certificate | Self::TrustedCertificate => "a certificate",
            Self::Key => "a private key",
            Self::EncryptedKey | Self::LegacyEncryptedKey => "an encrypted private key",
            Self::EcParameters => "EC parameters",
            Self::Crl => "a revocation list",
            Self::SigningRequest => "a certificate signing request",
            Self::Pkcs7 => "a PKCS#7 bundle",
            Self::Pkcs12 => "a PKCS#12 archive",
            Self::Other(label) => return write!(f, "a block labelled {label}"),
        })
    }
}
