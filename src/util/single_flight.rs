use std::sync::Mutex;

use tokio::sync::watch;

use super::sync::lock;
use super::task::spawn_logged;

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
                let (sender, result) = watch::channel(None);
                let work = start();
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
