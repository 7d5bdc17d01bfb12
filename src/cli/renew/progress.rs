//! How one certificate stands, for the log, the status and the metrics.

use std::collections::BTreeMap;
use std::fmt;
use std::mem::{Discriminant, discriminant};
use std::sync::{Arc, Mutex};

use super::plan::action::{Hold, ListenerFault, Problem, Task};
use super::plan::facts::Slot;
use super::plan::planner::State;
use crate::error::call::{Error, FaultKind};
use crate::error::kind::ErrorKind;
use crate::identity::generation::Generation;
use crate::token::value::Token;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    /// Asking Vault whether its issuers have changed.
    Compare,
    Login,
    /// Storing the planner's memory.
    Remember,
    Issue,
    Try,
    Write,
    Signal,
    Verify,
    RollBack,
}

/// Something that is wrong now.
#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub(super) step: Step,
    pub(super) cause: Cause,
    pub(super) text: String,
}

/// A fault is logged again when this changes. Its text holds times and serials.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    Error(FaultKind),
    Stopgap(ErrorKind),
    Held(Slot, Discriminant<Hold>),
    /// A hold that ends at a known time.
    Waiting(Slot, Discriminant<Hold>),
    Listener(usize, ListenerFault),
    Plan(Discriminant<Problem>),
    Files,
    /// The token's own health has logged it.
    TokenRenewal,
}

#[derive(Debug)]
pub(super) struct Progress {
    pub(super) name: String,
    view: Mutex<View>,
    counts: Mutex<BTreeMap<Step, Counts>>,
}

/// What the latest plan has found.
#[derive(Clone, Debug)]
pub(super) struct View {
    /// When it was made.
    pub(super) at: Timestamp,
    pub(super) state: State,
    pub(super) keys: Option<Arc<Generation>>,
    pub(super) due: Option<Timestamp>,
    pub(super) ends: Option<Timestamp>,
    pub(super) faults: Vec<Fault>,
    /// Roots that Vault has dropped, each with who needs it.
    pub(super) kept_roots: Vec<String>,
    /// A CA on the certificate's path ends soon.
    pub(super) warning: Option<String>,
    /// The peers that refuse a new certificate, and Vault if it refuses the one in use.
    pub(super) refusals: usize,
    pub(super) token: Option<Token>,
    /// Vault is on this host and is not up, so it may be waiting for us.
    pub(super) awaits_local_vault: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub(super) done: u64,
    pub(super) failed: u64,
}

impl Progress {
    pub(super) fn new(name: String) -> Arc<Self> {
        // A counter that begins at 1 shows no increase.
        let counts = Step::ALL.map(|step| (step, Counts::default())).into();
        Arc::new(Self { name, view: Mutex::new(View::empty()), counts: Mutex::new(counts) })
    }

    pub(super) fn view(&self) -> View {
        lock(&self.view).clone()
    }

    pub(super) fn counts(&self) -> BTreeMap<Step, Counts> {
        lock(&self.counts).clone()
    }

    pub(super) fn record_done(&self, step: Step, what: impl fmt::Display) {
        lock(&self.counts).entry(step).or_default().done += 1;
        tracing::info!(identity = self.name, step = step.name(), "{what}");
    }

    pub(super) fn record_failure(&self, step: Step) {
        lock(&self.counts).entry(step).or_default().failed += 1;
    }

    /// The directory could not be opened or read.
    pub(super) fn publish_unreadable(&self, error: &Error) {
        self.record_failure(Step::Write);
        let faults = vec![Fault::of_error(Step::Write, error)];
        let view = View { at: Timestamp::now(), state: State::Unusable, faults, ..self.view() };
        self.publish(view, false);
    }

    /// Logs what is new in `view`. While work `is_under_way`, earlier faults still stand, as the
    /// plan does not know yet whether they are over.
    pub(super) fn publish(&self, mut view: View, is_under_way: bool) {
        let earlier = self.view();
        for fault in view.faults.iter().filter(|fault| !fault.is_among(&earlier.faults)) {
            // A failed issuance says it all, if it has failed in the same way.
            let is_echo = !fault.step.is_essential()
                && view.faults.iter().any(|it| it.step == Step::Issue && it.cause == fault.cause);
            if fault.cause != Cause::TokenRenewal && !is_echo {
                tracing::error!(identity = self.name, step = fault.step.name(), "{}", fault.text);
            }
            // A failed action has been counted as it ended.
            if !matches!(fault.cause, Cause::Error(..) | Cause::Stopgap(_)) {
                self.record_failure(fault.step);
            }
        }
        if view.faults.is_empty() && !earlier.faults.is_empty() && !is_under_way {
            tracing::info!(identity = self.name, "the faults that were logged are over");
        }
        for fault in earlier.faults {
            if is_under_way && !fault.is_among(&view.faults) {
                view.faults.push(fault);
            }
        }
        if let Some(warning) = view.warning.as_ref().filter(|_| view.warning != earlier.warning) {
            tracing::warn!(identity = self.name, "{warning}");
        }
        if is_under_way {
            view.kept_roots = earlier.kept_roots;
        } else {
            for kept in view.kept_roots.iter().filter(|it| !earlier.kept_roots.contains(it)) {
                tracing::warn!(identity = self.name, "{kept}");
            }
        }
        *lock(&self.view) = view;
    }
}

