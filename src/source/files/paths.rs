use std::fmt;
use std::path::{Path, PathBuf};

use super::ca_directory::read_roots;
use super::crls::read_crl;
use crate::error::finding::{Fault, Finding};
use crate::error::redact::{Redacted, WITHHELD};
use crate::identity::material::Material;
use crate::refresh::part::Part;
use crate::refresh::read::read_file;
use crate::util::named_bytes::NamedBytes;

/// Where an identity is on disk.
///
/// Each file may be PEM or DER, and may hold up to 4 MiB. One file may serve several parts.
#[derive(Clone, PartialEq, Eq)]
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
    #[cfg_attr(not(feature = "config"), expect(dead_code, reason = "only settings hold PEM text"))]
    Inline(&'static str, String),
    /// They come from the server that issues the certificate.
    #[cfg(feature = "vault-pki")]
    Issued,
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
    ///
    /// It may hold up to 64 MiB. If it goes bad, its last good content stays in force and the
    /// fault shows in the status, while the other files are still followed.
    pub fn crl(mut self, path: impl Into<PathBuf>) -> Self {
        self.crls.push(path.into());
        self
    }

    /// No file yet.
    #[cfg(feature = "vault-pki")]
    pub(crate) fn beside_an_issuer() -> Self {
        Self::trust_only("").with_roots(Roots::Issued)
    }

    #[cfg(any(feature = "config", feature = "vault-pki"))]
    pub(crate) fn with_roots(self, roots: Roots) -> Self {
        Self { roots, ..self }
    }

    #[cfg(feature = "check")]
    pub(crate) fn with_pair(self, cert: &Path, key: &Path) -> Self {
        Self { cert: Some(cert.into()), key: Some(key.into()), ..self }
    }

    #[cfg(feature = "check")]
    pub(crate) fn key(&self) -> Option<&Path> {
        self.key.as_deref()
    }

    #[cfg(any(feature = "check", feature = "vault-pki"))]
    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        self.paths_by_part().into_iter().flat_map(|(_, paths)| paths).collect()
    }

    /// The parts that it has. Each file of revocation lists stands by itself.
    pub(super) fn paths_by_part(&self) -> Vec<(Part, Vec<PathBuf>)> {
        let mut parts = Vec::new();
        if self.cert.is_some() {
            let own = [&self.cert, &self.key, &self.key_password];
            parts.push((Part::Certificate, own.into_iter().flatten().cloned().collect()));
        }
        match &self.roots {
            Roots::Path(path) => {
                let password = self.key_password.iter().filter(|_| self.cert.is_none());
                parts.push((Part::Ca, password.chain([path]).cloned().collect()));
            }
            Roots::Inline(..) => parts.push((Part::Ca, Vec::new())),
            #[cfg(feature = "vault-pki")]
            Roots::Issued => {}
        }
        parts.extend(self.crls.iter().map(|path| (Part::Crls, vec![path.clone()])));
        parts
    }

    /// Blocks.
    #[cfg_attr(
        not(any(feature = "check", feature = "vault-pki")),
        expect(dead_code, reason = "only they read once")
    )]
    pub(crate) fn read(&self) -> Result<Material, Finding> {
        let mut material = self.read_certificate()?;
        material.add(self.read_ca()?);
        material.crls = self.crls.iter().map(|path| read_crl(path)).collect::<Result<_, _>>()?;
        Ok(material)
    }

    /// Why each file that cannot be read cannot. Blocks.
    #[cfg(feature = "check")]
    pub(crate) fn read_faults(&self) -> Vec<Finding> {
        let mut paths = self.paths();
        paths.dedup();
        let fault = |path: &PathBuf| {
            if self.crls.contains(path) {
                read_crl(path).err()
            } else if self.key_password.as_ref() == Some(path) {
                read_password(path).err()
            } else {
                read_file(path).err()
            }
        };
        paths.iter().filter(|path| !path.is_dir()).filter_map(fault).collect()
    }

    /// Blocks.
    pub(super) fn read_certificate(&self) -> Result<Material, Finding> {
        let cert = self.cert.as_deref().map(read_file).transpose()?;
        // A file that holds both is read once, so that they cannot disagree.
        let key = match &self.key {
            key if *key == self.cert => cert.clone(),
            key => key.as_deref().map(read_file).transpose()?,
        };
        let key_password = self.key_password.as_deref().map(read_password).transpose()?;
        Ok(Material { cert, key, key_password, ..Material::default() })
    }

    /// Blocks.
    pub(super) fn read_ca(&self) -> Result<Material, Finding> {
        let mut read = Material::default();
        // With no certificate, it can only be for an archive of CAs.
        if self.cert.is_none() {
            read.key_password = self.key_password.as_deref().map(read_password).transpose()?;
        }
        match &self.roots {
            Roots::Path(path) if path.is_dir() => read.roots = read_roots(path, &mut read.notes)?,
            Roots::Path(path) => read.roots.push(read_file(path)?),
            Roots::Inline(name, pem) => read.roots.push(NamedBytes::new(name, pem.as_str())),
            #[cfg(feature = "vault-pki")]
            Roots::Issued => {}
        }
        Ok(read)
    }
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Files")
            .field("cert", &Redacted(&self.cert))
            .field("key", &Redacted(&self.key))
            .field("key_password", &self.key_password.as_ref().map(|_| WITHHELD))
            .field("roots", &Redacted(&self.roots))
            .field("crls", &Redacted(&self.crls))
            .finish()
    }
}

/// A password has no form to be known by, so a name that leads to no file is not repeated.
fn read_password(path: &Path) -> Result<NamedBytes, Finding> {
    read_file(path).map_err(|finding| {
        if finding.fault() != Fault::Missing || path.is_symlink() {
            return finding;
        }
        let cause = "the key's password file does not exist; its name is not shown, in case it \
            is the password";
        Finding::critical(Fault::Missing, cause, "give the name of a file that holds the password")
    })
}
