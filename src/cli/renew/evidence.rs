//! All that has been seen of one certificate, and the facts that the planner gets from it.

use super::issuance::{IssuedLeaf, has_names};
use super::job::Job;
use super::plan::facts::{
    Candidate, Earlier, Leaf, ListenerSnapshot, ListenerState, Observed, Poll, Served, SetFacts,
    Survey, Trial,
};
use super::plan::time::Time;
use super::poll::PollReport;
use super::probes::{LookReport, SurveyReport};
use super::set::{CertificateSet, LeafMetadata};
use super::storage::Sets;
use crate::hashicorp::vault::anchors::CaPool;
use crate::hashicorp::vault::dialect::KeyType;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::profile::Profile;
use crate::util::digest::Digest;
use crate::util::time::Timestamp;

pub(super) struct Evidence {
    pub(super) sets: Sets,
    pub(super) poll: Option<PollReport>,
    /// By [`Slot`](super::plan::facts::Slot).
    pub(super) candidates: [Option<IssuedLeaf>; 2],
    pub(super) survey: Option<SurveyReport>,
    pub(super) look: Option<LookReport>,
}

/// What the planner sees, and the CA certificates that its IDs stand for.
pub(super) struct Facts {
    pub(super) seen: Observed,
    pub(super) pool: CaPool,
}

impl Evidence {
    pub(super) fn new(sets: Sets) -> Self {
        Self { sets, poll: None, candidates: [None, None], survey: None, look: None }
    }

    pub(super) fn earlier(&self, which: Earlier) -> Option<&CertificateSet> {
        match which {
            Earlier::Confirmed => self.sets.confirmed.as_ref(),
            Earlier::Previous => self.sets.previous.as_ref(),
        }
    }

    pub(super) fn facts(&self, job: &Job) -> Facts {
        let mut pool = self.known_cas();
        let sets = &self.sets;
        let mut candidates = [None, None];
        for (facts, issued) in candidates.iter_mut().zip(&self.candidates) {
            *facts = issued.as_ref().and_then(|issued| candidate(job, issued, &mut pool));
        }
        let seen = Observed {
            needs_adoption: sets.needs_copy || sets.needs_links,
            current: set(job, &sets.current, &mut pool),
            is_confirmed: sets.is_confirmed && !sets.needs_copy,
            confirmed: sets.confirmed.as_ref().map(|it| set(job, it, &mut pool)),
            previous: sets.previous.as_ref().map(|it| set(job, it, &mut pool)),
            poll: self.poll.as_ref().map(|report| poll(job, report, &mut pool)),
            candidates,
            survey: self.survey.as_ref().map(|report| survey(report, &pool)),
            look: self.look.as_ref().map(|report| look(report, &sets.current, &pool)),
        };
        Facts { seen, pool }
    }

    fn known_cas(&self) -> CaPool {
        let mut pool = CaPool::default();
        let sets = &self.sets;
        for set in [Some(&sets.current), sets.confirmed.as_ref(), sets.previous.as_ref()] {
            pool.add(set.iter().flat_map(|set| &set.roots));
        }
        if let Some(poll) = &self.poll {
            pool.add(poll.list.issuers.iter().flat_map(|issuer| &issuer.chain));
            pool.add(poll.extra_roots.iter().flatten());
        }
        for candidate in self.candidates.iter().flatten() {
            pool.add(&candidate.chain[1..]);
        }
        pool
    }
}

fn set(job: &Job, set: &CertificateSet, pool: &mut CaPool) -> SetFacts {
    let mut roots = pool.add(&set.roots);
    roots.sort_by_key(|root| root.id);
    roots.dedup();
    SetFacts {
        id: set.id,
        leaf: set.generation().and_then(|keys| leaf(job, keys, &set.metadata.leaf, pool)),
        roots,
        ca_file: set.ca_file(),
        own_roots: set.metadata.own_roots.clone(),
        stand_ins: set.metadata.stand_ins.clone(),
        roots_changed_at: set.metadata.roots_changed_at.map(time),
    }
}

