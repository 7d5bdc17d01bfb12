//! `freshtls proxy`.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use listenfd::ListenFd;
use sd_notify::NotifyState;
use tokio_util::sync::CancellationToken;

use super::supervisor::Supervisor;
use crate::cli::args::{Identity, Operation, announce_metrics, bind_metrics, shell};
use crate::cli::flags::PkiFlags;
use crate::cli::host::nomad::NomadAgent;
use crate::cli::process::{
    Failure, print_line, print_line_aside, read_input, stop_signal, tell_systemd,
};
use crate::cli::routes::cure::Cure;
use crate::cli::routes::file::RouteFile;
use crate::cli::routes::settings::RouteSettings;
use crate::config::settings::Settings;
use crate::config::values::duration;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["listen", "config", "nomad_config"]))]
pub(crate) struct Arguments {
    /// Take several routes from a TOML file, which SIGHUP reads again
    #[arg(long, value_name = "FILE", conflicts_with_all = ["RouteSettings", "IdentityFlags", "PkiFlags"])]
    config: Option<PathBuf>,
    /// With --nomad-config: where consul.sock and vault.sock go
    #[arg(long, value_name = "DIR", default_value = "/run/freshtls", requires = "nomad_config")]
    socket_dir: PathBuf,
    /// With --nomad-config: Nomad's environment, as NAME=value lines. Default for --print-config: that of the running Nomad
    #[arg(long, value_name = "FILE", conflicts_with_all = ["config", "listen"])]
    nomad_env: Option<PathBuf>,
    /// Print the routes as a file for --config, and exit. It checks them as a start would, but listens on no socket
    #[arg(long)]
    print_config: bool,
    /// With --nomad-config --print-config: add the routes that this file lacks, which is safe to repeat
    #[arg(long, value_name = "FILE", requires = "print_config", conflicts_with_all = ["config", "listen"])]
    output: Option<PathBuf>,
    /// Log each request or tunnel, without its query, headers or body
    #[arg(long)]
    access_log: bool,
    /// After SIGTERM, how long requests in flight may take. A second signal ends them at once
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "30s")]
    drain_timeout: Duration,
    #[command(flatten)]
    route: RouteSettings,
    #[command(flatten)]
    identity: Identity,
    #[command(flatten)]
    vault_pki: Option<PkiFlags>,
    #[command(flatten)]
    operation: Operation,
}

