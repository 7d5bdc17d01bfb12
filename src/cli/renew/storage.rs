//! Where a certificate's files and the planner's memory are: in our directory, or with another writer.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::directory::{Contents, Directory, MEMORY};
use super::job::Job;
use super::lock::{DirectoryLock, in_use};
use super::migration::migrate;
use super::plan::memory::Stored;
use super::set::{CertificateSet, LeafMetadata};
use crate::error::call::Error;
use crate::error::finding::{Fault, LoadError};
use crate::hashicorp::vault::lockout::RefusedLogin;
use crate::identity::certificate::Certificate;
use crate::identity::keyloader::{Changes, Keyloader};
use crate::refresh::deadline::ReadDeadline;
use crate::util::digest::Digest;
use crate::util::task::blocking;

pub(super) enum Storage {
    Own(Box<OwnFiles>),
    Foreign(Box<ForeignFiles>),
}

pub(super) struct OwnFiles {
    pub(super) directory: Arc<Directory>,
    /// `None` for a dry run.
    lock: Option<Arc<DirectoryLock>>,
    deadline: ReadDeadline,
    /// What was parsed last.
    contents: Option<Contents>,
    /// What the memory file holds.
    remembered: MemoryFile,
}

pub(super) struct ForeignFiles {
    keys: Keyloader,
    changes: Changes,
    pub(super) confirmed: Option<CertificateSet>,
}

/// The sets that there are.
pub(super) struct Sets {
    pub(super) current: CertificateSet,
    /// What the names hold is not a set of ours yet.
    pub(super) needs_copy: bool,
    pub(super) needs_links: bool,
    pub(super) is_confirmed: bool,
    pub(super) confirmed: Option<CertificateSet>,
    pub(super) previous: Option<CertificateSet>,
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct MemoryFile {
    #[serde(flatten)]
    pub(super) planner: Stored,
    pub(super) refused_logins: Vec<RefusedLogin>,
    pub(super) limited_token: Option<Digest>,
}

/// What has changed since the last read.
#[derive(Default)]
pub(super) struct News {
    pub(super) sets: Option<Sets>,
    /// Another process has written it.
    pub(super) memory: Option<MemoryFile>,
}

impl Sets {
    /// The current leaf, and those that could be put back in its place.
    pub(super) fn leaves_in_reach(&self) -> Vec<&Certificate> {
        let mut leaves = Vec::from_iter(self.current.leaf());
        for set in self.confirmed.iter().chain(&self.previous).filter(|_| !self.is_confirmed) {
            leaves.extend(set.leaf().filter(|leaf| !leaves.contains(leaf)));
        }
        leaves
    }
}

impl Storage {
    pub(super) async fn open(job: &Job) -> Result<Self, Error> {
        let Some(issuing) = &job.issuing else {
            let keys = job.sources.keyloader(job.settings.name(), &job.settings.identity).await?;
            let files = ForeignFiles { changes: keys.subscribe(), keys, confirmed: None };
            return Ok(Self::Foreign(Box::new(files)));
        };
        let out = issuing.out.clone();
        let settings = job.settings.clone();
        let mut deadline = ReadDeadline::default();
        let paths = [out.clone()];
        let directory =
            in_time(&mut deadline, &paths, move || Directory::new(&out, &settings)).await?;
        let mut files = OwnFiles {
            directory: Arc::new(directory),
            lock: None,
            deadline,
            contents: None,
            remembered: MemoryFile::default(),
        };
        if !job.mode.dry_run {
            files.take_lock(job).await?;
        }
        Ok(Self::Own(Box::new(files)))
    }

    /// Waits until we may write, and reads. Call [`leave`](Self::leave) after the step.
    pub(super) async fn enter(&mut self, job: &Job) -> Result<News, Error> {
        match self {
            Self::Own(files) => files.enter(job).await,
            Self::Foreign(files) => Ok(News { sets: Some(files.read().await), memory: None }),
        }
    }

    pub(super) fn leave(&self) {
        if let Self::Own(files) = self
            && let Some(lock) = &files.lock
        {
            lock.leave();
        }
    }

    /// Another `renew` owns the directory.
    pub(super) fn is_guest(&self) -> bool {
        matches!(self, Self::Own(files) if files.lock.as_ref().is_some_and(|it| it.is_guest()))
    }

    /// Stores `memory`, if it is news. With another writer's files there is no place for it, and no
    /// rollback that would need it.
    pub(super) async fn remember(&mut self, memory: MemoryFile) -> Result<(), Error> {
        let Self::Own(files) = self else { return Ok(()) };
        if memory == files.remembered || files.lock.is_none() {
            return Ok(());
        }
        let content = serde_json::to_vec_pretty(&memory).map_err(Error::invalid)?;
        files.write(move |directory| directory.remember(&content)).await?;
        files.remembered = memory;
        Ok(())
    }

    /// Waits for a sign of new files. Our own directory is simply read again at each tick. Cancel safe.
    pub(super) async fn changed(&mut self) {
        match self {
            Self::Own(_) => std::future::pending().await,
            Self::Foreign(files) => drop(files.changes.changed().await),
        }
    }
}

impl OwnFiles {
    pub(super) async fn write(
        &self,
        work: impl FnOnce(&Directory) -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let directory = self.directory.clone();
        blocking(move || work(&directory)).await
    }

    /// Takes over the owner and the mode of new settings.
    pub(super) async fn reconfigure(&mut self, job: &Job) -> Result<(), Error> {
        let out = self.directory.path.clone();
        let settings = job.settings.clone();
        let paths = [out.clone()];
        let renew = move || {
            let directory = Directory::new(&out, &settings);
            directory.apply_access().map(|()| directory)
        };
        self.directory = Arc::new(in_time(&mut self.deadline, &paths, renew).await??);
        Ok(())
    }

