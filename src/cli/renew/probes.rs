//! Connects to listeners, to peers and to Vault, and notes what each shows.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use tokio::time::Instant;

use super::job::{Issuing, Job};
use super::plan::facts::{Acceptance, Condition, PeerVerdict};
use super::plan::time::Time;
use crate::check::probe::{Observation, Probe};
use crate::check::target::Target;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::util::digest::Digest;
use crate::util::task::blocking;
use crate::util::time::Timestamp;

pub(super) struct LookReport {
    pub(super) at: Time,
    pub(super) took: Duration,
    pub(super) set: Digest,
    pub(super) listeners: Vec<(Condition, Observation)>,
}

pub(super) struct TrialReport {
    pub(super) at: Time,
    pub(super) peers: Vec<PeerReport>,
}

pub(super) struct PeerReport {
    /// For messages.
    pub(super) name: String,
    pub(super) verdict: PeerVerdict,
    /// Why it has not accepted.
    pub(super) error: Option<Error>,
}

pub(super) struct SurveyReport {
    pub(super) at: Time,
    /// Each server's name for messages, and the chain that it has shown, if any.
    pub(super) servers: Vec<(String, Vec<Certificate>)>,
}

/// `new` is the set on disk, whose ID is `set`, and `old` one before it.
pub(super) async fn look(
    job: &Job,
    set: Digest,
    new: &Generation,
    old: Option<&Arc<Generation>>,
) -> LookReport {
    let began = Instant::now();
    let timeout = job.spec.verify_timeout;
    let look_at = async |listener| {
        let seen = observe(listener, new, timeout).await;
        let mut answer = verdict(&seen);
        if let Some(old) = old.filter(|_| seen.is_verified && answer != Acceptance::Accepts) {
            answer = verdict(&observe(listener, old, timeout).await);
        }
        (Condition::of(answer, seen.is_verified, !seen.chain.is_empty()), seen)
    };
    let listeners = join_all(job.listeners.iter().map(look_at)).await;
    LookReport { at: SystemTime::now().into(), took: began.elapsed(), set, listeners }
}

/// Shows `candidate` to the named peers, and to Vault if we would call it with that.
pub(super) async fn try_on_peers(
    issuing: &Issuing,
    current: &Generation,
    candidate: &Generation,
    earlier: Option<&TrialReport>,
) -> TrialReport {
    let mut peers = show(issuing, &current.with_chain_of(candidate)).await;
    let refuses = |peer: &PeerReport| peer.verdict.verdict == Acceptance::Refuses;
    // Our clock may be wrong in saying that the current leaf has expired.
    if peers.iter().any(refuses) && !current.date_faults(Timestamp::now()).is_empty() {
        for (peer, on_current) in peers.iter_mut().zip(show(issuing, current).await) {
            peer.verdict.takes_current =
                refuses(peer) && on_current.verdict.verdict == Acceptance::Accepts;
        }
    }
    for (peer, earlier) in peers.iter_mut().zip(earlier.iter().flat_map(|trial| &trial.peers)) {
        let verdict = peer.verdict.verdict.after(earlier.verdict.verdict);
        if verdict != peer.verdict.verdict {
            peer.verdict.verdict = verdict;
            peer.error = earlier.error.clone();
        }
    }
    TrialReport { at: SystemTime::now().into(), peers }
}

/// A chain arrives before either side judges the other, so any `keys` will do.
pub(super) async fn survey(issuing: &Issuing, keys: &Generation) -> SurveyReport {
    let mut targets = Vec::new();
    for target in issuing.session.targets() {
        targets.push((format!("Vault at {}", target.address), target));
    }
    for peer in &issuing.peers {
        targets.push((peer.address.to_string(), peer.clone()));
    }
    let visit = async |(name, target)| (name, observe(&target, keys, PEER_TIMEOUT).await.chain);
    let servers = join_all(targets.into_iter().map(visit)).await;
    SurveyReport { at: SystemTime::now().into(), servers }
}

async fn show(issuing: &Issuing, keys: &Generation) -> Vec<PeerReport> {
    let on_peer = async |peer: &Target| {
        PeerReport::of(peer.address.to_string(), false, observe(peer, keys, PEER_TIMEOUT).await)
    };
    let (mut peers, vaults) =
        tokio::join!(join_all(issuing.peers.iter().map(on_peer)), try_on_vault(issuing, keys));
    peers.extend(vaults);
    peers
}

async fn try_on_vault(issuing: &Issuing, candidate: &Generation) -> Vec<PeerReport> {
    let session = issuing.session.clone();
    let own = issuing.names.cert_in(&issuing.out);
    if !blocking(move || session.presents_certificate_of(&own)).await {
        return Vec::new();
    }
    let keys = match issuing.session.anonymous().await {
        Ok(vault) => vault.keyloader().current().with_chain_of(candidate),
        Err(_) => candidate.copy(),
    };
    let on_vault = async |target: Target| {
        let name = format!("Vault at {}", target.address);
        PeerReport::of(name, true, observe(&target, &keys, PEER_TIMEOUT).await)
    };
    let mut reports = join_all(issuing.session.targets().into_iter().map(on_vault)).await;
    if reports.iter().any(|report| report.verdict.verdict == Acceptance::Accepts)
        && let Err(error) = issuing.session.try_login(&Keyloader::fixed("renew", keys)).await
    {
        let is_refusal = matches!(
            error.kind(),
            ErrorKind::Rejected | ErrorKind::TokenTooWeak | ErrorKind::CertificateRefused
        );
        for report in reports.iter_mut().filter(|it| it.verdict.verdict == Acceptance::Accepts) {
            report.verdict.verdict =
                if is_refusal { Acceptance::Refuses } else { Acceptance::Unknown };
            report.error = Some(error.clone());
        }
    }
    reports
}

impl PeerReport {
    fn of(name: String, is_vault: bool, seen: Observation) -> Self {
        let verdict = PeerVerdict { is_vault, verdict: verdict(&seen), takes_current: false };
        Self { name, verdict, error: seen.outcome.err() }
    }
}

/// Connects as `keys`. An agent's port may be named by its role, as our own certificate is.
async fn observe(target: &Target, keys: &Generation, timeout: Duration) -> Observation {
    let names = keys.leaf().map_or(&[][..], Certificate::dns_names);
    let region =
        names.iter().find_map(|name| Some(name.strip_suffix(".nomad")?.split_once('.')?.1));
    let role_suffix = [".nomad", ".consul"]
        .into_iter()
        .find(|suffix| names.iter().any(|name| name.ends_with(suffix)));
    let keys = Keyloader::fixed("renew", keys.copy());
    Probe { keys: &keys, region: region.unwrap_or("global"), timeout }
        .observe(&Target { role_suffix, ..target.clone() })
        .await
}

fn verdict(seen: &Observation) -> Acceptance {
    match seen.accepts() {
        Some(true) => Acceptance::Accepts,
        Some(false) => Acceptance::Refuses,
        None => Acceptance::Unknown,
    }
}

const PEER_TIMEOUT: Duration = Duration::from_secs(5);
