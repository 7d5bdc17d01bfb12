//! The loop of one certificate: observe, plan, act.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::sleep;

use super::actions::Actor;
use super::evidence::{Evidence, Facts};
use super::explain::Explainer;
use super::job::Job;
use super::plan::action::{Action, Outcome, Task};
use super::plan::memory::Memory;
use super::plan::planner::{Plan, State, plan};
use super::plan::time::Time;
use super::progress::{Fault, Progress, Step, View};
use super::report::report;
use super::storage::{MemoryFile, Storage};
use crate::error::call::Error;
use crate::refresh::deadline::ReadDeadline;
use crate::util::task::blocking;
use crate::util::time::Timestamp;

pub(super) struct Worker {
    pub(super) job: Arc<Job>,
    pub(super) progress: Arc<Progress>,
    /// `None` until it could be opened.
    storage: Option<Storage>,
    /// `None` until the files have been read.
    pub(super) evidence: Option<Evidence>,
    /// Worked out from the evidence, and kept until that changes.
    pub(super) facts: Option<Facts>,
    memory: Memory,
    /// The latest failure of each task.
    errors: Vec<(Task, Error)>,
    deadline: ReadDeadline,
    is_force_pending: bool,
    is_vault_local: bool,
    announced_turn: Option<Timestamp>,
}

/// What follows a step.
enum Next {
    Step,
    /// A delivery is under way, and nothing may come between.
    Sleep(Duration),
    /// New settings may be taken now.
    Rest(Duration),
}

impl Worker {
    pub(super) fn new(job: Arc<Job>, progress: Arc<Progress>) -> Self {
        Self {
            is_force_pending: job.mode.force,
            job,
            progress,
            storage: None,
            evidence: None,
            facts: None,
            memory: Memory::default(),
            errors: Vec::new(),
            deadline: ReadDeadline::default(),
            is_vault_local: false,
            announced_turn: None,
        }
    }

    /// Takes the directory, and reads it and the memory.
    pub(super) async fn open(&mut self) -> Result<(), Error> {
        let outcome = self.observe().await;
        self.leave();
        outcome
    }

    /// Does what can be done now. Returns whether the files are valid and confirmed.
    pub(super) async fn run_once(&mut self) -> bool {
        loop {
            match self.step().await {
                Next::Step => {}
                Next::Sleep(pause) => sleep(pause).await,
                Next::Rest(_) => break,
            }
        }
        let view = self.progress.view();
        let Some(why) = view.health_fault(Timestamp::now()) else { return true };
        if view.faults.iter().all(|fault| fault.text != why) {
            tracing::error!(identity = self.job.name, "{why}");
        }
        if self.memory.stored.replace.is_some() {
            tracing::warn!(
                identity = self.job.name,
                "the running `renew` goes on trying to replace it"
            );
        }
        false
    }

    /// Runs until the sender of `jobs` is gone. Each message on it is a SIGHUP.
    pub(super) async fn run(mut self, mut jobs: watch::Receiver<(Arc<Job>, Arc<Progress>)>) {
        loop {
            let pause = match self.step().await {
                Next::Step => continue,
                Next::Sleep(pause) => {
                    sleep(pause.min(TICK)).await;
                    continue;
                }
                Next::Rest(pause) => pause.min(TICK),
            };
            let new_files = async {
                match &mut self.storage {
                    Some(storage) => storage.changed().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                order = jobs.changed() => match order {
                    Ok(()) => {
                        let (job, progress) = jobs.borrow_and_update().clone();
                        self.progress = progress;
                        self.reconfigure(job).await;
                    }
                    Err(_) => return,
                },
                () = new_files => {}
                () = sleep(pause) => {}
            }
        }
    }

    /// Reads the files, if they have changed, and plans.
    pub(super) async fn plan(&mut self) -> Result<Plan, Error> {
        self.observe().await?;
        let evidence =
            self.evidence.as_ref().ok_or_else(|| Error::invalid("no files were read"))?;
        let facts = self.facts.get_or_insert_with(|| evidence.facts(&self.job));
        if self.is_force_pending {
            self.is_force_pending = false;
            self.memory.force(facts.seen.current.leaf.as_ref());
            if self.storage.as_ref().is_some_and(Storage::is_guest) {
                // If this run cannot log in, as with a secret ID that is used up, the owner can.
                self.memory.stored.replace = self.memory.run.forced;
            }
        }
        let plan = plan(&self.job.spec, &facts.seen, &self.memory, now());
        self.memory = plan.memory.clone();
        Ok(plan)
    }

    pub(super) async fn act(&mut self, action: &Action) {
        let (Some(storage), Some(evidence), Some(facts)) =
            (&mut self.storage, &mut self.evidence, &self.facts)
        else {
            return;
        };
        let is_retry = action.task().is_some_and(|task| self.memory.failure(task).is_some());
        let job = &*self.job;
        let progress = &*self.progress;
        let deadline = &mut self.deadline;
        let result =
            Actor { job, storage, evidence, facts, progress, deadline, is_retry }.act(action).await;
        let outcome = match &result {
            Ok(()) => Outcome::Done,
            Err(error) if error.may_have_been_processed() => Outcome::Failed,
            Err(_) => Outcome::NotDone,
        };
        self.memory.record(action, outcome, now());
        if let (Err(error), Some(task)) = (result, action.task()) {
            progress.record_failure(Step::of(task));
            self.errors.retain(|(failed, _)| *failed != task);
            self.errors.push((task, error));
        }
        if matches!(action, Action::Poll(_))
            && evidence.poll.as_ref().is_some_and(|poll| !poll.errors.is_empty())
        {
            progress.record_failure(Step::Compare);
        }
        if !matches!(action, Action::Wait { .. }) {
            self.facts = None;
        }
    }

    pub(super) fn explainer(&self) -> Option<Explainer<'_>> {
        let evidence = self.evidence.as_ref()?;
        let facts = self.facts.as_ref()?;
        Some(Explainer { job: &self.job, evidence, facts, errors: &self.errors })
    }

