//! `freshtls proxy`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use freshtls::config::{PkiSettings, RouteSettings, Settings};
use freshtls::for_commands::duration;
use freshtls::proxy::{Proxy, Route};
use futures_util::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio_util::sync::CancellationToken;

use crate::args::{Identity, Operation};
use crate::process::{Failure, print_line, print_line_aside, read_input, stop_signal};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["listen", "config", "nomad_config"]))]
pub(crate) struct Arguments {
    /// Take several routes from a TOML file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["RouteSettings", "ClientSettings", "PkiSettings"])]
    config: Option<PathBuf>,
    /// With --nomad-config: where consul.sock and vault.sock go
    #[arg(long, value_name = "DIR", default_value = "/run/freshtls", requires = "nomad_config")]
    socket_dir: PathBuf,
    /// With --nomad-config: print the routes as a file for --config, and exit
    #[arg(long, requires = "nomad_config")]
    print_config: bool,
    /// After SIGTERM, how long requests in flight may take. A second signal ends them at once
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "30s")]
    drain_timeout: Duration,
    #[command(flatten)]
    route: RouteSettings,
    #[command(flatten)]
    identity: Identity,
    #[command(flatten)]
    vault_pki: Option<PkiSettings>,
    #[command(flatten)]
    operation: Operation,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let mut stop = Box::pin(stop_signal()?);
    let settings = arguments
        .identity
        .settings()?
        .options(arguments.operation.options())
        .wait_for_files(arguments.operation.wait_for_files);
    let mut identity = arguments.identity.flags;
    identity.vault_pki = arguments.vault_pki;
    let from_flags = arguments.route.identity(identity);
    let (routes, instructions) = if let Some(file) = &arguments.config {
        (RouteSettings::from_toml(&read_input(file)?, file)?, None)
    } else if arguments.identity.nomad_config.is_empty() {
        (vec![from_flags], None)
    } else {
        let cure = settings.cure(&from_flags, &arguments.socket_dir)?;
        if arguments.print_config {
            print_line(cure.to_toml()?.trim_end())?;
            return Ok(ExitCode::SUCCESS);
        }
        (cure.routes().to_vec(), Some(cure.instructions().to_owned()))
    };

    let proxy = tokio::select! {
        proxy = bind(&routes, &settings) => proxy?,
        () = &mut stop => return Ok(ExitCode::SUCCESS),
    };
    for route in proxy.monitor().routes() {
        let upstreams = route.upstreams.join(", ");
        tracing::info!("route {} listens on {} and leads to {upstreams}", route.name, route.listen);
    }
    arguments.operation.serve_metrics(|admin| admin.proxy(proxy.monitor())).await?;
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

async fn bind(routes: &[RouteSettings], settings: &Settings) -> Result<Proxy, freshtls::Error> {
    // Each connection takes a descriptor, and the usual soft limit is 1024.
    let hard = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
    Proxy::bind(
        try_join_all(routes.iter().map(|route| Route::from_settings(route, settings))).await?,
    )
    .await
}

fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
