//! Does what the planner has decided, and decides nothing itself.

use std::time::Duration;

use super::directory::Link;
use super::evidence::{Evidence, Facts};
use super::explain::reason_text;
use super::issuance::issue;
use super::job::{Issuing, Job};
use super::plan::action::{Action, LeafSource, Reason};
use super::plan::facts::{Acceptance, Earlier, RoleAccess, Slot};
use super::poll::{PollReport, Routine};
use super::probes::{look, survey, try_on_peers};
use super::progress::{Progress, Step};
use super::set::{CertificateSet, LeafMetadata, SetMetadata, to_pem};
use super::storage::{OwnFiles, Storage};
use crate::error::call::Error;
use crate::hashicorp::vault::anchors::Ca;
use crate::identity::certificate::Certificate;
use crate::refresh::deadline::ReadDeadline;
use crate::util::digest::Digest;
use crate::util::time::Timestamp;

/// What one action works with.
pub(super) struct Actor<'a> {
    pub(super) job: &'a Job,
    pub(super) storage: &'a mut Storage,
    pub(super) evidence: &'a mut Evidence,
    pub(super) facts: &'a Facts,
    pub(super) progress: &'a Progress,
    /// For `--ca`.
    pub(super) deadline: &'a mut ReadDeadline,
    /// The last attempt at this action has failed.
    pub(super) is_retry: bool,
}

impl<'a> Actor<'a> {
    /// An error that says "not processed" has had no effect.
    pub(super) async fn act(&mut self, action: &Action) -> Result<(), Error> {
        match action {
            Action::Adopt => self.adopt().await?,
            Action::Poll(access) => self.poll(*access, None).await?,
            Action::Glance { access, max_age } => self.poll(*access, Some(*max_age)).await?,
            Action::Survey => {
                let keys = self.evidence.sets.current.generation().ok_or_else(impossible)?;
                self.evidence.survey = Some(survey(self.issuing()?, keys).await);
            }
            Action::ProbeListeners => {
                let sets = &self.evidence.sets;
                let new = sets.current.generation().ok_or_else(impossible)?;
                let old = sets.confirmed.as_ref().or(sets.previous.as_ref());
                let report =
                    look(self.job, sets.current.id, new, old.and_then(|it| it.generation()));
                self.evidence.look = Some(report.await);
            }
            Action::Issue { slot, issuer, reason } => self.issue(*slot, *issuer, *reason).await?,
            Action::Try(slot) => self.try_candidate(*slot).await?,
            Action::Install { leaf, roots, own_roots, stand_ins } => {
                self.install(*leaf, roots, own_roots, stand_ins).await?
            }
            Action::Signal => {
                // With none, the process is only given its time to notice the files.
                if let Some(signal) = &self.job.signal {
                    self.progress.record_done(Step::Signal, signal.send(self.is_retry).await?);
                }
            }
            Action::Confirm => self.confirm().await?,
            Action::RollBack(to) => self.roll_back(*to).await?,
            Action::Wait { .. } => {}
        }
        Ok(())
    }

    async fn poll(&mut self, access: RoleAccess, max_age: Option<Duration>) -> Result<(), Error> {
        let issuing = self.issuing()?;
        let Evidence { sets, poll, candidates, .. } = &mut *self.evidence;
        let routine =
            poll.as_ref().zip(max_age).map(|(earlier, max_age)| Routine { earlier, max_age });
        let report =
            PollReport::take(self.job, issuing, sets, access, routine, self.deadline).await;
        // A leaf that was due has come just before the first poll.
        if let (None, Some(candidate)) = (&poll, &mut candidates[Slot::Preferred as usize]) {
            let metadata = &mut candidate.metadata;
            metadata.expected_issuer = metadata.expected_issuer.or(report.signer.as_ref().map(id));
            metadata.default_issuer =
                metadata.default_issuer.or(report.default_issuer.as_ref().map(id));
        }
        *poll = Some(report);
        Ok(())
    }

