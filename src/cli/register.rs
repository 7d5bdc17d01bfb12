//! `freshtls register`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use futures_util::future::OptionFuture;
use tokio::time::timeout;

use super::args::{Identity, Operation, serve_metrics};
use super::process::{Failure, read_input, stop_signal};
use crate::config::client_settings::Product;
use crate::hashicorp::consul::definition::ServiceDefinition;
use crate::metrics::collector::Collector;

#[derive(Args)]
pub(crate) struct Arguments {
    /// The services, as Consul's config or its API has them, in HCL or JSON. Changes are followed
    #[arg(value_name = "FILE")]
    service: PathBuf,
    /// Keep the services' TTL checks passing for as long as this runs
    #[arg(long)]
    heartbeat: bool,
    /// The local Consul agent's URL
    #[arg(long)]
    address: Option<String>,
    /// A file with the ACL token. The service is registered again when it changes
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A file with a token for when the first is dead, to keep the catalog true and to leave it
    #[arg(long, value_name = "FILE")]
    fallback_token_file: Option<PathBuf>,
    #[command(flatten)]
    identity: Identity,
    #[command(flatten)]
    operation: Operation,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let mut stop = Box::pin(stop_signal()?);
    let services = ServiceDefinition::parse_all(&read_input(&arguments.service)?);
    let services =
        services.map_err(|error| Failure::usage(format!("{:?}: {error}", arguments.service)))?;
    let mut flags = arguments.identity.flags.settings(None);
    flags.addresses.extend(arguments.address);
    flags.token_file = arguments.token_file;
    let settings = arguments
        .identity
        .settings(true)?
        .options(arguments.operation.options())
        .wait_for_files(arguments.operation.wait_for_files)
        .explicit(Product::Consul, flags);
    let load = async {
        let fallback =
            OptionFuture::from(arguments.fallback_token_file.map(|file| settings.token_file(file)));
        Ok::<_, Failure>((settings.consul().await?, fallback.await.transpose()?))
    };
    let (consul, fallback) = tokio::select! {
        loaded = load => loaded?,
        () = &mut stop => return Ok(ExitCode::SUCCESS),
    };
    let mut collector = Collector::new().keyloader(consul.keyloader());
    for token in consul.token().into_iter().chain(&fallback) {
        collector = collector.token(token);
    }
    // Neither a pipe nor a descriptor that the shell has opened can be followed.
    let is_descriptor =
        ["/dev/stdin", "/dev/fd"].iter().any(|it| arguments.service.starts_with(it));
    let mut builder = match arguments.service.is_file() && !is_descriptor {
        true => consul.keep_file_registered(&arguments.service),
        false => consul.keep_all_registered(services),
    };
    if arguments.heartbeat {
        builder = builder.heartbeat();
    }
    if let Some(token) = fallback {
        builder = builder.fallback_token(token);
    }
    let mut starting = Box::pin(builder.start());
    let (registration, is_stopped) = tokio::select! {
        started = &mut starting => (started?, false),
        // A registration that is about to succeed must be removed again.
        () = &mut stop => {
            let unknown = |_| Failure::new("stopped while Consul did not answer, so a service may stay registered".to_owned());
            (timeout(START_GRACE, starting).await.map_err(unknown)??, true)
        }
    };

    // From here on, every way out removes the service.
    let collector = collector.registration(&registration);
    let serving =
        serve_metrics(arguments.operation.metrics.as_deref(), |admin| admin.metrics(collector))
            .await;
    if serving.is_ok() && !is_stopped {
        stop.await;
    }
    let id = registration.id().to_owned();
    tokio::select! {
        removed = registration.deregister() => removed?,
        () = stop_signal()? => return Err(Failure::new(format!("stopped before service \"{id}\" was seen to leave the catalog"))),
    }
    tracing::info!("service \"{id}\" has left the catalog");
    serving.map(|()| ExitCode::SUCCESS)
}

const START_GRACE: Duration = Duration::from_secs(1);
