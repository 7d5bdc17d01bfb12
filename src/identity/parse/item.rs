//! One certificate, key or other thing that a file holds.

use std::fmt;

use zeroize::Zeroizing;

/// One PEM block or DER value.
pub(crate) struct Item {
    pub(crate) kind: Kind,
    pub(crate) der: Zeroizing<Vec<u8>>,
    /// Where a PEM block begins.
    pub(crate) line: Option<usize>,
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
pub(crate) enum Kind {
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
    pub(crate) fn is_certificate(&self) -> bool {
        matches!(self, Self::Certificate | Self::TrustedCertificate)
    }

    pub(crate) fn is_key(&self) -> bool {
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

pub(crate) const CHECK_THE_WRITER: &str =
    "check the template or program that writes it, and that its disk is not full";
