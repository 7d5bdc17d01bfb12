//! The three questions of a CA rotation. Whatever is not known for certain is not safe.

use std::path::PathBuf;

use rustls::pki_types::UnixTime;

use super::builder::Check;
use super::files::load_once;
use super::probe::Observation;
use super::stale::{CertFile, RELOAD_CAS};
use crate::error::finding::{Fault, Finding, Severity};
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::source::files::paths::Files;
use crate::tls::distrust::distrust;
use crate::tls::names::server_name;
use crate::tls::objections::objection;
use crate::tls::verify::verify_server;
use crate::util::time::Timestamp;

/// The files that the questions name.
#[derive(Default)]
pub(super) struct Gates {
    pub(super) new_ca: Option<CertFile>,
    pub(super) bundle: Option<Keyloader>,
    pub(super) candidate: Option<Keyloader>,
    pub(super) retired: Option<Keyloader>,
}

impl Gates {
    /// Blocks.
    pub(super) fn load(check: &Check) -> Result<Self, Finding> {
        let leaf = |(cert, key): &(PathBuf, PathBuf)| {
            let keys = load_once(&check.files.clone().with_pair(cert, key))?;
            let expired = keys.current().date_faults(Timestamp::now()).into_iter().next();
            expired.map_or(Ok(keys), |fault| {
                Err(fault.with_fix("give one that is valid now, since any server refuses this one"))
            })
        };
        Ok(Self {
            new_ca: check.new_ca.as_deref().map(CertFile::read).transpose()?,
            bundle: check
                .bundle
                .as_ref()
                .map(|path| load_once(&Files::trust_only(path)))
                .transpose()?,
            candidate: check.candidate.as_ref().map(leaf).transpose()?,
            retired: check.retired.as_ref().map(leaf).transpose()?,
        })
    }
}

/// Whether the server accepts each CA in `file`. `trials` are the leaves that it was shown, and
/// `ours` has the CAs that we know.
pub(super) fn trusts(
    file: &CertFile,
    trials: &[(&Generation, &Observation)],
    ours: &Generation,
    seen: &Observation,
) -> Result<(), Finding> {
    let (server, all) = (&seen.target.address, &file.certificates);
    let unconfirmed = |why: String| {
        let fix = "prove it with a leaf from that CA (--accepts)";
        Finding::critical(Fault::Unconfirmed, format!("{server} {why}"), fix).at(&file.path)
    };
    for ca in
        all.iter().filter(|ca| !all.iter().any(|above| above != *ca && ca.is_issued_by(above)))
    {
        let proof = trials
            .iter()
            .filter(|(leaf, _)| descends_from(leaf, ca))
            .find_map(|(_, trial)| trial.accepts());
        let hints = seen.hints.as_deref().unwrap_or_default();
        let named = hints.iter().filter(|subject| *subject == ca.raw_subject()).count();
        let has_twin = ours.roots().chain(all).any(|other| {
            other.subject() == ca.subject() && other.raw_public_key() != ca.raw_public_key()
        }) || seen
            .chain
            .iter()
            .any(|link| link.issuer() == ca.subject() && !link.is_issued_by(ca));
        match (proof, named) {
            (Some(true), _) => {}
            (None, _) if hints.is_empty() => {
                return Err(unconfirmed("does not say which CAs it accepts".into()));
            }
            (Some(false), _) | (None, 0) => {
                let cause = format!("{server} does not accept the CA {}", ca.subject());
                let fix = format!("add it to the server's CA file, and {RELOAD_CAS}");
                return Err(Finding::critical(Fault::CaNotTrusted, cause, fix).at(&file.path));
            }
            (None, 1) if has_twin => {
                return Err(unconfirmed(format!(
                    "accepts one CA named {}, but two CAs have that name",
                    ca.subject()
                )));
            }
            (None, _) => {}
        }
    }
    Ok(())
}

fn descends_from(identity: &Generation, ca: &Certificate) -> bool {
    // A cross-signed chain could have been accepted by way of another root.
    identity.intermediates().last().or(identity.leaf()).is_some_and(|top| top.is_issued_by(ca))
        && identity.intermediates().len() == identity.path().len()
}

/// Whether the chain that the server has presented would pass with only the roots of `bundle`.
pub(super) fn chains_to(bundle: &Generation, seen: &Observation) -> Result<(), Finding> {
    let name = seen.target.server_name.as_deref().unwrap_or_default();
    let chain: Vec<_> = seen.chain.iter().map(|link| link.der().clone()).collect();
    let error = match (chain.split_first(), server_name(name)) {
        (Some((leaf, rest)), Ok(expected)) => {
            match verify_server(bundle, leaf, rest, &expected, UnixTime::now()) {
                Ok(_) => return Ok(()),
                Err(rustls::Error::InvalidCertificate(error)) => error,
                Err(_) => rustls::CertificateError::BadEncoding,
            }
        }
        _ => rustls::CertificateError::BadEncoding,
    };
    let why = distrust(&error, &seen.chain, name, bundle);
    let cause = format!(
        "{}: its certificate does not pass under this bundle alone: {}",
        seen.target.address,
        why.cause()
    );
    Err(bundle.in_ca(Finding::critical(
        why.fault(),
        cause,
        "give it a certificate from the new CA, with its chain, and send it SIGHUP",
    )))
}

/// Whether the server has accepted the leaf of `candidate`.
pub(super) fn accepts(candidate: &Generation, trial: &Observation) -> Result<(), Finding> {
    let finding = match trial.accepts() {
        Some(true) => return Ok(()),
        Some(false) => objection(candidate).filter(|it| it.severity() == Severity::Critical).unwrap_or_else(|| {
            let fix = format!("see that this file has its intermediates, add its CA to the server's CA file, and {RELOAD_CAS}");
            Finding::critical(Fault::Refused, format!("{} refuses this certificate", trial.target.address), fix)
        }),
        None => no_verdict(trial),
    };
    Err(candidate.in_cert(finding))
}

fn no_verdict(trial: &Observation) -> Finding {
    let cause = format!("{} neither accepted nor refused this certificate", trial.target.address);
    Finding::critical(Fault::Unconfirmed, cause, "see the server's log, and try again")
}

/// Whether the server has refused the leaf of `retired`.
pub(super) fn refuses(retired: &Generation, trial: &Observation) -> Result<(), Finding> {
    let server = &trial.target.address;
    let finding = match trial.accepts() {
        Some(false) => return Ok(()),
        Some(true) => Finding::critical(
            Fault::StillAccepted,
            format!("{server} still accepts this certificate"),
            format!(
                "have it require certificates, remove the old CA from its CA file, and {RELOAD_CAS}"
            ),
        ),
        None => no_verdict(trial),
    };
    Err(retired.in_cert(finding))
}
