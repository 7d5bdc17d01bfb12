//! `freshtls renew`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use freshtls::config::PkiSettings;
use freshtls::for_commands::{RenewFile, RenewSettings, Renewer, duration};

use crate::args::{Identity, serve_metrics};
use crate::process::{Failure, read_input, stop_signal};

#[derive(Args)]
#[command(
    after_help = "Exit status with --once: 0 if all is in place and verified, 1 if not, 2 for usage."
)]
pub(crate) struct Arguments {
    /// Take several certificates from a TOML file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["RenewSettings", "ClientSettings", "PkiSettings"])]
    config: Option<PathBuf>,
    /// Do what is needed now, and exit
    #[arg(long)]
    once: bool,
    /// Issue anew, even if the certificate on disk is good
    #[arg(long)]
    force: bool,
    /// Serve /metrics, /health and /status
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "once")]
    metrics: Option<String>,
    /// Wait this long for files that do not exist yet
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "0s")]
    wait_for_files: Duration,
    #[command(flatten)]
    certificate: RenewSettings,
    #[command(flatten)]
    vault_pki: Option<PkiSettings>,
    #[command(flatten)]
    identity: Identity,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let stop = stop_signal()?;
    let sources = arguments.identity.settings()?.wait_for_files(arguments.wait_for_files);
    let mut identity = arguments.identity.flags;
    identity.vault_pki = arguments.vault_pki;
    let file = match &arguments.config {
        Some(path) => RenewFile::parse(&read_input(path)?, path)?,
        None => RenewFile {
            metrics: None,
            certificates: vec![arguments.certificate.identity(identity)],
        },
    };
    let work = async {
        let mut renewer = Renewer::new(&file.certificates, &sources, arguments.force).await?;
        if arguments.once {
            return Ok(if renewer.run_once().await {
                tracing::info!("nothing is left to do");
                ExitCode::SUCCESS
            } else {
                ExitCode::FAILURE
            });
        }
        let metrics = arguments.metrics.or(file.metrics);
        serve_metrics(metrics.as_deref(), |admin| renewer.monitor().shown_by(admin)).await?;
        Ok(renewer.run().await.map(|()| ExitCode::SUCCESS)?)
    };
    // Each step is safe to leave at any point, and the next run takes it up.
    tokio::select! {
        outcome = work => outcome,
        () = stop => Ok(if arguments.once { ExitCode::FAILURE } else { ExitCode::SUCCESS }),
    }
}
