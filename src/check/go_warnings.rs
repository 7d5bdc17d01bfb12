//! Warns of what we accept and Go does not, since Nomad, Consul and Vault are written in Go.

use crate::error::finding::{Finding, Severity};
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::path::path_to_root;
use crate::identity::roots::Purpose;
use crate::tls::go_rules::GoRefusal;
use crate::util::time::Timestamp;

/// What a Go client with our CA file would hold against `chain`, which `server` has presented and
/// we have verified.
pub(super) fn served_chain_warnings(
    server: &str,
    chain: &[Certificate],
    ours: &Generation,
) -> Vec<Finding> {
    let mut refusals: Vec<_> = chain.iter().filter_map(GoRefusal::of_encoding).collect();
    if refusals.is_empty() {
        refusals.extend(path_refusal(chain, ours));
    }
    let mut warnings = Vec::new();
    for refusal in refusals {
        let finding = refusal.by("clients");
        let cause = format!("{server}: we accept its chain, but {}", finding.cause());
        warnings.push(Finding::warning(finding.fault(), cause, finding.fix()));
    }
    warnings
}

/// The certificates of our CA file that vouch for others here, and would not in Go.
pub(super) fn ca_file_warnings(ours: &Generation) -> Vec<Finding> {
    // The root of our own chain is judged with that chain.
    let others = ours.roots().filter(|root| Some(*root) != ours.anchor());
    others.filter_map(root_warning).map(|finding| ours.in_ca(finding)).collect()
}

/// Set if `root` vouches for others when it is in our CA file, and would not in Go.
pub(crate) fn root_warning(root: &Certificate) -> Option<Finding> {
    // A server's own certificate may be there to vouch only for itself, which Go allows.
    let is_pinned = !root.names().is_empty();
    let refusal = if root.may_be_anchor() && !is_pinned {
        GoRefusal::of_issuer(root)
    } else {
        GoRefusal::of_encoding(root)
    };
    Some(refusal?.by("programs").with_severity(Severity::Warning))
}

fn path_refusal(chain: &[Certificate], ours: &Generation) -> Option<GoRefusal> {
    let (leaf, pool) = chain.split_first()?;
    if ours.trust().pinned(leaf.der()).is_some() {
        return None;
    }
    let (path, _) = path_to_root(leaf, pool, ours.trust());
    let top = path.last().unwrap_or(leaf);
    let now = Timestamp::now();
    let mut refusal = None;
    // A root that was issued again may stand beside its faulty copy, and Go needs only one.
    for root in ours.roots().filter(|root| root.validity().contains(now) && top.is_issued_by(root))
    {
        refusal = Some(GoRefusal::of_path(leaf, &path, Some(root), Purpose::Servers)?);
    }
    refusal
}
