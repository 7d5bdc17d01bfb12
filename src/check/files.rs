//! The part of a check that needs no server. It loads as a keyloader does, then looks further.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::builder::{Check, Margin};
use super::go_warnings::ca_file_warnings;
use super::report::{Report, Role};
use crate::error::finding::{Fault, Finding, Severity};
use crate::error::printable::shell_word;
use crate::hashicorp::nomad::names::nomad_name_fault;
use crate::identity::certificate::Certificate;
use crate::identity::chain::certificates_in;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::material::Material;
use crate::identity::provider::default_provider;
use crate::source::files::paths::Files;
use crate::tls::predicted_refusal::predicted_refusal;
use crate::util::time::Timestamp;

/// Blocks.
pub(super) fn examine_files(check: &Check) -> (Report, Option<Generation>) {
    let mut report = Report::default();
    let mut paths = check.files.paths();
    paths.dedup();
    let generation = match check.files.read() {
        Ok(material) => load(material, &mut report),
        // Loading stops at the first file that cannot be read, but an operator wants all of them.
        Err(first) => {
            report.findings = check.files.read_faults();
            report.findings.retain(|other| *other != first);
            report.findings.insert(0, first);
            None
        }
    };
    if let Some(generation) = &generation {
        report.certificates.extend(generation.leaf().map(|leaf| (Role::Leaf, leaf.clone())));
        report
            .certificates
            .extend(generation.intermediates().iter().map(|issuer| (Role::Chain, issuer.clone())));
        report.certificates.extend(generation.roots().map(|root| (Role::Ca, root.clone())));
        report
            .findings
            .extend(dates(generation, check.margin).into_iter().chain(fitness(generation, check)));
        report.findings.extend(ca_file_warnings(generation));
        report.findings.extend_from_slice(generation.notes());
    }
    // With swapped arguments, what is named as the key is no secret.
    if !report.findings.iter().any(|finding| finding.fault() == Fault::WrongContent) {
        report.findings.extend(check.files.key().and_then(exposed_key));
    }
    let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    report.findings.extend(
        paths.iter().filter_map(|path| bind_mount(path, &String::from_utf8_lossy(&mounts))),
    );
    (report, generation)
}

/// An identity that is never reloaded. Its dates are not judged. Blocks.
pub(crate) fn load_once(files: &Files) -> Result<Keyloader, Finding> {
    let generation = Generation::parse(&files.read()?, default_provider(), Timestamp::now())?;
    Ok(Keyloader::fixed("check", generation))
}

fn load(material: Material, report: &mut Report) -> Option<Generation> {
    let provider = default_provider();
    let build =
        |material: &Material| Generation::parse(material, provider.clone(), Timestamp::now());
    let first = match build(&material) {
        Ok(generation) => return Some(generation),
        Err(first) => first,
    };
    let ours = material
        .cert
        .iter()
        .flat_map(|cert| certificates_in(cert, material.key_password.as_ref()))
        .flatten();
    report
        .certificates
        .extend(ours.map(|each| (if each.is_ca() { Role::Chain } else { Role::Leaf }, each)));
    match build(&Material { cert: None, ..material }) {
        Ok(trust) => report.certificates.extend(trust.roots().map(|root| (Role::Ca, root.clone()))),
        Err(second) if second != first => report.findings.push(second),
        Err(_) => {}
    }
    report.findings.insert(0, first);
    None
}

fn dates(generation: &Generation, margin: Margin) -> Vec<Finding> {
    let now = Timestamp::now();
    let mut findings = generation.date_faults(now);
    let soon = generation.leaf().and_then(|leaf| expiring("the certificate", leaf, margin));
    findings.extend(soon.map(|finding| generation.in_cert(finding)));
    let issuers = generation.path().iter().map(|issuer| ("the intermediate", issuer, true));
    for (what, issuer, in_cert) in issuers.chain(generation.ca().map(|ca| ("the CA", ca, false))) {
        let is_ours = in_cert || generation.anchor().is_some();
        let outlived = generation
            .leaf()
            .filter(|leaf| is_ours && leaf.not_after() > issuer.not_after())
            .map(|leaf| {
                let subject = issuer.shown_subject();
                let end = issuer.not_after();
                let cause = format!(
                    "{what} ({subject}) expires at {end} ({}), before the leaf at {}",
                    end.relative_to(now),
                    leaf.not_after()
                );
                let finding = Finding::warning(
                    Fault::CaExpiresFirst,
                    cause,
                    "renew the CA; the identity stops working when it expires",
                );
                if end < now { finding.with_severity(Severity::Critical) } else { finding }
            });
        let found = expiring(what, issuer, margin).into_iter().chain(outlived);
        findings.extend(found.map(|finding| {
            if in_cert { generation.in_cert(finding) } else { generation.in_ca(finding) }
        }));
    }
    findings
}

