//! The flags that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use freshtls::LoadError;
use freshtls::config::{ClientSettings, Settings};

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
    Call(crate::call::Arguments),
    /// Explain what is wrong with certificate files, or with a connection made with them
    Check(crate::check::Arguments),
    /// Plain in, mTLS out: lend a rotating identity to a program that cannot reload its own
    Proxy(Box<crate::proxy::Arguments>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub(crate) fn runs_on(&self) -> bool {
        match self {
            Self::Call(call) => call.every.is_some(),
            Self::Proxy(_) => true,
            Self::Demo | Self::Check(_) | Self::Completions { .. } => false,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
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
    /// The name to verify the server as, where that is not its address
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

#[derive(Args)]
#[command(next_help_heading = "Operation")]
pub(crate) struct Operation {
    /// Serve Prometheus metrics at /metrics
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) metrics: Option<String>,
    /// Wait this long for files that do not exist yet
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration, default_value = "0s")]
    pub(crate) wait_for_files: Duration,
}

pub(crate) fn positive_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write it as 20ms, 4s or 1h"))?;
    // The clock cannot add much more than this.
    let sensible = !duration.is_zero() && duration.as_secs() < 100 * 365 * 86_400;
    sensible
        .then_some(duration)
        .ok_or_else(|| "it must be more than zero and less than a hundred years".into())
}
