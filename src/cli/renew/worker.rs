//! Runs the loop of one certificate until its work is done, or its table is gone.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::sleep;

use super::host::ThisHost;
use super::job::Job;
use super::plan::driver::{Change, Driver, Host, Next, TICK};
use super::progress::Progress;
use crate::error::call::Error;
use crate::util::time::Timestamp;

pub(super) struct Worker {
    pub(super) host: ThisHost,
    pub(super) driver: Driver,
}

impl Worker {
    pub(super) fn new(job: Arc<Job>, progress: Arc<Progress>) -> Self {
        Self { driver: Driver::new(job.mode.force), host: ThisHost::new(job, progress) }
    }

    /// Takes the directory, and reads it and the memory.
    pub(super) async fn open(&mut self) -> Result<(), Error> {
        let stored = self.host.read().await.map(|reading| reading.stored);
        self.host.leave();
        self.driver.memory.stored = stored?.unwrap_or_default();
        Ok(())
    }

    /// Does what can be done now. Returns whether the files are valid and confirmed.
    pub(super) async fn run_once(&mut self) -> bool {
        loop {
            match self.step().await {
                Next::Step => {}
                Next::Sleep(pause) => sleep(pause.min(TICK)).await,
                Next::Rest(_) => break,
            }
        }
        let view = self.host.progress.view();
        let Some(why) = view.unfinished(Timestamp::now()) else { return true };
        let name = &self.host.job.name;
        if view.faults.iter().all(|fault| fault.text != why) {
            tracing::error!(identity = name, "{why}");
        }
        if self.driver.memory.stored.replace.is_some() {
            tracing::warn!(identity = name, "the running `renew` goes on trying to replace it");
        }
        false
    }

    /// Runs until the sender of `jobs` is gone. Each message on it is a SIGHUP.
    pub(super) async fn run(mut self, mut jobs: watch::Receiver<(Arc<Job>, Arc<Progress>)>) {
        loop {
            let pause = match self.step().await {
                Next::Step => continue,
                Next::Sleep(pause) => {
                    sleep(pause).await;
                    continue;
                }
                Next::Rest(pause) => pause.min(TICK),
            };
            tokio::select! {
                biased;
                order = jobs.changed() => match order {
                    Ok(()) => {
                        let (job, progress) = jobs.borrow_and_update().clone();
                        self.hang_up(job, progress).await;
                    }
                    Err(_) => return,
                },
                () = self.host.changed() => {}
                () = sleep(pause) => {}
            }
        }
    }

    async fn step(&mut self) -> Next {
        let next = self.driver.step(&mut self.host).await;
        self.host.leave();
        next.unwrap_or_else(|error| {
            self.host.progress.publish_unreadable(&error);
            Next::Rest(TICK)
        })
    }

    async fn hang_up(&mut self, job: Arc<Job>, progress: Arc<Progress>) {
        let change = Change {
            of_request: !job.asks_same_as(&self.host.job),
            of_listeners: job.spec.listeners != self.host.job.spec.listeners,
        };
        self.host.reconfigure(job, progress).await;
        self.driver.hang_up(&mut self.host, change);
    }
}
