//! Work in the background, which logs where its starter logs.

use tokio::task::JoinHandle;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

pub(crate) fn spawn_logged<F: Future<Output: Send + 'static> + Send + 'static>(
    work: F,
) -> JoinHandle<F::Output> {
    match subscriber() {
        Some(logs) => tokio::spawn(work.with_subscriber(logs)),
        None => tokio::spawn(work),
    }
}

/// Runs file work off the async threads, logging where the caller logs.
pub(crate) async fn blocking<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> R {
    let logs = subscriber();
    let work = move || match logs {
        Some(logs) => tracing::dispatcher::with_default(&logs, work),
        None => work(),
    };
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task too.
        Err(_) => std::future::pending().await,
    }
}

/// Where the caller logs. Holding on to "nowhere" would hide a subscriber that is installed later.
fn subscriber() -> Option<Dispatch> {
    tracing::dispatcher::get_default(|logs| (!logs.is::<NoSubscriber>()).then(|| logs.clone()))
}
