//! What a check has found.

use crate::error::finding::{Finding, Severity};
use crate::identity::certificate::Certificate;

/// What a [`Check`](super::Check) found.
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
