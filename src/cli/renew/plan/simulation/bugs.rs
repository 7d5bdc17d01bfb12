//! Planted bugs, which show that the simulation would catch them.

use super::rules::Rule;
use crate::cli::renew::plan::facts::{Acceptance, Condition, Observed, Spec};
use crate::cli::renew::plan::memory::Memory;
use crate::cli::renew::plan::planner::State;
use crate::hashicorp::vault::anchors::TrustLevel;

#[derive(Clone, Copy, Debug)]
pub(super) enum Bug {
    OverlooksForeignFiles,
    TakesACutFileForEmpty,
    TakesAPartialListForWhole,
    ForgetsVaultsChain,
    AlwaysTrustsTheRoot,
    IgnoresRefusals,
    SignalsAfterAnOldLook,
    IsHealthyOnceWritten,
    TakesFailureForASignal,
    NeedsAllListenersUp,
    ForgetsThePause,
    TakesALostReplyForARefusal,
    HasNoStopgap,
    ForgetsRevocations,
}

/// Each with the rule that it breaks.
pub(super) const BUGS: [(Bug, Rule); 14] = [
    (Bug::OverlooksForeignFiles, Rule::TakesOverTheNamesFirst),
    (Bug::TakesACutFileForEmpty, Rule::RemovesNoRootOnAGuess),
    (Bug::TakesAPartialListForWhole, Rule::RemovesNoRootOnAGuess),
    (Bug::ForgetsVaultsChain, Rule::KeepsRootsThatAChainNeeds),
    (Bug::AlwaysTrustsTheRoot, Rule::KeepsTrustNarrow),
    (Bug::IgnoresRefusals, Rule::WritesNoRefusedLeaf),
    (Bug::SignalsAfterAnOldLook, Rule::SignalsAfterAFreshLook),
    (Bug::IsHealthyOnceWritten, Rule::IsHealthyWhenServed),
    (Bug::TakesFailureForASignal, Rule::TakesNoFailureForASignal),
    (Bug::NeedsAllListenersUp, Rule::KeepsSignalling),
    (Bug::ForgetsThePause, Rule::PausesAfterHarm),
    (Bug::TakesALostReplyForARefusal, Rule::BoundsIssuances),
    (Bug::HasNoStopgap, Rule::LetsNothingExpire),
    (Bug::ForgetsRevocations, Rule::RestoresNoRevokedLeaf),
];

impl Bug {
    pub(super) fn spoil_facts(self, spec: &Spec, seen: &Observed) -> (Spec, Observed) {
        let mut spec = spec.clone();
        let mut seen = seen.clone();
        match (self, &mut seen.poll) {
            (Self::OverlooksForeignFiles, _) => seen.needs_adoption = false,
            (Self::TakesACutFileForEmpty, Some(poll)) => {
                poll.extra_roots.get_or_insert_default();
            }
            (Self::TakesAPartialListForWhole, Some(poll)) => poll.list_error = None,
            (Self::ForgetsRevocations, Some(poll)) if !seen.is_confirmed => poll.revoked.clear(),
            (Self::ForgetsVaultsChain, _) => {
                if let Some(survey) = seen.survey.as_mut().filter(|it| !it.anchors.contains(&None))
                {
                    survey.anchors.clear();
                }
            }
            (Self::AlwaysTrustsTheRoot, _) => spec.trust = Some(TrustLevel::Root),
            (Self::IgnoresRefusals, _) => {
                for trial in seen.candidates.iter_mut().flatten().filter_map(|it| it.trial.as_mut())
                {
                    for peer in &mut trial.verdicts {
                        peer.verdict = Acceptance::Accepts;
                    }
                }
            }
            (Self::NeedsAllListenersUp, _) => {
                if let Some(look) = &mut seen.look
                    && let Some(silent) =
                        look.listeners.iter().find(|it| it.condition == Condition::Silent).cloned()
                {
                    look.listeners.fill(silent);
                }
            }
            _ => {}
        }
        (spec, seen)
    }

    pub(super) fn spoil_memory(self, memory: &mut Memory) {
        match self {
            Self::SignalsAfterAnOldLook => memory.run.has_just_looked = true,
            Self::ForgetsThePause => memory.stored.pauses.clear(),
            Self::ForgetsRevocations => memory.stored.revoked.clear(),
            _ => {}
        }
    }

    pub(super) fn spoil_state(self, state: State) -> State {
        match (self, state) {
            (Self::IsHealthyOnceWritten, State::Unconfirmed) => State::Confirmed,
            _ => state,
        }
    }
}
