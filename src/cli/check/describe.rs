//! Describes a file of certificates that comes with no key.

use std::path::Path;

use crate::check::builder::Margin;
use crate::check::files::{expiring, load_once};
use crate::check::go_warnings::root_warning;
use crate::check::report::{Report, Role};
use crate::config::client_settings::ClientSettings;
use crate::error::finding::{Fault, Finding, Severity};
use crate::identity::certificate::Certificate;
use crate::identity::chain::{certificates_in, presumed_leaf};
use crate::identity::generation::date_fault;
use crate::refresh::read::read_file;
use crate::source::files::paths::Files;
use crate::tls::go_rules::GoRefusal;
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

/// Of `flags`, only the password and the CA count. Blocks.
pub(super) fn describe(
    file: &NamedBytes,
    flags: &ClientSettings,
    margin: Margin,
) -> Result<Report, Finding> {
    let password = flags.key_password_file.as_deref().map(read_file).transpose()?;
    let all = certificates_in(file, password.as_ref())?;
    let now = Timestamp::now();
    let mut report = Report::default();
    for certificate in &all {
        let (role, what) = match (certificate.is_ca(), certificate.is_self_signed()) {
            (false, _) => (Role::Leaf, "the certificate"),
            (true, false) => (Role::Chain, "the intermediate"),
            (true, true) => (Role::Ca, "the CA"),
        };
        report.certificates.push((role, certificate.clone()));
        let is_needed = all.len() == 1
            || role == Role::Leaf
            || all.iter().any(|leaf| !leaf.is_ca() && leaf.is_issued_by(certificate));
        let severity = if is_needed { Severity::Critical } else { Severity::Warning };
        let by_go = GoRefusal::of_link(certificate).map(|refusal| refusal.by("servers"));
        if by_go.is_none() {
            report.findings.extend(root_warning(certificate).map(|it| it.at(&file.path)));
        }
        let faults = date_fault(what, certificate, now).into_iter().chain(by_go);
        let found = faults.map(|fault| fault.with_severity(severity)).chain(expiring(
            what,
            certificate,
            margin,
        ));
        report.findings.extend(found.map(|finding| finding.at(&file.path)));
    }
    if let Some(ca) = &flags.ca {
        report.findings.extend(foreign(&all, ca)?);
    }
    report.sort();
    Ok(report)
}

fn foreign(chain: &[Certificate], ca: &Path) -> Result<Option<Finding>, Finding> {
    let ours = load_once(&Files::trust_only(ca))?.current();
    let mut link = presumed_leaf(chain);
    for _ in chain {
        if ours
            .roots()
            .any(|root| link == root || (link.is_issued_by(root) && root.may_be_anchor()))
        {
            return Ok(None);
        }
        link = chain
            .iter()
            .find(|issuer| *issuer != link && link.is_issued_by(issuer))
            .unwrap_or(link);
    }
    let cause = format!(
        "no CA in this file has issued {} (its issuer is {})",
        link.shown_subject(),
        link.shown_issuer()
    );
    let fix = "add that CA to this file; if it is an intermediate, append it to the certificate";
    Ok(Some(Finding::critical(Fault::UnknownIssuer, cause, fix).at(ca)))
}
