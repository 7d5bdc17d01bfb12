//! The latest survey as Prometheus metrics.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use prometheus_client::encoding::DescriptorEncoder;

use crate::check::report::{Report, Role};
use crate::error::finding::Severity;
use crate::metrics::families::{Families, Series};
use crate::util::time::Timestamp;

/// Exports the reports that it was last given. Clones share them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Exporter(Arc<ArcSwapOption<Run>>);

type Run = (Timestamp, Vec<(String, Report)>);

impl Exporter {
    /// Takes a report for each identity, with its name.
    pub(crate) fn update(&self, reports: Vec<(String, Report)>) {
        self.0.store(Some(Arc::new((Timestamp::now(), reports))));
    }
}

impl prometheus_client::collector::Collector for Exporter {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let Some(latest) = self.0.load_full() else { return Ok(()) };
        let [mut status, mut findings, mut peers, mut answers] = [(); 4].map(|()| Vec::new());
        let mut leaves = Vec::new();
        for (name, report) in &latest.1 {
            status.push(Series::new(level(report.worst())).of(name));
            let mut counts = BTreeMap::new();
            for finding in
                report.findings.iter().filter(|finding| finding.severity() > Severity::Note)
            {
                *counts.entry(finding.fault().name()).or_insert(0) += 1;
            }
            findings.extend(
                counts
                    .into_iter()
                    .map(|(fault, count)| Series::new(count).of(name).label("fault", fault)),
            );
            if let Some((_, leaf)) =
                report.certificates.iter().find(|(role, _)| *role == Role::Leaf)
            {
                leaves.push((name.as_str(), leaf.clone()));
            }
            for server in &report.servers {
                let series = |value: i64| Series::new(value).of(name).label("server", &server.url);
                peers.extend(server.not_after.map(|end| series(end.unix())));
                for (question, answer) in &server.answers {
                    answers.push(
                        series(answer.map_or(-1, i64::from)).label("question", question.name()),
                    );
                }
            }
        }
        let mut out = Families(&mut encoder);
        out.gauge(
            "check_last_run_timestamp_seconds",
            "When the latest check ended.",
            vec![Series::new(latest.0.unix())],
        )?;
        out.gauge("check_status", "0 fine, 1 warning, 2 critical.", status)?;
        out.gauge("check_findings", "Warnings and critical findings, by fault.", findings)?;
        out.gauge(
            "check_answer",
            "A server's answer to a question: 1 yes, 0 no, -1 unknown.",
            answers,
        )?;
        out.leaves_on_disk(&leaves)?;
        out.gauge(
            "peer_cert_not_after_timestamp_seconds",
            "When the first certificate on a server's path expires.",
            peers,
        )
    }
}

fn level(worst: Option<Severity>) -> u8 {
    match worst {
        Some(Severity::Critical) => 2,
        Some(Severity::Warning) => 1,
        Some(Severity::Note) | None => 0,
    }
}
