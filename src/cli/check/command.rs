//! `freshtls check`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use tokio::time::MissedTickBehavior;

use super::describe::describe_all;
use super::exporter::Exporter;
use super::flags::CheckFlags;
use super::operands::Operands;
use super::output::{Outcome, Overall, as_json, as_text, headline};
use crate::cli::args::{Identity, serve_metrics, shell};
use crate::cli::output::RepeatedOutput;
use crate::cli::process::{Failure, print_line, read_input, stop_signal};
use crate::config::values::positive_duration;
use crate::util::named_bytes::NamedBytes;

/// For usage and other errors, as Nagios has it.
pub(crate) const UNKNOWN: u8 = 3;

#[derive(Args)]
#[command(after_help = "Exit status: 0 fine, 1 warning, 2 critical, 3 usage or unknown.")]
pub(crate) struct Arguments {
    /// Certificates and keys, a directory of them or of an agent's config, or a server. - is stdin. Default: the agents on this host, and what the variables name
    #[arg(value_name = "FILE|DIR|HOST:PORT|URL")]
    operands: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Check again and again, and print the verdict whenever it changes
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    pub(crate) every: Option<Duration>,
    /// With --every: serve the results as Prometheus metrics at /metrics
    #[arg(long, value_name = "HOST:PORT", requires = "every")]
    metrics: Option<String>,
    #[command(flatten)]
    survey: CheckFlags,
    #[command(flatten)]
    identity: Identity,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    if let Some(every) = arguments.every {
        let stop = stop_signal()?;
        return tokio::select! {
            failed = repeat(&arguments, every) => failed,
            () = stop => Ok(ExitCode::SUCCESS),
        };
    }
    let outcome = arguments.check().await?;
    if arguments.json {
        print_line(as_json(&outcome))?;
    } else {
        // This leaves the colours out unless it is a terminal that wants them.
        writeln!(anstream::stdout(), "{}", as_text(&outcome))?;
    }
    Ok(Overall::of(&outcome.reports).exit_code())
}

async fn repeat(arguments: &Arguments, every: Duration) -> Result<ExitCode, Failure> {
    let exporter = Exporter::default();
    let mut ticks = tokio::time::interval(every);
    let mut last = None;
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    serve_metrics(arguments.metrics.as_deref(), |admin| admin.metrics(exporter.clone())).await?;
    let mut output = RepeatedOutput::start(arguments.metrics.is_some())?;
    loop {
        ticks.tick().await;
        let outcome = match arguments.check().await {
            Ok(outcome) => outcome,
            Err(failure) if last.is_none() => return Err(failure),
            // A config that is being rewritten must not end the exporter. The time of its last run shows it.
            Err(failure) => {
                failure.report();
                continue;
            }
        };
        let faults: Vec<_> = outcome
            .reports
            .iter()
            .flat_map(|(_, report)| &report.findings)
            .map(|it| (it.fault(), it.severity()))
            .collect();
        let line = if arguments.json {
            as_json(&outcome).to_string()
        } else {
            anstream::adapter::strip_str(&headline(&outcome)).to_string()
        };
        exporter.update(outcome.reports);
        if last.replace(faults) != last {
            output.print(line)?;
        }
    }
}

impl Arguments {
    async fn check(&self) -> Result<Outcome, Failure> {
        let Operands { files, urls, nomad_configs, server_configs } =
            Operands::sort(&self.operands)?;
        let flags = self.identity.flags.settings(None);
        let mut contents = Vec::new();
        for path in &files {
            contents.push(NamedBytes::new(path, read_input(path)?));
        }
        let described = describe_all(&contents, &flags, self.survey.warn_expiry);
        let mut survey = self.survey.clone();
        survey.connect.extend(urls);
        let nomad_configs = [self.identity.nomad_config.clone(), nomad_configs].concat();
        let mut outcome = Outcome::default();
        if described.is_empty()
            || flags.cert.is_some()
            || !(nomad_configs.is_empty() && server_configs.is_empty())
            || survey.names_servers_or_routes()
        {
            let shell = shell(false).reload_on_sighup();
            outcome = survey.run(&shell, flags, &nomad_configs, &server_configs).await?;
        }
        outcome.reports.splice(..0, described);
        Ok(outcome)
    }
}
