//! The health and the status of all certificates.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::time::{sleep, timeout};

use super::plan::planner::State;
use super::progress::{Counts, Progress, View};
use crate::identity::certificate::Certificate;
use crate::proxy::admin::Monitored;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

/// A view of all certificates. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct RenewMonitor(pub(super) Arc<Mutex<Overview>>);

#[derive(Clone, Debug, Default)]
pub(super) struct Overview {
    pub(super) certificates: Vec<Arc<Progress>>,
    /// Why the config file is not the one in use.
    pub(super) file_error: Option<String>,
}

impl RenewMonitor {
    /// Waits until other units may start, and returns a line that says how things stand.
    ///
    /// That is when each certificate has valid files, or could get them only from a Vault on this
    /// host that is not up, and after a minute in any case.
    pub(crate) async fn ready(&self) -> String {
        let needs_no_wait = |view: View| view.state != State::Unusable || view.awaits_local_vault;
        let wait = async {
            while !self.overview().certificates.iter().all(|it| needs_no_wait(it.view())) {
                sleep(Duration::from_millis(50)).await;
            }
        };
        let _ = timeout(READY_TIMEOUT, wait).await;
        let mut lacking = Vec::new();
        for progress in self.overview().certificates {
            if progress.view().state == State::Unusable {
                lacking.push(progress.name.clone());
            }
        }
        if lacking.is_empty() {
            return "started with valid files in place".into();
        }
        let line = format!("started without valid files for {}", lacking.join(", "));
        tracing::warn!("{line}, so that the units after this one wait no longer");
        line
    }

    /// Whether a step has a standing failure, even one that leaves the files good.
    pub(crate) fn has_faults(&self) -> bool {
        self.overview().certificates.iter().any(|progress| !progress.view().faults.is_empty())
    }

    pub(super) fn overview(&self) -> Overview {
        lock(&self.0).clone()
    }
}

impl Monitored for RenewMonitor {
    fn unhealthy(&self) -> Option<String> {
        for progress in self.overview().certificates {
            if let Some(why) = progress.view().health_fault(Timestamp::now()) {
                return Some(format!("{}: {why}", progress.name));
            }
        }
        None
    }

    fn status(&self) -> Value {
        let overview = self.overview();
        let mut certificates = Vec::new();
        for progress in &overview.certificates {
            let view = progress.view();
            let mut steps = Map::new();
            for (step, Counts { done, failed }) in progress.counts() {
                let state = json!({"done": done, "failed": failed, "error": view.fault_of(step)});
                steps.insert(step.name().into(), state);
            }
            certificates.push(json!({
                "name": progress.name,
                "certificate": view.keys.as_ref().and_then(|it| it.leaf()).map(Certificate::to_json),
                "confirmed": view.state == State::Confirmed,
                "due": view.due.map(|due| due.to_string()),
                "ends": view.ends.map(|end| end.to_string()),
                "kept_roots": view.kept_roots,
                "warning": view.warning,
                "steps": steps,
            }));
        }
        json!({
            "now": Timestamp::now().to_string(),
            "file_error": overview.file_error,
            "certificates": certificates,
        })
    }
}

const READY_TIMEOUT: Duration = Duration::from_secs(60);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn other_units_wait_for_a_minute_at_most() {
        let monitor = RenewMonitor::default();
        lock(&monitor.0).certificates.push(Progress::new("web".into()));
        let began = tokio::time::Instant::now();
        assert_eq!(monitor.ready().await, "started without valid files for web");
        assert_eq!(began.elapsed().as_secs(), 60);
    }

    #[test]
    fn a_loop_that_has_stalled_is_not_healthy_past_the_end() {
        let end = Timestamp::from_unix(1000);
        let view = View { state: State::Confirmed, ends: Some(end), ..View::empty() };
        assert_eq!(view.health_fault(Timestamp::from_unix(999)), None);
        assert!(view.health_fault(end).unwrap().contains("has ended"));
    }
}
