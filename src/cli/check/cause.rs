//! Finds the one cause behind many findings: a CA that has expired.

use crate::check::report::{Report, Role};
use crate::error::finding::{Fault, Finding, Severity};
use crate::identity::certificate::Certificate;
use crate::util::time::Timestamp;

/// Set if the report has failures that the end of a CA explains.
pub(super) fn expired_ca(report: &Report, now: Timestamp) -> Option<Finding> {
    report.findings.iter().find(|it| it.severity() == Severity::Critical && follows_from_it(it))?;
    let mut known: Vec<_> = report.certificates.iter().map(|(_, it)| it).collect();
    known.extend(report.servers.iter().flat_map(|server| &server.chain));
    let own = report.certificates.iter().filter(|(role, _)| *role == Role::Leaf).map(|(_, it)| it);
    let mut leaves = own.chain(report.servers.iter().filter_map(|server| server.chain.first()));
    let ca = leaves.find_map(|leaf| topmost_expired(leaf, &known, now))?;
    let kind = if ca.is_self_signed() { "root" } else { "intermediate" };
    let cause = format!(
        "the {kind} CA {} has expired at {}, so no certificate under it works",
        ca.shown_subject(),
        ca.not_after()
    );
    let fix = format!(
        "rotate the CA, and issue every certificate anew (docs/running-a-cluster.md, \"If the {kind} has expired\")"
    );
    Some(Finding::critical(Fault::Expired, cause, fix))
}

pub(super) fn follows_from_it(finding: &Finding) -> bool {
    use Fault::*;
    matches!(finding.fault(), Expired | Refused | UnknownIssuer | CaExpiresFirst | ExpiresSoon)
}

/// A CA counts as expired only if it has no other certificate that is still valid.
fn topmost_expired<'a>(
    leaf: &'a Certificate,
    known: &[&'a Certificate],
    now: Timestamp,
) -> Option<&'a Certificate> {
    let mut link = leaf;
    let mut expired = None;
    for _ in 0..MAX_DEPTH {
        let issuers = known.iter().filter(|it| **it != link && link.is_issued_by(it));
        let Some(issuer) = issuers.max_by_key(|it| it.not_after()) else { break };
        if issuer.not_after() < now {
            expired = Some(*issuer);
        }
        if issuer.is_self_signed() {
            break;
        }
        link = issuer;
    }
    expired
}

const MAX_DEPTH: usize = 8;