pub(crate) async fn run(
    mut arguments: Arguments,
    sockets: Vec<OwnedFd>,
) -> Result<ExitCode, Failure> {
    let mut stop = Box::pin(stop_signal()?);
    let nomad =
        NomadAgent::reading(&arguments.identity.nomad_config).filter(|_| arguments.print_config);
    let settings = arguments.settings(nomad.as_ref())?;
    let identity = arguments.identity.flags.settings(arguments.vault_pki.as_ref());
    let from_flags = arguments.route.clone().identity(identity);
    let (routes, instructions) = if let Some(file) = &arguments.config {
        (RouteFile::parse(&read_input(file)?, file)?, None)
    } else if arguments.identity.nomad_config.is_empty() {
        (RouteFile::from_iter([from_flags]), None)
    } else {
        let mut cure = settings.cure(&from_flags, &arguments.socket_dir)?;
        if arguments.print_config {
            match nomad {
                Some(_) => cure.add_grpc_route().await,
                None => cure.remark(NO_PROCESS),
            }
            return print_cure(&cure, arguments.output.as_deref());
        }
        (cure.routes()?, Some(cure.instructions()))
    };
    if arguments.print_config {
        routes.check()?;
        print_line(routes.to_toml()?.trim_end())?;
        return Ok(ExitCode::SUCCESS);
    }

    // The file wins, since the unit has the flag.
    arguments.operation.metrics = routes.metrics().map(Into::into).or(arguments.operation.metrics);
    let supervisor = arguments.supervisor(settings, sockets);
    let admin = bind_metrics(arguments.operation.metrics.as_deref(), |admin| {
        admin.proxy(supervisor.monitor())
    })
    .await?;
    // If the start may take long, it is then that the status is wanted.
    let is_early = !arguments.operation.wait_for_files.is_zero();
    admin.filter(|_| is_early).inspect(announce_metrics);
    let proxy = tokio::select! {
        proxy = supervisor.start(routes) => proxy?,
        () = &mut stop => return Ok(ExitCode::SUCCESS),
    };
    admin.filter(|_| !is_early).inspect(announce_metrics);
    if let Some(instructions) = instructions {
        tokio::spawn(print_line_aside(instructions));
    }
    tell_systemd(NotifyState::Ready);

    let stopping = CancellationToken::new();
    let two_signals = async {
        stop.await;
        let again = stop_signal()?;
        tracing::info!("draining");
        tell_systemd(NotifyState::Stopping);
        stopping.cancel();
        again.await;
        Ok::<_, Failure>(())
    };
    tokio::select! {
        () = proxy.serve(stopping.cancelled(), arguments.drain_timeout) => {}
        outcome = two_signals => outcome?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Arguments {
    fn settings(&self, nomad: Option<&NomadAgent>) -> Result<Settings, Failure> {
        let is_printing_cure = self.print_config && !self.identity.nomad_config.is_empty();
        let variables = match (&self.nomad_env, nomad.and_then(NomadAgent::variables)) {
            (Some(file), _) => Settings::from_env_file(file)?,
            (None, Some(variables)) => variables,
            // An operator's shell may hold an admin's certificate, which must not land in the routes.
            (None, None) if is_printing_cure => {
                warn_of_ignored_variables();
                Settings::from_vars([("", ""); 0])
            }
            (None, None) => shell(true),
        };
        let settings = match nomad {
            Some(nomad) => {
                nomad.hidden_variables().inspect(|finding| tracing::warn!("{finding}"));
                nomad.settings_over(variables)?
            }
            None => {
                let mut settings = self.identity.settings_over(variables)?;
                if !is_printing_cure {
                    // A proxy that is given the config at each start runs where Nomad does.
                    settings
                        .agent
                        .place_files(|file| std::path::absolute(file).unwrap_or(file.into()));
                }
                settings
            }
        };
        Ok(settings.options(self.operation.options()).wait_for_files(self.operation.wait_for_files))
    }

    fn supervisor(&self, settings: Settings, sockets: Vec<OwnedFd>) -> Supervisor {
        let mut supervisor = Supervisor::new(settings);
        for socket in sockets {
            supervisor = supervisor.inherit(socket);
        }
        // A pipe cannot be read twice.
        if let Some(file) = self.config.as_ref().filter(|file| file.is_file()) {
            supervisor = supervisor.reload_on_sighup(file);
        }
        if self.access_log { supervisor.access_log() } else { supervisor }
    }
}

fn warn_of_ignored_variables() {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let ours: Vec<_> =
        names.filter(|name| name.starts_with("CONSUL_") || name.starts_with("VAULT_")).collect();
    if !ours.is_empty() {
        tracing::warn!(
            "this shell's {} are not Nomad's, and are left out. Fix: if Nomad has such variables, give their file \
             (--nomad-env)",
            ours.join(", ").escape_debug()
        );
    }
}

fn print_cure(cure: &Cure, output: Option<&Path>) -> Result<ExitCode, Failure> {
    match output {
        Some(file) => {
            let state = if cure.save(file)? { "is written" } else { "is unchanged" };
            print_line(format!("# {file:?} {state}.\n{}", cure.instructions()))?;
        }
        None => print_line(cure.to_toml()?.trim_end())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The sockets of `LISTEN_FDS`. This changes the environment, so it must precede any thread.
pub(crate) fn inherited_sockets() -> Result<Vec<OwnedFd>, Failure> {
    let mut offered = ListenFd::from_env();
    let mut sockets = Vec::new();
    for index in 0..offered.len() {
        let socket = match offered.take_tcp_listener(index) {
            Ok(tcp) => Ok(tcp.map(OwnedFd::from)),
            Err(_) => offered.take_unix_listener(index).map(|unix| unix.map(OwnedFd::from)),
        };
        let unusable = |error| {
            Failure::new(format!(
                "cannot use a socket of LISTEN_FDS: {error}. Fix: use ListenStream="
            ))
        };
        sockets.extend(socket.map_err(unusable)?);
    }
    Ok(sockets)
}

const NO_PROCESS: &str =
    "No Nomad is seen to run with this config, so its flags and its environment are not known.";
