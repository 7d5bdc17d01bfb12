//! Diagnoses an identity's files, and a connection made with them.
//!
//! ```no_run
//! # async fn run() -> Result<(), freshtls::Error> {
//! use freshtls::{Files, check::Check};
//!
//! let files = Files::new("cert.pem", "key.pem", "ca.pem");
//! for finding in Check::new(files).connect("https://127.0.0.1:8501").run().await?.findings {
//!     println!("{:?}: {finding}", finding.severity());
//! }
//! # Ok(()) }
//! ```

mod files;
mod server;

use std::time::Duration;

use crate::redact::Redacted;
use crate::task::blocking;
use crate::{Certificate, Error, Fault, Files, Finding, Keyloader, Severity};

/// What to diagnose.
#[derive(Clone, Debug)]
#[must_use = "a check does nothing until it is run"]
pub struct Check {
    files: Files,
    margin: Margin,
    nomad_region: Option<String>,
    address: Option<String>,
    server_name: Redacted<Option<String>>,
    timeout: Duration,
}

/// How near an expiry must be to earn a warning.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Margin {
    /// This part of the certificate's lifetime, from 0 to 1.
    Fraction(f64),
    /// This much time.
    Time(Duration),
}

impl Check {
    /// Checks `files`, and connects to nothing.
    pub fn new(files: Files) -> Self {
        let timeout = Duration::from_secs(10);
        Self {
            files,
            margin: Margin::Fraction(crate::identity::LATE_FRACTION),
            nomad_region: None,
            address: None,
            server_name: Redacted(None),
            timeout,
        }
    }

    /// When to warn of expiry. Default: 4% of the lifetime, as consul-template renews only when
    /// 5 to 14% is left.
    pub fn margin(self, margin: Margin) -> Self {
        Self { margin, ..self }
    }

    /// Also applies the rule of Nomad's RPC port for names, in this region.
    pub fn nomad_region(self, region: impl Into<String>) -> Self {
        Self { nomad_region: Some(region.into()), ..self }
    }

    /// Also makes a real request, with no token, to `https://host:port` or `nomad://host:port`.
    pub fn connect(self, address: impl Into<String>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// The name to verify the server as. Default: its host, or `server.<region>.nomad`.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Redacted(Some(name.into())), ..self }
    }

    /// The limit for reaching the server. Default: 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs the check. Cancel safe.
    ///
    /// # Errors
    /// Only when the address or the server name is not valid. Faults are findings.
    pub async fn run(mut self) -> Result<Report, Error> {
        let target = self.address.as_deref().map(server::Target::parse).transpose()?;
        self.server_name.0.as_deref().map(crate::tls::server_name).transpose()?;
        if matches!(target, Some(server::Target::Nomad(_))) {
            self.nomad_region.get_or_insert_with(|| "global".into());
        }
        let check = self.clone();
        let (mut report, generation) = blocking(move || files::examine(&check)).await;
        if let Some((target, generation)) = target.zip(generation) {
            server::examine(&self, &target, &Keyloader::fixed("check", generation), &mut report)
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

/// What a [`Check`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Every certificate that could be read.
    pub certificates: Vec<(Role, Certificate)>,
    /// The worst first.
    pub findings: Vec<Finding>,
    /// Whether a server answered a request.
    pub answered: bool,
}

impl Report {
    /// The severity of the worst finding.
    pub fn worst(&self) -> Option<Severity> {
        self.findings.iter().map(Finding::severity).max()
    }
}

/// What a certificate in a [`Report`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Ours.
    Leaf,
    /// An intermediate that goes with ours.
    Chain,
    /// A trust root.
    Ca,
    /// The server's.
    Server,
}

impl Role {
    /// In lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Leaf => "leaf",
            Self::Chain => "chain",
            Self::Ca => "ca",
            Self::Server => "server",
        }
    }
}
