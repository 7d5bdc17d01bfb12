//! A deadline for reads, which hang when a mount has died.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::error::finding::{Fault, Finding};
use crate::util::task::blocking;

/// Runs the reads of one set of files.
///
/// A read that hangs cannot be cancelled, and keeps its thread. While one hangs, further reads
/// fail at once but for an occasional try, which finds a mount that has been replaced.
#[derive(Default)]
pub(crate) struct ReadDeadline {
    /// Each running read holds a clone.
    running: Arc<()>,
    /// When the latest read was given up. `None` if it ended.
    given_up: Option<Instant>,
}

impl ReadDeadline {
    /// Runs `read`, which looks at `paths`.
    pub(crate) async fn run<R: Send + 'static>(
        &mut self,
        paths: &[PathBuf],
        read: impl FnOnce() -> R + Send + 'static,
    ) -> Result<R, Finding> {
        if !self.may_try(LIMIT * (1 << self.hanging())) {
            return Err(hung(paths));
        }
        let running = self.running.clone();
        let read = blocking(move || {
            let _running = running;
            read()
        });
        let outcome = timeout(LIMIT, read).await;
        self.given_up = outcome.is_err().then(Instant::now);
        outcome.map_err(|_| hung(paths))
    }

    /// Somebody has asked for a reload, and may have repaired the mount.
    pub(crate) fn try_early(&mut self) {
        if self.may_try(LIMIT) {
            self.given_up = None;
        }
    }

    pub(crate) fn has_passed(&self) -> bool {
        self.given_up.is_some()
    }

    fn may_try(&self, pause: Duration) -> bool {
        let hanging = self.hanging();
        let has_paused = self.given_up.is_none_or(|given_up| given_up.elapsed() >= pause);
        hanging == 0 || (hanging < MAX_HANGING && has_paused)
    }

    fn hanging(&self) -> usize {
        Arc::strong_count(&self.running) - 1
    }
}

fn hung(paths: &[PathBuf]) -> Finding {
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    let cause = format!("reading {} has hung for 10 s", names.join(", "));
    Finding::critical(Fault::Unreadable, cause, "check the file system; its mount may be dead")
}

const LIMIT: Duration = Duration::from_secs(10);
const MAX_HANGING: usize = 16;

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_read_that_hangs_fails_and_is_tried_again_only_now_and_then() {
        let mut deadline = ReadDeadline::default();
        let paths = [PathBuf::from("/mnt/cert.pem")];
        let (release, released) = mpsc::channel::<()>();
        let hanging = deadline.run(&paths, move || released.recv());
        let (outcome, ()) = tokio::join!(hanging, tokio::time::advance(LIMIT));
        assert!(outcome.unwrap_err().cause().contains("/mnt/cert.pem has hung"));

        deadline.try_early();
        assert!(deadline.run(&paths, || ()).await.is_err());
        tokio::time::advance(LIMIT).await;
        assert!(deadline.run(&paths, || ()).await.is_err());
        deadline.try_early();
        assert!(deadline.run(&paths, || ()).await.is_ok());
        drop(release);
    }

    #[tokio::test(start_paused = true)]
    async fn at_most_sixteen_reads_hang_however_often_a_reload_is_asked_for() {
        let mut deadline = ReadDeadline::default();
        let mut releases = Vec::new();
        for _ in 0..20 {
            let (release, released) = mpsc::channel::<()>();
            releases.push(release);
            deadline.try_early();
            let hanging = deadline.run(&[], move || released.recv());
            let (outcome, ()) = tokio::join!(hanging, tokio::time::advance(LIMIT));
            assert!(outcome.is_err());
            tokio::time::advance(LIMIT).await;
        }
        assert_eq!(deadline.hanging(), 16);
    }
}
