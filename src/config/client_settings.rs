use std::fmt;
use std::path::PathBuf;

use secrecy::SecretString;

use super::pki::PkiSettings;
use crate::error::finding::{Fault, Finding};
use crate::error::redact::{Redacted, WITHHELD};
use crate::net::address::{Address, Unparsed};
use crate::source::files::paths::{Files, Roots};

/// One of the three servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Product {
    /// Nomad's RPC port.
    Nomad,
    /// Consul's HTTP API.
    Consul,
    /// Vault's HTTP API.
    Vault,
}

impl Product {
    /// In lower case. It is also the name of the product's keyloader.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nomad => "nomad",
            Self::Consul => "consul",
            Self::Vault => "vault",
        }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What one source says of one client. Begin with `default()`, and set the fields that you have;
/// the next source fills the rest.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ClientSettings {
    /// The servers.
    pub addresses: Vec<String>,
    /// Our certificate. It comes from the same source as its key.
    pub cert: Option<PathBuf>,
    /// Its key, unless the certificate's file holds it.
    pub key: Option<PathBuf>,
    /// A file with the key's password.
    pub key_password_file: Option<PathBuf>,
    /// A CA file or directory. Default: the system's roots, except for Nomad.
    pub ca: Option<PathBuf>,
    /// CA certificates as PEM text, where `ca` is not set.
    pub ca_pem: Option<String>,
    /// Files of revocation lists.
    pub crls: Vec<PathBuf>,
    /// The name to verify servers as.
    pub server_name: Option<String>,
    /// A file with the token, which is followed.
    pub token_file: Option<PathBuf>,
    /// A fixed token, where the same source names no file.
    pub token: Option<SecretString>,
    /// The namespace of calls.
    pub namespace: Option<String>,
    /// Nomad's region.
    pub region: Option<String>,
    /// Where a Vault standby may send us.
    pub allow_redirects: Vec<String>,
    /// Has Vault issue the identity. `cert` and `key` are then unused, and `ca` is trusted besides
    /// the roots that Vault has.
    #[cfg(feature = "vault-pki")]
    pub vault_pki: Option<PkiSettings>,
}

impl fmt::Debug for ClientSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ClientSettings");
        fields
            .field("addresses", &Unparsed(self.addresses.clone()))
            .field("cert", &Redacted(&self.cert))
            .field("key", &Redacted(&self.key))
            .field("key_password_file", &self.key_password_file.as_ref().map(|_| WITHHELD))
            .field("ca", &Redacted(&self.ca))
            .field("crls", &Redacted(&self.crls))
            .field("server_name", &Redacted(&self.server_name))
            .field("token_file", &Redacted(&self.token_file))
            .field("token", &self.token)
            .field("namespace", &Redacted(&self.namespace))
            .field("region", &Redacted(&self.region))
            .field("allow_redirects", &Unparsed(self.allow_redirects.clone()));
        #[cfg(feature = "vault-pki")]
        fields.field("vault_pki", &self.vault_pki);
        fields.finish_non_exhaustive()
    }
}

impl ClientSettings {
    /// The identity's files.
    pub(crate) fn files(&self) -> Result<Files, Finding> {
        let system = || openssl_probe::probe().cert_file.map(Roots::Path);
        let inline = || self.ca_pem.clone().map(|pem| Roots::Inline(INLINE_CA, pem));
        let roots = self.ca.clone().map(Roots::Path).or_else(inline).or_else(system);
        let roots = roots.ok_or_else(|| {
            setting("no CA is named, and the system has no CA bundle", "name a CA file (--ca)")
        })?;
        let files = match (&self.cert, &self.key) {
            (Some(cert), key) => Files::new(cert, key.as_ref().unwrap_or(cert), ""),
            (None, None) => Files::trust_only(""),
            (None, Some(key)) => {
                return Err(
                    setting("a key is named, but no certificate", "name it too (--cert)").at(key)
                );
            }
        };
        let files = self.crls.iter().fold(files, Files::crl);
        Ok(self.key_password_file.iter().fold(files.with_roots(roots), Files::key_password_file))
    }

    /// Whether the identity comes from Vault rather than from files.
    pub(super) fn is_issued(&self) -> bool {
        #[cfg(feature = "vault-pki")]
        return self.vault_pki.is_some();
        #[cfg(not(feature = "vault-pki"))]
        false
    }

    pub(crate) fn names_tls_files(&self) -> bool {
        self.is_issued()
            || self.cert.is_some()
            || self.key.is_some()
            || self.ca.is_some()
            || self.ca_pem.is_some()
    }

    /// Whether any address needs TLS.
    pub(crate) fn uses_tls(&self) -> bool {
        self.addresses.is_empty()
            || !self
                .addresses
                .iter()
                .all(|address| Address::url(address).is_ok_and(|address| !address.tls))
    }

    /// Fills what is unset from `lower`. Things that belong together come from one source.
    pub(super) fn or(mut self, lower: Self) -> Self {
        if self.addresses.is_empty() {
            self.addresses = lower.addresses;
        }
        if self.cert.is_none() && self.key.is_none() {
            (self.cert, self.key) = (lower.cert, lower.key);
        }
        if self.ca.is_none() && self.ca_pem.is_none() {
            (self.ca, self.ca_pem) = (lower.ca, lower.ca_pem);
        }
        if self.token_file.is_none() && self.token.is_none() {
            (self.token_file, self.token) = (lower.token_file, lower.token);
        }
        self.server_name = self.server_name.or(lower.server_name);
        self.namespace = self.namespace.or(lower.namespace);
        self.region = self.region.or(lower.region);
        self
    }
}

pub(crate) fn setting(cause: impl fmt::Display, fix: impl fmt::Display) -> Finding {
    Finding::critical(Fault::Setting, cause, fix)
}

const INLINE_CA: &str = "VAULT_CACERT_BYTES or ca_pem";
