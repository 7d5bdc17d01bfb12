//! A running Nomad agent, whose settings are those of its flags, its environment and its config.

use std::path::{Path, PathBuf};

use super::process::{Process, is_among, is_same_file, running};
use super::servers::url;
use crate::check::target::Target;
use crate::config::agent::{Agent, config_files};
use crate::config::settings::Settings;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::identity::key_kind::KeyKind;

pub(crate) struct NomadAgent {
    pub(crate) process: Process,
    configs: Vec<PathBuf>,
}

impl NomadAgent {
    pub(crate) fn all() -> Vec<Self> {
        let with_configs = |process: Process| Self { configs: process.paths(&["config"]), process };
        running("nomad", "agent").into_iter().map(with_configs).collect()
    }

    /// The one that reads all of `configs`.
    pub(crate) fn reading(configs: &[PathBuf]) -> Option<Self> {
        let reads = |agent: &Self| configs.iter().all(|config| is_among(config, &agent.configs));
        Self::all().into_iter().find(|agent| !configs.is_empty() && reads(agent))
    }

    /// The `tls_cipher_suites` of an agent that serves `cert`.
    pub(crate) fn suites_for(cert: &Path) -> Option<String> {
        let mut all = Self::all().into_iter().flat_map(|agent| agent.settings());
        let serves = |settings: &Settings| {
            settings.agent.text("tls.cert_file").is_some_and(|it| is_same_file(it.as_ref(), cert))
        };
        all.find(serves)?.agent.text("tls.tls_cipher_suites")
    }

    /// `None` unless we may read them.
    pub(crate) fn variables(&self) -> Option<Settings> {
        let mut variables = self.process.variables()?;
        // Those are for Nomad's command line.
        variables.retain(|(name, _)| !name.starts_with("NOMAD_"));
        Some(Settings::from_vars(variables))
    }

    pub(crate) fn settings(&self) -> Result<Settings, LoadError> {
        self.settings_over(self.variables().unwrap_or(Settings::from_vars([("", ""); 0])))
    }

    /// The config is read as it is now, which may not be as Nomad has read it.
    pub(crate) fn settings_over(&self, mut settings: Settings) -> Result<Settings, LoadError> {
        for config in &self.configs {
            settings = settings.nomad_config(config)?;
        }
        let agent = &mut settings.agent;
        let origin = self.process.entry("cmdline");
        // Nomad has a client for Consul even with no such block.
        agent.set("consul", "", &origin);
        for (flag, name) in TEXT_FLAGS {
            if let Some(text) = self.process.value(flag).filter(|text| !text.is_empty()) {
                agent.set(name, text, &origin);
            }
        }
        for (flag, name) in SWITCHES {
            if let Some(is_on) = self.process.switch(flag) {
                agent.set(name, &is_on.to_string(), &origin);
            }
        }
        agent.place_files(|path| self.process.path(path));
        Ok(settings.without_what_nomad_ignores())
    }

    /// A file of its config that has changed since it started.
    pub(crate) fn edited_config(&self) -> Option<PathBuf> {
        let mut files = self.configs.iter().flat_map(|config| config_files(config)).flatten();
        files.find(|file| self.process.change_since_start(file).is_some())
    }

    /// Set if we cannot see its environment.
    pub(crate) fn hidden_variables(&self) -> Option<Finding> {
        let cause = format!(
            "this user may not read the environment of Nomad (process {}), which can hold TLS settings",
            self.process.id
        );
        self.variables().is_none().then(|| Finding::warning(Fault::Unconfirmed, cause, "use sudo"))
    }
}

impl Settings {
    /// Nomad ignores these two, where `consul` has `ssl`.
    pub(crate) fn without_what_nomad_ignores(mut self) -> Self {
        if self.has_consul_ssl() {
            self.variables
                .retain(|name, _| name != "CONSUL_TLS_SERVER_NAME" && name != "CONSUL_CAPATH");
        }
        self
    }
}

/// The agent's TLS ports, each with the files that it should serve.
pub(crate) fn own_ports(agent: &Agent, process: Option<&Process>) -> Vec<Result<Target, Finding>> {
    let mut ports = Vec::new();
    if agent.flag("tls.http") == Some(true) {
        let is_mutual = agent.flag("tls.verify_https_client") == Some(true);
        ports.push(own_port(agent, process, "http").map(|port| Target { is_mutual, ..port }));
    }
    if agent.flag("tls.rpc") == Some(true) && agent.flag("server.enabled") == Some(true) {
        ports.push(own_port(agent, process, "rpc"));
    }
    ports
}

