//! One planted bug for each invariant, which shows that the simulation would catch it.

use crate::cli::renew::plan::action::Action;
use crate::cli::renew::plan::facts::{Slot, Verdict};
use crate::cli::renew::plan::planner::{Plan, State, plan};
use crate::cli::renew::plan::simulation::host::Host;
use crate::cli::renew::plan::time::Time;
use crate::hashicorp::vault::anchors::TrustLevel;

/// In the order of the invariants.
#[derive(Clone, Copy, Debug)]
pub(super) enum Bug {
    OverlooksForeignFiles = 1,
    TakesACutFileForEmpty,
    ForgetsVaultsChain,
    AlwaysTrustsTheRoot,
    IgnoresRefusals,
    SignalsAfterAnOldLook,
    IsHealthyOnceWritten,
    TakesFailureForASignal,
    ForgetsThePause,
    HasNoStopgap,
}

pub(super) const BUGS: [Bug; 10] = [
    Bug::OverlooksForeignFiles,
    Bug::TakesACutFileForEmpty,
    Bug::ForgetsVaultsChain,
    Bug::AlwaysTrustsTheRoot,
    Bug::IgnoresRefusals,
    Bug::SignalsAfterAnOldLook,
    Bug::IsHealthyOnceWritten,
    Bug::TakesFailureForASignal,
    Bug::ForgetsThePause,
    Bug::HasNoStopgap,
];

/// The real planner, with what it is told or what it answers spoilt by `bug`.
pub(super) fn plan_with(bug: Option<Bug>, host: &Host, now: Time) -> Plan {
    let Some(bug) = bug else { return plan(&host.spec, &host.seen, &host.memory, now) };
    let mut spec = host.spec.clone();
    let mut seen = host.seen.clone();
    let mut memory = host.memory.clone();
    match bug {
        Bug::OverlooksForeignFiles => seen.needs_adoption = false,
        Bug::TakesACutFileForEmpty => {
            if let Some(poll) = &mut seen.poll {
                poll.extra_roots.get_or_insert_default();
            }
        }
        Bug::ForgetsVaultsChain => {
            if let Some(survey) = seen.survey.as_mut().filter(|it| !it.anchors.contains(&None)) {
                survey.anchors.clear();
            }
        }
        Bug::AlwaysTrustsTheRoot => spec.trust = Some(TrustLevel::Root),
        Bug::IgnoresRefusals => {
            for trial in seen.candidates.iter_mut().flatten().filter_map(|it| it.trial.as_mut()) {
                for peer in &mut trial.verdicts {
                    peer.verdict = Verdict::Accepts;
                }
            }
        }
        Bug::SignalsAfterAnOldLook => memory.run.has_just_looked = true,
        Bug::TakesFailureForASignal => {
            if let Some(signals) = &mut memory.run.signals {
                signals.is_told = true;
            }
        }
        Bug::ForgetsThePause => memory.stored.pauses.clear(),
        Bug::HasNoStopgap => seen.candidates[Slot::Stopgap as usize] = None,
        Bug::IsHealthyOnceWritten => {}
    }
    let mut plan = plan(&spec, &seen, &memory, now);
    match (bug, &plan.action) {
        (Bug::IsHealthyOnceWritten, _) if plan.state == State::Unconfirmed => {
            plan.state = State::Confirmed
        }
        (Bug::HasNoStopgap, Action::Issue { slot: Slot::Stopgap, .. }) => {
            plan.action = Action::Wait { until: Time(now.0 + 1_000), is_busy: false };
        }
        _ => {}
    }
    plan
}
