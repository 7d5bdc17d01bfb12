//! Input, output, signals and exit codes.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use futures_util::StreamExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook_tokio::Signals;

use crate::error::kind::ErrorKind;
use crate::error::redact::redact_value;

/// A file, or stdin for `-`.
pub(crate) fn read_input(path: &Path) -> Result<Vec<u8>, Failure> {
    let mut data = Vec::new();
    let file = std::fs::File::open(if path == "-" { Path::new("/dev/stdin") } else { path });
    match file.and_then(|file| file.take(MAX_INPUT_BYTES + 1).read_to_end(&mut data)) {
        Ok(length) if length as u64 > MAX_INPUT_BYTES => {
            Err(Failure::usage(format!("{path:?} is larger than 32 MiB")))
        }
        Ok(_) => Ok(data),
        Err(error) => Err(Failure::usage(redact_value(&format!("cannot read {path:?}: {error}")))),
    }
}

/// Unlike `println!`, this does not panic on a closed pipe.
pub(crate) fn print_line(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout().lock(), "{line}")
}

/// The same, for a command that must go on reloading while nobody reads its output.
pub(crate) async fn print_line_aside(line: String) -> io::Result<()> {
    write_aside(line + "\n").await
}

pub(crate) async fn write_aside(bytes: impl AsRef<[u8]> + Send + 'static) -> io::Result<()> {
    let write = move || io::stdout().write_all(bytes.as_ref()).and_then(|()| io::stdout().flush());
    tokio::task::spawn_blocking(write).await?
}

/// Takes over SIGTERM and SIGINT now, and returns a future that waits for the next of them.
pub(crate) fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    Ok(async move {
        signals.next().await;
    })
}

pub(crate) fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Each connection takes a descriptor, and the usual soft limit is 1024.
pub(crate) fn raise_open_files_limit() {
    let hard = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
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

    pub(crate) fn report(self) -> ExitCode {
        match self.message {
            Some(message) if tracing::enabled!(tracing::Level::ERROR) => {
                tracing::error!("{message}")
            }
            // The demo runs without a log.
            Some(message) => drop(writeln!(io::stderr(), "{message}")),
            None => {}
        }
        self.code.into()
    }
}

impl From<crate::error::call::Error> for Failure {
    fn from(error: crate::error::call::Error) -> Self {
        let is_setting = error
            .finding()
            .is_some_and(|finding| finding.fault() == crate::error::finding::Fault::Setting);
        if is_setting || error.kind() == ErrorKind::InvalidInput {
            Self::usage(error)
        } else {
            Self::new(error)
        }
    }
}

impl From<crate::error::finding::LoadError> for Failure {
    fn from(error: crate::error::finding::LoadError) -> Self {
        crate::error::call::Error::from(error).into()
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