    async fn take_lock(&mut self, job: &Job) -> Result<(), Error> {
        self.lock = None;
        let directory = self.directory.clone();
        let may_be_guest = job.mode.once && job.mode.force;
        let paths = [directory.path.clone()];
        let take = move || {
            directory.create()?;
            let lock = DirectoryLock::open(&directory, may_be_guest)?;
            directory.apply_access().map(|()| lock)
        };
        self.lock = Some(Arc::new(in_time(&mut self.deadline, &paths, take).await??));
        Ok(())
    }

    async fn enter(&mut self, job: &Job) -> Result<News, Error> {
        let paths = [self.directory.path.clone()];
        let began = Instant::now();
        let contents = loop {
            if self.lock.is_none() && !job.mode.dry_run {
                self.take_lock(job).await?;
            }
            let directory = self.directory.clone();
            let lock = self.lock.clone();
            let read = move || match lock {
                Some(lock) if !lock.is_in_place() => Ok(Entry::LockIsGone),
                Some(lock) if !lock.try_enter()? => Ok(Entry::Busy),
                Some(_) => migrate(&directory).map(|()| Entry::Read(Box::new(directory.read()))),
                None => Ok(Entry::Read(Box::new(directory.read()))),
            };
            match in_time(&mut self.deadline, &paths, read).await?? {
                Entry::Read(contents) => break *contents,
                Entry::LockIsGone => self.lock = None,
                Entry::Busy if began.elapsed() > LOCK_PATIENCE => return Err(in_use(&paths[0])),
                Entry::Busy => sleep(LOCK_GAP).await,
            }
        };
        let mut news = News::default();
        let earlier = self.contents.as_ref();
        if earlier.is_none_or(|earlier| earlier.memory != contents.memory) {
            let memory = self.parse_memory(&contents);
            if memory != self.remembered {
                self.remembered = memory.clone();
                news.memory = Some(memory);
            }
        }
        let is_same = |earlier: &Contents| {
            Contents { memory: contents.memory.clone(), ..earlier.clone() } == contents
        };
        if !self.contents.as_ref().is_some_and(is_same) {
            let read = contents.clone();
            news.sets = Some(blocking(move || parse_sets(read)).await?);
        }
        self.contents = Some(contents);
        Ok(news)
    }

    fn parse_memory(&self, contents: &Contents) -> MemoryFile {
        let why = match &contents.memory {
            Ok(bytes) => match serde_json::from_slice(bytes) {
                Ok(memory) => return memory,
                Err(error) => error.to_string(),
            },
            Err(finding) if finding.fault() == Fault::Missing => return MemoryFile::default(),
            Err(finding) => finding.cause().into(),
        };
        let path = self.directory.home.join(MEMORY);
        tracing::warn!("{path:?} is not usable, so what earlier runs noted there is lost: {why}");
        self.remembered.clone()
    }
}

enum Entry {
    Read(Box<Contents>),
    Busy,
    LockIsGone,
}

impl ForeignFiles {
    async fn read(&self) -> Sets {
        let keys = self.keys.reload().await.map(|_| self.keys.current());
        let keys = keys.map_err(|error| error.finding().clone());
        let current = CertificateSet::of_another_writer(keys);
        let is_confirmed = self.confirmed.as_ref().is_some_and(|set| set.id == current.id);
        Sets {
            current,
            needs_copy: false,
            needs_links: false,
            is_confirmed,
            confirmed: self.confirmed.clone().filter(|_| !is_confirmed),
            previous: None,
        }
    }
}

/// Blocks.
fn parse_sets(mut contents: Contents) -> Result<Sets, Error> {
    let metadata = &mut contents.current.metadata;
    // A CA file that may be good must not be replaced by one that lacks its roots.
    if let Err(finding) = &contents.current.files[2]
        && finding.fault() != Fault::Missing
        && metadata.roots.is_none()
    {
        return Err(LoadError::new("the roots", finding.clone()).into());
    }
    if contents.is_foreign[0] && metadata.leaf.fingerprint.is_none() {
        metadata.leaf = LeafMetadata::default();
    }
    let mut current = CertificateSet::parse(&contents.current);
    let confirmed = contents.confirmed.as_ref().map(CertificateSet::parse);
    let previous = contents.previous.as_ref().map(CertificateSet::parse);
    // With no copy of its own, as after `rm current`, the set before it shows what was trusted.
    if let Some(earlier) = confirmed.as_ref().or(previous.as_ref())
        && current.ca_fault.is_some()
        && current.metadata.roots.is_none()
    {
        current.roots.extend_from_slice(&earlier.roots);
        current.metadata.own_roots.extend_from_slice(&earlier.metadata.own_roots);
    }
    Ok(Sets {
        needs_copy: contents.is_foreign.contains(&true)
            || current.was_edited()
            || (contents.lacks_further_file && current.keys.is_ok()),
        needs_links: contents.has_bad_link,
        current,
        is_confirmed: contents.is_confirmed,
        confirmed,
        previous,
    })
}

async fn in_time<T: Send + 'static>(
    deadline: &mut ReadDeadline,
    paths: &[PathBuf],
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let outcome = deadline.run(paths, work).await;
    Ok(outcome.map_err(|finding| LoadError::new("the directory", finding))?)
}

/// Longer than a command and three verifications take by default.
const LOCK_PATIENCE: Duration = Duration::from_secs(180);
const LOCK_GAP: Duration = Duration::from_millis(50);
