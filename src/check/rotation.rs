//! The three questions of a CA rotation. Whatever is not known for certain is not safe.

use std::path::PathBuf;

use rustls::pki_types::UnixTime;

use super::builder::Check;
use super::files::load_once;
use super::probe::Observation;
use super::stale::{CertFile, RELOAD_CAS};
use super::target::Protocol;
use crate::error::finding::{Fault, Finding, Severity};
use crate::hashicorp::nomad::names::nomad_name_fault;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::source::files::paths::Files;
use crate::tls::distrust::distrust;
use crate::tls::names::server_name;
use crate::tls::predicted_refusal::predicted_refusal;
use crate::tls::verify::verify_server;
use crate::util::time::Timestamp;

/// The files that the questions name.
#[derive(Default)]
pub(super) struct RotationChecks {
    pub(super) new_ca: Option<CertFile>,
    pub(super) bundle: Option<Keyloader>,
    pub(super) candidate: Option<Keyloader>,
    pub(super) retired: Option<Keyloader>,
}

impl RotationChecks {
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

/// A fault of the certificate itself, for which the server would refuse it whatever CAs it has.
pub(super) fn own_fault(
    identity: &Generation,
    seen: &Observation,
    region: &str,
) -> Option<Finding> {
    let mut faults = identity.date_faults(Timestamp::now());
    faults.extend(predicted_refusal(identity));
    if seen.target.protocol == Protocol::NomadRpc {
        faults.extend(identity.leaf().and_then(|leaf| nomad_name_fault(leaf, region)));
    }
    faults.into_iter().find(|fault| fault.severity() == Severity::Critical)
}

/// Whether the chain that the server has presented would pass with only the roots of `bundle`.
pub(super) fn chains_to(bundle: &Generation, seen: &Observation) -> Result<(), Finding> {
    let name = seen.target.server_name.as_deref().unwrap_or_default();
    let chain: Vec<_> = seen.chain.iter().map(|link| link.der().clone()).collect();
    let unknown = |why: String| {
        let cause = format!("{}: its certificate could not be judged: {why}", seen.target.address);
        Finding::critical(Fault::Unconfirmed, cause, "see what the other findings say of it")
    };
    let (leaf, rest) =
        chain.split_first().ok_or_else(|| unknown("it has presented none".into()))?;
    let expected = server_name(name).map_err(|error| unknown(error.to_string()))?;
    let why = match verify_server(bundle, leaf, rest, &expected, UnixTime::now()) {
        Ok(_) => return Ok(()),
        Err(rustls::Error::InvalidCertificate(error)) => {
            distrust(&error, &seen.chain, name, bundle)
        }
        Err(error) => return Err(unknown(error.to_string())),
    };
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
pub(super) fn accepts(
    candidate: &Generation,
    trial: &Observation,
    region: &str,
) -> Result<(), Finding> {
    let finding = match trial.accepts() {
        Some(true) => return Ok(()),
        Some(false) => own_fault(candidate, trial, region).unwrap_or_else(|| {
            let cause = format!("{} refuses this certificate", trial.target.address);
            let fix = format!(
                "see that this file has its intermediates, add its CA to the server's CA file, and \
                 {RELOAD_CAS}"
            );
            Finding::critical(Fault::Refused, cause, fix)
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
pub(super) fn refuses(
    retired: &Generation,
    trial: &Observation,
    region: &str,
) -> Result<(), Finding> {
    let server = &trial.target.address;
    let finding = match trial.accepts() {
        Some(false) => {
            let Some(fault) = own_fault(retired, trial, region) else { return Ok(()) };
            let cause =
                format!("{server} would refuse this certificate under any CA: {}", fault.cause());
            Finding::critical(Fault::Unconfirmed, cause, "give an old leaf that it used to accept")
        }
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
