//! Work in the background, which logs where its starter logs.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::Duration;

use tokio::sync::oneshot;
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

/// Runs `work` on a thread with a runtime of its own, and ends both with it.
pub(crate) fn run_on_thread(
    work: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    let logs = subscriber();
    let (sender, built) = mpsc::channel();
    std::thread::Builder::new().name("freshtls".into()).spawn(move || {
        let _logs = logs.as_ref().map(tracing::dispatcher::set_default);
        // Built here, since a caller inside a runtime may not drop another.
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = sender.send(Ok(()));
                runtime.block_on(work);
                // A read that hangs must not keep the thread.
                runtime.shutdown_background();
            }
            Err(error) => drop(sender.send(Err(error))),
        }
    })?;
    built.recv().map_err(std::io::Error::other)?
}

/// Runs work that blocks off the async threads, logging where the caller logs.
///
/// The runtime's blocking threads are shared with the whole program, and may all hang. So work
/// that none of them takes up soon gets a thread of its own.
pub(crate) async fn blocking<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> R {
    let logs = subscriber();
    let (sender, mut result) = oneshot::channel();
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

/// Runs work that needs much memory and no I/O, and blocks until it has ended.
///
/// All such work shares one thread, because glibc keeps a heap for each thread at the largest size
/// that it has had.
pub(crate) fn on_heavy_thread<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> R {
    type Job = Box<dyn FnOnce() + Send>;
    static JOBS: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
        let (jobs, queue) = mpsc::channel::<Job>();
        let thread = std::thread::Builder::new().name("freshtls-parser".into());
        let _ = thread.spawn(move || queue.into_iter().for_each(|job| job()));
        jobs
    });
    let (sender, result) = mpsc::channel();
    let job = move || drop(sender.send(catch_unwind(AssertUnwindSafe(work))));
    // There was no thread to be had.
    if let Err(mpsc::SendError(job)) = JOBS.send(Box::new(job)) {
        job();
    }
    match result.recv() {
        Ok(Ok(value)) => value,
        Ok(Err(panic)) => resume_unwind(panic),
        Err(lost) => resume_unwind(Box::new(lost)),
    }
}

/// Where the caller logs. Holding on to "nowhere" would hide a subscriber that is installed later.
fn subscriber() -> Option<Dispatch> {
    tracing::dispatcher::get_default(|logs| (!logs.is::<NoSubscriber>()).then(|| logs.clone()))
}

const QUEUE_PATIENCE: Duration = Duration::from_millis(20);
