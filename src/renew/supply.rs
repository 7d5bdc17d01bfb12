//! Makes the files on disk the wanted ones: it issues, tries and writes.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;

use super::delivery::observe;
use super::directory::{Directory, Link};
use super::monitor::{Progress, Step};
use super::set::{Record, Set, to_pem};
use super::settings::RenewSettings;
use super::wanted::{Wanted, has_names};
use crate::check::files::load_once;
use crate::check::target::Target;
use crate::config::pki::PkiSettings;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Finding, LoadError};
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::dialect::KeyType;
use crate::hashicorp::vault::signing::PkiRole;
use crate::hashicorp::vault::signing::tops;
use crate::identity::certificate::Certificate;
use crate::source::files::paths::Files;
use crate::util::task::blocking;
use crate::util::time::Timestamp;

pub(super) struct Supply {
    directory: Arc<Directory>,
    settings: RenewSettings,
    asked: PkiSettings,
    sources: Settings,
    peers: Vec<Target>,
    /// `None` until a login has worked.
    pki: Option<PkiRole>,
    /// Issued and not yet written. It is kept, so that a retry does not ask Vault for another.
    candidate: Option<Set>,
    pub(super) is_forced: bool,
    /// After a roll-back, nothing is written before this time.
    paused_until: SystemTime,
}

impl Supply {
    pub(super) async fn open(
        settings: &RenewSettings,
        asked: &PkiSettings,
        out: &Path,
        sources: &Settings,
    ) -> Result<Self, Error> {
        let (peers, (out, own)) =
            (settings.targets(&settings.try_on)?, (out.to_owned(), settings.clone()));
        Ok(Self {
            directory: Arc::new(blocking(move || Directory::open(&out, &own)).await?),
            settings: settings.clone(),
            asked: asked.clone(),
            sources: sources.clone(),
            peers,
            pki: None,
            candidate: None,
            is_forced: false,
            paused_until: SystemTime::UNIX_EPOCH,
        })
    }

