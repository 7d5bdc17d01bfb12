//! Tells a process to reload.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::time::timeout;

use super::pid_file::hang_up;
use super::settings::RenewSettings;
use crate::config::command_line::{CommandLine, kill_all};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::util::task::{blocking, spawn_logged};

pub(super) enum Signal {
    Command { line: CommandLine, limit: Duration },
    PidFile(PathBuf),
}

impl Signal {
    pub(super) fn of(settings: &RenewSettings) -> Option<Self> {
        let limit = settings.exec_timeout.unwrap_or(Duration::from_secs(30));
        let command =
            settings.exec.as_ref().map(|exec| Self::Command { line: exec.clone(), limit });
        command.or(settings.pid_file.clone().map(Self::PidFile))
    }

    /// Returns what was done. An error that says "not processed" has disturbed nobody.
    /// A command's output is logged unless this `is_retry`.
    pub(super) async fn send(&self, is_retry: bool) -> Result<String, Error> {
        match self {
            Self::Command { line, limit } => run(line, *limit, is_retry).await,
            Self::PidFile(path) => {
                let path = path.clone();
                blocking(move || hang_up(&path)).await.map_err(Error::unprocessed)
            }
        }
    }
}

async fn run(line: &CommandLine, limit: Duration, is_retry: bool) -> Result<String, Error> {
    let program = &line.program().to_owned();
    let failed = |why: String| {
        Error::new(
            ErrorKind::Io,
            format!(
                "the command {program:?} {why}. Fix: try it by hand, as this user. It runs with no shell"
            ),
        )
    };
    let output = || if is_retry { Stdio::null() } else { Stdio::piped() };
    let child = line.command().stdout(output()).stderr(output()).spawn();
    let mut child =
        child.map_err(|error| failed(format!("cannot be started: {error}")).unprocessed())?;
    let mut relays = Vec::new();
    relays.extend(child.stdout.take().map(|out| spawn_logged(relay(out, program.clone()))));
    relays.extend(child.stderr.take().map(|out| spawn_logged(relay(out, program.clone()))));
    let ended = timeout(limit, child.wait()).await;
    if ended.is_err() {
        kill_all(&child);
    }
    // A daemon that it has started may keep the pipes open.
    let _ = timeout(LAST_WORDS, join_all(relays)).await;
    match ended {
        Ok(Ok(status)) if status.success() => Ok(format!("ran {program:?}")),
        Ok(Ok(status)) => Err(failed(format!("has ended with {status}"))),
        Ok(Err(error)) => Err(failed(format!("cannot be waited for: {error}"))),
        Err(_) => Err(failed(format!("was killed after {}", humantime::format_duration(limit)))),
    }
}

/// Passes the command's output on to our log, which never blocks, and keeps its pipe empty.
async fn relay(output: impl AsyncRead + Unpin, program: String) {
    let mut output = BufReader::new(output);
    let mut lines = (&mut output).take(MAX_LOGGED_BYTES).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        tracing::info!("{program:?} says: {}", printable(String::from_utf8_lossy(&line)));
    }
    let _ = tokio::io::copy(&mut output, &mut tokio::io::sink()).await;
}

const MAX_LOGGED_BYTES: u64 = 4096;
const LAST_WORDS: Duration = Duration::from_millis(100);
