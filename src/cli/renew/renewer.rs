//! Runs the loops of all certificates side by side, and reads the config again on SIGHUP.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;

use super::job::{Job, RenewMode};
use super::monitor::RenewMonitor;
use super::progress::Progress;
use super::session::Sessions;
use super::settings::{RenewFile, RenewSettings};
use super::worker::Worker;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::refresh::deadline::ReadDeadline;
use crate::refresh::requests::{Reloader, Requests};
use crate::util::sync::lock;

/// Keeps certificates issued, written and served.
pub(crate) struct Renewer {
    workers: Vec<Worker>,
    sources: Settings,
    mode: RenewMode,
    sessions: Sessions,
    monitor: RenewMonitor,
    /// From the start on, so that none is lost.
    hangups: (Reloader, Requests),
}

/// What a loop works on. It runs until this is dropped.
type Running = watch::Sender<(Arc<Job>, Arc<Progress>)>;

impl Renewer {
    /// Takes each directory that it can. The loops of the others keep trying.
    ///
    /// # Errors
    /// When a setting is wrong, or when no certificate's files can be used.
    pub(crate) async fn new(
        certificates: &[RenewSettings],
        sources: &Settings,
        mode: RenewMode,
    ) -> Result<Self, Error> {
        let hangups =
            Reloader::with_sighup(true).map_err(|it| LoadError::new("the certificates", it))?;
        let mut sessions = Sessions::new();
        let mut workers = Vec::new();
        for settings in certificates {
            let job = Job::new(settings, sources, mode, &mut sessions)?;
            let progress = Progress::new(job.name.clone());
            workers.push(Worker::new(Arc::new(job), progress));
        }
        // All of them first, since any one's memory may hold a secret that Vault has refused.
        let opened = join_all(workers.iter_mut().map(Worker::open)).await;
        if opened.iter().all(Result::is_err)
            && let Some(Err(error)) = opened.into_iter().next()
        {
            return Err(error);
        }
        let monitor = RenewMonitor::default();
        lock(&monitor.0).certificates = workers.iter().map(|it| it.host.progress.clone()).collect();
        Ok(Self { workers, sources: sources.clone(), mode, sessions, monitor, hangups })
    }

    /// A view for the status and the metrics.
    pub(crate) fn monitor(&self) -> RenewMonitor {
        self.monitor.clone()
    }

    /// Does what is needed now. Returns whether all is in place and verified.
    pub(crate) async fn run_once(&mut self) -> bool {
        !join_all(self.workers.iter_mut().map(Worker::run_once)).await.contains(&false)
    }

    /// What would be done now, as lines of text, and whether no fault was found.
    pub(crate) async fn dry_run(&mut self) -> (Vec<String>, bool) {
        let reports = join_all(self.workers.iter_mut().map(Worker::dry_run)).await;
        let is_fine = reports.iter().all(|(_, is_fine)| *is_fine);
        (reports.into_iter().flat_map(|(lines, _)| lines).collect(), is_fine)
    }

    /// Keeps running. At SIGHUP it reads `config` again, which comes with the `metrics` that it had.
    pub(crate) async fn run(mut self, config: Option<(PathBuf, Option<String>)>) {
        let mut loops = FuturesUnordered::new();
        let mut running = Vec::new();
        for worker in std::mem::take(&mut self.workers) {
            let (jobs, receiver) =
                watch::channel((worker.host.job.clone(), worker.host.progress.clone()));
            running.push(jobs);
            loops.push(worker.run(receiver));
        }
        let mut deadline = ReadDeadline::default();
        loop {
            // The loops go on while a read of the config hangs.
            let hangup = async {
                self.hangups.1.next().await;
                let (path, _) = config.as_ref()?;
                let paths = [path.clone()];
                let path = path.clone();
                let read = deadline.run(&paths, move || RenewFile::read(&path)).await;
                Some(read.map_err(|it| LoadError::new("the config file", it).into()).flatten())
            };
            let work = async {
                while loops.next().await.is_some() {}
                std::future::pending().await
            };
            let file = tokio::select! {
                file = hangup => file,
                never = work => never,
            };
            let metrics = config.as_ref().and_then(|(_, metrics)| metrics.as_deref());
            let jobs = file.and_then(|file| self.jobs_of(file, metrics));
            let jobs =
                jobs.unwrap_or_else(|| running.iter().map(|it| it.borrow().0.clone()).collect());
            for (worker, receiver) in reassign(&mut running, jobs) {
                loops.push(worker.run(receiver));
            }
            lock(&self.monitor.0).certificates =
                running.iter().map(|it| it.borrow().1.clone()).collect();
        }
    }

    /// All of the file's certificates, or none if it has a mistake.
    fn jobs_of(
        &mut self,
        file: Result<RenewFile, Error>,
        metrics: Option<&str>,
    ) -> Option<Vec<Arc<Job>>> {
        let mode = RenewMode { force: false, ..self.mode };
        let jobs = file.and_then(|file| {
            let mut jobs = Vec::new();
            for settings in &file.certificates {
                jobs.push(Arc::new(Job::new(settings, &self.sources, mode, &mut self.sessions)?));
            }
            if file.metrics.as_deref() != metrics {
                tracing::warn!(
                    "a change of `metrics` in the config takes effect at the next start"
                );
            }
            Ok(jobs)
        });
        lock(&self.monitor.0).file_error = jobs.as_ref().err().map(Error::to_string);
        match jobs {
            Ok(jobs) => {
                tracing::info!("read the config again");
                Some(jobs)
            }
            Err(error) => {
                tracing::error!("{error} (the earlier config stays in use)");
                None
            }
        }
    }
}

type NewLoop = (Worker, watch::Receiver<(Arc<Job>, Arc<Progress>)>);

/// Gives each job to the loop that has its files, which ends the other loops. Returns those that are new.
fn reassign(running: &mut Vec<Running>, jobs: Vec<Arc<Job>>) -> Vec<NewLoop> {
    let mut earlier = std::mem::take(running);
    let known: Vec<_> = earlier.iter().map(|it| it.borrow().1.clone()).collect();
    let mut new = Vec::new();
    for job in jobs {
        let progress = known.iter().find(|progress| progress.name == job.name).cloned();
        let progress = progress.unwrap_or_else(|| {
            tracing::info!(identity = job.name, "this certificate is new in the config");
            Progress::new(job.name.clone())
        });
        match earlier.iter().position(|it| it.borrow().0.has_same_files_as(&job)) {
            Some(place) => {
                earlier[place].send_replace((job, progress));
                running.push(earlier.remove(place));
            }
            None => {
                let (jobs, receiver) = watch::channel((job.clone(), progress.clone()));
                new.push((Worker::new(job, progress), receiver));
                running.push(jobs);
            }
        }
    }
    for progress in known {
        if running.iter().all(|it| it.borrow().1.name != progress.name) {
            tracing::info!(identity = progress.name, "this certificate is no longer renewed");
        }
    }
    new
}
