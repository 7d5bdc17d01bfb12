//! Makes the view of a certificate that the log, `/health` and the metrics show.

use std::time::Duration;

use super::directory::MEMORY;
use super::explain::Explainer;
use super::plan::facts::{Acceptance, Observed};
use super::plan::planner::Plan;
use super::progress::{Cause, Fault, Step, View};
use super::session::Session;
use crate::error::kind::ErrorKind;
use crate::identity::generation::Generation;
use crate::util::time::Timestamp;

/// What `plan` and the evidence behind it come to.
pub(super) fn report(explainer: &Explainer<'_>, plan: &Plan, is_vault_local: bool) -> View {
    let Explainer { job, evidence, facts, .. } = explainer;
    let mut view = View { state: plan.state, ..View::empty() };
    view.keys = evidence.sets.current.generation().cloned();
    if let Some(leaf) = &facts.seen.current.leaf {
        view.due = job.spec.writes.then(|| leaf.due(&job.spec).into());
        view.ends = Some(leaf.ends.into());
        let keys = view.keys.as_ref().filter(|_| job.spec.writes);
        view.warning = keys.and_then(|keys| ending_ca(keys, leaf.lifetime(), view.at));
    }
    view.faults.extend(plan.problems.iter().map(|problem| explainer.fault(*problem)));
    view.kept_roots
        .extend(plan.kept_roots.iter().map(|(ca, need)| explainer.kept_root(*ca, *need)));

    let poll_errors = evidence.poll.as_ref().map_or(&[][..], |poll| &poll.errors);
    view.faults.extend(poll_errors.iter().map(|error| Fault::of_error(Step::Compare, error)));
    let has_kind = |kind| poll_errors.iter().any(|error| error.kind() == kind);
    view.awaits_local_vault =
        is_vault_local && (has_kind(ErrorKind::Unreachable) || has_kind(ErrorKind::Sealed));
    view.refusals =
        refusals_of_held(&facts.seen, plan).max(has_kind(ErrorKind::CertificateRefused).into());

    if let Some(issuing) = &job.issuing {
        add_login(&mut view, &issuing.session);
    }
    if let Some(issuing) = job.issuing.as_ref().filter(|_| job.mode.once)
        && !job.sources.refused_logins.list().is_empty()
    {
        let memory = issuing.names.home_in(&issuing.out).join(MEMORY);
        let hint = format!("With --once, removing {memory:?} does what SIGHUP would");
        add_hint(&mut view, ErrorKind::Rejected, &hint);
    }
    view
}

/// A month leaves time for a rotation, unless that is much of the CA's own life.
fn ending_ca(keys: &Generation, lifetime: Duration, now: Timestamp) -> Option<String> {
    let ca = keys.path().iter().chain(keys.anchor()).min_by_key(|ca| ca.not_after())?;
    let end = ca.not_after();
    let tenth = (end.unix() - ca.not_before().unix()) / 10;
    let margin = tenth.min(30 * 86_400).max(2 * lifetime.as_secs() as i64);
    (now.unix() >= end.unix() - margin).then(|| {
        format!(
            "the CA {} expires at {end}, and no certificate under it works after that. Fix: give \
             the mount a new issuer (docs/rotating-a-ca.md)",
            ca.shown_subject()
        )
    })
}

/// The most peers that refuse one of the certificates that are held back.
fn refusals_of_held(seen: &Observed, plan: &Plan) -> usize {
    let mut most = 0;
    for slot in plan.held_slots() {
        let trial = seen.candidate(slot).and_then(|it| it.trial.as_ref());
        let verdicts = trial.map_or(&[][..], |trial| &trial.verdicts);
        most = most.max(verdicts.iter().filter(|it| it.verdict == Acceptance::Refuses).count());
    }
    most
}

fn add_login(view: &mut View, session: &Session) {
    if !session.has_client_certificate() {
        let hint = "For Vault, those are VAULT_CLIENT_CERT and VAULT_CLIENT_KEY";
        add_hint(view, ErrorKind::CertificateRefused, hint);
    }
    let login = session.view();
    // A Vault that is away is the poll's to report, and may be back before the next login.
    let error = login.error.filter(|error| !error.is_transient());
    view.faults.extend(error.map(|error| Fault::of_error(Step::Login, &error)));
    if let Some(text) =
        login.token.as_ref().and_then(|it| it.health().last_error().map(String::from))
    {
        view.faults.push(Fault { step: Step::Login, cause: Cause::TokenRenewal, text });
    }
    view.token = login.token;
}

fn add_hint(view: &mut View, kind: ErrorKind, hint: &str) {
    for fault in &mut view.faults {
        if matches!(fault.cause, Cause::Error(seen) if seen.kind == kind) {
            fault.text = format!("{}. {hint}", fault.text);
        }
    }
}
