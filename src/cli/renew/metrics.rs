//! The series that `renew` exports.

use std::fmt;

use prometheus_client::encoding::DescriptorEncoder;

use super::monitor::RenewMonitor;
use super::plan::planner::State;
use super::progress::View;
use crate::identity::validity::Validity;
use crate::metrics::families::{Families, Series};
use crate::proxy::admin::Admin;
use crate::util::time::Timestamp;

impl RenewMonitor {
    /// Adds the metrics, health and status to `admin`.
    pub(crate) fn shown_by(self, admin: Admin) -> Admin {
        admin.about(self)
    }
}

impl prometheus_client::collector::Collector for RenewMonitor {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let overview = self.overview();
        let views: Vec<_> = overview.certificates.iter().map(|it| (it, it.view())).collect();
        let each = |series: &dyn Fn(&View) -> Vec<Series>| {
            let mut all = Vec::new();
            for (progress, view) in &views {
                all.extend(series(view).into_iter().map(|series| series.of(&progress.name)));
            }
            all
        };
        let time = |time: Option<Timestamp>| Vec::from_iter(time.map(|it| Series::new(it.unix())));
        let mut out = Families(&mut encoder);
        out.gauge(
            "cert_not_before_timestamp_seconds",
            "When the certificate on disk became valid.",
            each(&|view| by_role(view, Validity::not_before)),
        )?;
        out.gauge(
            "cert_not_after_timestamp_seconds",
            "When the certificate on disk expires.",
            each(&|view| by_role(view, Validity::not_after)),
        )?;
        out.gauge(
            "cert_info",
            "The certificate on disk.",
            each(&|view| {
                Vec::from_iter(view.keys.as_ref().and_then(|keys| keys.leaf()).map(Series::about))
            }),
        )?;
        out.gauge(
            "cert_refused",
            "Servers that refuse the new certificate, or the one in use.",
            each(&|view| vec![Series::new(view.refusals)]),
        )?;
        out.gauge(
            "token_not_after_timestamp_seconds",
            "When the token for Vault expires.",
            each(&|view| {
                let end = view.token.as_ref().and_then(|token| token.health().expires_at());
                time(end).into_iter().map(|series| series.label("kind", "token")).collect()
            }),
        )?;
        out.gauge(
            "renew_due_timestamp_seconds",
            "When the certificate on disk is due for renewal.",
            each(&|view| time(view.due)),
        )?;
        out.gauge(
            "renew_end_timestamp_seconds",
            "When the certificate on disk stops working, with its chain or its lease.",
            each(&|view| time(view.ends)),
        )?;
        out.gauge(
            "renew_confirmed",
            "Whether the files are valid, and the process is known to use them.",
            each(&|view| vec![Series::new(u8::from(view.state == State::Confirmed))]),
        )?;
        out.gauge(
            "renew_last_plan_timestamp_seconds",
            "When the loop last looked at the files.",
            each(&|view| time(Some(view.at))),
        )?;
        let mut counts = Vec::new();
        let mut successes = Vec::new();
        for (progress, view) in &views {
            for (step, count) in progress.counts() {
                let series =
                    |value: u64| Series::new(value).of(&progress.name).label("step", step.name());
                counts.push(series(count.done).label("result", "done"));
                counts.push(series(count.failed).label("result", "failed"));
                successes.push(series(view.fault_of(step).is_none().into()));
            }
        }
        out.counter("renew_steps", "Steps of a renewal that were done, or failed.", counts)?;
        out.gauge(
            "renew_last_step_successful",
            "Whether the step has no standing failure.",
            successes,
        )?;
        out.gauge(
            "renew_last_reload_successful",
            "Whether the config file is the one in use.",
            vec![Series::new(u8::from(overview.file_error.is_none()))],
        )
    }
}

fn by_role(view: &View, edge: fn(Validity) -> Timestamp) -> Vec<Series> {
    view.keys.as_ref().map(|keys| Series::by_role(keys, edge)).unwrap_or_default()
}
