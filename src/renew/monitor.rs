//! How each step of each certificate has gone, for the log, the status and the metrics.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use prometheus_client::encoding::DescriptorEncoder;
use serde_json::{Map, Value, json};

use crate::error::call::Error;
use crate::identity::certificate::Certificate;
use crate::metrics::families::{Families, Series};
use crate::proxy::admin::{Admin, Monitored};
use crate::util::sync::lock;
use crate::util::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    /// Asking Vault whether its issuers have changed. The files are good even if this fails.
    Compare,
    Issue,
    Try,
    Write,
    Signal,
    Verify,
    RollBack,
}

impl Step {
    fn name(self) -> &'static str {
        match self {
            Self::Compare => "compare",
            Self::Issue => "issue",
            Self::Try => "try",
            Self::Write => "write",
            Self::Signal => "signal",
            Self::Verify => "verify",
            Self::RollBack => "roll_back",
        }
    }
}

/// Of one certificate.
#[derive(Debug)]
pub(super) struct Progress {
    pub(super) name: String,
    state: Mutex<State>,
}

#[derive(Clone, Debug, Default)]
struct State {
    leaf: Option<Certificate>,
    due: Option<Timestamp>,
    steps: BTreeMap<Step, Tally>,
}

#[derive(Clone, Debug, Default)]
struct Tally {
    done: u64,
    failed: u64,
    error: Option<String>,
}

impl Progress {
    pub(super) fn new(name: String) -> Arc<Self> {
        // A counter that begins at 1 shows no increase.
        let state =
            State { steps: [(Step::RollBack, Tally::default())].into(), ..State::default() };
        Arc::new(Self { name, state: Mutex::new(state) })
    }

    pub(super) fn on_disk(&self, leaf: &Certificate, due: Option<Timestamp>) {
        let mut state = lock(&self.state);
        (state.leaf, state.due) = (Some(leaf.clone()), due);
    }

    pub(super) fn done(&self, step: Step, what: impl fmt::Display) {
        let mut state = lock(&self.state);
        let tally = state.steps.entry(step).or_default();
        (tally.done, tally.error) = (tally.done + 1, None);
        drop(state);
        tracing::info!(identity = self.name, step = step.name(), "{what}");
    }

    /// The step is not needed now, so its last failure no longer stands.
    pub(super) fn clear(&self, step: Step) {
        lock(&self.state).steps.entry(step).or_default().error = None;
    }

    /// Records a failure, and logs it unless it is the last one again.
    pub(super) fn check<T>(&self, step: Step, outcome: Result<T, Error>) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error.to_string(),
        };
        let mut state = lock(&self.state);
        let tally = state.steps.entry(step).or_default();
        tally.failed += 1;
        let previous = tally.error.replace(error.clone());
        drop(state);
        // Times in a message change by themselves.
        let words = |text: &str| text.replace(|letter: char| letter.is_ascii_digit(), "");
        if previous.as_deref().map(words) != Some(words(&error)) {
            tracing::error!(identity = self.name, step = step.name(), "{error}");
        }
        None
    }

    pub(super) fn is_failing(&self, step: Step) -> bool {
        lock(&self.state).steps.get(&step).is_some_and(|tally| tally.error.is_some())
    }

    /// Why the certificate is not in place and served.
    pub(super) fn fault(&self) -> Option<String> {
        let state = lock(&self.state);
        state
            .steps
            .iter()
            .filter(|(step, _)| **step != Step::Compare)
            .find_map(|(_, tally)| tally.error.clone())
    }
}

/// A view of all certificates.
#[derive(Clone, Debug)]
pub struct RenewMonitor(pub(super) Vec<Arc<Progress>>);

impl RenewMonitor {
    /// Adds their metrics, health and status to `admin`.
    pub fn shown_by(self, admin: Admin) -> Admin {
        admin.about(self)
    }
}

impl Monitored for RenewMonitor {
    fn unhealthy(&self) -> Option<String> {
        self.0.iter().find_map(|progress| Some(format!("{}: {}", progress.name, progress.fault()?)))
    }

    fn status(&self) -> Value {
        let mut certificates = Vec::new();
        for progress in &self.0 {
            let state = lock(&progress.state).clone();
            let mut steps = Map::new();
            for (step, Tally { done, failed, error, .. }) in state.steps {
                steps.insert(
                    step.name().into(),
                    json!({"done": done, "failed": failed, "error": error}),
                );
            }
            certificates.push(json!({
                "name": progress.name,
                "certificate": state.leaf.as_ref().map(Certificate::to_json),
                "due": state.due.map(|due| due.to_string()),
                "steps": steps,
            }));
        }
        json!({"now": Timestamp::now().to_string(), "certificates": certificates})
    }
}

impl prometheus_client::collector::Collector for RenewMonitor {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (mut leaves, mut counts, mut successes) = (Vec::new(), Vec::new(), Vec::new());
        for progress in &self.0 {
            let (name, state) = (&progress.name, lock(&progress.state).clone());
            if let Some(leaf) = state.leaf {
                leaves.push((name.as_str(), leaf));
            }
            for (step, tally) in state.steps {
                let series = |value: u64| Series::new(value).of(name).label("step", step.name());
                counts.extend([
                    series(tally.done).label("result", "done"),
                    series(tally.failed).label("result", "failed"),
                ]);
                successes.push(series(tally.error.is_none().into()));
            }
        }
        let mut out = Families(&mut encoder);
        out.leaves_on_disk(&leaves)?;
        out.counter("renew_steps", "Steps of a renewal that were done, or failed.", counts)?;
        out.gauge(
            "renew_last_step_successful",
            "Whether the step has no standing failure.",
            successes,
        )
    }
}
