//! What `freshtls check` prints.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;
use std::process::ExitCode;

use clap::builder::styling::{AnsiColor, Style};
use serde_json::{Map, Value, json};

use super::cause::follows_from_it;
use crate::check::report::{Report, Role, ServerReport};
use crate::error::finding::{Finding, Severity};
use crate::identity::certificate::Certificate;
use crate::util::time::Timestamp;

type Reports = [(String, Report)];

#[derive(Default)]
pub(super) struct Outcome {
    /// One for each identity or file, with its name.
    pub(super) reports: Vec<(String, Report)>,
    /// What was examined, where the arguments do not tell that.
    pub(super) scope: Option<String>,
    /// The findings that explain many others. Each is also the first of its report.
    pub(super) causes: Vec<Finding>,
    /// With `--discover`, the node of each URL.
    pub(super) nodes: Option<BTreeMap<String, String>>,
}

impl Outcome {
    fn node(&self, server: &ServerReport) -> Option<&str> {
        self.nodes.as_ref()?.get(&server.url).map(String::as_str)
    }
}

/// The worst severity, where a note counts as fine.
#[derive(Clone, Copy)]
pub(crate) struct Overall(Severity);

impl Overall {
    pub(crate) fn of(reports: &Reports) -> Self {
        Self(
            reports.iter().filter_map(|(_, report)| report.worst()).max().unwrap_or(Severity::Note),
        )
    }

    pub(crate) fn exit_code(self) -> ExitCode {
        ExitCode::from(match self.0 {
            Severity::Critical => 2,
            Severity::Warning => 1,
            _ => 0,
        })
    }

    fn name(self) -> &'static str {
        if self.0 == Severity::Note { "ok" } else { severity_name(self.0) }
    }
}

pub(super) fn as_json(outcome: &Outcome) -> Value {
    let reports = &outcome.reports;
    let identities = reports.iter().map(|(name, report)| {
        json!({
            "name": name,
            "certificates": report.certificates.iter().map(|(role, each)| certificate_json(*role, each)).collect::<Value>(),
            "findings": report.findings.iter().map(finding_json).collect::<Value>(),
            "server_answered": report.answered,
            "servers": report.servers.iter().map(|it| server_json(it, outcome.node(it))).collect::<Value>(),
        })
    });
    json!({"status": Overall::of(reports).name(), "scope": outcome.scope, "identities": identities.collect::<Value>()})
}

fn finding_json(finding: &Finding) -> Value {
    json!({
        "severity": severity_name(finding.severity()),
        "fault": finding.fault().name(),
        "path": finding.path().map(|path| path.to_string_lossy()),
        "cause": finding.cause(),
        "fix": finding.fix(),
    })
}

fn certificate_json(role: Role, certificate: &Certificate) -> Value {
    let mut fields = certificate.to_json();
    fields["role"] = role.name().into();
    fields
}

fn server_json(server: &ServerReport, node: Option<&str>) -> Value {
    json!({
        "node": node,
        "url": server.url,
        "chain": server.chain.iter().map(Certificate::to_json).collect::<Value>(),
        "not_after": server.not_after.map(|end| end.to_string()),
        "answers": server.answers.iter().map(|(question, answer)| (question.name().into(), json!(answer))).collect::<Map<_, _>>(),
        "faults": server.findings.iter().map(|finding| finding.fault().name()).collect::<Value>(),
    })
}

/// The first line, which is all that Nagios and Consul show.
pub(super) fn headline(outcome: &Outcome) -> String {
    let verdict = Overall::of(&outcome.reports);
    let findings = outcome.reports.iter().flat_map(|(_, report)| &report.findings);
    let is_worst = |it: &&Finding| it.severity() == verdict.0 && verdict.0 > Severity::Note;
    let worst = outcome.causes.iter().chain(findings).find(is_worst);
    let style = colour(verdict.0).bold();
    let mut line = format!("{style}{}{style:#}: ", verdict.name().to_uppercase());
    line += worst.map_or("no fault found", Finding::cause);
    if let Some(path) = worst.and_then(Finding::path) {
        let _ = write!(line, " ({})", path.to_string_lossy().escape_debug());
    }
    if let Some(scope) = &outcome.scope {
        let _ = write!(line, ". {scope}");
    }
    line
}

pub(super) fn as_text(outcome: &Outcome) -> String {
    let mut text = headline(outcome) + "\n" + &table(outcome);
    let is_explained =
        |report: &Report| report.findings.first().is_some_and(|it| outcome.causes.contains(it));
    text += &causes_text(outcome, is_explained);
    for (name, report) in &outcome.reports {
        if is_explained(report) {
            let mut others = report.findings.clone();
            others.retain(|finding| !follows_from_it(finding));
            if !others.is_empty() {
                let _ = write!(text, "\nidentity {name}\n{}", findings_text(&others));
            }
            continue;
        }
        let _ = writeln!(text, "\nidentity {name}");
        let roots = report.certificates.iter().filter(|(role, _)| *role == Role::Ca).count();
        for (role, certificate) in &report.certificates {
            if *role != Role::Ca || roots <= MAX_ROOTS_SHOWN {
                text += &certificate_text(*role, certificate);
            }
        }
        if roots > MAX_ROOTS_SHOWN {
            let _ = writeln!(text, "  ca      {roots} roots (--json lists them)");
        }
        if report.answered && report.servers.len() == 1 {
            text += "\n  The server accepted our handshake and answered a request.\n";
        }
        text += &findings_text(&report.findings);
    }
    text.trim_end().into()
}

