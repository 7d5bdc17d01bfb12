//! The rules that decide which parts of an update go in. They do no I/O, and read no clock.

use std::sync::Arc;

use super::certificate::Certificate;
use super::generation::Generation;
use super::roots::Purpose;
use super::update::Update;
use crate::error::finding::{Fault, Finding};
use crate::refresh::part::Part;
use crate::util::time::Timestamp;

/// What becomes of an update that has a bad part.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Merge {
    /// A writer may still be at work, so nothing goes in and nothing is reported.
    Provisional,
    AllOrNothing,
    GoodParts,
}

/// Returns what may go in, and why the rest may not. A part that is in use is not judged again, so an
/// expired leaf holds back no revocation list. `uses` are the sides of a connection that the identity takes.
pub(super) fn admit(
    mut update: Update,
    current: &Generation,
    uses: &[Purpose],
    merge: Merge,
    now: Timestamp,
) -> Update {
    if (update.roots.is_some() || update.issuers.is_some())
        && let Some(fault) = current.with(&update, now).ca_date_fault(now)
    {
        let part = if update.roots.is_some() { Part::Ca } else { Part::Certificate };
        update.remove(part);
        update.add_fault(part, fault);
    }
    if merge == Merge::Provisional
        && !update.is_ca_whole
        && let Some(fault) = lost_root(&current.with(&update, now), current)
    {
        update.remove(Part::Ca);
        update.add_fault(Part::Ca, fault);
    }
    let is_ca_stale = update.is_ca_unknown || update.faults.contains_key(&Part::Ca);
    if update.chain.is_some() {
        let next = current.with(&update, now);
        let mut fault = chain_fault(&next, current, uses, merge, now);
        if is_ca_stale && merge != Merge::AllOrNothing {
            fault = fault.or_else(|| waits_for_ca(&next, current, now));
        }
        if let Some(fault) = fault {
            update.remove(Part::Certificate);
            update.add_fault(Part::Certificate, fault);
        }
    }
    if let Some(crls) = update.crls.as_ref().filter(|_| !update.drops_crls) {
        let next = current.with(&update, now);
        let is_dropped = |root: &&Certificate| {
            next.roots().all(|kept| kept.raw_public_key() != root.raw_public_key())
                && root.is_self_signed()
        };
        let dropped: Vec<_> = current.roots().filter(is_dropped).collect();
        update.crls = Some(Arc::new(crls.following(&current.trust().crls, &dropped)));
    }
    if merge != Merge::GoodParts && !update.faults.is_empty() {
        for part in update.parts() {
            update.remove(part);
        }
    }
    update
}

fn chain_fault(
    next: &Generation,
    current: &Generation,
    uses: &[Purpose],
    merge: Merge,
    now: Timestamp,
) -> Option<Finding> {
    if let Some(fault) = next.chain_date_faults(now).into_iter().next() {
        return Some(fault);
    }
    // Once ours has expired, anything that loads is better.
    if now <= current.not_after() {
        let lost_usage = || uses.iter().find_map(|purpose| next.lost_usage(current, *purpose));
        if let Some(fault) = next.lost_intermediate(current).or_else(lost_usage) {
            return Some(fault);
        }
    }
    // A leaf from a new intermediate, whose chain may be appended in a moment.
    let is_shorter = next.intermediates().len() < current.intermediates().len();
    if merge == Merge::Provisional && is_shorter { next.unanchored() } else { None }
}

/// A bundle that is cut between two certificates is valid, and would cut the peers of the rest.
fn lost_root(next: &Generation, current: &Generation) -> Option<Finding> {
    let lost = current.roots().find(|root| next.roots().all(|kept| kept != *root))?;
    let cause = format!("it no longer holds {}, and may be half written", lost.shown_subject());
    Some(next.in_ca(Finding::critical(Fault::Truncated, cause, "replace it by a rename")))
}

/// A leaf from an unknown CA most likely belongs with the CA file that we cannot use.
fn waits_for_ca(next: &Generation, current: &Generation, now: Timestamp) -> Option<Finding> {
    let last_minute = Timestamp::from_unix(current.not_after().unix() - 60);
    let latest = current.leaf()?.validity().late_from().min(last_minute);
    if current.anchor().is_none() || next.anchor().is_some() || now >= latest {
        return None;
    }
    let cause = format!(
        "the new certificate leads to none of the last good CAs, so it waits for a usable CA \
         file, until {latest} at most"
    );
    Some(next.in_cert(Finding::critical(Fault::MissingIntermediate, cause, "repair the CA file")))
}
