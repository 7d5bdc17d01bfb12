//! The flags that several commands share.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;

use super::flags::IdentityFlags;
use super::logging::DroppedLines;
use super::process::Failure;
use crate::config::settings::{HomeToken, Settings};
use crate::config::values::{duration, positive_duration};
use crate::error::finding::LoadError;
use crate::net::options::Options;
use crate::proxy::admin::Admin;

#[derive(Args)]
#[command(
    next_help_heading = "Identity (flags, then --nomad-config, then NOMAD_*, CONSUL_* and VAULT_*)"
)]
pub(crate) struct Identity {
    #[command(flatten)]
    pub(crate) flags: IdentityFlags,
    /// Take settings from a Nomad agent's config (repeatable)
    #[arg(long, value_name = "FILE|DIR")]
    pub(crate) nomad_config: Vec<PathBuf>,
}

impl Identity {
    /// The sources below the flags.
    pub(crate) fn settings(&self, issues_certificates: bool) -> Result<Settings, LoadError> {
        self.settings_over(shell(issues_certificates))
    }

    /// The same, with other `variables` than our own.
    pub(crate) fn settings_over(&self, variables: Settings) -> Result<Settings, LoadError> {
        let mut settings = variables.reload_on_sighup();
        for path in &self.nomad_config {
            settings = settings.nomad_config(path)?;
        }
        Ok(settings)
    }
}

/// What the official commands would use: our variables, and `~/.vault-token`.
pub(crate) fn shell(issues_certificates: bool) -> Settings {
    let home = std::env::var_os("HOME").map(|home| Path::new(&home).join(".vault-token"));
    let mut settings = Settings::from_env();
    settings.home_token = home
        .filter(|file| file.metadata().is_ok_and(|file| file.len() > 0))
        .map(|file| HomeToken { file, yields_to_certificate: issues_certificates });
    settings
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
    /// If a server refuses a renewed certificate, call it with the last one that it accepted, for up
    /// to this long after the renewal
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    fall_back: Option<Duration>,
}

impl Operation {
    pub(crate) fn options(&self) -> Options {
        Options::new().fall_back(self.fall_back.unwrap_or_default())
    }
}

/// Listens now, if there is an `address`, and answers in the background with what `add` adds.
pub(crate) async fn serve_metrics(
    address: Option<&str>,
    add: impl FnOnce(Admin) -> Admin,
) -> Result<(), Failure> {
    bind_metrics(address, add).await?.inspect(announce_metrics);
    Ok(())
}

/// The same, with no word in the log. Returns where it listens.
pub(crate) async fn bind_metrics(
    address: Option<&str>,
    add: impl FnOnce(Admin) -> Admin,
) -> Result<Option<SocketAddr>, Failure> {
    let Some(address) = address else { return Ok(None) };
    let admin = add(Admin::bind(address).await?).metrics(DroppedLines);
    let address = admin.local_addr();
    tokio::spawn(admin.serve());
    Ok(Some(address))
}

pub(crate) fn announce_metrics(address: &SocketAddr) {
    tracing::info!("metrics are at http://{address}/metrics");
}
