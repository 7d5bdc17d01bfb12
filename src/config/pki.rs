//! An identity from Vault's PKI engine, in place of files.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::client_settings::{ClientSettings, Product};
use super::settings::Settings;
use crate::error::call::Error;
use crate::error::redact::Redacted;
use crate::identity::keyloader::Keyloader;

/// What to ask Vault's PKI engine for.
///
/// Vault is reached as the agent's config or `VAULT_*` say, never with the explicit settings,
/// which keeps the bootstrap identity apart. With no token, it logs in with that certificate.
#[derive(Clone)]
#[non_exhaustive]
pub struct PkiSettings {
    /// The mount and the role, such as `pki/nomad-client`.
    pub role: String,
    /// The certificate's common name.
    pub common_name: String,
    /// Further DNS names, IP addresses and URIs.
    pub alt_names: Vec<String>,
    /// The lifetime to ask for.
    pub ttl: Option<Duration>,
    /// A file with the bootstrap token.
    pub token_file: Option<PathBuf>,
}

impl PkiSettings {
    /// With the role's lifetime, and no further names.
    pub fn new(role: impl Into<String>, common_name: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            common_name: common_name.into(),
            alt_names: Vec::new(),
            ttl: None,
            token_file: None,
        }
    }

    pub(super) async fn start(
        &self,
        sources: &Settings,
        name: &str,
        ca: Option<&PathBuf>,
    ) -> Result<Keyloader, Error> {
        let wrong = || Error::invalid("the PKI role must be MOUNT/ROLE, such as pki/nomad-client");
        let (mount, role) = self.role.trim_matches('/').rsplit_once('/').ok_or_else(wrong)?;
        let bootstrap =
            ClientSettings { token_file: self.token_file.clone(), ..ClientSettings::default() };
        let mut vault =
            Box::pin(sources.clone().explicit(Product::Vault, bootstrap).vault()).await?;
        if vault.token().is_none() && vault.keyloader().current().leaf().is_some() {
            vault = vault.with_token(vault.cert_login().start().await?);
        }
        let mut pki = vault.pki(mount, role, &self.common_name).name(name);
        if sources.following.sighup {
            pki = pki.reload_on_sighup();
        }
        pki = self.alt_names.iter().fold(pki, |pki, name| pki.alt_name(name));
        pki = self.ttl.into_iter().fold(pki, |pki, ttl| pki.ttl(ttl));
        ca.into_iter().fold(pki, |pki, ca| pki.also_trust(ca)).start().await
    }
}

impl fmt::Debug for PkiSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PkiSettings")
            .field("role", &self.role)
            .field("common_name", &self.common_name)
            .field("alt_names", &self.alt_names)
            .field("ttl", &self.ttl)
            .field("token_file", &Redacted(&self.token_file))
            .finish()
    }
}
