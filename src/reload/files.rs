use std::path::{Path, PathBuf};

use super::read::{read_file, read_roots};
use crate::Finding;
use crate::identity::{Material, Source};

/// Where an identity is on disk.
///
/// Each file may be PEM or DER, and may hold up to 4 MiB. One file may serve several parts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Files {
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    key_password: Option<PathBuf>,
    roots: Roots,
    crls: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Roots {
    Path(PathBuf),
    /// PEM text, and the name of the setting that holds it.
    Inline(&'static str, String),
}

impl Files {
    /// A certificate with its intermediates, its key, and a CA file or directory.
    /// If the certificate's file holds the key, name it twice.
    pub fn new(cert: impl Into<PathBuf>, key: impl Into<PathBuf>, ca: impl Into<PathBuf>) -> Self {
        Self { cert: Some(cert.into()), key: Some(key.into()), ..Self::trust_only(ca) }
    }

    /// A CA file or directory, and no client certificate.
    pub fn trust_only(ca: impl Into<PathBuf>) -> Self {
        Self {
            cert: None,
            key: None,
            key_password: None,
            roots: Roots::Path(ca.into()),
            crls: Vec::new(),
        }
    }

    /// A file whose first line is the password of an encrypted PKCS#8 key.
    pub fn key_password_file(self, path: impl Into<PathBuf>) -> Self {
        Self { key_password: Some(path.into()), ..self }
    }

    /// Adds a file of revocation lists, which is reloaded with the rest. Peers that they list are
    /// refused, as servers and as clients. An issuer with no list here is not checked.
    pub fn crl(mut self, path: impl Into<PathBuf>) -> Self {
        self.crls.push(path.into());
        self
    }

    pub(crate) fn with_roots(self, roots: Roots) -> Self {
        Self { roots, ..self }
    }

    pub(crate) fn key(&self) -> Option<&Path> {
        self.key.as_deref()
    }

    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        let ca = if let Roots::Path(path) = &self.roots { Some(path) } else { None };
        [&self.cert, &self.key, &self.key_password]
            .into_iter()
            .flatten()
            .chain(ca)
            .chain(&self.crls)
            .cloned()
            .collect()
    }

    pub(crate) fn read(&self) -> Result<Material, Finding> {
        let cert = self.cert.as_deref().map(read_file).transpose()?;
        // A file that serves several parts is read once, so that they cannot disagree.
        let same_as_cert = |path: &Path| cert.clone().filter(|cert: &Source| cert.path == path);
        let read = |path: &Path| same_as_cert(path).map_or_else(|| read_file(path), Ok);
        let key = self.key.as_deref().map(read).transpose()?;
        let key_password = self.key_password.as_deref().map(read_file).transpose()?;
        let mut notes = Vec::new();
        let roots = match &self.roots {
            Roots::Path(path) if path.is_dir() => read_roots(path, &mut notes)?,
            Roots::Path(path) => vec![read(path)?],
            Roots::Inline(name, pem) => vec![Source::new(name, pem.as_str())],
        };
        let crls = self.crls.iter().map(|path| read_file(path)).collect::<Result<_, _>>()?;
        Ok(Material { cert, key, key_password, roots, crls, notes })
    }
}
