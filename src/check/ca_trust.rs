//! Whether a server accepts the certificates of a CA, by its own word or by a leaf's trial.

use x509_parser::parse_x509_certificate;

use super::probe::Observation;
use super::stale::{CertFile, RELOAD_CAS};
use crate::error::finding::{Fault, Finding};
use crate::identity::certificate::Certificate;
use crate::identity::generation::{Generation, date_fault};
use crate::util::time::Timestamp;

/// What one server has shown.
pub(super) struct Shown<'a> {
    pub(super) seen: &'a Observation,
    /// It has the CAs that we know.
    pub(super) ours: &'a Generation,
    /// Leaves that it has accepted, and those that it has refused with no fault of their own.
    pub(super) trials: Vec<(&'a Generation, bool)>,
    /// It lets in a client with no certificate.
    pub(super) is_open: bool,
}

impl Shown<'_> {
    /// Whether it accepts each CA in `file`.
    pub(super) fn trusts(&self, file: &CertFile) -> Result<(), Finding> {
        // A server that asks for no certificate refuses none.
        if self.is_open && self.seen.hints.is_none() {
            return Ok(());
        }
        let all = &file.certificates;
        let mut known: Vec<_> = all.iter().chain(self.ours.roots()).collect();
        known.extend(self.ours.intermediates().iter().chain(self.seen.chain.iter().skip(1)));
        for ca in all {
            if !all.iter().any(|above| above != ca && ca.is_issued_by(above)) {
                self.trusts_one(ca, &known).map_err(|finding| finding.at(&file.path))?;
            }
        }
        Ok(())
    }

    fn trusts_one(&self, ca: &Certificate, known: &[&Certificate]) -> Result<(), Finding> {
        if let Some(fault) = date_fault("the CA", ca, Timestamp::now()) {
            return Err(
                fault.with_fix("name a CA that is valid now, since no server accepts this one")
            );
        }
        let name = ca.shown_subject();
        match self.trial_of(ca) {
            Some(true) => return Ok(()),
            Some(false) if self.times_listed(ca.raw_subject()) == 0 || has_twin(ca, known) => {
                return Err(self.distrusts(format!("refuses a leaf of the CA {name}")));
            }
            Some(false) => {
                return Err(self.unconfirmed(format!("lists the CA {name}, but refuses its leaf")));
            }
            None => {}
        }
        if self.seen.hints.as_ref().is_none_or(Vec::is_empty) {
            return Err(self.unconfirmed("does not say which CAs it accepts".into()));
        }
        let lineage = lineage(ca, known);
        for (depth, link) in lineage.iter().enumerate() {
            if let Some(why) = cannot_vouch(link, depth) {
                return Err(self.distrusts(format!("does not list the CA {name}, and {why}")));
            }
            match self.times_listed(link.raw_subject()) {
                0 => {}
                1 if has_twin(link, known) || self.serves_under_twin_of(link) => {
                    let listed = link.shown_subject();
                    let why = format!("accepts one CA named {listed}, but two CAs have that name");
                    return Err(self.unconfirmed(why));
                }
                _listed => return Ok(()),
            }
        }
        let top = lineage.last().unwrap_or(&ca);
        if !top.is_self_signed() && self.times_listed(top.raw_issuer()) > 0 {
            let issuer = top.shown_issuer();
            let why =
                format!("accepts a CA named {issuer}, but none that we have has signed {name}");
            return Err(self.unconfirmed(why));
        }
        let why = format!("does not accept the CA {name}: it lists neither that nor a CA above it");
        // It may ask for a certificate and never look at it.
        Err(if self.is_open { self.unconfirmed(why) } else { self.distrusts(why) })
    }

    /// What it has made of a leaf whose fate depends on `ca` alone.
    fn trial_of(&self, ca: &Certificate) -> Option<bool> {
        for &(identity, is_accepted) in &self.trials {
            // A cross-signed chain could have been accepted by way of another root.
            if identity.intermediates().len()
                > identity.path().len() + usize::from(sends(identity, ca))
            {
                continue;
            }
            let links: Vec<_> =
                identity.leaf().into_iter().chain(identity.intermediates()).collect();
            let Some(below) = links.iter().position(|link| link.is_issued_by(ca)) else { continue };
            let ends_sooner =
                links[1..=below].iter().any(|it| self.times_listed(it.raw_subject()) > 0);
            let is_whole = ca.is_self_signed() || sends(identity, ca);
            if (is_accepted && !ends_sooner) || (!is_accepted && is_whole) {
                return Some(is_accepted);
            }
        }
        None
    }

    fn times_listed(&self, subject: &[u8]) -> usize {
        self.seen.hints.iter().flatten().filter(|listed| *listed == subject).count()
    }

    fn serves_under_twin_of(&self, ca: &Certificate) -> bool {
        self.seen.chain.iter().any(|link| link.issuer() == ca.subject() && !link.is_issued_by(ca))
    }

    fn distrusts(&self, why: String) -> Finding {
        let fix = format!("add it to the server's CA file, and {RELOAD_CAS}");
        Finding::critical(Fault::CaNotTrusted, format!("{} {why}", self.seen.target.address), fix)
    }

    fn unconfirmed(&self, why: String) -> Finding {
        let fix = "prove it with a leaf from that CA (`accepts`)";
        Finding::critical(Fault::Unconfirmed, format!("{} {why}", self.seen.target.address), fix)
    }
}

/// `ca`, and then each issuer above it that we know.
fn lineage<'a>(ca: &'a Certificate, known: &[&'a Certificate]) -> Vec<&'a Certificate> {
    let mut lineage = vec![ca];
    let mut top = ca;
    while !top.is_self_signed() {
        let issuers = known.iter().filter(|it| !lineage.contains(it) && top.is_issued_by(it));
        let Some(issuer) = issuers.max_by_key(|issuer| issuer.not_after()) else { break };
        top = issuer;
        lineage.push(top);
    }
    lineage
}

/// Why `link` is no use to a CA that is `depth` levels below it.
fn cannot_vouch(link: &Certificate, depth: usize) -> Option<String> {
    let above = link.shown_subject();
    if !link.validity().contains(Timestamp::now()) {
        return Some(format!("the CA above it ({above}) is not valid now"));
    }
    let is_too_deep = match parse_x509_certificate(link.der()) {
        Ok((_, parsed)) => match parsed.basic_constraints() {
            Ok(found) => found
                .and_then(|it| it.value.path_len_constraint)
                .is_some_and(|most| depth > most as usize),
            Err(_) => depth > 0,
        },
        Err(_) => depth > 0,
    };
    is_too_deep.then(|| format!("the CA above it ({above}) allows no such intermediate (pathlen)"))
}

fn has_twin(ca: &Certificate, known: &[&Certificate]) -> bool {
    known
        .iter()
        .any(|it| it.subject() == ca.subject() && it.raw_public_key() != ca.raw_public_key())
}

fn sends(identity: &Generation, ca: &Certificate) -> bool {
    identity.intermediates().contains(ca)
}
