//! Explains why we refused a peer's certificate.

use std::net::IpAddr;

use rustls::CertificateError;

use super::names::server_name;
use super::nonconforming::{nonconforming, too_long, weak_link, webpki_error};
use crate::error::finding::{Fault, Finding};
use crate::identity::certificate::Certificate;
use crate::identity::generation::{Generation, date_fault};
use crate::identity::path::path_to_root;
use crate::identity::profile::{Profile, unknown_cause};
use crate::identity::roots::Purpose;
use crate::util::time::Timestamp;

/// Why we refused `chain`, which the peer presented when we asked for `name`. For a client
/// that is empty.
pub(crate) fn distrust(
    error: &CertificateError,
    chain: &[Certificate],
    name: &str,
    ours: &Generation,
) -> Finding {
    let now = Timestamp::now();
    let Some((leaf, pool)) = chain.split_first() else {
        let cause = format!("it cannot be read as X.509. The verifier says \"{}\"", quote(error));
        return Finding::critical(Fault::Malformed, cause, "issue it again, with a current tool");
    };
    let purpose = if name.is_empty() { Purpose::Clients } else { Purpose::Servers };
    // What the peer sends beside its path has no part in the verdict, and must not be blamed.
    let (mut path, root) = path_to_root(leaf, pool, ours.trust());
    path.insert(0, leaf.clone());
    let explained = match error {
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            Some(name_mismatch(leaf, name))
        }
        CertificateError::UnknownIssuer => unusable_issuer(&path, purpose, ours, now),
        // With two CAs of one name, webpki may report the wrong one's failure and hide the true one.
        CertificateError::BadSignature => weak_link(&path, root.as_ref())
            .or_else(|| unusable_issuer(&path, purpose, ours, now))
            .or_else(|| out_of_date(&path, now))
            .or_else(|| wrong_usage(&path, purpose))
            .or_else(|| too_long(&path)),
        CertificateError::ApplicationVerificationFailure => Some(not_allowed(leaf)),
        CertificateError::Revoked => {
            let cause = format!("serial {} or its issuer is on a revocation list", leaf.serial());
            Some(Finding::critical(Fault::Revoked, cause, "give the peer a new certificate"))
        }
        CertificateError::UnknownRevocationStatus => Some(foreign_list()),
        CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. } => {
            wrong_usage(&path, purpose).or_else(|| wrong_usage(chain, purpose))
        }
        CertificateError::Expired
        | CertificateError::ExpiredContext { .. }
        | CertificateError::NotValidYet
        | CertificateError::NotValidYetContext { .. } => {
            // By now a certificate that was not valid yet may have begun.
            let then = time_of(error).unwrap_or(now);
            out_of_date(&path, then).or_else(|| out_of_date(chain, then))
        }
        other => nonconforming(other, &path, root.as_ref(), purpose),
    };
    explained.unwrap_or_else(|| {
        let cause =
            format!("{} does not pass, and {}", leaf.shown_subject(), unknown_cause(&quote(error)));
        Finding::critical(Fault::Nonconforming, cause, SECOND_OPINION)
    })
}

/// The verifier's own words, without the wrapping that rustls adds.
fn quote(error: &CertificateError) -> String {
    webpki_error(error).map_or_else(|| error.to_string(), ToString::to_string)
}

fn time_of(error: &CertificateError) -> Option<Timestamp> {
    match error {
        CertificateError::ExpiredContext { time, .. }
        | CertificateError::NotValidYetContext { time, .. } => Some(Timestamp::from_rustls(*time)),
        _ => None,
    }
}

fn out_of_date(links: &[Certificate], now: Timestamp) -> Option<Finding> {
    links.iter().find_map(|link| date_fault("the peer's certificate", link, now))
}

