//! Puts a check's questions to one server.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::builder::Check;
use super::ca_trust::Shown;
use super::files::expiring;
use super::go_warnings::served_chain_warnings;
use super::probe::{Observation, Probe};
use super::report::{Question, ServerReport};
use super::rotation::{RotationChecks, accepts, chains_to, own_fault, refuses};
use super::stale::{CertFile, is_mesh_ca};
use super::target::{Protocol, Target};
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::kind::ErrorKind;
use crate::hashicorp::nomad::names::PORT_ADVICE;
use crate::identity::certificate::Certificate;
use crate::identity::keyloader::Keyloader;
use crate::util::time::{Timestamp, rough_span};

/// What is the same for each server of a check.
pub(super) struct Examiner<'a> {
    pub(super) check: &'a Check,
    pub(super) keys: Keyloader,
    /// The same trust, with no certificate.
    pub(super) anonymous: Keyloader,
    pub(super) rotation: RotationChecks,
    /// Those of the servers' own files that could be read.
    pub(super) files: BTreeMap<PathBuf, CertFile>,
}

impl Examiner<'_> {
    pub(super) async fn examine(&self, target: &Target) -> ServerReport {
        let _turn = self.check.turns.acquire().await;
        let seen = self.probe(&self.keys).observe(target).await;
        let mut report = ServerReport {
            url: target.to_string(),
            chain: seen.chain.clone(),
            answered: seen.outcome.as_ref().is_ok_and(|reply| reply.is_answer),
            ..ServerReport::default()
        };
        report
            .answers
            .push((Question::Verifies, (!seen.chain.is_empty()).then_some(seen.is_verified)));
        report.answers.push((Question::AcceptsUs, seen.accepts()));
        match &seen.outcome {
            Ok(reply) => {
                report.findings.extend(reply.date.and_then(|date| clock_skew(target, date)))
            }
            Err(error) => report.findings.push(self.explain(error, &seen).await),
        }
        self.judge_dates(&seen, &mut report);
        if seen.is_verified {
            let server = target.address.to_string();
            let ours = self.keys.current();
            report.findings.extend(served_chain_warnings(&server, &seen.chain, &ours));
        }
        self.compare_files(&seen, &mut report);
        self.ask_rotation_questions(&seen, &mut report).await;
        report
    }

    fn probe<'a>(&'a self, keys: &'a Keyloader) -> Probe<'a> {
        Probe { keys, region: self.region(), timeout: self.check.timeout }
    }

    fn region(&self) -> &str {
        self.check.nomad_region.as_deref().unwrap_or("global")
    }

    /// The server stops working with the first certificate on its path.
    fn judge_dates(&self, seen: &Observation, report: &mut ServerReport) {
        let ours = self.keys.current();
        let path = ours.path_of(&seen.chain);
        report.not_after = path.iter().map(Certificate::not_after).min();
        for (index, link) in path.iter().enumerate() {
            let is_root = ours.roots().any(|root| root == link);
            let what = match (index, is_root) {
                (0, _) => "the certificate",
                (_, false) => "the intermediate",
                // The files' own findings have it.
                (_, true) if ours.ca() == Some(link) => continue,
                (_, true) => "the CA",
            };
            let what = format!("{what} of {}", seen.target.address);
            report.findings.extend(expiring(&what, link, self.check.margin));
        }
    }

    async fn explain(&self, error: &Error, seen: &Observation) -> Finding {
        let finding = to_finding(error);
        let is_of_mesh = seen.chain.first().is_some_and(|leaf| is_mesh_ca(leaf.issuer()));
        if is_of_mesh && finding.fault() == Fault::UnknownIssuer {
            return finding.with_fix(
                "that is the CA of Consul's service mesh, which an agent with auto_encrypt serves. \
                 Keep it out of this file, or every service could pass for an agent",
            );
        }
        if !seen.chain.is_empty() || seen.fault() != Some(Fault::Unreachable) {
            return finding;
        }
        if self.probe(&self.keys).answers_in_plaintext(&seen.target).await {
            let cause = format!(
                "{} answers RPC without TLS, so this is a plaintext port",
                seen.target.address
            );
            return Finding::critical(
                Fault::Plaintext,
                cause,
                "turn TLS on there; in Nomad, set `rpc = true` in the tls block",
            );
        }
        match seen.target.protocol {
            Protocol::Https | Protocol::NomadRpc => {
                finding.with_fix(format!("{PORT_ADVICE}; tls:// suits any port"))
            }
            Protocol::Tls | Protocol::ConsulRpc => finding,
        }
    }

    fn compare_files(&self, seen: &Observation, report: &mut ServerReport) {
        let file = |path: &Option<PathBuf>| self.files.get(path.as_ref()?);
        if let Some(file) = file(&seen.target.cert_file) {
            let difference =
                file.differs_from_chain(seen).map(|it| file.with_grace(it, self.check.grace));
            report.answer(
                Question::ServesFile,
                (!seen.chain.is_empty()).then(|| difference.map_or(Ok(()), Err)),
            );
        }
        if let Some(file) = file(&seen.target.ca_file) {
            let difference =
                file.differs_from_hints(seen).map(|it| file.with_grace(it, self.check.grace));
            let has_hints = seen.hints.as_ref().is_some_and(|hints| !hints.is_empty());
            report
                .answer(Question::ServesCaFile, has_hints.then(|| difference.map_or(Ok(()), Err)));
        }
    }

    /// A server that we have not verified gets no answer, and has a critical finding already.
    async fn ask_rotation_questions(&self, seen: &Observation, report: &mut ServerReport) {
        let RotationChecks { new_ca, bundle, candidate, retired } = &self.rotation;
        if let Some(bundle) = bundle {
            report.answer(
                Question::ChainsToBundle,
                (!seen.chain.is_empty()).then(|| chains_to(&bundle.current(), seen)),
            );
        }
        if seen.target.may_be_open && seen.hints.is_none() {
            return;
        }
        let trial = async |keys: &Keyloader| match seen.is_verified {
            true => Some(self.probe(keys).observe(&seen.target).await),
            false => None,
        };
        let mut is_open = false;
        if self.check.finds_open_servers || seen.target.is_mutual {
            let accepts = if seen.hints.is_none() {
                seen.accepts()
            } else {
                trial(&self.anonymous).await.and_then(|it| it.accepts())
            };
            is_open = accepts == Some(true);
            report.answer(
                Question::RequiresCertificate,
                accepts.map(|_| if is_open { Err(open_server(seen)) } else { Ok(()) }),
            );
        }
        let ours = self.keys.current();
        let tried = candidate.as_ref().map(Keyloader::current);
        let outcome = match candidate {
            Some(keys) => trial(keys).await,
            None => None,
        };
        if let Some(leaf) = &tried {
            let verdict = outcome.as_ref().map(|trial| accepts(leaf, trial, self.region()));
            report.answer(Question::AcceptsCandidate, verdict);
        }
        if let Some(file) = new_ca {
            let mut trials = Vec::new();
            for (leaf, trial) in
                tried.as_deref().zip(outcome.as_ref()).into_iter().chain([(&*ours, seen)])
            {
                match trial.accepts() {
                    Some(false) if own_fault(leaf, trial, self.region()).is_some() => {}
                    Some(is_accepted) => trials.push((leaf, is_accepted)),
                    None => {}
                }
            }
            let evidence = Shown { seen, ours: &ours, trials, is_open };
            report.answer(Question::TrustsCa, seen.is_verified.then(|| evidence.trusts(file)));
        }
        if let Some(keys) = retired {
            report.answer(
                Question::RefusesRetired,
                trial(keys).await.map(|trial| refuses(&keys.current(), &trial, self.region())),
            );
        }
    }
}

