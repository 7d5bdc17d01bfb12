//! Tells a process to reload.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, Signal as Number, kill_process, test_kill_process};
use tokio::process::Command;
use tokio::time::timeout;

use super::settings::{RenewSettings, Turn};
use crate::check::processes::start_time;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::refresh::read::read_file;
use crate::util::encoding::to_utf8;
use crate::util::task::blocking;

pub(super) enum Signal {
    Command { words: Vec<String>, limit: Duration },
    PidFile(PathBuf),
}

impl Signal {
    pub(super) fn of(settings: &RenewSettings) -> Option<Self> {
        let limit = settings.exec_timeout.unwrap_or(Duration::from_secs(30));
        let command =
            settings.exec.as_ref().map(|exec| Self::Command { words: exec.value.0.clone(), limit });
        command.or(settings.pid_file.clone().map(Self::PidFile))
    }

    /// Returns what was done. An error that says "not processed" has disturbed nobody.
    pub(super) async fn send(&self) -> Result<String, Error> {
        match self {
            Self::Command { words, limit } => run(words, *limit).await,
            Self::PidFile(path) => {
                let path = path.clone();
                blocking(move || hang_up(&path)).await.map_err(Error::unprocessed)
            }
        }
    }
}

async fn run(words: &[String], limit: Duration) -> Result<String, Error> {
    // Its arguments may hold a secret.
    let program = &words[0];
    let failed = |why: String| {
        Error::new(
            ErrorKind::Io,
            format!("the command {program:?} {why}. Fix: try it by hand, as this user"),
        )
    };
    let child =
        Command::new(program).args(&words[1..]).stdin(Stdio::null()).kill_on_drop(true).spawn();
    let mut child =
        child.map_err(|error| failed(format!("cannot be started: {error}")).unprocessed())?;
    match timeout(limit, child.wait()).await {
        Ok(Ok(status)) if status.success() => Ok(format!("ran {program:?}")),
        Ok(Ok(status)) => Err(failed(format!("has ended with {status}"))),
        Ok(Err(error)) => Err(failed(format!("cannot be waited for: {error}"))),
        Err(_) => Err(failed(format!("was killed after {}", humantime::format_duration(limit)))),
    }
}

/// Blocks.
fn hang_up(path: &Path) -> Result<String, Error> {
    let failed = |why: String| {
        Error::new(
            ErrorKind::Io,
            format!(
                "cannot signal the process of {path:?}: {why}. Fix: start it, or correct its pid file"
            ),
        )
    };
    let content = read_file(path).map_err(|finding| failed(finding.cause().into()))?;
    let text = String::from_utf8_lossy(&to_utf8(&content.bytes)).into_owned();
    // Zero and negative numbers stand for whole groups of processes.
    let id = text.trim().parse::<i32>().unwrap_or(0).max(0);
    let pid = Pid::from_raw(id).ok_or_else(|| failed("the file holds no process ID".into()))?;
    test_kill_process(pid).map_err(|error| failed(format!("process {id}: {error}")))?;
    let written = path.metadata().and_then(|file| file.modified()).ok();
    if start_time(id.unsigned_abs())
        .zip(written)
        .is_some_and(|(started, written)| started > written + CLOCK_SLACK)
    {
        return Err(failed(format!("process {id} is younger than the file, so it is another one")));
    }
    kill_process(pid, Number::HUP).map_err(|error| failed(format!("process {id}: {error}")))?;
    Ok(format!("sent SIGHUP to process {id}"))
}

/// Time is cut into slots, which the servers take in turn. A signal goes out only in the first half
/// of one, so the second half is quiet.
pub(super) fn time_until(turn: Turn, slot: Duration, now: SystemTime) -> Duration {
    let (slot, now) = (
        slot.as_millis().max(2),
        now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis(),
    );
    let round = slot * u128::from(turn.count);
    let into_turn = (now % round + round - slot * u128::from(turn.index)) % round;
    Duration::from_millis(if into_turn < slot / 2 { 0 } else { (round - into_turn) as u64 })
}

const CLOCK_SLACK: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_servers_signal_within_half_a_slot() {
        let slot = Duration::from_secs(10);
        for second in 1000..1100 {
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            let mut waits = [0, 1, 2].map(|index| time_until(Turn { index, count: 3 }, slot, now));
            waits.sort();
            assert!(
                waits[1] - waits[0] > slot / 2
                    && waits[2] - waits[1] > slot / 2
                    && waits[2] <= slot * 3,
                "{waits:?}"
            );
        }
    }
}
