use std::fs::{self, File};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use super::{eventually, soon};

/// A command that keeps running.
pub(crate) struct Running {
    pub(crate) child: Child,
    log: NamedTempFile,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let child = command.stderr(File::create(log.path()).unwrap()).spawn().unwrap();
        Self { child, log }
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    pub(crate) async fn logged(&self, words: &str, times: usize) {
        eventually(&format!("{words:?} is logged"), async || {
            let log = self.log();
            (log.matches(words).count() >= times).then_some(()).ok_or(log)
        })
        .await;
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    /// Sends SIGTERM, and returns the exit code.
    pub(crate) async fn terminate(&mut self) -> Option<i32> {
        self.signal(Signal::TERM);
        soon("its exit", self.child.wait()).await.unwrap().code()
    }
}