fn leaf(job: &Job, keys: &Generation, metadata: &LeafMetadata, pool: &CaPool) -> Option<Leaf> {
    let leaf = keys.leaf()?;
    let mut validity = leaf.validity();
    for above in keys.path().iter().chain(keys.anchor()) {
        validity = validity.overlap(above.validity());
    }
    let expires = Time::from(validity.not_after());
    let ends = time(validity.not_after().unix() - i64::from(metadata.clock_lag));
    let chain = [std::slice::from_ref(leaf), keys.intermediates()].concat();
    let mut issuers: Vec<_> = pool.anchors_of(&chain[..1]).iter().map(|ca| ca.id).collect();
    issuers.sort();
    let asked = job.issuing.as_ref().map(|issuing| &issuing.asked);
    Some(Leaf {
        id: Digest::of(leaf.der()),
        kind: kind(leaf, keys.intermediates()),
        valid_from: validity.not_before().into(),
        issued_at: metadata.issued_at.map_or(leaf.not_before().into(), time),
        expires,
        ends: metadata.lease_ends_at.map_or(ends, |end| time(end).min(ends)),
        // The signature's last byte, so that each run finds the same time.
        spread: f64::from(leaf.der().last().copied().unwrap_or(0)) / 255.0,
        anchors: pool.anchors_of(&chain),
        issuers,
        expected_issuer: metadata.expected_issuer,
        default_issuer: metadata.default_issuer,
        has_wanted_names: asked.is_none_or(|asked| has_names(leaf, asked)),
        has_wanted_key: job.settings.key_type.is_none_or(|asked| KeyType::of(leaf) == Some(asked)),
        is_for_clients: leaf.allows_client_auth(),
    })
}

/// All that a process or its clients could mind in a leaf, but its dates.
fn kind(leaf: &Certificate, intermediates: &[Certificate]) -> Digest {
    let mut parts = leaf.names();
    parts.sort();
    parts.extend([leaf.subject(), leaf.issuer(), leaf.key_type()].map(String::from));
    parts.extend(intermediates.iter().map(Certificate::fingerprint));
    let mut parts: Vec<_> = parts.into_iter().map(String::into_bytes).collect();
    parts.extend(Profile::of(leaf).constraints);
    Digest::of_parts(parts)
}

fn candidate(job: &Job, issued: &IssuedLeaf, pool: &mut CaPool) -> Option<Candidate> {
    let mut issuer = pool.issuer(&issued.chain[1..], true);
    issuer.is_in_use = true;
    let trial = issued.trial.as_ref().map(|trial| Trial {
        at: trial.at,
        verdicts: trial.peers.iter().map(|peer| peer.verdict).collect(),
    });
    let leaf = leaf(job, &issued.keys, &issued.metadata, pool)?;
    Some(Candidate { at: issued.at, leaf, issuer, trial })
}

fn poll(job: &Job, report: &PollReport, pool: &mut CaPool) -> Poll {
    let mut issuers = Vec::new();
    for listed in &report.list.issuers {
        let mut issuer = pool.issuer(&listed.chain, listed.has_key);
        issuer.is_in_use = listed.chain.first() == report.signer.as_ref();
        issuers.push(issuer);
    }
    let leaf = report.leaf.as_ref().map(|leaf| Digest::of(leaf.der()));
    let has_wrong_key = match (&report.role, &report.leaf, job.settings.key_type) {
        (Some(role), Some(leaf), None) => !role.allows_key_of(leaf),
        (None, ..) | (_, None, _) | (.., Some(_)) => false,
    };
    let lacks_usage = match (&report.role, &report.leaf) {
        (Some(role), Some(leaf)) => role.gives_more_usages_than(leaf),
        (None, _) | (_, None) => false,
    };
    Poll {
        at: report.at,
        issuers,
        list_error: report.list.error.clone(),
        role: report.role_state(),
        revoked: report.revoked.clone(),
        lacks_usage: leaf.filter(|_| lacks_usage),
        wrong_key: leaf.filter(|_| has_wrong_key),
        extra_roots: report.extra_roots.as_ref().map(|roots| pool.add(roots)),
        errors: report.errors.clone(),
    }
}

fn survey(report: &SurveyReport, pool: &CaPool) -> Survey {
    let mut anchors = Vec::new();
    for (_, chain) in &report.servers {
        anchors.push((!chain.is_empty()).then(|| pool.anchors_of(chain)));
    }
    Survey { at: report.at, anchors }
}

fn look(report: &LookReport, current: &CertificateSet, pool: &CaPool) -> ListenerSnapshot {
    let path = current.generation().map_or(&[][..], |keys| keys.path());
    let mut listeners = Vec::new();
    for (condition, seen) in &report.listeners {
        let served = seen.chain.first().map(|leaf| Served {
            leaf: Digest::of(leaf.der()),
            has_intermediates: path.iter().all(|issuer| seen.chain.contains(issuer)),
            is_unfit: Profile::of(leaf).usage.is_some_and(|usage| !usage.server && !usage.any),
            expires: leaf.not_after().into(),
            anchors: pool.anchors_of(&seen.chain),
        });
        let listed_cas = seen.hints.iter().flatten().map(|subject| Digest::of(subject)).collect();
        listeners.push(ListenerState { condition: *condition, served, listed_cas });
    }
    ListenerSnapshot { at: report.at, took: report.took, set: report.set, listeners }
}

fn time(seconds: i64) -> Time {
    Timestamp::from_unix(seconds).into()
}
