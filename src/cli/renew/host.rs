//! The real files, servers and clock of one certificate, as its loop sees them.

use std::sync::Arc;
use std::time::SystemTime;

use super::actions::Actor;
use super::evidence::{Evidence, Facts};
use super::explain::Explainer;
use super::job::Job;
use super::plan::action::{Action, Task};
use super::plan::driver::{Host, Outdated, Reading, TICK};
use super::plan::memory::Stored;
use super::plan::planner::{Plan, State};
use super::plan::time::Time;
use super::progress::{Fault, Progress, Step, View};
use super::report::report;
use super::storage::{MemoryFile, Storage};
use crate::error::call::Error;
use crate::refresh::deadline::ReadDeadline;
use crate::util::task::blocking;
use crate::util::time::Timestamp;

pub(super) struct ThisHost {
    pub(super) job: Arc<Job>,
    pub(super) progress: Arc<Progress>,
    /// `None` until it could be opened.
    storage: Option<Storage>,
    /// `None` until the files have been read.
    pub(super) evidence: Option<Evidence>,
    /// Worked out from the evidence, and kept until that changes.
    facts: Option<Facts>,
    /// The latest failure of each task.
    errors: Vec<(Task, Error)>,
    store_error: Option<Error>,
    deadline: ReadDeadline,
    is_vault_local: bool,
    announced_turn: Option<Timestamp>,
}

impl Host for ThisHost {
    async fn read(&mut self) -> Result<Reading<'_>, Error> {
        let storage = match &mut self.storage {
            Some(storage) => storage,
            None => {
                let storage = Storage::open(&self.job).await?;
                self.examine_vault().await;
                self.storage.insert(storage)
            }
        };
        let news = storage.enter(&self.job).await?;
        let is_guest = storage.is_guest();
        if let (Some(memory), Some(issuing)) = (&news.memory, &self.job.issuing) {
            self.job.sources.refused_logins.restore(&memory.refused_logins);
            issuing.session.restore(memory.limited_token);
        }
        if let Some(sets) = news.sets {
            self.facts = None;
            match &mut self.evidence {
                Some(evidence) => evidence.sets = sets,
                None => self.evidence = Some(Evidence::new(sets)),
            }
        }
        let now = self.now();
        let evidence =
            self.evidence.as_ref().ok_or_else(|| Error::invalid("no files were read"))?;
        let facts = self.facts.get_or_insert_with(|| evidence.facts(&self.job));
        let stored = news.memory.map(|memory| memory.planner);
        Ok(Reading { spec: &self.job.spec, seen: &facts.seen, stored, is_guest, now })
    }

    async fn store(&mut self, stored: &Stored) {
        let (Some(storage), Some(issuing)) = (&mut self.storage, &self.job.issuing) else { return };
        let memory = MemoryFile {
            planner: stored.clone(),
            refused_logins: self.job.sources.refused_logins.list(),
            limited_token: issuing.session.view().limited_token,
        };
        self.store_error = storage.remember(memory).await.err();
    }

    fn show(&mut self, plan: &Plan) {
        let mut view = self.view(plan);
        view.faults.extend(self.store_error.iter().map(|it| Fault::of_error(Step::Remember, it)));
        self.progress.publish(view, !plan.new_work.is_empty());
        if let Action::Wait { until, is_busy: true } = plan.action
            && self.job.spec.turn.is_some()
            && matches!(plan.state, State::Unconfirmed | State::Renewing)
            && until - self.now() > TICK
        {
            let turn = Timestamp::from(until);
            if self.announced_turn.replace(turn) != Some(turn) {
                tracing::info!(identity = self.job.name, "the signal waits until {turn}");
            }
        }
    }

    async fn act(&mut self, action: &Action, is_retry: bool) -> Result<(), Error> {
        let (Some(storage), Some(evidence), Some(facts)) =
            (&mut self.storage, &mut self.evidence, &self.facts)
        else {
            return Err(Error::invalid("no files were read"));
        };
        let job = &*self.job;
        let progress = &*self.progress;
        let deadline = &mut self.deadline;
        let result =
            Actor { job, storage, evidence, facts, progress, deadline, is_retry }.act(action).await;
        if let (Err(error), Some(task)) = (&result, action.task()) {
            progress.record_failure(Step::of(task));
            self.errors.retain(|(failed, _)| *failed != task);
            self.errors.push((task, error.clone()));
        }
        if matches!(action, Action::Poll(_) | Action::Glance { .. })
            && evidence.poll.as_ref().is_some_and(|poll| !poll.errors.is_empty())
        {
            progress.record_failure(Step::Compare);
        }
        if !matches!(action, Action::Wait { .. }) {
            self.facts = None;
        }
        result
    }

    fn discard(&mut self, outdated: Outdated) {
        let Some(evidence) = &mut self.evidence else { return };
        match outdated {
            Outdated::Candidate(slot) => evidence.candidates[slot as usize] = None,
            Outdated::Poll => evidence.poll = None,
            Outdated::Survey => evidence.survey = None,
            Outdated::Look => evidence.look = None,
        }
        self.facts = None;
    }

    fn now(&self) -> Time {
        SystemTime::now().into()
    }
}

impl ThisHost {
    pub(super) fn new(job: Arc<Job>, progress: Arc<Progress>) -> Self {
        Self {
            job,
            progress,
            storage: None,
            evidence: None,
            facts: None,
            errors: Vec::new(),
            store_error: None,
            deadline: ReadDeadline::default(),
            is_vault_local: false,
            announced_turn: None,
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

    pub(super) async fn reconfigure(&mut self, job: Arc<Job>, progress: Arc<Progress>) {
        if let Some(Storage::Own(files)) = &mut self.storage
            && job.settings.access() != self.job.settings.access()
            && let Err(error) = files.reconfigure(&job).await
        {
            tracing::error!(identity = job.name, "{error}");
        }
        self.job = job;
        self.progress = progress;
        self.facts = None;
    }

    /// Waits for a sign of new files. Cancel safe.
    pub(super) async fn changed(&mut self) {
        match &mut self.storage {
            Some(storage) => storage.changed().await,
            None => std::future::pending().await,
        }
    }

    /// Lets another run write, until the next [`read`](Host::read).
    pub(super) fn leave(&self) {
        if let Some(storage) = &self.storage {
            storage.leave();
        }
    }

    async fn examine_vault(&mut self) {
        let Some(issuing) = &self.job.issuing else { return };
        let session = issuing.session.clone();
        let own = issuing.names.cert_in(&issuing.out);
        let examine = move || (session.is_vault_local(), session.presents_certificate_of(&own));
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
}
