//! The loop of one certificate: read, plan, store, act. The command and the simulation both run it.

use std::time::Duration;

use super::action::{Action, LeafSource, Outcome};
use super::facts::{Observed, Poll, Slot, Spec};
use super::memory::{Memory, Stored};
use super::planner::{Plan, plan};
use super::time::Time;
use crate::error::call::Error;

/// The files, the servers and the clock that the loop works with. It decides nothing.
pub(crate) trait Host {
    async fn read(&mut self) -> Result<Reading<'_>, Error>;

    /// A memory that cannot be written stops nothing, so a failure is only shown.
    async fn store(&mut self, stored: &Stored);

    fn show(&mut self, plan: &Plan);

    async fn act(&mut self, action: &Action, is_retry: bool) -> Result<(), Error>;

    fn discard(&mut self, outdated: Outdated);

    fn now(&self) -> Time;
}

pub(crate) struct Reading<'a> {
    pub(crate) spec: &'a Spec,
    pub(crate) seen: &'a Observed,
    /// The memory on disk, if another run has written it.
    pub(crate) stored: Option<Stored>,
    /// Another `renew` owns the directory.
    pub(crate) is_guest: bool,
    pub(crate) now: Time,
}

/// Something that was seen, and no longer counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outdated {
    Candidate(Slot),
    Poll,
    Survey,
    Look,
}

/// What SIGHUP has changed in the settings.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    /// The Vault, the certificate that it is asked for, or the peers.
    pub(crate) of_request: bool,
    pub(crate) of_listeners: bool,
}

/// What follows a step.
#[derive(Debug, PartialEq)]
pub(crate) enum Next {
    Step,
    /// A delivery is under way, and nothing may come between.
    Sleep(Duration),
    /// New settings may be taken now, and a single run ends.
    Rest(Duration),
}

#[derive(Default)]
pub(crate) struct Driver {
    pub(crate) memory: Memory,
    is_force_pending: bool,
    is_once: bool,
    has_poll_failed_locally: bool,
}

impl Driver {
    pub(crate) fn new(force: bool) -> Self {
        Self { is_force_pending: force, ..Self::default() }
    }

    pub(crate) async fn step(&mut self, host: &mut impl Host) -> Result<Next, Error> {
        let plan = self.plan(host).await?;
        host.store(&self.memory.stored).await;
        host.show(&plan);
        self.act(host, &plan.action).await;
        if matches!(plan.action, Action::Issue { .. } | Action::Poll(_) | Action::Glance { .. }) {
            // Before another process gets the directory, and sends a refused secret again.
            host.store(&self.memory.stored).await;
        }
        Ok(match plan.action {
            Action::Wait { until, is_busy } => {
                let pause = until - host.now();
                // Only the wait for a turn is long, and new settings may end it.
                let is_held = is_busy && (self.is_once || pause <= TICK);
                if is_held { Next::Sleep(pause) } else { Next::Rest(pause) }
            }
            _ if plan.new_work.is_empty() && !self.is_once => Next::Rest(Duration::ZERO),
            _ => Next::Step,
        })
    }

    pub(crate) async fn plan(&mut self, host: &mut impl Host) -> Result<Plan, Error> {
        let Reading { spec, seen, stored, is_guest, now } = host.read().await?;
        if let Some(stored) = stored {
            self.memory.stored = stored;
        }
        if std::mem::take(&mut self.is_force_pending) {
            self.memory.force(seen.current.leaf.as_ref());
            if is_guest {
                // If this run cannot log in, as with a secret ID that is used up, the owner can.
                self.memory.stored.replace = self.memory.run.forced;
            }
        }
        self.is_once = spec.is_once;
        self.has_poll_failed_locally = seen.poll.as_ref().is_some_and(Poll::has_failed_locally);
        let plan = plan(spec, seen, &self.memory, now);
        self.memory = plan.memory.clone();
        Ok(plan)
    }

    pub(crate) async fn act(&mut self, host: &mut impl Host, action: &Action) {
        let is_retry = action.task().is_some_and(|task| self.memory.failure(task).is_some());
        let outcome = Outcome::of(&host.act(action, is_retry).await);
        self.memory.record(action, outcome, host.now());
        if outcome != Outcome::Done {
            return;
        }
        if let Action::Install { leaf: LeafSource::Candidate(slot), .. } = action {
            host.discard(Outdated::Candidate(*slot));
            host.discard(Outdated::Candidate(Slot::Stopgap));
        }
        // We may call Vault with these files, so a poll that failed without them is made again.
        if matches!(action, Action::Install { .. } | Action::RollBack(_))
            && self.has_poll_failed_locally
        {
            host.discard(Outdated::Poll);
        }
    }

    /// SIGHUP has come.
    pub(crate) fn hang_up(&mut self, host: &mut impl Host, change: Change) {
        if change.of_request {
            host.discard(Outdated::Candidate(Slot::Preferred));
            host.discard(Outdated::Candidate(Slot::Stopgap));
            host.discard(Outdated::Poll);
            host.discard(Outdated::Survey);
        }
        if change.of_listeners {
            host.discard(Outdated::Look);
        }
        self.memory.wake(host.now());
    }
}

/// The files are read this often, and no wait is longer, so a clock that jumps is noticed too.
pub(crate) const TICK: Duration = Duration::from_secs(1);
