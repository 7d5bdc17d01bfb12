//! Sends SIGHUP to the process that a pid file names, unless its ID has been reused.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};

use crate::cli::host::process::start_time;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::refresh::read::read_file;
use crate::util::encoding::to_utf8;

/// Blocks.
pub(super) fn hang_up(path: &Path) -> Result<String, Error> {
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
    // Some programs write more lines. Zero and negative numbers stand for whole groups of processes.
    let id =
        text.trim().lines().next().unwrap_or_default().trim().parse::<i32>().unwrap_or(0).max(0);
    let pid = Pid::from_raw(id).ok_or_else(|| failed("the file holds no process ID".into()))?;
    test_kill_process(pid).map_err(|error| failed(format!("process {id}: {error}")))?;
    // Without its date, a file that was left behind could name any process.
    let written = path.metadata().and_then(|file| file.modified());
    let written = written.map_err(|error| failed(format!("its date cannot be read: {error}")))?;
    if is_another_process(id.unsigned_abs(), written) {
        return Err(failed(format!("process {id} is younger than the file, so it is another one")));
    }
    kill_process(pid, Signal::HUP).map_err(|error| failed(format!("process {id}: {error}")))?;
    Ok(format!("sent SIGHUP to process {id}"))
}

/// Where the system does not tell when a process has started, it is taken to be the right one.
fn is_another_process(id: u32, written: SystemTime) -> bool {
    let Some(started) = start_time(id) else { return false };
    let gap = started.duration_since(written).unwrap_or_default();
    is_too_young(gap, clock_steps(), catches_sighup(id))
}

/// A start is counted from the boot, so each step of the clock makes it seem later, and leaves the
/// file's date alone. That excuses only a process which is ready for SIGHUP.
fn is_too_young(gap: Duration, clock_steps: Duration, catches_sighup: bool) -> bool {
    gap > if catches_sighup { clock_steps + SLACK_WITH_HANDLER } else { SLACK }
}

/// How far the clock has been set forward in all. `/proc` is dated when the first process starts.
fn clock_steps() -> Duration {
    let mounted = fs::metadata("/proc").and_then(|found| found.modified());
    match (start_time(1), mounted) {
        (Some(started), Ok(mounted)) => started.duration_since(mounted).unwrap_or_default(),
        (None, _) | (_, Err(_)) => Duration::ZERO,
    }
}

fn catches_sighup(id: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
    mask.is_some_and(|mask| u128::from_str_radix(mask.trim(), 16).is_ok_and(|mask| mask & 1 == 1))
}

const SLACK: Duration = Duration::from_secs(5);
/// For steps that `/proc` does not show, as where it was mounted anew for a service.
const SLACK_WITH_HANDLER: Duration = Duration::from_secs(60);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_of_the_clock_excuses_a_server_and_no_other_process() {
        for (gap, steps, catches_sighup, expected) in [
            (5, 0, false, false),
            (8, 8, false, true),
            (8, 8, true, false),
            (3660, 3600, true, false),
            (3661, 3600, true, true),
        ] {
            let [gap, steps] = [gap, steps].map(Duration::from_secs);
            assert_eq!(is_too_young(gap, steps, catches_sighup), expected, "{gap:?} {steps:?}");
        }
    }
}