pub(crate) fn expiring(what: &str, certificate: &Certificate, margin: Margin) -> Option<Finding> {
    let end = certificate.not_after();
    let limit = match margin {
        Margin::Fraction(part) => part * (end.unix() - certificate.not_before().unix()) as f64,
        Margin::Time(time) => time.as_secs_f64(),
    };
    let left = end.unix() - Timestamp::now().unix();
    if left < 0 || left as f64 >= limit {
        return None;
    }
    let cause = format!(
        "{what} ({}) expires {}, at {end}",
        certificate.shown_subject(),
        end.relative_to(Timestamp::now())
    );
    Some(Finding::warning(
        Fault::ExpiresSoon,
        cause,
        "renew it; if that is automatic, find out why it is late",
    ))
}

/// What a server may hold against a certificate that loads.
fn fitness(generation: &Generation, check: &Check) -> Vec<Finding> {
    let Some(leaf) = generation.leaf() else { return Vec::new() };
    let nomad_name = match &check.nomad_region {
        Some(region) => nomad_name_fault(leaf, region),
        // Nobody said that it is for the RPC port, but its name suggests Nomad.
        None if check.targets.is_empty() => {
            let region = leaf
                .dns_names()
                .iter()
                .find_map(|name| Some(name.strip_suffix(".nomad")?.split_once('.')?.1));
            region
                .and_then(|region| nomad_name_fault(leaf, region))
                .map(|finding| finding.with_severity(Severity::Warning))
        }
        None => None,
    };
    let found = [predicted_refusal(generation), nomad_name, generation.unanchored()];
    found.into_iter().flatten().map(|finding| generation.in_cert(finding)).collect()
}

pub(crate) fn exposed_key(path: &Path) -> Option<Finding> {
    let mode =
        path.metadata().ok().filter(|file| file.is_file() && file.mode() & 0o004 != 0)?.mode()
            & 0o7777;
    let fix =
        format!("run `chmod o-r {}`, and set `perms = 0600` in its template", shell_word(path));
    Some(
        Finding::warning(
            Fault::KeyExposed,
            format!("the key has mode {mode:04o}, so others can read it"),
            fix,
        )
        .at(path),
    )
}

fn bind_mount(path: &Path, mountinfo: &str) -> Option<Finding> {
    let file = path.canonicalize().ok().filter(|file| file.is_file())?;
    let escapes = [("\\", "\\134"), (" ", "\\040"), ("\t", "\\011"), ("\n", "\\012")];
    let mut listed = file.to_string_lossy().into_owned();
    for (raw, escaped) in escapes {
        listed = listed.replace(raw, escaped);
    }
    mountinfo.lines().find(|line| line.split(' ').nth(4) == Some(&listed))?;
    let cause = "the file is a bind mount of its own, which keeps the old content when the original is replaced";
    Some(
        Finding::warning(
            Fault::BindMount,
            cause,
            "mount its directory instead (in Kubernetes, without subPath)",
        )
        .at(path),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mounted_file_is_found_and_a_mounted_directory_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let real = directory.path().canonicalize().unwrap();
        let file = real.join("my cert.pem");
        std::fs::write(&file, "").unwrap();
        let line = |point: String| {
            format!("36 35 98:0 /host/cert.pem {point} rw,noatime master:1 - ext4 /dev/root rw\n")
        };
        assert_eq!(
            bind_mount(&file, &line(format!("{}/my\\040cert.pem", real.display())))
                .unwrap()
                .fault(),
            Fault::BindMount
        );
        assert_eq!(bind_mount(&file, &line(real.display().to_string())), None);
    }
}
