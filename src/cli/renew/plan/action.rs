//! What the planner answers: something to do, and what stands in the way.

use std::time::Duration;

use super::facts::{Earlier, RoleAccess, Slot};
use super::time::Time;
use crate::error::call::Error;
use crate::hashicorp::vault::anchors::Ca;
use crate::util::digest::Digest;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    /// Make the three names our links again, and keep what they hold.
    Adopt,
    /// Ask Vault for its issuers, and read `--ca`.
    Poll(RoleAccess),
    /// The same as a matter of routine. An answer will do that is up to `max_age` old, such as
    /// another certificate has got, and only what has changed is read.
    Glance {
        access: RoleAccess,
        max_age: Duration,
    },
    /// See which chains Vault and the named peers serve.
    Survey,
    /// Connect to each listener.
    ProbeListeners,
    /// `issuer` is given for a stopgap.
    Issue {
        slot: Slot,
        issuer: Option<Digest>,
        reason: Reason,
    },
    /// Show a candidate to the peers.
    Try(Slot),
    /// Write a new set.
    Install {
        leaf: LeafSource,
        roots: Vec<Ca>,
        own_roots: Vec<Digest>,
        stand_ins: Vec<Digest>,
    },
    Signal,
    /// Mark the current set as the one to come back to.
    Confirm,
    RollBack(Earlier),
    /// `is_busy` if a delivery is under way, which even `--once` waits for.
    Wait {
        until: Time,
        is_busy: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LeafSource {
    /// Only the CA file changes.
    Current,
    Candidate(Slot),
    /// The current leaf is damaged, and Vault gives no other.
    Confirmed,
}

/// Why a leaf must be issued.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reason {
    NoCertificate,
    NotValid,
    Forced,
    Revoked,
    Names,
    KeyType,
    Usage,
    Due,
    IssuerChanged,
}

/// An action that can fail, and is then tried again after a pause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Task {
    Adopt,
    Issue(Slot),
    Install,
    Signal,
    Confirm,
    RollBack,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    Done,
    /// It may have had an effect all the same.
    Failed,
    /// It has failed before it had any.
    NotDone,
}

/// Something that is wrong now. It is gone from the plan as soon as it no longer matters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Problem {
    /// Its latest attempt has failed.
    Failed(Task),
    /// Another writer's files are torn, or not valid now.
    UnusableFiles,
    TooManyIssuances,
    Held(Slot, Hold),
    /// A CA file like the wanted one did harm, and is not written before this time.
    RootsPaused(Time),
    /// By its place in the settings.
    Listener(usize, ListenerFault),
    /// The current set does harm, and no earlier one is valid.
    NoWayBack,
}

/// Why a candidate is not written. Peers are given by their place in the trial.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hold {
    /// One like it did harm, and it is not written before this time.
    Paused(Time),
    /// This host's clock is behind Vault's, and calls it valid only from this time.
    NotYetValid(Time),
    /// Its issuer or its lease ends, so it would end with the leaf in use.
    EndsNoLater,
    Refused(usize),
    NoVerdict(usize),
    /// To trust its issuer would widen the CA file.
    Untrusted,
    /// Our own process has not loaded its root yet.
    RootUnconfirmed,
    /// Other hosts need until this time to fetch its root.
    RootIsNew(Time),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ListenerFault {
    /// It does worse than it did before the signal.
    Harmed,
    Silent,
    OldLeaf,
    NoIntermediates,
    /// It serves the leaf, which no client takes from a server.
    UnfitLeaf,
    /// By the CA's ID.
    LacksCa(Digest),
    /// By the CA's subject, since its certificate may be gone.
    KeepsCa(Digest),
}

/// Why a root stays that Vault has dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    OurLeaf,
    Issuer,
    /// By its place in the survey.
    Server(usize),
    SilentServer(usize),
    Listener(usize),
    /// No look has shown what they all serve.
    SilentListener,
}

impl Outcome {
    pub(crate) fn of(result: &Result<(), Error>) -> Self {
        let Err(error) = result else { return Self::Done };
        // A load balancer may answer 5xx after Vault has acted.
        let is_refusal = error.status().is_some_and(|status| status < 500);
        if is_refusal || !error.may_have_been_processed() { Self::NotDone } else { Self::Failed }
    }
}

impl Action {
    pub(crate) fn task(&self) -> Option<Task> {
        match self {
            Self::Adopt => Some(Task::Adopt),
            Self::Issue { slot, .. } => Some(Task::Issue(*slot)),
            Self::Install { .. } => Some(Task::Install),
            Self::Signal => Some(Task::Signal),
            Self::Confirm => Some(Task::Confirm),
            Self::RollBack(_) => Some(Task::RollBack),
            Self::Poll(_)
            | Self::Glance { .. }
            | Self::Survey
            | Self::ProbeListeners
            | Self::Try(_)
            | Self::Wait { .. } => None,
        }
    }
}