    pub(super) async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Directory) -> T + Send + 'static,
    ) -> T {
        let directory = self.directory.clone();
        blocking(move || work(&directory)).await
    }

    pub(super) async fn read(&self, link: Link) -> Option<Set> {
        self.on_disk(move |directory| directory.read(link).ok()).await
    }

    /// Takes the next step towards the wanted files. Returns whether it has written a set.
    pub(super) async fn advance(&mut self, progress: &Progress) -> Option<bool> {
        let current = self.read(Link::Current).await;
        let current = current.as_ref();
        if SystemTime::now() < self.paused_until && current.is_some_and(Set::is_valid) {
            return None;
        }
        let (wanted, candidate) = self.compare_and_issue(current, progress).await?;
        let anchor =
            Vec::from_iter(candidate.as_ref().and_then(|it| it.keys.current().anchor().cloned()));
        let (roots, own_roots) = wanted.roots_after(current, &anchor);
        let with_roots = |set: &Set| {
            let roots_changed_at = current
                .filter(|it| it.roots() == roots)
                .map_or(Some(Timestamp::now().unix()), |it| it.record.roots_changed_at);
            let [cert, key, _] = set.files.clone();
            Set::parse(
                [cert, key, to_pem(&roots)],
                Record { own_roots: own_roots.clone(), roots_changed_at, ..set.record.clone() },
                &self.directory.path,
            )
        };
        // A new root goes out by itself, before any leaf that needs it.
        if let Some(current) = current.filter(|set| set.is_valid() && set.roots() != roots) {
            let next = progress.check(Step::Write, with_roots(current).map_err(unusable))?;
            return self
                .write(next, format!("wrote a CA file with {} roots", roots.len()), progress)
                .await;
        }
        let Some(candidate) = candidate else {
            progress.clear(Step::Try);
            progress.clear(Step::Write);
            return Some(false);
        };
        let next = progress.check(Step::Write, with_roots(&candidate).map_err(unusable))?;
        if let Some(current) = current.filter(|set| set.is_valid()) {
            let accepting = progress.check(Step::Try, self.try_on_peers(&next, current).await)?;
            if !self.peers.is_empty() {
                progress.done(
                    Step::Try,
                    format_args!(
                        "{accepting} of {} peers accept it, and none refuses it",
                        self.peers.len()
                    ),
                );
            }
        }
        progress.clear(Step::Try);
        let what = format!("wrote serial {} to {:?}", next.leaf.serial(), self.directory.path);
        self.write(next, what, progress).await?;
        (self.candidate, self.is_forced) = (None, false);
        Some(true)
    }

    /// Returns what is wanted, and a new set if `current` falls short of that.
    async fn compare_and_issue(
        &mut self,
        current: Option<&Set>,
        progress: &Progress,
    ) -> Option<(Wanted, Option<Set>)> {
        let wanted = self.ask().await;
        let reason = self.reason(wanted.as_ref().unwrap_or(&Wanted::default()), current);
        let step = if reason.is_some() { Step::Issue } else { Step::Compare };
        let wanted = progress.check(step, wanted)?;
        progress.clear(Step::Compare);
        let has_candidate =
            self.candidate.as_ref().is_some_and(|set| self.objection(&wanted, set).is_none());
        if let Some(reason) = reason
            && !has_candidate
        {
            self.candidate = None;
            let issued = progress.check(Step::Issue, self.issue(&wanted, current).await)?;
            let (serial, end) = (issued.leaf.serial(), issued.leaf.not_after());
            progress
                .done(Step::Issue, format_args!("got serial {serial} until {end}, since {reason}"));
            self.candidate = Some(issued);
        }
        progress.clear(Step::Issue);
        Some((wanted, self.candidate.clone().filter(|_| reason.is_some())))
    }

    /// Puts the previous set back, if that is still valid.
    pub(super) async fn roll_back(&mut self) -> Result<Set, Error> {
        let previous = self.read(Link::Previous).await.filter(Set::is_valid);
        let previous = previous.ok_or_else(|| {
            Error::new(
                ErrorKind::Unconfirmed,
                "there is no earlier set that is still valid, so the new one stays",
            )
        })?;
        self.on_disk(|directory| directory.copy_link(Link::Previous, Link::Current)).await?;
        self.paused_until = SystemTime::now() + (previous.time_left() / 2).min(MAX_PAUSE);
        Ok(previous)
    }

    pub(super) fn resume(&mut self) {
        self.paused_until = SystemTime::UNIX_EPOCH;
    }

    fn reason(&self, wanted: &Wanted, current: Option<&Set>) -> Option<&'static str> {
        match current {
            _ if self.is_forced => Some("that was asked for"),
            Some(set) => self.objection(wanted, set),
            None => Some("there is no usable certificate"),
        }
    }

    fn objection(&self, wanted: &Wanted, set: &Set) -> Option<&'static str> {
        wanted.objection(set, &self.asked, self.settings.key_type)
    }

    async fn pki(&mut self) -> Result<&PkiRole, Error> {
        match &mut self.pki {
            Some(pki) => Ok(pki),
            none => {
                Ok(none.insert(self.sources.pki(&self.settings.identity, &self.asked).await?.role))
            }
        }
    }

    async fn ask(&mut self) -> Result<Wanted, Error> {
        let mut wanted = Wanted::ask(self.pki().await?).await?;
        if let Some(ca) = self.settings.identity.ca.clone() {
            let more = blocking(|| load_once(&Files::trust_only(ca)))
                .await
                .map_err(|finding| LoadError::new("the further CAs", finding))?;
            wanted.roots.extend(more.current().roots().cloned());
        }
        Ok(wanted)
    }

    async fn issue(&mut self, wanted: &Wanted, current: Option<&Set>) -> Result<Set, Error> {
        let signed = match self.settings.key_type {
            Some(key_type) => self.pki().await?.sign(key_type).await?,
            None => {
                let mut first_try = KeyType::P256;
                self.pki().await?.sign_as_role_wants(&mut first_try).await?
            }
        };
        let (roots, own_roots) = wanted.roots_after(current, &tops(&signed.chain[1..]));
        let files = [
            to_pem(signed.chain.iter().filter(|link| !link.is_self_signed())),
            signed.key.as_bytes().to_vec().into(),
            to_pem(&roots),
        ];
        let expected_issuer = wanted.issuer.as_ref().map(Certificate::fingerprint);
        let record = Record {
            issued_at: Some(Timestamp::now().unix()),
            expected_issuer,
            own_roots,
            roots_changed_at: None,
        };
        let set = Set::parse(files, record, &self.directory.path).map_err(unusable)?;
        if let Some(fault) = set.keys.current().date_faults(Timestamp::now()).into_iter().next() {
            return Err(unusable(fault));
        }
        if !has_names(&set.leaf, &self.asked) {
            let why = format!(
                "Vault has given other names than were asked for: [{}]. Fix: check the role",
                set.leaf.names().join(", ")
            );
            return Err(Error::new(ErrorKind::Rejected, why));
        }
        Ok(set)
    }

    /// Returns how many peers accept `next`, if it may replace `current`.
    async fn try_on_peers(&self, next: &Set, current: &Set) -> Result<usize, Error> {
        let trials =
            join_all(self.peers.iter().map(|peer| observe(peer, &next.keys, TRIAL_TIMEOUT))).await;
        let held = |why: String| {
            Err(Error::new(
                ErrorKind::Unconfirmed,
                format!("serial {} is held back, as {why}", next.leaf.serial()),
            ))
        };
        if let Some(refusal) = trials.iter().find(|trial| trial.accepts() == Some(false)) {
            let (peer, end) = (&refusal.target.address, current.leaf.not_after());
            return held(format!(
                "{peer} refuses it. The old one lasts until {end}. Fix: have that peer load the CA of the new one; its log has the reason"
            ));
        }
        let silent: Vec<_> =
            trials.iter().filter_map(|trial| trial.outcome.as_ref().err()).collect();
        // Under a new root, only a yes is safe, until the old leaf is about to expire.
        let is_risky = next.keys.current().anchor() != current.keys.current().anchor()
            && current.time_left() > current.lifetime() / 6;
        let root_age = Timestamp::now().unix() - current.record.roots_changed_at.unwrap_or(0);
        if let Some(error) = silent.first().filter(|_| is_risky) {
            return held(format!(
                "it is from another root, and a peer has given no verdict: {error}"
            ));
        } else if is_risky
            && self.peers.is_empty()
            && root_age <= 2 * poll_interval(Some(current)).as_secs() as i64
        {
            return held("its root is new, and other hosts need time to learn of it. Fix: wait, or name peers to try it on (--try-on)".into());
        }
        for error in &silent {
            tracing::warn!("a peer has given no verdict on the new certificate: {error}");
        }
        Ok(trials.len() - silent.len())
    }

    async fn write(&self, set: Set, what: String, progress: &Progress) -> Option<bool> {
        progress.check(Step::Write, self.on_disk(move |directory| directory.write(&set)).await)?;
        progress.done(Step::Write, what);
        Some(true)
    }
}

/// How often Vault's issuers and the listeners are looked at.
pub(super) fn poll_interval(set: Option<&Set>) -> Duration {
    set.map_or(Duration::MAX, |set| set.lifetime() / 10)
        .clamp(Duration::from_secs(1), Duration::from_secs(60))
}

fn unusable(finding: Finding) -> Error {
    LoadError::new("the new set", finding).into()
}

const TRIAL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PAUSE: Duration = Duration::from_secs(3600);