fn open_server(seen: &Observation) -> Finding {
    let cause = format!("{} accepts clients that have no certificate", seen.target.address);
    let fix = "if that is not meant, set verify_https_client (Nomad), verify_incoming (Consul) or tls_require_and_verify_client_cert (Vault)";
    Finding::warning(Fault::AcceptsAnybody, cause, fix)
}

/// A call's error as a finding.
pub(crate) fn to_finding(error: &Error) -> Finding {
    let server = error.server().unwrap_or("the server");
    let Some(finding) = error.finding() else {
        let fix = "check the address, that the server runs, and any firewall between";
        return Finding::critical(
            Fault::Unreachable,
            format!("{server}: {}", error.message()),
            fix,
        );
    };
    let headline = error.headline();
    let fault = if error.kind() == ErrorKind::CertificateRefused {
        Fault::Refused
    } else {
        finding.fault()
    };
    let told =
        Finding::critical(fault, format!("{server}: {headline}{}", finding.cause()), finding.fix());
    let severity = if fault == Fault::Unconfirmed { Severity::Warning } else { Severity::Critical };
    told.with_severity(severity).at_any(finding.path())
}

fn clock_skew(target: &Target, theirs: Timestamp) -> Option<Finding> {
    let ours = Timestamp::now();
    let gap = Some(theirs.unix().abs_diff(ours.unix())).filter(|gap| *gap > MAX_SKEW_SECONDS)?;
    let cause = format!(
        "the clock of {} says {theirs} and ours {ours}, {} apart",
        target.address,
        rough_span(gap)
    );
    Some(Finding::warning(
        Fault::ClockSkew,
        cause,
        "synchronise both clocks, or new certificates will be refused",
    ))
}

/// As far as Vault backdates a certificate.
const MAX_SKEW_SECONDS: u64 = 30;