/// Each cause once, in place of all that follows from it.
fn causes_text(outcome: &Outcome, is_explained: impl Fn(&Report) -> bool) -> String {
    let mut causes: Vec<Finding> = Vec::new();
    for cause in &outcome.causes {
        if !causes.contains(cause) {
            causes.push(cause.clone());
        }
    }
    if causes.is_empty() {
        return String::new();
    }
    let explained = outcome.reports.iter().map(|(_, report)| report).filter(|it| is_explained(it));
    let count =
        explained.flat_map(|report| &report.findings[1..]).filter(|it| follows_from_it(it)).count();
    let findings = if count == 1 { "finding follows" } else { "findings follow" };
    format!(
        "{}\n  {count} further {findings} from this (--json lists them).\n",
        findings_text(&causes)
    )
}

fn certificate_text(role: Role, certificate: &Certificate) -> String {
    let names = certificate.names();
    let end = certificate.not_after();
    let mut lines = vec![format!("  {:<7} {}", role.name(), certificate.shown_subject())];
    if !names.is_empty() {
        lines.push(format!("names   {}", names.join(", ")));
    }
    lines.push(format!("issuer  {}", certificate.shown_issuer()));
    lines.push(format!("serial  {}, key {}", certificate.serial(), certificate.key_type()));
    lines.push(format!("expiry  {end} ({})", end.relative_to(Timestamp::now())));
    lines.join("\n          ") + "\n"
}

fn findings_text(findings: &[Finding]) -> String {
    let mut text = String::new();
    let mut counts = HashMap::new();
    let mut hidden = 0;
    for finding in findings {
        let count = counts.entry(finding.fault()).or_insert(0);
        *count += 1;
        if *count > MAX_ALIKE_SHOWN {
            hidden += 1;
            continue;
        }
        let path =
            finding.path().map(|path| format!(" in {}", path.to_string_lossy().escape_debug()));
        let style = if finding.severity() == Severity::Note {
            Style::new()
        } else {
            colour(finding.severity())
        };
        let severity = severity_name(finding.severity()).to_uppercase();
        let fault = finding.fault().name();
        let _ =
            writeln!(text, "\n  {style}{severity}{style:#} [{fault}]{}", path.unwrap_or_default());
        let _ = writeln!(text, "    cause: {}\n    fix:   {}", finding.cause(), finding.fix());
    }
    if hidden > 0 {
        let _ =
            writeln!(text, "\n  There are {hidden} more findings like these (--json lists them).");
    }
    text
}

/// A row for each server, and a column for each question that any was asked.
fn table(outcome: &Outcome) -> String {
    let mut servers: Vec<_> = outcome
        .reports
        .iter()
        .flat_map(|(name, report)| report.servers.iter().map(move |it| (name, it)))
        .collect();
    if servers.is_empty() {
        return String::new();
    }
    let questions: BTreeSet<_> =
        servers.iter().flat_map(|(_, it)| &it.answers).map(|(question, _)| *question).collect();
    let mut head = vec!["server", "identity", "expiry"];
    if outcome.nodes.is_some() {
        head.extend(["node", "issuer"]);
        // Those with no answer come first, since they may have expired.
        servers.sort_by_key(|(_, server)| server.not_after);
    }
    head.extend(questions.iter().map(|question| question.name()));
    head.push("faults");
    let mut rows =
        vec![Vec::from_iter(head.iter().map(|name| (name.to_uppercase(), Style::new().bold())))];
    for (identity, server) in servers {
        let expiry = server.not_after.map_or("?".into(), |end| end.relative_to(Timestamp::now()));
        let mut row = Vec::from(
            [server.url.clone(), identity.clone(), expiry].map(|cell| (cell, Style::new())),
        );
        if outcome.nodes.is_some() {
            let issuer = server.chain.first().map_or("?", Certificate::shown_issuer);
            row.extend(
                [outcome.node(server).unwrap_or("-"), issuer]
                    .map(|cell| (cell.into(), Style::new())),
            );
        }
        for question in &questions {
            let (cell, style) = match server.answers.iter().find(|(asked, _)| asked == question) {
                Some((_, Some(true))) => ("yes", colour(Severity::Note)),
                Some((_, Some(false))) => ("NO", colour(Severity::Critical)),
                Some((_, None)) => ("?", colour(Severity::Warning)),
                None => ("-", Style::new()),
            };
            row.push((cell.into(), style));
        }
        let faults: BTreeSet<_> =
            server.findings.iter().map(|finding| finding.fault().name()).collect();
        row.push((Vec::from_iter(faults).join(", "), Style::new()));
        rows.push(row);
    }
    let widths: Vec<_> = (0..head.len())
        .map(|column| rows.iter().map(|row| row[column].0.chars().count()).max().unwrap_or(0))
        .collect();
    let mut text = String::new();
    for row in rows {
        let cells = row.iter().zip(&widths).map(|((cell, style), width)| {
            format!("{style}{cell}{style:#}{}", " ".repeat(width - cell.chars().count()))
        });
        let _ = write!(text, "\n{}", cells.collect::<Vec<_>>().join("  ").trim_end());
    }
    text + "\n"
}

fn severity_name(severity: Severity) -> &'static str {
    match severity {
        Severity::Critical => "critical",
        Severity::Warning => "warning",
        _ => "note",
    }
}

fn colour(severity: Severity) -> Style {
    match severity {
        Severity::Critical => AnsiColor::Red.on_default(),
        Severity::Warning => AnsiColor::Yellow.on_default(),
        _ => AnsiColor::Green.on_default(),
    }
}

const MAX_ROOTS_SHOWN: usize = 10;
const MAX_ALIKE_SHOWN: usize = 5;
