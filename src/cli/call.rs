//! `freshtls call`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, ValueEnum};
use http_body_util::BodyExt;
use hyper::Method;
use serde_json::Value;
use tokio::time::MissedTickBehavior;

use super::args::{Identity, Operation, serve_metrics};
use super::flags::PkiFlags;
use super::output::RepeatedOutput;
use super::process::{Failure, print_line_aside, read_input, stop_signal, write_aside};
use crate::config::client_settings::Product;
use crate::config::values::positive_duration;
use crate::error::kind::ErrorKind;
use crate::hashicorp::nomad::client::Nomad;
use crate::hashicorp::request::ApiRequest;
use crate::identity::keyloader::Keyloader;
use crate::metrics::collector::Collector;
use crate::token::value::Token;

#[derive(Args)]
pub(crate) struct Arguments {
    server: Server,
    /// A path such as /v1/status/leader, or for Nomad a method such as Status.Leader
    #[arg(value_name = "PATH|METHOD")]
    target: String,
    /// A URL, or host:port for Nomad (repeatable, for failover)
    #[arg(long)]
    address: Vec<String>,
    /// Find Nomad's servers through Consul, which CONSUL_* or --nomad-config sets up
    #[arg(long)]
    discover: bool,
    /// The body or Nomad's arguments. @FILE reads a file and @- stdin, which keeps secrets out of ps
    #[arg(long, value_name = "JSON")]
    data: Option<String>,
    /// The HTTP method [default: GET, or PUT with --data]
    #[arg(long, short = 'X', value_parser = |text: &str| text.to_ascii_uppercase().parse::<Method>())]
    method: Option<Method>,
    /// Write the reply's bytes as they come, for certificates, snapshots and streams
    #[arg(long)]
    raw: bool,
    /// A file with the ACL token, which is followed as it changes
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Nomad's region [default: global]
    #[arg(long)]
    region: Option<String>,
    /// The namespace of the call
    #[arg(long)]
    namespace: Option<String>,
    /// Let a Vault standby redirect the call, with its token, to this origin (repeatable)
    #[arg(long, value_name = "URL")]
    allow_redirect: Vec<String>,
    /// The limit for one call [default: 60s, plus a blocking query's wait]
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    timeout: Option<Duration>,
    /// Repeat on the same client, until --count or a signal
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    pub(crate) every: Option<Duration>,
    /// Stop after this many calls
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    identity: Identity,
    #[command(flatten)]
    vault_pki: Option<PkiFlags>,
    #[command(flatten)]
    operation: Operation,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Server {
    Consul,
    Vault,
    Nomad,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let data = arguments.data.as_deref().map(read_data).transpose()?;
    let mut all_succeeded = true;
    // A signal is the usual end of a repetition, whose replies are whole lines.
    let mut is_unfinished = arguments.every.is_none();
    let stop = stop_signal()?;
    let calls = async {
        let (caller, collector) = prepare(&arguments, data).await?;
        serve_metrics(arguments.operation.metrics.as_deref(), |admin| admin.metrics(collector))
            .await?;
        let mut ticks = arguments.every.map(tokio::time::interval);
        if let Some(ticks) = &mut ticks {
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        }
        let serves_metrics = arguments.operation.metrics.is_some();
        let mut output =
            arguments.every.map(|_| RepeatedOutput::start(serves_metrics)).transpose()?;
        for _ in 0..arguments.count.unwrap_or(if ticks.is_some() { u64::MAX } else { 1 }) {
            if let Some(ticks) = &mut ticks {
                ticks.tick().await;
            }
            is_unfinished |= arguments.raw;
            all_succeeded &= match &caller {
                Caller::Http(request) if arguments.raw => write_raw(request).await?,
                _ => call_and_print(&caller, arguments.timeout, output.as_mut()).await?,
            };
            is_unfinished = arguments.every.is_none();
        }
        if let Some(output) = &output {
            output.flush().await?;
        }
        Ok::<_, Failure>(())
    };
    tokio::select! {
        outcome = calls => outcome?,
        () = stop => if is_unfinished {
            return Err(Failure::new("stopped before the whole reply had come, so any output is incomplete"));
        }
    }
    Ok(if all_succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

enum Caller {
    Http(Box<ApiRequest>),
    Rpc(Nomad, String, Value),
}

impl Caller {
    /// The reply as one line unless it is binary, and whether it means success. Vault's health has a reply either way.
    async fn call(&self) -> Result<(Option<String>, bool), crate::error::call::Error> {
        match self {
            Self::Http(request) => request.clone().send().await.map(|reply| {
                (str::from_utf8(reply.bytes()).ok().map(one_line), reply.status().is_success())
            }),
            Self::Rpc(nomad, method, fields) => {
                Ok((Some(nomad.call_json(method, fields).await?.to_string()), true))
            }
        }
    }
}

/// Returns whether a reply has come, and means success.
async fn call_and_print(
    caller: &Caller,
    limit: Option<Duration>,
    repeated: Option<&mut RepeatedOutput>,
) -> Result<bool, Failure> {
    // The client's own limit says more, but it does not cover a blocking query's wait.
    let limit = limit.map_or(Duration::MAX, |limit| limit + Duration::from_millis(100));
    match tokio::time::timeout(limit, caller.call()).await {
        Ok(Ok((Some(line), is_success))) => {
            match repeated {
                Some(output) => output.print(line)?,
                None => print_line_aside(line).await?,
            }
            return Ok(is_success);
        }
        Ok(Ok((None, _))) => {
            return Err(Failure::new("the reply is binary, so it is not printed. Fix: add --raw"));
        }
        Ok(Err(error)) if error.kind() == ErrorKind::InvalidInput => return Err(error.into()),
        Ok(Err(error)) => tracing::error!("{error}"),
        Err(_) => tracing::error!("timed out: no reply within --timeout"),
    }
    Ok(false)
}

/// Returns whether the whole reply has come, and means success.
async fn write_raw(request: &ApiRequest) -> Result<bool, Failure> {
    let failed = |error| tracing::error!("{error}");
    let Ok(mut response) = request.clone().stream().await.map_err(failed) else { return Ok(false) };
    while let Some(frame) = response.frame().await {
        let Ok(frame) = frame.map_err(failed) else { return Ok(false) };
        write_aside(frame.into_data().unwrap_or_default()).await?;
    }
    Ok(response.status().is_success())
}

async fn prepare(
    arguments: &Arguments,
    data: Option<Vec<u8>>,
) -> Result<(Caller, Collector), Failure> {
    let mut flags = arguments.identity.flags.settings(arguments.vault_pki.as_ref());
    flags.addresses.clone_from(&arguments.address);
    flags.token_file.clone_from(&arguments.token_file);
    flags.region.clone_from(&arguments.region);
    flags.namespace.clone_from(&arguments.namespace);
    flags.allow_redirects.clone_from(&arguments.allow_redirect);
    let mut options = arguments.operation.options();
    if let Some(limit) = arguments.timeout {
        options = options.timeout(limit);
    }
    let settings = arguments
        .identity
        .settings(arguments.vault_pki.is_some())?
        .options(options)
        .wait_for_files(arguments.operation.wait_for_files);

    if arguments.server == Server::Nomad {
        if arguments.method.is_some() || arguments.raw {
            return Err(Failure::usage(
                "--method and --raw are for Consul and Vault; Nomad's method is the argument after `nomad`",
            ));
        }
        let fields =
            data.map_or(Ok(Value::Null), |data| serde_json::from_slice(&data)).map_err(not_json)?;
        // An agent that lists no servers finds them through Consul.
        let settings = settings.explicit(Product::Nomad, flags);
        let unlisted = settings.is_configured(Product::Consul)
            && settings.resolve(Product::Nomad)?.addresses.is_empty();
        let consul =
            if arguments.discover || unlisted { Some(settings.consul().await?) } else { None };
        let nomad = settings.nomad(consul.as_ref()).await?;
        let mut collector = export(Collector::new(), nomad.keyloader(), nomad.token());
        if let Some(consul) = &consul {
            collector = export(collector, consul.keyloader(), consul.token());
        }
        return Ok((Caller::Rpc(nomad, arguments.target.clone(), fields), collector));
    }
    if arguments.discover {
        return Err(Failure::usage("--discover finds Nomad servers, so it goes with `call nomad`"));
    }
    let method =
        arguments.method.clone().unwrap_or(if data.is_some() { Method::PUT } else { Method::GET });
    let (request, collector) = if arguments.server == Server::Consul {
        let consul = settings.explicit(Product::Consul, flags).consul().await?;
        (
            consul.request(method, &arguments.target),
            export(Collector::new(), consul.keyloader(), consul.token()),
        )
    } else {
        data.as_deref().map(serde_json::from_slice::<Value>).transpose().map_err(not_json)?;
        let vault = settings.explicit(Product::Vault, flags).vault().await?;
        (
            vault.request(method, &arguments.target),
            export(Collector::new(), vault.keyloader(), vault.token()),
        )
    };
    Ok((Caller::Http(Box::new(request.body(data.unwrap_or_default()))), collector))
}

fn export(collector: Collector, keys: &Keyloader, token: Option<&Token>) -> Collector {
    match token {
        Some(token) => collector.keyloader(keys).token(token),
        None => collector.keyloader(keys),
    }
}

fn not_json(error: serde_json::Error) -> Failure {
    Failure::usage(format!("--data is not valid JSON: {error}"))
}

fn read_data(argument: &str) -> Result<Vec<u8>, Failure> {
    argument
        .strip_prefix('@')
        .map_or_else(|| Ok(argument.into()), |path| read_input(Path::new(path)))
}

/// JSON loses its layout, but keeps its order and its digits. Other text has line breaks and
/// control characters escaped.
fn one_line(text: &str) -> String {
    if serde_json::from_str::<serde::de::IgnoredAny>(text).is_err() {
        let escaped =
            |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
        return text.trim_end_matches('\n').chars().map(escaped).collect();
    }
    let mut in_string = false;
    let mut escaped = false;
    let mut line = text.to_owned();
    line.retain(|character| {
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        in_string || !character.is_ascii_whitespace()
    });
    line
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_reply_is_one_line() {
        assert_eq!(
            super::one_line("{\n \"b\": \"x \\\" y\\\\\",\n \"a\": [1.10, 2]\n}\n"),
            r#"{"b":"x \" y\\","a":[1.10,2]}"#
        );
        assert_eq!(super::one_line("two\nlines\x1b\n"), r"two\nlines\u{1b}");
    }
}