impl View {
    pub(super) fn empty() -> Self {
        Self {
            at: Timestamp::now(),
            state: State::Unusable,
            keys: None,
            due: None,
            ends: None,
            faults: Vec::new(),
            kept_roots: Vec::new(),
            warning: None,
            refusals: 0,
            token: None,
            awaits_local_vault: false,
        }
    }

    /// Why no valid certificate is served, or its renewal is stuck. A wait that ends by itself is
    /// no fault. The end is judged now, in case the loop has stalled.
    pub(super) fn health_fault(&self, now: Timestamp) -> Option<String> {
        let is_stuck = |fault: &&Fault| fault.step.is_essential() && !fault.cause.is_wait();
        if let Some(fault) = self.faults.iter().find(is_stuck) {
            return Some(fault.text.clone());
        }
        match (self.state, self.ends) {
            (_, Some(end)) if end <= now => Some(format!("the certificate has ended at {end}")),
            (State::Unusable, _) => Some("there is no usable certificate yet".into()),
            (State::Unconfirmed, _) => Some(UNCONFIRMED.into()),
            (State::Renewing | State::Confirmed, _) => None,
        }
    }

    /// Why a single run, which cannot wait, has not done its work.
    pub(super) fn unfinished(&self, now: Timestamp) -> Option<String> {
        if let Some(fault) = self.faults.iter().find(|fault| fault.step.is_essential()) {
            return Some(fault.text.clone());
        }
        self.health_fault(now).or((self.state == State::Renewing).then(|| UNCONFIRMED.into()))
    }

    pub(super) fn fault_of(&self, step: Step) -> Option<String> {
        let texts: Vec<_> =
            self.faults.iter().filter(|it| it.step == step).map(|it| it.text.as_str()).collect();
        (!texts.is_empty()).then(|| texts.join("; "))
    }
}

impl Fault {
    pub(super) fn of_error(step: Step, error: &Error) -> Self {
        Self { step, cause: Cause::Error(error.fault_kind()), text: error.to_string() }
    }

    fn is_among(&self, faults: &[Self]) -> bool {
        faults.iter().any(|other| other.step == self.step && other.cause == self.cause)
    }
}

impl Cause {
    fn is_wait(self) -> bool {
        matches!(self, Self::Waiting(..))
    }

    pub(super) fn of_problem(problem: Problem) -> Self {
        match problem {
            Problem::Held(slot, hold @ (Hold::RootIsNew(_) | Hold::NotYetValid(_))) => {
                Self::Waiting(slot, discriminant(&hold))
            }
            Problem::Held(slot, hold) => Self::Held(slot, discriminant(&hold)),
            Problem::Listener(index, fault) => Self::Listener(index, fault),
            other => Self::Plan(discriminant(&other)),
        }
    }
}

impl Step {
    pub(super) fn of(task: Task) -> Self {
        match task {
            Task::Adopt | Task::Install | Task::Confirm => Self::Write,
            Task::Issue(_) => Self::Issue,
            Task::Signal => Self::Signal,
            Task::RollBack => Self::RollBack,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Compare => "compare",
            Self::Login => "login",
            Self::Remember => "remember",
            Self::Issue => "issue",
            Self::Try => "try",
            Self::Write => "write",
            Self::Signal => "signal",
            Self::Verify => "verify",
            Self::RollBack => "roll_back",
        }
    }

    /// The files are good while one of the others fails.
    fn is_essential(self) -> bool {
        !matches!(self, Self::Compare | Self::Login | Self::Remember)
    }

    const ALL: [Self; 9] = [
        Self::Compare,
        Self::Login,
        Self::Remember,
        Self::Issue,
        Self::Try,
        Self::Write,
        Self::Signal,
        Self::Verify,
        Self::RollBack,
    ];
}

const UNCONFIRMED: &str = "the process is not known to use the files yet";
