//! Work in the background, which logs where its starter logs.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

use super::sync::lock;

pub(crate) fn spawn_logged<F: Future<Output: Send + 'static> + Send + 'static>(
    work: F,
) -> JoinHandle<F::Output> {
    match subscriber() {
        Some(logs) => tokio::spawn(work.with_subscriber(logs)),
        None => tokio::spawn(work),
    }
}

/// Runs work that blocks off the async threads, logging where the caller logs.
///
/// The runtime's blocking threads are shared with the whole program, and may all hang. So work
/// that none of them takes up soon gets a thread of its own.
pub(crate) async fn blocking<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> R {
    let (logs, (sender, mut result)) = (subscriber(), oneshot::channel());
    let job = Arc::new(Mutex::new(Some(move || {
        let _logs = logs.as_ref().map(tracing::dispatcher::set_default);
        let _ = sender.send(catch_unwind(AssertUnwindSafe(work)));
    })));
    let runner = || {
        let job = job.clone();
        move || {
            let taken = lock(&job).take();
            taken.map(|job| job())
        }
    };
    tokio::task::spawn_blocking(runner());
    let outcome = match timeout(QUEUE_PATIENCE, &mut result).await {
        Ok(outcome) => outcome,
        Err(_) => {
            if lock(&job).is_some() {
                // If there is no thread to be had, the job is still in the runtime's queue.
                let _ = std::thread::Builder::new().name("freshtls".into()).spawn(runner());
            }
            result.await
        }
    };
    match outcome {
        Ok(Ok(value)) => value,
        Ok(Err(panic)) => resume_unwind(panic),
        // The job answers before it is dropped, and `job` keeps it until then.
        Err(_) => std::future::pending().await,
    }
}

/// Work that several callers wait for. It runs in a task, so that none of them can hold it up.
#[derive(Debug)]
pub(crate) struct SingleFlight<T>(Mutex<Option<watch::Receiver<Option<T>>>>);

impl<T: Clone + Send + Sync + 'static> SingleFlight<T> {
    /// Waits for the work that is running, or else for what `start` returns. `None` if the
    /// runtime that ran it has stopped. Cancel safe.
    pub(crate) async fn join<F>(&self, start: impl FnOnce() -> F) -> Option<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut result = {
            let mut latest = lock(&self.0);
            // The channel closes when the work has ended.
            let running = latest.take().filter(|result| result.has_changed().is_ok());
            let result = running.unwrap_or_else(|| {
                let ((sender, result), work) = (watch::channel(None), start());
                spawn_logged(async move { drop(sender.send(Some(work.await))) });
                result
            });
            latest.insert(result).clone()
        };
        result.wait_for(Option::is_some).await.ok()?.clone()
    }
}

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

/// Where the caller logs. Holding on to "nowhere" would hide a subscriber that is installed later.
fn subscriber() -> Option<Dispatch> {
    tracing::dispatcher::get_default(|logs| (!logs.is::<NoSubscriber>()).then(|| logs.clone()))
}

const QUEUE_PATIENCE: Duration = Duration::from_millis(20);
