use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};

use super::agent::Agent;
use super::client_settings::{ClientSettings, Product};
use super::env_file::read_variables;
use crate::error::finding::LoadError;
use crate::hashicorp::vault::lockout::RefusedLogins;
use crate::net::options::Options;
use crate::refresh::follow::FollowOptions;

/// Makes clients from explicit settings, then a Nomad agent's config, then the environment.
///
/// A setting that asks to skip verification is an error.
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    pub(crate) variables: BTreeMap<String, SecretString>,
    pub(crate) agent: Agent,
    /// By [`Product`].
    pub(super) explicit: [ClientSettings; 3],
    pub(crate) options: Options,
    pub(crate) following: FollowOptions,
    /// Shared by every Vault client that these settings and their clones make.
    pub(crate) refused_logins: RefusedLogins,
    pub(crate) home_token: Option<HomeToken>,
}

/// The file in which `vault login` has left a person's token. Only the commands look there.
#[derive(Clone, Debug)]
pub(crate) struct HomeToken {
    pub(crate) file: PathBuf,
    /// With no token, the client certificate would be used to log in, and that stays so.
    pub(crate) yields_to_certificate: bool,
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
        let pairs = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        let mut all: BTreeMap<String, String> =
            pairs.filter(|(_, value)| !value.is_empty()).collect();
        // With two servers named, one's token must not go to the other.
        if all.get("VAULT_ADDR").zip(all.get("BAO_ADDR")).is_none_or(|(vault, bao)| vault == bao) {
            // The `bao` command prefers its own variables.
            let is_openbao = all.contains_key("BAO_ADDR") && !all.contains_key("VAULT_ADDR");
            for (name, value) in all.clone() {
                let Some(rest) = name.strip_prefix("BAO_") else { continue };
                let name = format!("VAULT_{rest}");
                if is_openbao || !all.contains_key(&name) {
                    all.insert(name, value);
                }
            }
        }
        all.retain(|name, _| {
            ["NOMAD_", "CONSUL_", "VAULT_"].iter().any(|prefix| name.starts_with(prefix))
        });
        Self {
            variables: all.into_iter().map(|(name, value)| (name, value.into())).collect(),
            agent: Agent::default(),
            explicit: Default::default(),
            options: Options::new(),
            following: FollowOptions::default(),
            refused_logins: RefusedLogins::default(),
            home_token: None,
        }
    }

    /// Begins with the variables in a file, in place of the environment. It has lines of
    /// `NAME=value`, as for systemd's `EnvironmentFile`, or is a copy of `/proc/PID/environ`. It blocks.
    ///
    /// # Errors
    /// When the file cannot be read, or has a line of another form.
    pub fn from_env_file(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        let variables = read_variables(path.as_ref());
        Ok(Self::from_vars(
            variables.map_err(|finding| LoadError::new("the environment file", finding))?,
        ))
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
        self.refused_logins.heed_sighup();
        self
    }

    /// Waits this long for identity and token files that are not there yet.
    pub fn wait_for_files(mut self, limit: Duration) -> Self {
        self.following.wait_for_files = limit;
        self
    }

    /// Whether the agent's config sets this product up.
    pub fn is_configured(&self, product: Product) -> bool {
        match product {
            Product::Nomad => self.agent.has("tls"),
            Product::Consul => self.agent.has("consul"),
            Product::Vault => self.agent.flag("vault.enabled") == Some(true),
        }
    }

    pub(crate) fn var(&self, name: &str) -> Option<String> {
        self.variables.get(name).map(|value| value.expose_secret().to_owned())
    }
}
