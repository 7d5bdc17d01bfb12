//! What the planner is told: the settings, and what has been seen.

use std::time::Duration;

use super::time::{Time, Turn};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::anchors::{Ca, Issuer, TrustLevel};
use crate::util::digest::Digest;

/// The settings of one certificate.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    /// False for files that another program writes.
    pub(crate) writes: bool,
    /// False with `--write-only`.
    pub(crate) delivers: bool,
    /// There is a command or a pid file.
    pub(crate) signals: bool,
    /// Nothing is repeated that can wait for the next run.
    pub(crate) is_once: bool,
    /// One for each `--verify`, by its URL.
    pub(crate) listeners: Vec<Digest>,
    pub(crate) has_named_peers: bool,
    pub(crate) verify_timeout: Duration,
    pub(crate) turn: Option<Turn>,
    /// The share of its lifetime at which a leaf is due.
    pub(crate) renew_at: Option<f64>,
    pub(crate) trust: Option<TrustLevel>,
    /// From 0 to 1. It keeps the hosts of a fleet from polling in step.
    pub(crate) spread: f64,
}

/// Each `None` is something that is not known, or not there.
#[derive(Clone, Debug)]
pub(crate) struct Observed {
    /// The three names are not all our links, or their content has been changed in place.
    pub(crate) needs_adoption: bool,
    /// What the three names lead to.
    pub(crate) current: SetFacts,
    pub(crate) is_confirmed: bool,
    /// The set that was confirmed last, if that is another one.
    pub(crate) confirmed: Option<SetFacts>,
    /// The set before the current one, if that is a third one.
    pub(crate) previous: Option<SetFacts>,
    pub(crate) poll: Option<Poll>,
    /// By [`Slot`].
    pub(crate) candidates: [Option<Candidate>; 2],
    pub(crate) survey: Option<Survey>,
    pub(crate) look: Option<ListenerSnapshot>,
}

#[derive(Clone, Debug)]
pub(crate) struct SetFacts {
    /// Of the content.
    pub(crate) id: Digest,
    /// `None` if it or its key is missing or unusable.
    pub(crate) leaf: Option<Leaf>,
    /// Sorted by ID. If the CA file is not good, these are the ones that it is known to have had.
    pub(crate) roots: Vec<Ca>,
    pub(crate) ca_file: FileState,
    /// The roots that Vault or `--ca` has given us, and that we may therefore take out.
    pub(crate) own_roots: Vec<Digest>,
    /// The intermediates that are there only because Vault did not have their roots.
    pub(crate) stand_ins: Vec<Digest>,
    pub(crate) roots_changed_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FileState {
    Missing,
    Unusable,
    Good,
}

#[derive(Clone, Debug)]
pub(crate) struct Leaf {
    pub(crate) id: Digest,
    /// The same for two leaves that differ only in their keys, serials and dates.
    pub(crate) kind: Digest,
    pub(crate) valid_from: Time,
    pub(crate) issued_at: Time,
    /// The earliest end on its path.
    pub(crate) expires: Time,
    /// When it stops working, by our clock. Its lease may end first, or our clock may be behind.
    pub(crate) ends: Time,
    /// From 0 to 1, and the same in each run.
    pub(crate) spread: f64,
    /// Each known CA under which it verifies.
    pub(crate) anchors: Vec<Ca>,
    /// Those of them that have signed it.
    pub(crate) issuers: Vec<Digest>,
    /// The issuer that was taken to sign for the role when it was issued.
    pub(crate) expected_issuer: Option<Digest>,
    /// The mount's default at that time.
    pub(crate) default_issuer: Option<Digest>,
    pub(crate) has_wanted_names: bool,
    pub(crate) has_wanted_key: bool,
    pub(crate) is_for_clients: bool,
}

/// What Vault and `--ca` have said. Each part may have failed by itself.
#[derive(Clone, Debug)]
pub(crate) struct Poll {
    pub(crate) at: Time,
    pub(crate) issuers: Vec<Issuer>,
    /// Why some of the issuers, or all, could not be read.
    pub(crate) list_error: Option<Error>,
    pub(crate) role: RoleState,
    /// Those of the leaves on disk that Vault has revoked.
    pub(crate) revoked: Vec<Digest>,
    /// The leaf that was on disk, if the role now gives a usage that it lacks.
    pub(crate) lacks_usage: Option<Digest>,
    /// The leaf that was on disk, if the role no longer allows its type of key.
    pub(crate) wrong_key: Option<Digest>,
    /// Those of `--ca`, which are none without that flag.
    pub(crate) extra_roots: Option<Vec<Ca>>,
    /// Of all its parts.
    pub(crate) errors: Vec<Error>,
}

/// Unless the role was read, the mount's default issuer is taken to be the one in use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RoleState {
    NotAsked,
    Unknown,
    Read,
}

