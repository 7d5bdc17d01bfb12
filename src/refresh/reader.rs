//! Reads one input of a follower, so that a dead mount under it holds up no other.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::deadline::ReadDeadline;
use super::watcher::DirectoryWatch;
use crate::error::finding::Finding;
use crate::util::task::spawn_logged;

/// `None` while the read is still under way.
pub(crate) type Reading<C> = Option<Arc<Result<C, Finding>>>;

pub(super) struct Reader<C> {
    paths: Arc<[PathBuf]>,
    watch: Option<Arc<Mutex<DirectoryWatch>>>,
    state: State<C>,
    /// It stands until a read works.
    fault: Reading<C>,
}

enum State<C> {
    Idle(ReadDeadline),
    Reading(Instant, JoinHandle<(ReadDeadline, Result<C, Finding>)>),
}

impl<C: Send + 'static> Reader<C> {
    pub(super) fn new(paths: Vec<PathBuf>, watch: Option<DirectoryWatch>) -> Self {
        Self {
            paths: paths.into(),
            watch: watch.map(|watch| Arc::new(Mutex::new(watch))),
            state: State::Idle(ReadDeadline::default()),
            fault: None,
        }
    }

    /// Does nothing while an earlier read is under way.
    pub(super) fn begin(&mut self, read: impl FnOnce() -> Result<C, Finding> + Send + 'static) {
        let State::Idle(deadline) = &mut self.state else { return };
        let mut deadline = std::mem::take(deadline);
        let paths = self.paths.clone();
        let watched = self.paths.clone();
        let watch = self.watch.clone();
        let watch_and_read = move || {
            // Armed first, so that no write falls between the read and the watch. A read that
            // hangs may hold the lock, and then the poll must do.
            if let Some(mut watch) = watch.as_ref().and_then(|watch| watch.try_lock().ok()) {
                watch.arm(&watched);
            }
            read()
        };
        let task = spawn_logged(async move {
            let outcome = deadline.run(&paths, watch_and_read).await.flatten();
            (deadline, outcome)
        });
        self.state = State::Reading(Instant::now(), task);
    }

    /// Waits until the read ends, or is older than `patience`.
    pub(super) async fn finish(&mut self, patience: Duration) -> Reading<C> {
        let State::Reading(began, task) = &mut self.state else { return None };
        let (deadline, outcome) = match timeout_at(*began + patience, task).await {
            Ok(Ok(ended)) => ended,
            Ok(Err(failure)) if failure.is_panic() => {
                std::panic::resume_unwind(failure.into_panic())
            }
            // The runtime is shutting down.
            Ok(Err(_cancelled)) => std::future::pending().await,
            Err(_still_reading) => return self.fault.clone(),
        };
        self.state = State::Idle(deadline);
        let outcome = Arc::new(outcome);
        self.fault = outcome.is_err().then(|| outcome.clone());
        Some(outcome)
    }

    /// Somebody has asked for a reload, and may have repaired the mount.
    pub(super) fn try_early(&mut self) {
        if let State::Idle(deadline) = &mut self.state {
            deadline.try_early();
        }
    }

    pub(super) fn is_reading(&self) -> bool {
        matches!(self.state, State::Reading(..))
    }

    pub(super) fn has_hung(&self) -> bool {
        matches!(&self.state, State::Idle(deadline) if deadline.has_passed())
    }
}
