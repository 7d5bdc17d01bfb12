//! Logs, input, output, signals and exit codes.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use freshtls::ErrorKind;
use futures_util::StreamExt;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::args::{Cli, LogFormat};

pub(crate) fn start_logging(cli: &Cli) {
    let level =
        cli.log_level.unwrap_or(if cli.command.runs_on() { Level::INFO } else { Level::WARN });
    // Other crates' debug logs can show headers, and so tokens.
    let registry =
        tracing_subscriber::registry().with(Targets::new().with_target("freshtls", level));
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match cli.log_format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}

/// A file, or stdin for `-`.
pub(crate) fn read_input(path: &Path) -> Result<Vec<u8>, Failure> {
    let mut data = Vec::new();
    let file = std::fs::File::open(if path == "-" { Path::new("/dev/stdin") } else { path });
    match file.and_then(|file| file.take(MAX_INPUT_BYTES + 1).read_to_end(&mut data)) {
        Ok(length) if length as u64 > MAX_INPUT_BYTES => {
            Err(Failure::usage(format!("{path:?} is larger than 32 MiB")))
        }
        Ok(_) => Ok(data),
        Err(error) => Err(Failure::usage(format!("cannot read {path:?}: {error}"))),
    }
}

/// Unlike `println!`, this does not panic on a closed pipe.
pub(crate) fn print_line(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout().lock(), "{line}")
}

/// Takes over SIGTERM and SIGINT now, and returns a future that waits for the next of them.
pub(crate) fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    Ok(async move {
        signals.next().await;
    })
}

/// Why a command ends early.
pub(crate) struct Failure {
    message: Option<String>,
    code: u8,
}

impl Failure {
    pub(crate) fn new(message: impl Display) -> Self {
        Self { message: Some(message.to_string()), code: 1 }
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self { code: 2, ..Self::new(message) }
    }

    /// Says where in a file the mistake is.
    pub(crate) fn within(mut self, place: Option<&str>) -> Self {
        if let Some((message, place)) = self.message.as_mut().zip(place) {
            message.insert_str(0, &format!("{place}: "));
        }
        self
    }

    pub(crate) fn report(self) -> ExitCode {
        if let Some(message) = self.message {
            tracing::error!("{message}");
        }
        self.code.into()
    }
}

impl From<freshtls::Error> for Failure {
    fn from(error: freshtls::Error) -> Self {
        let is_setting =
            error.finding().is_some_and(|finding| finding.fault() == freshtls::Fault::Setting);
        if is_setting || error.kind() == ErrorKind::InvalidInput {
            Self::usage(error)
        } else {
            Self::new(error)
        }
    }
}

impl From<freshtls::LoadError> for Failure {
    fn from(error: freshtls::LoadError) -> Self {
        freshtls::Error::from(error).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        // A reader such as `head` has had enough, which needs no message.
        Self {
            message: (error.kind() != io::ErrorKind::BrokenPipe).then(|| error.to_string()),
            code: 1,
        }
    }
}

const MAX_INPUT_BYTES: u64 = 32 << 20;