    async fn adopt(&mut self) -> Result<(), Error> {
        let sets = &self.evidence.sets;
        let roots = Some(to_pem(&sets.current.roots));
        let mut stand_ins = sets.current.metadata.stand_ins.clone();
        // Whoever has edited the CA file may want the trust to end at an intermediate.
        if sets.current.ca_fault.is_none() && roots != sets.current.metadata.roots {
            stand_ins.clear();
        }
        let metadata = sets.needs_copy.then(|| SetMetadata {
            roots,
            stand_ins,
            digest: Some(sets.current.id),
            ..sets.current.metadata.clone()
        });
        let is_whole = sets.current.keys.is_ok();
        let files = self.own_files()?;
        files
            .write(move |directory| {
                directory.adopt(metadata.as_ref(), is_whole)?;
                directory.apply_access()
            })
            .await?;
        tracing::info!(
            identity = self.job.name,
            "took over the files in {:?}",
            files.directory.path
        );
        Ok(())
    }

    async fn issue(
        &mut self,
        slot: Slot,
        issuer: Option<Digest>,
        reason: Reason,
    ) -> Result<(), Error> {
        let unknown = PollReport::default();
        let poll = self.evidence.poll.as_ref().unwrap_or(&unknown);
        let mut metadata = LeafMetadata { expected_issuer: issuer, ..LeafMetadata::default() };
        let listed = poll.list.issuers.iter().find(|it| it.chain.first().map(id) == issuer);
        if slot == Slot::Preferred {
            metadata.expected_issuer = poll.signer.as_ref().map(id);
            metadata.default_issuer = poll.default_issuer.as_ref().map(id);
        }
        let reference = listed.map(|listed| listed.reference.clone());
        let issuing = self.issuing()?;
        let token_end = match self.evidence.sets.current.metadata.leaf.lease_ends_at {
            Some(end) if reason == Reason::Due => issuing
                .session
                .outlast(Timestamp::from_unix(end))
                .await
                .map_err(Error::unprocessed)?,
            Some(_) | None => None,
        };
        let in_use = self.evidence.sets.leaves_in_reach().first().copied();
        let mut issued = issue(self.job, issuing, reference, in_use, metadata).await?;
        if let (Some(lease_end), Some(token_end)) = (&mut issued.metadata.lease_ends_at, token_end)
        {
            *lease_end = token_end.unix().max(*lease_end);
        }
        let leaf = &issued.chain[0];
        let from = match slot {
            Slot::Preferred => String::new(),
            Slot::Stopgap => format!(", from the earlier issuer {}", leaf.issuer()),
        };
        let serial = leaf.serial();
        let end = leaf.not_after();
        let reason = reason_text(reason);
        let what = format!("got serial {serial} until {end}, since {reason}{from}");
        self.progress.record_done(Step::Issue, what);
        self.evidence.candidates[slot as usize] = Some(issued);
        Ok(())
    }

    async fn try_candidate(&mut self, slot: Slot) -> Result<(), Error> {
        let issuing = self.issuing()?;
        let current = self.evidence.sets.current.generation().ok_or_else(impossible)?;
        let candidate = self.evidence.candidates[slot as usize].as_mut().ok_or_else(impossible)?;
        let report = try_on_peers(issuing, current, &candidate.keys, candidate.trial.as_ref());
        candidate.trial = Some(report.await);
        Ok(())
    }

