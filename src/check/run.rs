//! Runs the parts of a check, and weighs what they find.

use super::builder::Check;
use super::files::examine_files;
use super::report::Report;
use super::server::{Target, examine_server};
use crate::error::call::Error;
use crate::error::finding::{Fault, Severity};
use crate::identity::keyloader::Keyloader;
use crate::identity::store::Store;
use crate::util::task::blocking;

impl Check {
    /// Runs the check. Cancel safe.
    ///
    /// # Errors
    /// Only when the address or the server name is not valid. Faults are findings.
    pub async fn run(mut self) -> Result<Report, Error> {
        let target = self.address.as_deref().map(Target::parse).transpose()?;
        self.server_name.0.as_deref().map(crate::tls::names::server_name).transpose()?;
        if matches!(target, Some(Target::Nomad(_))) {
            self.nomad_region.get_or_insert_with(|| "global".into());
        }
        let check = self.clone();
        let (mut report, generation) = blocking(move || examine_files(&check)).await;
        if let Some((target, generation)) = target.zip(generation) {
            examine_server(
                &self,
                &target,
                &Keyloader::new(Store::fixed("check", generation), None),
                &mut report,
            )
            .await?;
        }
        if report.answered {
            // These were guesses at what a server would say, and one has now said otherwise.
            for finding in &mut report.findings {
                if matches!(finding.fault(), Fault::MissingIntermediate | Fault::NomadName) {
                    *finding = finding.clone().with_severity(Severity::Note);
                }
            }
        }
        report.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity()));
        Ok(report)
    }
}
