//! Starts the identities and tokens that the settings name.

use std::path::PathBuf;

use super::client_settings::ClientSettings;
use super::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::identity::keyloader::Keyloader;
use crate::source::files::paths::Files;
use crate::token::value::Token;

impl Settings {
    pub(super) async fn load(
        &self,
        name: &str,
        settings: &ClientSettings,
    ) -> Result<(Keyloader, Option<Token>), Error> {
        let token = self.token(name, settings).await?;
        Ok((self.keyloader(name, settings).await?, token))
    }

    pub(crate) async fn token(
        &self,
        name: &str,
        settings: &ClientSettings,
    ) -> Result<Option<Token>, Error> {
        Ok(match (&settings.token_file, &settings.token) {
            (Some(file), _) => Some(self.token_file(file).await?),
            (None, Some(secret)) => Some(Token::pushed(name, secret.clone())?.0),
            (None, None) => None,
        })
    }

    /// The token in a file, reloaded as these settings say.
    ///
    /// # Errors
    /// When the file is not usable.
    pub async fn token_file(&self, path: impl Into<PathBuf>) -> Result<Token, LoadError> {
        Token::follow(path.into(), self.following.clone()).await
    }

    /// The identity that `settings` name, reloaded as these settings say.
    ///
    /// # Errors
    /// When its files are not usable, or Vault does not issue it.
    pub async fn keyloader(
        &self,
        name: &str,
        settings: &ClientSettings,
    ) -> Result<Keyloader, Error> {
        settings.check_source()?;
        if settings.names_tls_files() || settings.server_name.is_some() {
            let checked =
                settings.refuse_exposed_address("a certificate, a CA or a server name is set");
            checked
                .map_err(|finding| LoadError::new(format!("the settings for {name}"), finding))?;
        }
        if !settings.uses_tls() {
            if settings.names_tls_files() {
                tracing::warn!(
                    "the address for {name} is not https://, so its certificate and CA are not used"
                );
            }
            return Ok(Keyloader::empty(name));
        }
        #[cfg(feature = "vault-pki")]
        if let Some(pki) = &settings.vault_pki {
            return self.issue(&self.issuing_vault(settings).await?, name, settings, pki).await;
        }
        let mut builder = Keyloader::builder(Files::try_from(settings)?).name(name);
        builder.following = self.following.clone();
        Ok(builder.start().await?)
    }

    /// The Vault that issues this identity, once we have logged in to it.
    #[cfg(feature = "vault-pki")]
    pub(crate) async fn issuing_vault(
        &self,
        identity: &ClientSettings,
    ) -> Result<crate::hashicorp::vault::client::Vault, Error> {
        let sources =
            self.clone().explicit(super::client_settings::Product::Vault, identity.bootstrap());
        let settings = sources.resolve(super::client_settings::Product::Vault)?;
        Box::pin(sources.vault_with(&settings.or_cert_login())).await
    }

    #[cfg(feature = "vault-pki")]
    pub(crate) async fn issue(
        &self,
        vault: &crate::hashicorp::vault::client::Vault,
        name: &str,
        settings: &ClientSettings,
        asked: &super::pki::PkiSettings,
    ) -> Result<Keyloader, Error> {
        if settings.ca_pem.is_some() && settings.ca.is_none() {
            tracing::warn!(
                "a CA that is given as text is not trusted by {name}, whose identity comes from \
                 Vault's PKI. Fix: name its file as the CA"
            );
        }
        let mut pki = asked.request(vault)?.name(name);
        pki.following = self.following.clone();
        if self.following.sighup {
            pki = pki.reload_on_sighup();
        }
        if let Some(ca) = &settings.ca {
            pki = pki.also_trust(ca);
        }
        for crl in &settings.crls {
            pki = pki.crl(crl);
        }
        pki.start().await
    }
}

impl ClientSettings {
    /// Finds the mistakes in where the identity comes from. It reads no file.
    pub(crate) fn check_source(&self) -> Result<(), Error> {
        #[cfg(feature = "vault-pki")]
        if let Some(asked) = &self.vault_pki {
            asked.validate()?;
            return super::login::check_login(self);
        }
        if self.logs_in() {
            return Err(Error::invalid(
                "a login to Vault is of use only for calls to Vault, or for an identity from its PKI engine (`vault_pki`)",
            ));
        }
        if self.uses_tls() {
            self.pair().map_err(|finding| LoadError::new("the identity", finding))?;
        }
        Ok(())
    }
}
