//! `freshtls proxy`.

mod from_nomad;
mod routes;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use freshtls::Timestamp;
use freshtls::config::Settings;
use freshtls::proxy::{Monitor, Proxy, RouteStatus};
use hyper::StatusCode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use serde_json::{Value, json};

use self::routes::RouteSettings;
use crate::admin::Page;
use crate::args::{Identity, Operation, VaultPki};
use crate::process::{Failure, print_line, print_line_aside, stop_signal};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["listen", "config", "nomad_config"]))]
pub(crate) struct Arguments {
    /// Take several routes from a TOML file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["RouteSettings", "Identity", "VaultPki"])]
    config: Option<PathBuf>,
    /// With --nomad-config: where consul.sock and vault.sock go
    #[arg(long, value_name = "DIR", default_value = "/run/freshtls", requires = "nomad_config")]
    socket_dir: PathBuf,
    /// With --nomad-config: print the routes as a file for --config, and exit
    #[arg(long, requires = "nomad_config")]
    print_config: bool,
    /// After SIGTERM, how long requests in flight may take. A second signal ends them at once
    #[arg(long, value_name = "DURATION", value_parser = crate::args::duration, default_value = "30s")]
    drain_timeout: Duration,
    #[command(flatten)]
    route: RouteSettings,
    #[command(flatten)]
    identity: Identity,
    #[command(flatten)]
    vault_pki: VaultPki,
    #[command(flatten)]
    operation: Operation,
}

pub(crate) async fn run(mut arguments: Arguments) -> Result<ExitCode, Failure> {
    arguments.route.vault_pki = arguments.vault_pki.clone();
    let mut stop = Box::pin(stop_signal()?);
    let (routes, stanzas) = match &arguments.config {
        Some(file) => (routes::read(file)?, None),
        None if arguments.identity.nomad_config.is_empty() => {
            (vec![arguments.route.clone().with(arguments.identity.flags())], None)
        }
        None => from_nomad::routes(&arguments).map(|(routes, stanzas)| (routes, Some(stanzas)))?,
    };
    if let Some(stanzas) = stanzas.as_ref().filter(|_| arguments.print_config) {
        let comment =
            |line: &str| format!("# {}", line.trim_start_matches("# ")).trim_end().to_owned();
        let comments: Vec<_> = stanzas.lines().map(comment).collect();
        print_line(format!("{}\n\n{}", comments.join("\n"), routes::to_toml(routes)?.trim_end()))?;
        return Ok(ExitCode::SUCCESS);
    }
    // Each connection takes a descriptor, and the usual soft limit is 1024.
    let hard = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });

    let settings =
        arguments.identity.settings()?.wait_for_files(arguments.operation.wait_for_files);
    let proxy = tokio::select! {
        proxy = bind(routes, &settings) => proxy?,
        () = &mut stop => return Ok(ExitCode::SUCCESS),
    };
    let monitor = proxy.monitor();
    for route in monitor.routes() {
        tracing::info!(
            "route {} listens on {} and leads to {}",
            route.name,
            route.listen,
            route.upstreams.join(", ")
        );
    }
    let (stopping, stopped) = tokio::sync::watch::channel(false);
    let draining = stopped.clone();
    crate::admin::serve(arguments.operation.metrics.as_deref(), move |path| {
        page(path, &monitor, *draining.borrow())
    })
    .await?;
    if let Some(stanzas) = stanzas {
        tokio::spawn(print_line_aside(stanzas));
    }
    tell_systemd(NotifyState::Ready);

    let first_signal = async {
        let _ = stopped.clone().wait_for(|stopping| *stopping).await;
    };
    let two_signals = async {
        stop.await;
        let again = stop_signal()?;
        tracing::info!("draining");
        tell_systemd(NotifyState::Stopping);
        stopping.send_replace(true);
        again.await;
        Ok::<_, Failure>(())
    };
    tokio::select! {
        () = proxy.serve(first_signal, arguments.drain_timeout) => {}
        outcome = two_signals => outcome?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn bind(routes: Vec<RouteSettings>, settings: &Settings) -> Result<Proxy, Failure> {
    let start = async |route: &RouteSettings| {
        route.start(settings).await.map_err(|failure| failure.within(route.place.as_deref()))
    };
    let started = futures_util::future::try_join_all(routes.iter().map(start)).await?;
    Proxy::bind(started).await.map_err(|error| {
        let text = error.to_string();
        let culprit =
            routes.iter().find(|route| text.starts_with(&format!("route \"{}\"", route.name())));
        Failure::from(error).within(culprit.and_then(|route| route.place.as_deref()))
    })
}

fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

fn page(path: &str, monitor: &Monitor, draining: bool) -> Option<Page> {
    Some(match path {
        "/metrics" => Page::metrics(monitor.clone()),
        // An upstream's outage does not count, since restarting the proxy would not cure it.
        "/health" => {
            match monitor.routes().iter().find(|route| route.identity.expires_in_seconds() <= 0) {
                _ if draining => Page::text(StatusCode::SERVICE_UNAVAILABLE, "draining\n".into()),
                Some(route) => Page::text(
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("the identity of route {} has expired\n", route.name),
                ),
                None => Page::text(StatusCode::OK, "ok\n".into()),
            }
        }
        "/status" => {
            let routes: Value = monitor.routes().iter().map(status).collect();
            let body = json!({"now": Timestamp::now().to_string(), "draining": draining, "routes": routes});
            Page {
                status: StatusCode::OK,
                content_type: "application/json",
                body: format!("{body:#}\n"),
            }
        }
        _ => return None,
    })
}

fn status(route: &RouteStatus) -> Value {
    let (identity, generation) = (&route.identity, route.identity.generation());
    json!({
        "name": route.name, "listen": route.listen, "to": route.upstreams, "connections": route.connections,
        "upstream_error": route.upstream_error,
        "identity": {
            "name": identity.name(), "generation": generation.number(), "expires_in_seconds": identity.expires_in_seconds(),
            "certificate": generation.leaf().map(|leaf| crate::check::certificate_json("leaf", leaf)),
            "roots": generation.roots().count(), "reload_error": identity.health().last_error(),
            "connections": {"current": identity.current_connections(), "draining": identity.draining_connections()},
        },
    })
}
