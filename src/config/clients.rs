//! Makes the clients that the settings describe.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::client_settings::{ClientSettings, Product, setting};
use super::login::log_in;
use super::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::hashicorp::api::sensitive;
use crate::hashicorp::consul::client::{Consul, ConsulBuilder};
use crate::hashicorp::nomad::client::Nomad;
use crate::hashicorp::vault::client::{Vault, VaultBuilder};
use crate::http::client::{Client, ClientBuilder};
use crate::identity::keyloader::Keyloader;
use crate::net::options::Options;
use crate::util::time::parse_duration;

/// The three clients of an agent, each with its own identity.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Clients {
    /// Nomad's RPC port.
    pub nomad: Nomad,
    /// Consul.
    pub consul: Consul,
    /// Vault.
    pub vault: Vault,
}

impl Settings {
    /// Loads all three identities, and makes their clients. Nomad's servers are found through
    /// Consul unless `client_auto_join` is off.
    ///
    /// # Errors
    /// When a setting is wrong or a file is not usable. Nothing is dialled yet.
    pub async fn clients(&self) -> Result<Clients, Error> {
        let (consul, vault) = tokio::try_join!(self.consul(), self.vault())?;
        let discovery =
            Some(&consul).filter(|_| self.agent.flag("consul.client_auto_join") != Some(false));
        Ok(Clients { nomad: self.nomad(discovery).await?, consul, vault })
    }

    /// Only the Nomad client, which finds servers through `discovery` if that is given.
    pub async fn nomad(&self, discovery: Option<&Consul>) -> Result<Nomad, Error> {
        let settings = self.resolve(Product::Nomad)?;
        if !settings.is_issued() && (settings.cert.is_none() || settings.ca.is_none()) {
            return Err(Error::invalid(
                "Nomad RPC needs a certificate, its key and a CA (`cert`, `key` and `ca`, or the `tls` block of a Nomad agent's config)",
            ));
        }
        let (keys, token) = self.load(Product::Nomad.name(), &settings).await?;
        let mut builder = Nomad::builder(&keys).options(self.options.clone());
        for address in settings.addresses {
            builder = builder.address(address);
        }
        if let Some(region) = settings.region {
            builder = builder.region(region);
        }
        if let Some(name) = settings.server_name {
            builder = builder.server_name(name);
        }
        if let Some(token) = token {
            builder = builder.token(token);
        }
        if let Some(consul) = discovery {
            let service = self.agent.text("consul.server_service_name").unwrap_or("nomad".into());
            builder = builder.discover_service(consul, service);
        }
        Ok(builder.build()?.in_namespace(settings.namespace.as_deref().unwrap_or("default")))
    }

    /// Only the Consul client.
    pub async fn consul(&self) -> Result<Consul, Error> {
        let settings = self.resolve(Product::Consul)?;
        let (keys, token) = self.load(Product::Consul.name(), &settings).await?;
        let mut builder =
            ConsulBuilder::new(http_client(&settings, &keys, self.options.clone())?, token);
        if let Some(login) = self.agent.text("consul.auth").or_else(|| self.var("CONSUL_HTTP_AUTH"))
        {
            let login =
                BASE64_STANDARD.encode(if login.contains(':') { login } else { login + ":" });
            builder.headers.insert("authorization", sensitive(&format!("Basic {login}"))?);
        }
        if let Some(partition) = self.var("CONSUL_PARTITION") {
            builder.headers.insert("x-consul-partition", sensitive(&partition)?);
        }
        let consul = builder.build()?;
        Ok(settings.namespace.map(|namespace| consul.in_namespace(&namespace)).unwrap_or(consul))
    }

    /// Only the Vault client. It logs in first, if the settings ask for that.
    pub async fn vault(&self) -> Result<Vault, Error> {
        self.vault_with(&self.resolve(Product::Vault)?).await
    }

    pub(super) async fn vault_with(&self, settings: &ClientSettings) -> Result<Vault, Error> {
        let token = self.token(Product::Vault.name(), settings).await?;
        let vault = self.vault_client(settings, &self.vault_keys(settings).await?)?;
        Ok(log_in(vault.with_optional_token(token), settings).await?.vault)
    }

    /// The identity that Vault is called with.
    pub(crate) async fn vault_keys(&self, settings: &ClientSettings) -> Result<Keyloader, Error> {
        let identity = ClientSettings {
            vault_login: settings.vault_login.filter(|_| settings.is_issued()),
            #[cfg(feature = "commands")]
            vault_token_command: settings
                .vault_token_command
                .clone()
                .filter(|_| settings.is_issued()),
            ..settings.clone()
        };
        self.keyloader(Product::Vault.name(), &identity).await
    }

    /// A client that has no token.
    pub(crate) fn vault_client(
        &self,
        settings: &ClientSettings,
        keys: &Keyloader,
    ) -> Result<Vault, Error> {
        let mut options = self.options.clone();
        if options.timeout.is_none() {
            options.timeout = self.vault_timeout()?;
        }
        let mut vault = VaultBuilder::new(http_client(settings, keys, options)?, None).build()?;
        vault.refused_logins = self.refused_logins.clone();
        Ok(match &settings.namespace {
            Some(namespace) => vault.in_namespace(namespace),
            None => vault,
        })
    }

    fn vault_timeout(&self) -> Result<Option<Duration>, LoadError> {
        let Some(text) = self.var("VAULT_CLIENT_TIMEOUT") else { return Ok(None) };
        let Some(timeout) =
            text.parse().ok().map(Duration::from_secs).or_else(|| parse_duration(&text))
        else {
            let wrong = setting("VAULT_CLIENT_TIMEOUT is not a duration", "write it as 30 or 30s");
            return Err(LoadError::new("the settings for vault", wrong));
        };
        Ok(Some(timeout).filter(|timeout| !timeout.is_zero()))
    }
}

pub(crate) fn http_client(
    settings: &ClientSettings,
    keys: &Keyloader,
    options: Options,
) -> Result<ClientBuilder, Error> {
    let (first, others) =
        settings.addresses.split_first().ok_or_else(|| Error::invalid("no address is given"))?;
    let mut builder = Client::builder(keys, first).options(options);
    for address in others {
        builder = builder.address(address);
    }
    for origin in &settings.allow_redirects {
        builder = builder.allow_redirect(origin);
    }
    if let Some(name) = &settings.server_name {
        builder = builder.server_name(name);
    }
    Ok(builder)
}