/// Why the CA file does not vouch for `path`, or `None` if it seems to.
fn unusable_issuer(
    path: &[Certificate],
    purpose: Purpose,
    ours: &Generation,
    now: Timestamp,
) -> Option<Finding> {
    let top = path.last()?;
    let unknown_issuer = |issuer: &str, why: &str, fix: &str| {
        let cause = format!("its issuer ({issuer}) {why}");
        Some(ours.in_ca(Finding::critical(Fault::UnknownIssuer, cause, fix)))
    };
    let roots: Vec<_> = ours.roots().filter(|root| top.is_issued_by(root)).collect();
    let mut issuers = path.iter().skip(1).chain(roots.iter().copied());
    if let Some(rejected) = issuers.find(|issuer| ours.trust().rejects(issuer, purpose)) {
        let why = "is in this file, but its trust settings do not allow this use";
        let fix = "if it should be trusted, put it in this file as a plain certificate";
        return unknown_issuer(rejected.shown_subject(), why, fix);
    }
    if roots.iter().any(|root| root.may_be_anchor() && root.validity().contains(now)) {
        return None;
    }
    if let Some(lapsed) = roots.iter().find(|root| root.may_be_anchor()) {
        return Some(ours.in_ca(date_fault("the CA that issued it", lapsed, now)?));
    }
    if !roots.is_empty() {
        let why = "is in this file, but is not a CA certificate (CA:TRUE)";
        return unknown_issuer(top.shown_issuer(), why, "give the peer a certificate from a CA");
    }
    let why = if ours.roots().any(|root| root.subject() == top.issuer()) {
        "has the name of a CA in this file, but another key"
    } else {
        "is not in this file"
    };
    // This file may be the system's bundle, or one that also decides which clients get in.
    let fix = "if that CA is one of yours, name a CA file that has it; if it is an intermediate, have \
               the peer send its whole chain";
    unknown_issuer(top.shown_issuer(), why, fix)
}

fn not_allowed(leaf: &Certificate) -> Finding {
    let names = leaf.names();
    if names.is_empty() {
        let cause =
            "it is valid, but has no subject alternative name, and only named peers are allowed";
        let fix = "issue it with one of the acceptor's peers as a name, if it should get in";
        return Finding::critical(Fault::NameMismatch, cause, fix);
    }
    let cause = format!("it is valid, but none of its names [{}] is allowed", names.join(", "));
    let fix = "add one of them to the acceptor's peers, if it should get in";
    Finding::critical(Fault::NameMismatch, cause, fix)
}

fn foreign_list() -> Finding {
    Finding::critical(
        Fault::Unsupported,
        "a revocation list names one of its issuers, but that CA did not sign it",
        "fetch the list again from that CA",
    )
}

fn name_mismatch(leaf: &Certificate, wanted: &str) -> Finding {
    let names = leaf.names();
    let parent = wanted.split_once('.').map_or("", |(_, parent)| parent);
    let lists = |name: &str| {
        leaf.dns_names().iter().any(|own| own.trim_end_matches('.').eq_ignore_ascii_case(name))
    };
    let is_address = wanted.parse::<IpAddr>().is_ok();
    let cause = if names.is_empty() {
        format!(
            "it has no subject alternative name, and its subject ({}) does not count",
            leaf.shown_subject()
        )
    } else if is_address && lists(wanted) {
        format!("it lists {wanted} as a DNS name, and an address counts only as an IP SAN")
    } else if lists(wanted.trim_end_matches('.')) {
        format!(
            "it lists {wanted} in a form that is not a valid DNS name, such as with a final dot"
        )
    } else if !is_address && !parent.contains('.') && lists(&format!("*.{parent}")) {
        format!(
            "its wildcard *.{parent} does not count for {wanted}, since rustls needs two labels after the star"
        )
    } else {
        format!("it is valid for [{}], but not for {wanted}", names.join(", "))
    };
    let kind = if is_address { "an IP SAN" } else { "a subject alternative name" };
    let reissue = format!("issue it with {wanted} as {kind}");
    // Only a name that would pass is worth suggesting.
    let mut others = names.iter().map(|name| name.replacen('*', "any", 1));
    let fix = match others.find(|other| server_name(other).is_ok_and(|id| id.names(leaf))) {
        Some(other) => format!("verify it as {other} (`server_name`), or {reissue}"),
        None => reissue,
    };
    Finding::critical(Fault::NameMismatch, cause, fix)
}

fn wrong_usage(links: &[Certificate], purpose: Purpose) -> Option<Finding> {
    let wanted = purpose.usage_name();
    let (whose, is_any) = links.iter().find_map(|link| {
        let usage = Profile::of(link).usage?;
        (!usage.lists(purpose)).then_some((link.shown_subject(), usage.any))
    })?;
    let cause = match is_any {
        true => format!(
            "the extended key usage of {whose} is \"any\", which Go takes for {wanted} and rustls does not"
        ),
        false => format!("the extended key usage of {whose} does not include {wanted}"),
    };
    Some(Finding::critical(Fault::WrongUsage, cause, format!("issue {whose} again, with {wanted}")))
}

pub(super) const SECOND_OPINION: &str = "run `openssl verify` on its chain for a second opinion";
