//! `freshtls renew`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use sd_notify::NotifyState;

use super::job::RenewMode;
use super::print_config::print_config;
use super::renewer::Renewer;
use super::settings::{RenewFile, RenewSettings};
use crate::cli::args::{Identity, serve_metrics};
use crate::cli::flags::PkiFlags;
use crate::cli::process::{Failure, print_line, read_input, stop_signal, tell_systemd};
use crate::config::values::duration;

#[derive(Args)]
#[command(
    after_help = "Exit status with --once: 0 if the files are valid and confirmed, 1 if not, 2 for usage.",
    mut_arg("ca", |ca| ca.help(
        "With --vault-pki, further CAs to put into ca.pem, whose holders the process will then admit. Vault's own CA is VAULT_CACERT"
    ))
)]
pub(crate) struct Arguments {
    /// Take several certificates from a TOML file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["RenewSettings", "IdentityFlags", "PkiFlags"])]
    config: Option<PathBuf>,
    /// Do what is needed now, and exit
    #[arg(long)]
    once: bool,
    /// Issue anew, even if the certificate on disk is good. With --once, also beside a running renew
    #[arg(long)]
    force: bool,
    /// Write valid files and exit, with no signal and no look at the process. For a first boot
    #[arg(long)]
    write_only: bool,
    /// Check the settings, print what would be done and why, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print a config that keeps the files of --nomad-config, or of --cert, --key and --ca, as they are
    #[arg(long, conflicts_with_all = ["config", "once", "force", "write_only", "dry_run", "PkiFlags", "out"])]
    print_config: bool,
    /// Serve /metrics, /health and /status here, unless the config has `metrics`
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["once", "write_only"])]
    metrics: Option<String>,
    /// Wait this long for files that do not exist yet
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "0s")]
    wait_for_files: Duration,
    #[command(flatten)]
    certificate: RenewSettings,
    #[command(flatten)]
    vault_pki: Option<PkiFlags>,
    #[command(flatten)]
    identity: Identity,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    if arguments.print_config {
        let flags = arguments.certificate.identity(arguments.identity.flags.settings(None));
        print_line(print_config(&flags, &arguments.identity.nomad_config)?.trim_end())?;
        return Ok(ExitCode::SUCCESS);
    }
    let stop = stop_signal()?;
    let sources = arguments.identity.settings(true)?.wait_for_files(arguments.wait_for_files);
    let identity = arguments.identity.flags.settings(arguments.vault_pki.as_ref());
    let file = match &arguments.config {
        Some(path) => RenewFile::parse(&read_input(path)?, path)?,
        None => RenewFile {
            metrics: None,
            certificates: vec![arguments.certificate.identity(identity)],
        },
    };
    let mode = RenewMode {
        once: arguments.once || arguments.write_only || arguments.dry_run,
        force: arguments.force,
        write_only: arguments.write_only,
        dry_run: arguments.dry_run,
    };
    let work = async {
        let mut renewer = Renewer::new(&file.certificates, &sources, mode).await?;
        if mode.dry_run {
            let (lines, is_fine) = renewer.dry_run().await;
            print_line(lines.join("\n"))?;
            return Ok(if is_fine { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        if mode.once {
            if !renewer.run_once().await {
                return Ok(ExitCode::FAILURE);
            }
            let end = if renewer.monitor().has_faults() {
                "the files are valid for now, but the next renewal may meet the errors above"
            } else if mode.write_only {
                "valid files are in place"
            } else {
                "nothing is left to do"
            };
            tracing::info!("{end}");
            return Ok(ExitCode::SUCCESS);
        }
        let monitor = renewer.monitor();
        // The file wins, since the unit has the flag.
        let metrics = file.metrics.as_deref().or(arguments.metrics.as_deref());
        serve_metrics(metrics, |admin| monitor.clone().shown_by(admin)).await?;
        if std::env::var_os("NOTIFY_SOCKET").is_some() {
            tokio::spawn(async move {
                tell_systemd(NotifyState::Status(&monitor.ready().await));
                tell_systemd(NotifyState::Ready);
            });
        }
        // A pipe cannot be read twice.
        let config = arguments.config.filter(|path| path.is_file());
        renewer.run(config.map(|path| (path, file.metrics))).await;
        Ok(ExitCode::SUCCESS)
    };
    // What a later run must know is stored before each action, so that run takes up a signal or a
    // verdict that is cut short here. Only a full disk loses that memory.
    tokio::select! {
        outcome = work => outcome,
        () = stop => Ok(if mode.once { ExitCode::FAILURE } else { ExitCode::SUCCESS }),
    }
}