    pub(super) fn view(&self, plan: &Plan) -> View {
        match self.explainer() {
            Some(explainer) => report(&explainer, plan, self.is_vault_local),
            None => View { state: plan.state, ..View::empty() },
        }
    }

    async fn step(&mut self) -> Next {
        let next = self.plan_and_act().await;
        self.leave();
        next.unwrap_or_else(|error| {
            self.progress.record_failure(Step::Write);
            let faults = vec![Fault::of_error(Step::Write, &error)];
            let view = View {
                at: Timestamp::now(),
                state: State::Unusable,
                faults,
                ..self.progress.view()
            };
            self.progress.publish(view, false);
            Next::Rest(TICK)
        })
    }

    async fn plan_and_act(&mut self) -> Result<Next, Error> {
        let plan = self.plan().await?;
        let mut view = self.view(&plan);
        // A memory that cannot be written stops nothing.
        if let Err(error) = self.remember().await {
            view.faults.push(Fault::of_error(Step::Remember, &error));
        }
        self.progress.publish(view, !plan.new_work.is_empty());
        self.act(&plan.action).await;
        if matches!(plan.action, Action::Issue { .. } | Action::Poll(_)) {
            // Before another process gets the directory, and sends a refused secret again. The
            // next step reports a failure.
            let _ = self.remember().await;
        }
        Ok(match plan.action {
            // Only the wait for a turn is this long, and new settings may end it.
            Action::Wait { until, is_busy: true } if until - now() > TICK => {
                let turn = Timestamp::from(until);
                if self.job.spec.turn.is_some() && self.announced_turn != Some(turn) {
                    tracing::info!(identity = self.job.name, "the signal waits until {turn}");
                    self.announced_turn = Some(turn);
                }
                if self.job.mode.once { Next::Sleep(TICK) } else { Next::Rest(TICK) }
            }
            Action::Wait { until, is_busy: true } => Next::Sleep(until - now()),
            Action::Wait { until, is_busy: false } => Next::Rest(until - now()),
            _ if plan.new_work.is_empty() && !self.job.mode.once => Next::Rest(Duration::ZERO),
            _ => Next::Step,
        })
    }

    async fn observe(&mut self) -> Result<(), Error> {
        let storage = match &mut self.storage {
            Some(storage) => storage,
            None => {
                let storage = Storage::open(&self.job).await?;
                self.examine_vault().await;
                self.storage.insert(storage)
            }
        };
        let news = storage.enter(&self.job).await?;
        if let Some(memory) = news.memory {
            self.memory.stored = memory.planner;
            self.job.sources.refused_logins.restore(&memory.refused_logins);
            if let Some(issuing) = &self.job.issuing {
                issuing.session.restore(memory.limited_token);
            }
        }
        if let Some(sets) = news.sets {
            self.facts = None;
            match &mut self.evidence {
                Some(evidence) => evidence.sets = sets,
                None => self.evidence = Some(Evidence::new(sets)),
            }
        }
        Ok(())
    }

    async fn examine_vault(&mut self) {
        let Some(issuing) = &self.job.issuing else { return };
        let session = issuing.session.clone();
        let out = issuing.out.clone();
        let examine = move || (session.is_vault_local(), session.presents_certificate_of(&out));
        let (is_local, is_own_client) = blocking(examine).await;
        self.is_vault_local = is_local;
        if is_own_client {
            tracing::warn!(
                identity = self.job.name,
                "Vault is called with the certificate that is being renewed, so if that expires, this \
                 host cannot renew it. Fix: use a listener of Vault's that asks for no client certificate"
            );
        }
    }

    async fn remember(&mut self) -> Result<(), Error> {
        let (Some(storage), Some(issuing)) = (&mut self.storage, &self.job.issuing) else {
            return Ok(());
        };
        let memory = MemoryFile {
            planner: self.memory.stored.clone(),
            refused_logins: self.job.sources.refused_logins.list(),
            limited_token: issuing.session.view().limited_token,
        };
        storage.remember(memory).await
    }

    async fn reconfigure(&mut self, job: Arc<Job>) {
        if let Some(evidence) = &mut self.evidence {
            if !job.asks_same_as(&self.job) {
                evidence.candidates = [None, None];
                evidence.poll = None;
                evidence.survey = None;
            }
            if job.spec.listeners != self.job.spec.listeners {
                evidence.look = None;
            }
        }
        if let Some(Storage::Own(files)) = &mut self.storage
            && job.settings.access() != self.job.settings.access()
            && let Err(error) = files.reconfigure(&job).await
        {
            tracing::error!(identity = job.name, "{error}");
        }
        self.job = job;
        self.facts = None;
        self.memory.wake(now());
    }

    fn leave(&self) {
        if let Some(storage) = &self.storage {
            storage.leave();
        }
    }
}

fn now() -> Time {
    SystemTime::now().into()
}

/// The files are read this often, and no wait is longer, so a clock that jumps is noticed too.
const TICK: Duration = Duration::from_secs(1);
