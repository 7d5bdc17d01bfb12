//! How far a set has got on its way to the process, and what moves it on.

use serde::{Deserialize, Serialize};

use super::action::Outcome;
use super::facts::Condition;
use super::time::Time;
use crate::util::digest::Digest;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Delivery {
    pub(crate) set: Option<Digest>,
    pub(crate) stage: Stage,
    /// How each listener did before the signal, by its URL. It outlasts the set, since harm that
    /// has not been undone stays harm. It is empty once the verdict is in.
    pub(crate) baseline: Vec<(Digest, Condition)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// No signal has worked.
    #[default]
    Owed,
    /// A signal's verdict is not in, or was that it did harm. `is_told` once one has worked.
    Awaited {
        since: Time,
        is_told: bool,
    },
    /// The process was told, and these files did it no harm.
    Judged,
    /// The set `to` is put back, and the process is not told yet. Only the first try goes to a
    /// silent process, which may be starting by the second.
    RollingBack {
        to: Digest,
        since: Time,
        was_tried: bool,
    },
    /// It was told of the set that is back, and has its time to recover.
    Restored {
        since: Time,
    },
    /// The set was confirmed by a run that had no process to tell.
    Untold,
    Confirmed,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    /// What is on disk when a plan begins.
    Files {
        set: Digest,
        is_confirmed: bool,
    },
    /// A signal is about to go out, after a look at the listeners.
    Signalling {
        at: Time,
    },
    /// `since` is when the time for the reload begins.
    Signalled {
        outcome: Outcome,
        since: Time,
    },
    /// Whatever befalls the process from now on is not the doing of these files.
    Verdict,
    RollingBack {
        to: Digest,
    },
    ConfirmingUntold,
    /// It may have been set back.
    Clock {
        now: Time,
    },
}

impl Delivery {
    pub(super) fn note(&mut self, event: Event) {
        let earlier = self.stage;
        self.stage = self.stage_after(event);
        match event {
            Event::Files { set, .. } => self.set = Some(set),
            Event::Verdict => self.baseline.clear(),
            // The signal never reached the process, so do not blame later outages on these files.
            Event::Signalled { outcome: Outcome::NotDone, .. } if !earlier.is_told() => {
                self.baseline.clear();
            }
            Event::Signalling { .. }
            | Event::Signalled { .. }
            | Event::RollingBack { .. }
            | Event::ConfirmingUntold
            | Event::Clock { .. } => {}
        }
    }

    /// The table of transitions.
    fn stage_after(&self, event: Event) -> Stage {
        use Stage::*;
        let stage = self.stage;
        match event {
            Event::Files { set, is_confirmed } => match (stage, self.set == Some(set)) {
                (RollingBack { to, .. }, _) if to == set => stage,
                // The run was stopped before it could switch the link.
                (RollingBack { since, .. }, true) => Awaited { since, is_told: true },
                (_, false) | (Owed | Confirmed, true) => {
                    if is_confirmed {
                        Confirmed
                    } else {
                        Owed
                    }
                }
                (Judged, true) if is_confirmed => Confirmed,
                (Judged | Awaited { .. } | Restored { .. } | Untold, true) => stage,
            },
            Event::Signalling { at } => match stage {
                RollingBack { .. } => stage,
                Owed | Awaited { .. } | Judged | Restored { .. } | Untold | Confirmed => {
                    Awaited { since: at, is_told: stage.is_told() }
                }
            },
            Event::Signalled { outcome, since } => match (stage, outcome) {
                (RollingBack { .. }, Outcome::Done) => Restored { since },
                (RollingBack { to, .. }, _) => RollingBack { to, since, was_tried: true },
                (Awaited { .. }, Outcome::Done) => Awaited { since, is_told: true },
                (Awaited { is_told: false, .. }, Outcome::NotDone) => Owed,
                (Awaited { is_told, .. }, _) => Awaited { since, is_told },
                (Owed | Judged | Restored { .. } | Untold | Confirmed, Outcome::Done) => Judged,
                (Owed | Judged | Restored { .. } | Untold | Confirmed, _) => stage,
            },
            Event::Verdict => match stage {
                Awaited { is_told: false, .. } => Owed,
                Awaited { is_told: true, .. } | Restored { .. } => Judged,
                Owed | Judged | RollingBack { .. } | Untold | Confirmed => stage,
            },
            Event::RollingBack { to } => match stage {
                Awaited { since, .. } => RollingBack { to, since, was_tried: false },
                Owed | Judged | RollingBack { .. } | Restored { .. } | Untold | Confirmed => stage,
            },
            Event::ConfirmingUntold => Untold,
            Event::Clock { now } => match stage {
                Awaited { since, is_told } => Awaited { since: since.min(now), is_told },
                RollingBack { to, since, was_tried } => {
                    RollingBack { to, since: since.min(now), was_tried }
                }
                Restored { since } => Restored { since: since.min(now) },
                Owed | Judged | Untold | Confirmed => stage,
            },
        }
    }
}

impl Stage {
    /// Whether a signal has worked for this set.
    pub(super) fn is_told(self) -> bool {
        matches!(self, Self::Awaited { is_told: true, .. } | Self::Judged | Self::Restored { .. })
    }

    /// When the time for a reload began, while its verdict is open.
    pub(super) fn since(self) -> Option<Time> {
        match self {
            Self::Awaited { since, .. }
            | Self::RollingBack { since, .. }
            | Self::Restored { since } => Some(since),
            Self::Owed | Self::Judged | Self::Untold | Self::Confirmed => None,
        }
    }
}