    async fn install(
        &mut self,
        source: LeafSource,
        roots: &[Ca],
        own_roots: &[Digest],
        stand_ins: &[Digest],
    ) -> Result<(), Error> {
        let current = &self.evidence.sets.current;
        let of_set = |set: &CertificateSet| {
            let [cert, key, _] = set.files.clone();
            Some((cert, key, set.metadata.leaf.clone(), set.leaf()?.clone()))
        };
        let parts = match source {
            LeafSource::Current => of_set(current),
            LeafSource::Confirmed => self.evidence.sets.confirmed.as_ref().and_then(of_set),
            LeafSource::Candidate(slot) => {
                self.evidence.candidates[slot as usize].as_ref().map(|it| {
                    (it.cert.clone(), it.key.clone(), it.metadata.clone(), it.chain[0].clone())
                })
            }
        };
        let (cert, key, leaf_metadata, leaf) = parts.ok_or_else(impossible)?;
        let copy = to_pem(roots.iter().filter_map(|root| self.facts.pool.certificate(root.id)));
        let has_same_roots = roots == self.facts.seen.current.roots;
        let ca = match &current.ca_fault {
            None if has_same_roots => current.files[2].bytes.to_vec(),
            Some(_) | None => copy.clone().into_bytes(),
        };
        let metadata = SetMetadata {
            leaf: leaf_metadata,
            own_roots: own_roots.to_vec(),
            stand_ins: stand_ins.to_vec(),
            roots_changed_at: if has_same_roots {
                current.metadata.roots_changed_at
            } else {
                Some(Timestamp::now().unix())
            },
            roots: Some(copy),
            digest: Some(Digest::of_parts([&*cert.bytes, &*key.bytes, &ca])),
        };
        let files = self.own_files()?;
        files.write(move |it| it.write(&[&cert.bytes, &key.bytes, &ca], &metadata)).await?;

        if let Some(fault) =
            current.ca_fault.as_ref().filter(|_| !current.files[2].bytes.is_empty())
        {
            tracing::warn!(
                identity = self.job.name,
                "replaced a damaged CA file: {}",
                fault.cause()
            );
        }
        let what = match source {
            LeafSource::Current => format!("wrote a CA file with {} roots", roots.len()),
            LeafSource::Candidate(_) | LeafSource::Confirmed => {
                format!("wrote serial {} to {:?}", leaf.serial(), files.directory.path)
            }
        };
        if let LeafSource::Candidate(slot) = source {
            self.report_trial(slot);
        }
        self.progress.record_done(Step::Write, what);
        self.after_new_files().await;
        Ok(())
    }

    fn report_trial(&self, slot: Slot) {
        let trial =
            self.evidence.candidates[slot as usize].as_ref().and_then(|it| it.trial.as_ref());
        let peers = trial.map_or(&[][..], |trial| &trial.peers);
        let mut accepting = 0;
        for peer in peers {
            match (peer.verdict.verdict, &peer.error) {
                (Acceptance::Accepts, _) => accepting += 1,
                (Acceptance::Refuses | Acceptance::Unknown, None) => {}
                (Acceptance::Refuses | Acceptance::Unknown, Some(error)) => tracing::warn!(
                    identity = self.job.name,
                    "{} has not accepted the new certificate: {error}",
                    peer.name
                ),
            }
        }
        if !peers.is_empty() {
            let what = format!("{accepting} of {} peers accept it", peers.len());
            self.progress.record_done(Step::Try, what);
        }
    }

    async fn confirm(&mut self) -> Result<(), Error> {
        let current = &self.evidence.sets.current;
        match self.storage {
            Storage::Own(files) => {
                files.write(|it| it.copy_link(Link::Current, Link::Confirmed)).await?
            }
            Storage::Foreign(files) => files.confirmed = Some(current.clone()),
        }
        if let Some(leaf) = current.leaf().filter(|_| !self.job.listeners.is_empty()) {
            let what = format!("each listener serves serial {}", leaf.serial());
            self.progress.record_done(Step::Verify, what);
        }
        Ok(())
    }

    async fn roll_back(&mut self, to: Earlier) -> Result<(), Error> {
        let link = match to {
            Earlier::Confirmed => Link::Confirmed,
            Earlier::Previous => Link::Previous,
        };
        let leaf = self.evidence.earlier(to).and_then(|set| set.leaf()).ok_or_else(impossible)?;
        self.own_files()?.write(move |it| it.copy_link(link, Link::Current)).await?;
        self.progress.record_done(Step::RollBack, format!("put serial {} back", leaf.serial()));
        self.after_new_files().await;
        Ok(())
    }

    /// We may call Vault with these files.
    async fn after_new_files(&self) {
        if let Some(issuing) = &self.job.issuing {
            issuing.session.reload_keys().await;
        }
    }

    fn issuing(&self) -> Result<&'a Issuing, Error> {
        self.job.issuing.as_ref().ok_or_else(impossible)
    }

    fn own_files(&self) -> Result<&OwnFiles, Error> {
        match &*self.storage {
            Storage::Own(files) => Ok(files),
            Storage::Foreign(_) => Err(impossible()),
        }
    }
}

fn id(certificate: &Certificate) -> Digest {
    Digest::of(certificate.der())
}

/// The planner asks only for what its facts allow.
fn impossible() -> Error {
    Error::invalid("the plan does not fit what was seen. Fix: report this as a bug of freshtls")
}
