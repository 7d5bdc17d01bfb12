//! What a check has found.

use crate::error::finding::{Fault, Finding, Severity};
use crate::identity::certificate::Certificate;
use crate::util::time::Timestamp;

/// What a [`Check`](super::Check) found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Every certificate that could be read.
    pub certificates: Vec<(Role, Certificate)>,
    /// The worst first. They include those of the servers.
    pub findings: Vec<Finding>,
    /// Whether a server answered a request.
    pub answered: bool,
    /// One for each server that was to be examined.
    pub servers: Vec<ServerReport>,
}

/// What one server has shown.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ServerReport {
    /// Such as `https://127.0.0.1:8501`.
    pub url: String,
    /// What it presented, leaf first, whether or not that passed.
    pub chain: Vec<Certificate>,
    /// When the first certificate on its path expires, from its leaf up to our root.
    pub not_after: Option<Timestamp>,
    /// Each question that was asked. `None` means that it could not be found out.
    pub answers: Vec<(Question, Option<bool>)>,
    /// What is wrong with it.
    pub findings: Vec<Finding>,
    /// Whether it answered a request.
    pub answered: bool,
}

impl ServerReport {
    pub(super) fn answer(&mut self, question: Question, verdict: Option<Result<(), Finding>>) {
        let answer = match &verdict {
            Some(Err(finding)) if finding.fault() == Fault::Unconfirmed => None,
            verdict => verdict.as_ref().map(Result::is_ok),
        };
        self.answers.push((question, answer));
        self.findings.extend(verdict.and_then(Result::err));
    }
}

/// What a server can be asked. Yes is always the good answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Question {
    /// Does its certificate pass?
    Verifies,
    /// Does it accept ours?
    AcceptsUs,
    /// Does it refuse a client with no certificate?
    RequiresCertificate,
    /// Does it present the certificate in its file?
    ServesFile,
    /// Does it accept just the CAs in its file?
    ServesCaFile,
    /// Does it accept the new CA?
    TrustsCa,
    /// Does it accept the candidate leaf?
    AcceptsCandidate,
    /// Does its certificate pass under the new bundle alone?
    ChainsToBundle,
    /// Does it refuse the retired leaf?
    RefusesRetired,
}

impl Question {
    /// A name for scripts, which does not change between releases.
    pub fn name(self) -> &'static str {
        match self {
            Self::Verifies => "verifies",
            Self::AcceptsUs => "lets_us_in",
            Self::RequiresCertificate => "mutual",
            Self::ServesFile => "serves",
            Self::ServesCaFile => "serves_ca",
            Self::TrustsCa => "trusts",
            Self::AcceptsCandidate => "accepts",
            Self::ChainsToBundle => "chains_to",
            Self::RefusesRetired => "refuses",
        }
    }
}

impl From<Finding> for Report {
    fn from(finding: Finding) -> Self {
        Self { findings: vec![finding], ..Self::default() }
    }
}

impl Report {
    /// The severity of the worst finding.
    pub fn worst(&self) -> Option<Severity> {
        self.findings.iter().map(Finding::severity).max()
    }

    pub(crate) fn sort(&mut self) {
        self.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity()));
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
