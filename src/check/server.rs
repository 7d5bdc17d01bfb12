//! Puts a check's questions to one server.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::builder::Check;
use super::files::expiring;
use super::gates::{Gates, accepts, chains_to, refuses, trusts};
use super::probe::{Observation, Probe};
use super::report::{Question, ServerReport};
use super::stale::CertFile;
use super::target::{Protocol, Target};
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::hashicorp::nomad::names::PORT_ADVICE;
use crate::identity::keyloader::Keyloader;
use crate::util::time::{Timestamp, rough_span};

/// What is the same for each server of a check.
pub(super) struct Examiner<'a> {
    pub(super) check: &'a Check,
    pub(super) keys: Keyloader,
    /// The same trust, with no certificate.
    pub(super) anonymous: Keyloader,
    pub(super) gates: Gates,
    /// Those of the servers' own files that could be read.
    pub(super) files: BTreeMap<PathBuf, CertFile>,
}

impl Examiner<'_> {
    pub(super) async fn examine(&self, target: &Target) -> ServerReport {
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
        let what = format!("the certificate of {}", target.address);
        report
            .findings
            .extend(seen.chain.first().and_then(|leaf| expiring(&what, leaf, self.check.margin)));
        self.compare_files(&seen, &mut report);
        self.ask_gates(&seen, &mut report).await;
        report
    }

    fn probe<'a>(&'a self, keys: &'a Keyloader) -> Probe<'a> {
        Probe {
            keys,
            region: self.check.nomad_region.as_deref().unwrap_or("global"),
            timeout: self.check.timeout,
        }
    }

    async fn explain(&self, error: &Error, seen: &Observation) -> Finding {
        let finding = to_finding(error);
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
    async fn ask_gates(&self, seen: &Observation, report: &mut ServerReport) {
        let Gates { new_ca, bundle, candidate, retired } = &self.gates;
        let trial = async |keys: &Keyloader| match seen.is_verified {
            true => Some(self.probe(keys).observe(&seen.target).await),
            false => None,
        };
        let mut is_open = false;
        if self.check.finds_open_servers {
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
        let (mut trials, tried) =
            (vec![(&*ours, seen)], candidate.as_ref().map(Keyloader::current));
        let outcome = match candidate {
            Some(keys) => trial(keys).await,
            None => None,
        };
        if let Some(leaf) = &tried {
            let verdict = outcome.as_ref().map(|trial| accepts(leaf, trial));
            report.answer(Question::AcceptsCandidate, verdict);
            trials.extend(outcome.as_ref().map(|trial| (&**leaf, trial)));
        }
        if let Some(file) = new_ca {
            let verdict = seen
                .is_verified
                .then(|| if is_open { Ok(()) } else { trusts(file, &trials, &ours, seen) });
            report.answer(Question::TrustsCa, verdict);
        }
        if let Some(bundle) = bundle {
            report.answer(
                Question::ChainsToBundle,
                (!seen.chain.is_empty()).then(|| chains_to(&bundle.current(), seen)),
            );
        }
        if let Some(keys) = retired {
            report.answer(
                Question::RefusesRetired,
                trial(keys).await.map(|trial| refuses(&keys.current(), &trial)),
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
    let headline = error.message().strip_suffix(&finding.to_string()).unwrap_or_default();
    let fault = if error.kind() == ErrorKind::CertificateRefused {
        Fault::Refused
    } else {
        finding.fault()
    };
    let told =
        Finding::critical(fault, format!("{server}: {headline}{}", finding.cause()), finding.fix());
    told.at_any(finding.path())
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