pub(crate) fn own_port(
    agent: &Agent,
    process: Option<&Process>,
    kind: &str,
) -> Result<Target, Finding> {
    let (scheme, default_port) = if kind == "rpc" { ("nomad", "4647") } else { ("https", "4646") };
    let hosts = agent.text(&format!("addresses.{kind}")).or_else(|| agent.text("bind_addr"));
    let port = agent.text(&format!("ports.{kind}")).unwrap_or(default_port.into());
    let url =
        port.parse().map(|port| url(scheme, hosts.as_deref().unwrap_or("0.0.0.0"), port, process));
    let Ok(Ok(mut target)) = url.map(|url| Target::new(&url)) else {
        let cause = format!(
            "the agent's {kind} address is a template or is not valid, so that port is not examined"
        );
        let fix = "examine it by its address, with `freshtls check HOST:PORT`";
        return Err(Finding::warning(Fault::Unconfirmed, cause, fix));
    };
    target.role_suffix = Some(".nomad");
    target.cert_file = agent.text("tls.cert_file").map(Into::into);
    target.ca_file = agent.text("tls.ca_file").map(Into::into);
    Ok(target)
}

/// Set if an agent with these `tls_cipher_suites` cannot load a key of this type.
pub(crate) fn key_fault(key: KeyKind, suites: Option<&str>) -> Option<Finding> {
    let family = match key {
        KeyKind::Rsa(_) => Some("RSA"),
        KeyKind::Ecdsa(_) | KeyKind::EcdsaOnOtherCurve { .. } => Some("ECDSA"),
        KeyKind::Ed25519 | KeyKind::Other => None,
    };
    let suites = suites.filter(|suites| !suites.trim().is_empty());
    let (cause, fix) = match family {
        None => {
            ("Nomad loads only RSA and ECDSA keys".into(), "issue the certificate for one of those")
        }
        Some(family) if suites.is_some_and(|suites| !suites.contains(&format!("_{family}_"))) => {
            let cause = format!("Nomad's tls_cipher_suites has no suite for an {family} key");
            (cause, "add such a suite, or issue the certificate for the other type of key")
        }
        Some(_) => return None,
    };
    let cause = format!("{cause}, so it would stop at its next reload or start");
    Some(Finding::critical(Fault::Unsupported, cause, fix))
}

pub(crate) fn is_agents_name(name: &str) -> bool {
    name.ends_with(".nomad") && (name.starts_with("server.") || name.starts_with("client."))
}

/// The flag that sets `name`, as Nomad's command line has it.
pub(crate) fn flag_for(name: &str) -> Option<String> {
    let (flag, _) = TEXT_FLAGS.iter().chain(&SWITCHES).find(|(_, set)| *set == name)?;
    Some(format!("-{flag}"))
}

const TEXT_FLAGS: [(&str, &str); 16] = [
    ("bind", "bind_addr"),
    ("region", "region"),
    ("consul-address", "consul.address"),
    ("consul-auth", "consul.auth"),
    ("consul-ca-file", "consul.ca_file"),
    ("consul-cert-file", "consul.cert_file"),
    ("consul-key-file", "consul.key_file"),
    ("consul-token", "consul.token"),
    ("vault-address", "vault.address"),
    ("vault-ca-file", "vault.ca_file"),
    ("vault-ca-path", "vault.ca_path"),
    ("vault-cert-file", "vault.cert_file"),
    ("vault-key-file", "vault.key_file"),
    ("vault-namespace", "vault.namespace"),
    ("vault-tls-server-name", "vault.tls_server_name"),
    ("vault-token", "vault.token"),
];
const SWITCHES: [(&str, &str); 6] = [
    ("client", "client.enabled"),
    ("server", "server.enabled"),
    ("consul-ssl", "consul.ssl"),
    ("consul-verify-ssl", "consul.verify_ssl"),
    ("vault-enabled", "vault.enabled"),
    ("vault-tls-skip-verify", "vault.tls_skip_verify"),
];