/// How far a poll may go to read the role, which needs a token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RoleAccess {
    /// Only with a token that is known to have no limit, since an issuance is coming.
    None,
    /// It may also find out whether the token has one, and log in if that uses nothing up.
    Free,
    /// The role may spare us an issuance, so it is worth a login.
    LogIn,
}

/// Where a leaf that is not yet written comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Slot {
    /// The role's issuer.
    Preferred,
    /// The issuer of the leaf in use, while the preferred one is held back.
    Stopgap,
}

#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    /// When it arrived.
    pub(crate) at: Time,
    pub(crate) leaf: Leaf,
    /// As the chain that came with the leaf shows it.
    pub(crate) issuer: Issuer,
    pub(crate) trial: Option<Trial>,
}

#[derive(Clone, Debug)]
pub(crate) struct Trial {
    pub(crate) at: Time,
    pub(crate) verdicts: Vec<PeerVerdict>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PeerVerdict {
    /// It is the Vault that we call with this certificate.
    pub(crate) is_vault: bool,
    pub(crate) verdict: Acceptance,
    /// It has just refused the candidate, and accepted the leaf on disk.
    pub(crate) takes_current: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Acceptance {
    Accepts,
    Refuses,
    Unknown,
}

/// The chains that Vault and the named peers serve.
#[derive(Clone, Debug)]
pub(crate) struct Survey {
    pub(crate) at: Time,
    /// For each server, the anchors of its chain, if it has shown one.
    pub(crate) anchors: Vec<Option<Vec<Ca>>>,
}

/// One look at all listeners.
#[derive(Clone, Debug)]
pub(crate) struct ListenerSnapshot {
    /// When it ended.
    pub(crate) at: Time,
    pub(crate) took: Duration,
    /// The set that they were compared with.
    pub(crate) set: Digest,
    pub(crate) listeners: Vec<ListenerState>,
}

#[derive(Clone, Debug)]
pub(crate) struct ListenerState {
    pub(crate) condition: Condition,
    /// `None` if it is silent.
    pub(crate) served: Option<Served>,
    /// The subjects of the client CAs that its handshake lists.
    pub(crate) listed_cas: Vec<Digest>,
}

#[derive(Clone, Debug)]
pub(crate) struct Served {
    pub(crate) leaf: Digest,
    /// It presents the intermediates of the set too.
    pub(crate) has_intermediates: bool,
    /// The leaf is not for servers. Our own failure to verify its name or its CA proves nothing, as
    /// its clients may know others.
    pub(crate) is_unfit: bool,
    pub(crate) expires: Time,
    pub(crate) anchors: Vec<Ca>,
}

/// How well a listener does for a client. Later is better.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize, serde::Serialize,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Condition {
    Silent,
    Unverified,
    Refusing,
    Working,
}

impl Observed {
    pub(crate) fn candidate(&self, slot: Slot) -> Option<&Candidate> {
        self.candidates[slot as usize].as_ref()
    }

