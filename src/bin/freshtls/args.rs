//! The flags that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use freshtls::LoadError;
use freshtls::config::{ClientSettings, PkiSettings, Settings};

use crate::logging::LogFormat;
use crate::process::Failure;

/// mTLS for Nomad, Consul and Vault that never keeps an old certificate.
#[derive(Parser)]
#[command(name = "freshtls", version, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// error, warn, info or debug [default: info for commands that keep running, else warn]
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Logs")]
    pub(crate) log_level: Option<tracing::Level>,
    /// The form of the logs on stderr
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        help_heading = "Logs"
    )]
    pub(crate) log_format: LogFormat,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show a rotation beside a client that loads its certificate once. Needs no set-up
    Demo,
    /// Call Consul, Vault or Nomad's RPC port, once or again and again
    Call(Box<crate::call::Arguments>),
    /// Explain what is wrong with certificate files, or with a connection made with them
    Check(crate::check::Arguments),
    /// Plain in, mTLS out: lend a rotating identity to a program that cannot reload its own
    Proxy(Box<crate::proxy::Arguments>),
    /// Keep a Consul service registered, and its checks true, until stopped
    Register(crate::register::Arguments),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub(crate) fn runs_on(&self) -> bool {
        match self {
            Self::Call(call) => call.every.is_some(),
            Self::Proxy(_) | Self::Register(_) => true,
            Self::Demo | Self::Check(_) | Self::Completions { .. } => false,
        }
    }
}

#[derive(Args)]
#[command(
    next_help_heading = "Identity (flags, then --nomad-config, then NOMAD_*, CONSUL_* and VAULT_*)"
)]
pub(crate) struct Identity {
    /// Our certificate, with its intermediates
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// Its key, unless the certificate's file holds it
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// A file whose first line is the key's password
    #[arg(long, value_name = "FILE")]
    key_password_file: Option<PathBuf>,
    /// The CA certificates to verify servers against
    #[arg(long, value_name = "FILE|DIR")]
    ca: Option<PathBuf>,
    /// Refuse servers that this revocation list names (repeatable)
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// The name or SPIFFE ID to verify the server as, where that is not its address
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Take settings from a Nomad agent's config (repeatable)
    #[arg(long, value_name = "FILE|DIR")]
    pub(crate) nomad_config: Vec<PathBuf>,
}

impl Identity {
    pub(crate) fn flags(&self) -> ClientSettings {
        let mut flags = ClientSettings::default();
        flags.cert.clone_from(&self.cert);
        flags.key.clone_from(&self.key);
        flags.key_password_file.clone_from(&self.key_password_file);
        flags.ca.clone_from(&self.ca);
        flags.crls.clone_from(&self.crl);
        flags.server_name.clone_from(&self.server_name);
        flags
    }

    /// The sources below the flags.
    pub(crate) fn settings(&self) -> Result<Settings, LoadError> {
        self.nomad_config
            .iter()
            .try_fold(Settings::from_env().reload_on_sighup(), Settings::nomad_config)
    }
}

/// The same as flags and in a route's `[route.vault_pki]` table.
#[derive(Args, Clone, Default, serde::Deserialize, serde::Serialize)]
#[command(
    next_help_heading = "An identity from Vault's PKI engine (reached as VAULT_* or --nomad-config say)"
)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct VaultPki {
    /// Have Vault sign a key that is made in memory, in place of --cert and --key
    #[arg(
        long = "vault-pki",
        value_name = "MOUNT/ROLE",
        requires = "common_name",
        conflicts_with = "cert"
    )]
    role: Option<String>,
    /// The certificate's common name
    #[arg(long, value_name = "NAME", requires = "role")]
    common_name: Option<String>,
    /// A further DNS name, IP address or URI (repeatable)
    #[arg(long, value_name = "NAME", requires = "role")]
    alt_name: Vec<String>,
    /// The lifetime to ask for [default: the role's]
    #[arg(long, value_name = "DURATION", requires = "role")]
    ttl: Option<String>,
    /// A file with the token for Vault [default: VAULT_TOKEN, or a login with VAULT_CLIENT_CERT]
    #[arg(long, value_name = "FILE", requires = "role")]
    pub(crate) vault_token_file: Option<PathBuf>,
}

impl VaultPki {
    pub(crate) fn is_unused(&self) -> bool {
        self.role.is_none() && self.common_name.is_none()
    }

    pub(crate) fn settings(&self) -> Result<Option<PkiSettings>, Failure> {
        let mut pki = match (&self.role, &self.common_name) {
            (None, None) => return Ok(None),
            (Some(role), Some(common_name)) => PkiSettings::new(role, common_name),
            _ => return Err(Failure::usage("vault_pki needs `role` and `common_name`")),
        };
        pki.ttl = self
            .ttl
            .as_deref()
            .map(positive_duration)
            .transpose()
            .map_err(|why| Failure::usage(format!("ttl: {why}")))?;
        pki.alt_names.clone_from(&self.alt_name);
        pki.token_file.clone_from(&self.vault_token_file);
        Ok(Some(pki))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Operation")]
pub(crate) struct Operation {
    /// Serve Prometheus metrics at /metrics
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) metrics: Option<String>,
    /// Wait this long for files that do not exist yet
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "0s")]
    pub(crate) wait_for_files: Duration,
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    // humantime panics on some sums near the largest duration, and the clock cannot add them.
    let short =
        text.len() <= 32 && text.split(char::is_alphabetic).all(|number| number.len() <= 10);
    let parsed = short.then(|| humantime::parse_duration(text).ok()).flatten();
    let sensible = parsed.filter(|duration| duration.as_secs() < 100 * 365 * 86_400);
    sensible.ok_or_else(|| "write a duration as 20ms, 4s or 1h, and under a hundred years".into())
}

pub(crate) fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "it must be more than zero".into())
}
