//! Describes files of certificates, and finds the keys among them.

use std::path::Path;

use crate::check::builder::Margin;
use crate::check::files::{expiring, exposed_key, load_once};
use crate::check::go_warnings::root_warning;
use crate::check::report::{Report, Role};
use crate::config::client_settings::ClientSettings;
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::printable::printable;
use crate::identity::certificate::Certificate;
use crate::identity::chain::{certificates_in, presumed_leaf};
use crate::identity::generation::{Generation, date_fault};
use crate::identity::material::Material;
use crate::identity::provider::default_provider;
use crate::refresh::read::read_file;
use crate::source::files::paths::Files;
use crate::tls::go_rules::GoRefusal;
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

/// A report for each file, with its name. Of `flags`, only the password and the CA count. Blocks.
pub(super) fn describe_all(
    files: &[NamedBytes],
    flags: &ClientSettings,
    margin: Margin,
) -> Vec<(String, Report)> {
    let described: Vec<_> = files.iter().map(|file| describe(file, flags, margin)).collect();
    let certificates: Vec<_> =
        files.iter().zip(&described).filter(|it| it.1.is_ok()).map(|it| it.0).collect();
    let mut reports = Vec::new();
    for (file, outcome) in files.iter().zip(&described) {
        let report = match outcome {
            Ok(report) => report.clone(),
            Err(finding) if finding.fault() == Fault::WrongContent && !certificates.is_empty() => {
                as_key(file, &certificates, flags)
            }
            Err(finding) => finding.clone().into(),
        };
        reports.push((printable(file.path.display()), report));
    }
    reports
}

/// `file` holds no certificate, and came with those that do.
fn as_key(file: &NamedBytes, certificates: &[&NamedBytes], flags: &ClientSettings) -> Report {
    let password = flags.key_password_file.as_deref().and_then(|path| read_file(path).ok());
    let mut is_key = false;
    let mut finding =
        Finding::skipped("it holds no certificate, and no key that can be read", "none is needed");
    for cert in certificates {
        let material = Material {
            cert: Some((*cert).clone()),
            key: Some(file.clone()),
            key_password: password.clone(),
            ..Material::default()
        };
        match Generation::parse(&material, default_provider(), Timestamp::now()) {
            Ok(_) => {
                finding =
                    Finding::skipped(format!("it is the key of {:?}", cert.path), "none is needed");
                is_key = true;
                break;
            }
            Err(fault) if fault.fault() == Fault::KeyMismatch => {
                let cause = "this key belongs to none of the certificates that came with it";
                finding = Finding::critical(
                    Fault::KeyMismatch,
                    cause,
                    "write both from the same issuance",
                );
                is_key = true;
            }
            Err(_) => {}
        }
    }
    let mut report = Report::from(finding.at(&file.path));
    report.findings.extend(exposed_key(&file.path).filter(|_| is_key));
    report.sort();
    report
}

fn describe(file: &NamedBytes, flags: &ClientSettings, margin: Margin) -> Result<Report, Finding> {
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

pub(super) fn foreign(chain: &[Certificate], ca: &Path) -> Result<Option<Finding>, Finding> {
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
    let fix =
        "name the CA file that has it; if it is an intermediate, append it to the certificate";
    Ok(Some(Finding::critical(Fault::UnknownIssuer, cause, fix).at(ca)))
}