    pub(crate) fn sets(&self) -> impl Iterator<Item = &SetFacts> {
        [&self.current].into_iter().chain(&self.confirmed).chain(&self.previous)
    }

    /// The sets before the current one, the better first.
    pub(crate) fn earlier(&self) -> [(Earlier, Option<&SetFacts>); 2] {
        [(Earlier::Confirmed, self.confirmed.as_ref()), (Earlier::Previous, self.previous.as_ref())]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Earlier {
    Confirmed,
    Previous,
}

impl SetFacts {
    pub(crate) fn valid_leaf(&self, now: Time) -> Option<&Leaf> {
        self.leaf.as_ref().filter(|leaf| leaf.is_valid(now))
    }

    /// Its leaf, if a process could load all three files and use them now.
    pub(crate) fn usable_leaf(&self, now: Time) -> Option<&Leaf> {
        self.valid_leaf(now).filter(|_| self.ca_file == FileState::Good)
    }
}

impl Leaf {
    pub(crate) fn is_valid(&self, now: Time) -> bool {
        self.valid_from.0 <= now.0 && now.0 < self.expires.0
    }

    pub(crate) fn lifetime(&self) -> Duration {
        self.ends - self.issued_at
    }

    /// The jitter only brings it forward, by up to a seventh. So the default is 60 to 70%.
    pub(crate) fn due(&self, spec: &Spec) -> Time {
        let share = spec.renew_at.unwrap_or(0.7) * (6.0 + self.spread) / 7.0;
        Time(self.issued_at.0 + ((self.ends.0 - self.issued_at.0).max(0) as f64 * share) as i64)
    }

    /// In the last sixth of its life, waiting is the greater risk.
    pub(crate) fn last_stretch(&self) -> Time {
        Time(self.ends.0 - (self.ends.0 - self.issued_at.0).max(0) / 6)
    }
}

impl Poll {
    /// Whether a CA that is not among the issuers has been dropped. A mount with no issuer is a
    /// Vault before 1.11, or is being set up again.
    pub(crate) fn has_all_issuers(&self) -> bool {
        self.list_error.is_none() && !self.issuers.is_empty()
    }

    /// Any failure but a definite answer of Vault's may pass soon.
    pub(crate) fn is_worth_repeating(&self) -> bool {
        self.errors.iter().any(|error| error.is_transient() || error.status().is_none())
    }

    pub(crate) fn has_met_quota(&self) -> bool {
        self.errors.iter().any(|error| error.kind() == ErrorKind::RateLimited)
    }

    /// Our own files were at fault, so new ones are a reason to ask again.
    pub(crate) fn has_failed_locally(&self) -> bool {
        let kinds = [ErrorKind::Load, ErrorKind::ServerUntrusted, ErrorKind::CertificateRefused];
        self.errors.iter().any(|error| kinds.contains(&error.kind()))
    }

    /// The issuer that signs for the role, as far as is known.
    pub(crate) fn signer(&self) -> Option<Digest> {
        let issuer = self.issuers.iter().find(|issuer| issuer.is_in_use)?;
        issuer.chain.first().map(|ca| ca.id)
    }
}

impl Condition {
    /// `verdict` is on the current set or else on the one before, since a listener that does not
    /// know the new files' CA yet still works for everybody else.
    pub(crate) fn of(verdict: Acceptance, is_verified: bool, has_shown_chain: bool) -> Self {
        match verdict {
            Acceptance::Accepts => Self::Working,
            Acceptance::Refuses | Acceptance::Unknown if is_verified => Self::Refusing,
            Acceptance::Refuses | Acceptance::Unknown if has_shown_chain => Self::Unverified,
            Acceptance::Refuses | Acceptance::Unknown => Self::Silent,
        }
    }
}

impl Acceptance {
    /// A refusal stands until the peer accepts. Its silence does not end that.
    pub(crate) fn after(self, earlier: Self) -> Self {
        if self == Self::Unknown && earlier == Self::Refuses { earlier } else { self }
    }
}
