//! `freshtls check`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use tokio::time::MissedTickBehavior;

use super::exporter::Exporter;
use super::flags::Survey;
use super::output::{Verdict, as_json, as_text, headline};
use crate::check::report::Report;
use crate::cli::args::{Identity, serve_metrics};
use crate::cli::output::RepeatedOutput;
use crate::cli::process::{Failure, print_line, read_input, stop_signal};
use crate::config::values::positive_duration;

/// For usage and other errors, as Nagios has it.
pub(crate) const UNKNOWN: u8 = 3;

#[derive(Args)]
#[command(after_help = "Exit status: 0 fine, 1 warning, 2 critical, 3 usage or unknown.")]
pub(crate) struct Arguments {
    /// Describe the certificates in this file, or on stdin for -. No key is needed
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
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
    survey: Survey,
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
    let reports = arguments.check().await?;
    if arguments.json {
        print_line(as_json(&reports))?;
    } else {
        // This leaves the colours out unless it is a terminal that wants them.
        writeln!(anstream::stdout(), "{}", as_text(&reports))?;
    }
    Ok(Verdict::of(&reports).exit_code())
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
        let reports = match arguments.check().await {
            Ok(reports) => reports,
            Err(failure) if last.is_none() => return Err(failure),
            // A config that is being rewritten must not end the exporter. The time of its last run shows it.
            Err(failure) => {
                failure.report();
                continue;
            }
        };
        let faults: Vec<_> = reports
            .iter()
            .flat_map(|(_, report)| &report.findings)
            .map(|it| (it.fault(), it.severity()))
            .collect();
        let line = if arguments.json {
            as_json(&reports).to_string()
        } else {
            anstream::adapter::strip_str(&headline(&reports)).to_string()
        };
        exporter.update(reports);
        if last.replace(faults) != last {
            output.print(line)?;
        }
    }
}

impl Arguments {
    async fn check(&self) -> Result<Vec<(String, Report)>, Failure> {
        let Identity { flags, nomad_config } = &self.identity;
        let flags = &flags.settings(None);
        let mut reports = Vec::new();
        for path in &self.files {
            reports.push(self.survey.describe(path, read_input(path)?, flags));
        }
        if reports.is_empty()
            || flags.cert.is_some()
            || !nomad_config.is_empty()
            || self.survey.names_servers_or_routes()
        {
            reports.extend(self.survey.run(&self.identity.settings()?, flags, nomad_config).await?);
        }
        Ok(reports)
    }
}
