//! Runs the parts of a check, and weighs what they find.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};

use super::builder::{CONCURRENCY, Check};
use super::files::examine_files;
use super::report::{Question, Report, Role, ServerReport};
use super::rotation::RotationChecks;
use super::server::Examiner;
use super::stale::CertFile;
use super::target::Protocol;
use crate::error::call::Error;
use crate::error::finding::{Fault, Severity};
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::tls::names::server_name;
use crate::util::task::blocking;

impl Check {
    /// Runs the check. Cancel safe.
    ///
    /// # Errors
    /// Only when the server name is not valid. Faults are findings.
    pub async fn run(mut self) -> Result<Report, Error> {
        self.server_name.0.as_deref().map(server_name).transpose()?;
        for target in &mut self.targets {
            target.server_name = target.server_name.take().or(self.server_name.0.clone());
            if target.protocol == Protocol::NomadRpc {
                self.nomad_region.get_or_insert_with(|| "global".into());
            }
        }
        let check = self.clone();
        let (mut report, generation) = blocking(move || examine_files(&check)).await;
        let examiner = match generation.filter(|_| !self.targets.is_empty()) {
            Some(generation) => self.examiner(generation, &mut report).await,
            None => None,
        };
        report.servers = match &examiner {
            Some(examiner) => {
                // A loop, since a closure held across the wait would keep this future from being `Send`.
                let mut all = Vec::new();
                for (index, target) in self.targets.iter().enumerate() {
                    all.push(async move { (index, examiner.examine(target).await) });
                }
                // Unordered, so that a silent server holds up only its own place.
                let mut done: Vec<_> =
                    stream::iter(all).buffer_unordered(CONCURRENCY).collect().await;
                done.sort_by_key(|(index, _)| *index);
                done.into_iter().map(|(_, server)| server).collect()
            }
            None => self
                .targets
                .iter()
                .map(|target| ServerReport { url: target.to_string(), ..Default::default() })
                .collect(),
        };
        report.answered = report.servers.iter().any(|server| server.answered);
        let accepts_us =
            |server: &ServerReport| server.answers.contains(&(Question::AcceptsUs, Some(true)));
        if !report.servers.is_empty() && report.servers.iter().all(accepts_us) {
            // These were guesses at what a server would say, and the servers have now said otherwise.
            for finding in &mut report.findings {
                if matches!(finding.fault(), Fault::MissingIntermediate | Fault::NomadName) {
                    *finding = finding.clone().with_severity(Severity::Note);
                }
            }
        }
        if let [only] = &report.servers[..] {
            report.certificates.extend(only.chain.first().map(|leaf| (Role::Server, leaf.clone())));
        }
        report.findings.extend(report.servers.iter().flat_map(|server| server.findings.clone()));
        report.sort();
        Ok(report)
    }

    /// `None` if a question's file is not usable, which is then in the report.
    async fn examiner(&self, generation: Generation, report: &mut Report) -> Option<Examiner<'_>> {
        let check = self.clone();
        let (rotation, read) = blocking(move || {
            let paths: BTreeSet<_> = check
                .targets
                .iter()
                .flat_map(|it| [&it.cert_file, &it.ca_file])
                .flatten()
                .collect();
            (
                RotationChecks::load(&check),
                Vec::from_iter(paths.into_iter().map(|path| CertFile::read(path))),
            )
        })
        .await;
        let mut files = BTreeMap::new();
        for file in read {
            match file {
                Ok(file) => drop(files.insert(file.path.clone(), file)),
                Err(finding) => report.findings.push(finding),
            }
        }
        let rotation = rotation.map_err(|finding| report.findings.push(finding)).ok()?;
        let anonymous = Keyloader::fixed("check", generation.anonymous());
        let keys = Keyloader::fixed("check", generation);
        Some(Examiner { check: self, keys, anonymous, rotation, files })
    }
}
