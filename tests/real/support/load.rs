//! Calls that run in the background while a test disturbs the servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use freshtls::Error;
use tokio::task::JoinSet;

use super::{soon, until};

pub(crate) struct Load {
    name: &'static str,
    calls: Arc<AtomicUsize>,
    stop: Arc<AtomicBool>,
    workers: JoinSet<Result<(), Error>>,
}

impl Load {
    /// Four workers repeat `call`, each until its first failure.
    pub(crate) fn start<C, F, T>(
        name: &'static str,
        client: &C,
        call: impl Fn(C) -> F + Copy + Send + 'static,
    ) -> Self
    where
        C: Clone + Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
        T: 'static,
    {
        let mut load =
            Self { name, calls: Arc::default(), stop: Arc::default(), workers: JoinSet::new() };
        for _ in 0..4 {
            let (client, calls, stop) = (client.clone(), load.calls.clone(), load.stop.clone());
            load.workers.spawn(async move {
                while !stop.load(Relaxed) {
                    call(client.clone()).await?;
                    calls.fetch_add(1, Relaxed);
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Ok(())
            });
        }
        load
    }

    /// Waits for many more calls than can be in flight now. Panics if any call has failed.
    pub(crate) async fn keeps_going(&mut self) {
        let goal = self.calls.load(Relaxed) + 40;
        until(&format!("more calls to {} succeed", self.name), async || {
            if let Some(ended) = self.workers.try_join_next() {
                panic!("a call to {} failed: {}", self.name, ended.unwrap().unwrap_err());
            }
            self.calls.load(Relaxed) >= goal
        })
        .await;
    }

    /// Asserts that calls still succeed, and that none has failed.
    pub(crate) async fn finish(mut self) {
        self.keeps_going().await;
        self.stop.store(true, Relaxed);
        for outcome in soon("the last calls", self.workers.join_all()).await {
            outcome.unwrap_or_else(|error| panic!("a call to {} failed: {error}", self.name));
        }
        println!("{}: {} calls, none failed", self.name, self.calls.load(Relaxed));
    }
}
