//! Compares what a server uses with the files that it should have loaded.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use x509_parser::prelude::{FromDer, X509Name};

use super::probe::Observation;
use crate::error::finding::{Fault, Finding, Severity};
use crate::identity::certificate::Certificate;
use crate::identity::chain::{certificates_in, presumed_leaf};
use crate::refresh::read::read_file;
use crate::util::time::Timestamp;

pub(crate) struct CertFile {
    pub(crate) path: PathBuf,
    /// There is at least one, and none is repeated.
    pub(crate) certificates: Vec<Certificate>,
    pub(super) changed: Timestamp,
}

impl CertFile {
    /// Blocks.
    pub(crate) fn read(path: &Path) -> Result<Self, Finding> {
        let mut certificates = Vec::new();
        for certificate in certificates_in(&read_file(path)?, None)? {
            if !certificates.contains(&certificate) {
                certificates.push(certificate);
            }
        }
        // A rename or a swapped link leaves the time of the content as it was.
        let changed = [path.metadata(), path.symlink_metadata()]
            .into_iter()
            .flatten()
            .map(|file| file.ctime())
            .max();
        Ok(Self {
            path: path.into(),
            certificates,
            changed: Timestamp::from_unix(changed.unwrap_or_default()),
        })
    }

    pub(crate) fn leaf(&self) -> &Certificate {
        presumed_leaf(&self.certificates)
    }

    /// Set when the server, which has presented a chain, has presented another than this file's.
    pub(crate) fn differs_from_chain(&self, seen: &Observation) -> Option<Finding> {
        let served = seen.chain.first()?;
        let wanted = self.leaf();
        let cause = if served != wanted {
            format!(
                "presents serial {} (expiry {}), but the file has serial {}",
                served.serial(),
                served.not_after().relative_to(Timestamp::now()),
                wanted.serial()
            )
        } else {
            let issuer = self
                .certificates
                .iter()
                .find(|issuer| wanted.is_issued_by(issuer) && !issuer.is_self_signed())?;
            if seen.chain.contains(issuer) {
                return None;
            }
            format!(
                "presents the file's leaf, but not its intermediate ({})",
                issuer.shown_subject()
            )
        };
        let fix = "send the server SIGHUP. If that does not help, its log says why it cannot load the file, or it reads another one";
        Some(self.stale(seen, &cause, fix))
    }

    /// Set when the CAs that the server names are not those of this file.
    pub(crate) fn differs_from_hints(&self, seen: &Observation) -> Option<Finding> {
        let mut extra: Vec<&[u8]> = seen
            .hints
            .as_ref()
            .filter(|hints| !hints.is_empty())?
            .iter()
            .map(Vec::as_slice)
            .collect();
        let mut missing = Vec::new();
        for ca in &self.certificates {
            match extra.iter().position(|subject| *subject == ca.raw_subject()) {
                Some(index) => drop(extra.remove(index)),
                None => missing.push(ca.shown_subject()),
            }
        }
        let mut extra: Vec<_> = extra
            .into_iter()
            .map(|subject| match X509Name::from_der(subject) {
                Ok((_, name)) if name.iter().next().is_some() => name.to_string(),
                Ok(_) | Err(_) => "a CA with no readable name".into(),
            })
            .collect();
        // Consul adds the CAs of Connect to those of its file.
        extra.retain(|subject| !is_mesh_ca(subject));
        let cause = match (missing.first(), extra.first()) {
            (Some(missing), _) => format!("does not accept {missing}, which the file has"),
            (None, Some(extra)) => format!("still accepts {extra}, which the file does not have"),
            (None, None) => return None,
        };
        Some(self.stale(seen, &cause, RELOAD_CAS))
    }

    fn stale(&self, seen: &Observation, cause: &str, fix: &str) -> Finding {
        let changed = self
            .changed
            .relative_to(Timestamp::now().max(Timestamp::from_unix(self.changed.unix() + 1)));
        Finding::critical(
            Fault::Stale,
            format!("{} {cause}; the file changed {changed}", seen.target.address),
            fix,
        )
        .at(&self.path)
    }

    /// Turns a difference into a note while the server still has time to reload.
    pub(super) fn with_grace(&self, finding: Finding, grace: Duration) -> Finding {
        let age = Timestamp::now().unix().saturating_sub(self.changed.unix()).max(0).unsigned_abs();
        if age < grace.as_secs() {
            finding.adding("that is within the grace period").with_severity(Severity::Note)
        } else {
            finding
        }
    }
}

pub(super) fn is_mesh_ca(subject: &str) -> bool {
    subject.contains("CN=Consul CA ") || subject.ends_with(".consul")
}

pub(crate) const RELOAD_CAS: &str = "send the server SIGHUP. Vault reads tls_client_ca_file only at its start, so restart and unseal it";
