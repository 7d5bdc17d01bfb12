use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use secrecy::{ExposeSecret, SecretString};

use super::agent::Agent;
use super::client_settings::{ClientSettings, Product, setting};
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::hashicorp::api::sensitive;
use crate::hashicorp::consul::client::{Consul, ConsulBuilder};
use crate::hashicorp::nomad::client::Nomad;
use crate::hashicorp::vault::client::{Vault, VaultBuilder};
use crate::http::client::{Client, ClientBuilder};
use crate::identity::keyloader::Keyloader;
use crate::net::options::Options;
use crate::refresh::follow::FollowOptions;
use crate::source::files::paths::Files;
use crate::token::value::Token;
use crate::util::time::parse_duration;

/// Makes clients from explicit settings, then a Nomad agent's config, then the environment.
///
/// A setting that asks to skip verification is an error.
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    variables: BTreeMap<String, SecretString>,
    pub(crate) agent: Agent,
    /// By [`Product`].
    pub(super) explicit: [ClientSettings; 3],
    options: Options,
    pub(super) following: FollowOptions,
}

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
    /// Begins with the process's environment.
    pub fn from_env() -> Self {
        Self::from_vars(std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        }))
    }

    /// Begins with these variables in place of the environment.
    pub fn from_vars(
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let ours = |name: &str| {
            ["NOMAD_", "CONSUL_", "VAULT_"].iter().any(|prefix| name.starts_with(prefix))
        };
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self {
            variables: variables
                .filter(|(name, value)| ours(name) && !value.is_empty())
                .map(|(name, value)| (name, value.into()))
                .collect(),
            agent: Agent::default(),
            explicit: Default::default(),
            options: Options::new(),
            following: FollowOptions::default(),
        }
    }

    /// Reads a file or directory as Nomad's `-config` does: a later one overrides an earlier.
    /// It blocks, and the config is read only this once.
    ///
    /// # Errors
    /// When a file cannot be read, or has a mistake. The error names its line.
    pub fn nomad_config(mut self, path: impl AsRef<Path>) -> Result<Self, LoadError> {
        self.agent
            .merge(path.as_ref())
            .map_err(|finding| LoadError::new("the Nomad config", finding))?;
        Ok(self)
    }

    /// Settings that beat the other two sources, such as flags.
    pub fn explicit(mut self, product: Product, settings: ClientSettings) -> Self {
        self.explicit[product as usize] = settings;
        self
    }

    /// Timeouts and limits for every client.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Reloads every identity and token file on SIGHUP. See
    /// [`KeyloaderBuilder::reload_on_sighup`](crate::KeyloaderBuilder::reload_on_sighup).
    pub fn reload_on_sighup(mut self) -> Self {
        self.following.sighup = true;
        self
    }

    /// Waits this long for identity and token files that are not there yet.
    pub fn wait_for_files(mut self, limit: Duration) -> Self {
        self.following.wait_for_files = limit;
        self
    }

    /// What the three sources come to for one client.
    ///
    /// # Errors
    /// When a setting is wrong.
    pub fn resolve(&self, product: Product) -> Result<ClientSettings, LoadError> {
        self.merge(product)
            .map_err(|finding| LoadError::new(format!("the settings for {product}"), finding))
    }

    /// Whether the agent's config sets this product up.
    pub fn is_configured(&self, product: Product) -> bool {
        match product {
            Product::Nomad => self.agent.has("tls"),
            Product::Consul => self.agent.has("consul"),
            Product::Vault => {
                self.agent.has("vault") && self.agent.flag("vault.enabled") != Some(false)
            }
        }
    }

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
                "Nomad RPC needs a certificate, its key and a CA; give --cert, --key and --ca, or --nomad-config",
            ));
        }
        let (keys, token) = self.load(Product::Nomad.name(), &settings).await?;
        let mut builder = Nomad::builder(&keys).options(self.options.clone());
        builder =
            settings.addresses.iter().fold(builder, |builder, address| builder.address(address));
        builder = settings.region.iter().fold(builder, |builder, region| builder.region(region));
        builder =
            settings.server_name.iter().fold(builder, |builder, name| builder.server_name(name));
        builder = token.into_iter().fold(builder, |builder, token| builder.token(token));
        if let Some(consul) = discovery {
            builder = builder.discover_service(
                consul,
                self.agent.text("consul.server_service_name").unwrap_or("nomad".into()),
            );
        }
        Ok(settings
            .namespace
            .iter()
            .fold(builder.build()?, |nomad, namespace| nomad.in_namespace(namespace)))
    }

    /// Only the Consul client.
    pub async fn consul(&self) -> Result<Consul, Error> {
        let settings = self.resolve(Product::Consul)?;
        let (keys, token) = self.load(Product::Consul.name(), &settings).await?;
        let mut builder = ConsulBuilder::new(settings.http(&keys, self.options.clone())?, token);
        if let Some(login) = self.agent.text("consul.auth").or_else(|| self.var("CONSUL_HTTP_AUTH"))
        {
            let login = base64::engine::general_purpose::STANDARD.encode(if login.contains(':') {
                login
            } else {
                login + ":"
            });
            builder.headers.insert("authorization", sensitive(&format!("Basic {login}"))?);
        }
        if let Some(partition) = self.var("CONSUL_PARTITION") {
            builder.headers.insert("x-consul-partition", sensitive(&partition)?);
        }
        Ok(settings
            .namespace
            .iter()
            .fold(builder.build()?, |consul, namespace| consul.in_namespace(namespace)))
    }

    /// Only the Vault client.
    pub async fn vault(&self) -> Result<Vault, Error> {
        let settings = self.resolve(Product::Vault)?;
        let mut options = self.options.clone();
        if let Some(text) = self.var("VAULT_CLIENT_TIMEOUT").filter(|_| options.timeout.is_none()) {
            let timeout =
                text.parse().ok().map(Duration::from_secs).or_else(|| parse_duration(&text));
            let wrong =
                || setting("VAULT_CLIENT_TIMEOUT is not a duration", "write it as 30 or 30s");
            options.timeout =
                Some(timeout.ok_or_else(|| LoadError::new("the settings for vault", wrong()))?)
                    .filter(|limit| !limit.is_zero());
        }
        let (keys, token) = self.load(Product::Vault.name(), &settings).await?;
        let vault = VaultBuilder::new(settings.http(&keys, options)?, token).build()?;
        Ok(settings.namespace.iter().fold(vault, |vault, namespace| vault.in_namespace(namespace)))
    }

    pub(super) fn var(&self, name: &str) -> Option<String> {
        self.variables.get(name).map(|value| value.expose_secret().to_owned())
    }

    async fn load(
        &self,
        name: &str,
        settings: &ClientSettings,
    ) -> Result<(Keyloader, Option<Token>), Error> {
        let token = match (&settings.token_file, &settings.token) {
            (Some(file), _) => Some(self.token_file(file).await?),
            (None, Some(secret)) => Some(Token::pushed(name, secret.clone())?.0),
            (None, None) => None,
        };
        Ok((self.keyloader(name, settings).await?, token))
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
            if !settings.crls.is_empty() {
                return Err(Error::invalid(
                    "revocation lists go with identities from files, not with one from Vault's PKI",
                ));
            }
            if settings.ca_pem.is_some() && settings.ca.is_none() {
                tracing::warn!(
                    "a CA that is given as text is not trusted by {name}, whose identity comes \
                     from Vault's PKI. Fix: name its file (--ca)"
                );
            }
            return pki.start(self, name, settings.ca.as_ref()).await;
        }
        let mut builder = Keyloader::builder(Files::try_from(settings)?).name(name);
        builder.following = self.following.clone();
        Ok(builder.start().await?)
    }
}

impl TryFrom<&ClientSettings> for Files {
    type Error = LoadError;

    fn try_from(settings: &ClientSettings) -> Result<Self, LoadError> {
        settings.files().map_err(|finding| LoadError::new("the identity", finding))
    }
}

impl ClientSettings {
    pub(crate) fn http(&self, keys: &Keyloader, options: Options) -> Result<ClientBuilder, Error> {
        let (first, others) =
            self.addresses.split_first().ok_or_else(|| Error::invalid("no address is given"))?;
        let mut builder = Client::builder(keys, first).options(options);
        builder = others.iter().fold(builder, |builder, address| builder.address(address));
        builder = self
            .allow_redirects
            .iter()
            .fold(builder, |builder, origin| builder.allow_redirect(origin));
        Ok(self.server_name.iter().fold(builder, |builder, name| builder.server_name(name)))
    }
}
