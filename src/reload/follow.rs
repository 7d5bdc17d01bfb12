//! Follows files: decides when to read them, when they have settled, and when a fault has lasted.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::StreamExt;
use signal_hook_tokio::Signals;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

use super::watcher::Watch;
use crate::health::Ledger;
use crate::identity::{ReloadRequest, Reloader};
use crate::task::{blocking, spawn_logged};
use crate::{Fault, Finding, LoadError, Reload, lock};

/// Something that is kept equal to files: an identity or a token. The methods may block.
pub(crate) trait Target: Send + Sync + 'static {
    type Content: PartialEq + Send + Sync + 'static;

    /// Completes "cannot load ...".
    fn subject(&self) -> String;

    fn paths(&self) -> Vec<PathBuf>;

    fn read(&self) -> Result<Self::Content, Finding>;

    /// Validates and publishes. While `patient`, it may refuse content that is valid but looks
    /// unfinished; it is asked again without patience once the content has lasted.
    fn apply(&self, content: &Self::Content, patient: bool) -> Result<Reload, Finding>;

    /// `None` until the first content was applied.
    fn ledger(&self) -> Option<&Ledger>;
}

/// When to look at the files.
#[derive(Clone, Debug)]
pub(crate) struct Following {
    pub(crate) file_events: bool,
    pub(crate) sighup: bool,
    pub(crate) poll_interval: Duration,
    pub(crate) settle_time: Duration,
    pub(crate) wait_for_files: Duration,
}

impl Default for Following {
    fn default() -> Self {
        Self {
            file_events: true,
            sighup: false,
            poll_interval: Duration::from_secs(1),
            settle_time: Duration::from_millis(40),
            wait_for_files: Duration::ZERO,
        }
    }
}

pub(crate) struct Follower<T: Target> {
    target: Arc<T>,
    following: Following,
    watch: Option<Arc<Mutex<Watch>>>,
    events: Arc<Notify>,
    hangups: Option<Signals>,
    /// The content that was last applied or refused.
    seen: Option<Seen<T>>,
    trouble: Option<Trouble>,
}

type Seen<T> = Arc<Result<<T as Target>::Content, Finding>>;

/// The files have been unusable since `since`.
struct Trouble {
    since: Instant,
    fault: Fault,
    reported: bool,
}

impl<T: Target> Follower<T> {
    /// Loads the target for the first time, then follows it until the reloader is dropped.
    pub(crate) async fn start(target: Arc<T>, following: Following) -> Result<Reloader, LoadError> {
        let failed = |finding| LoadError::new(target.subject(), finding);
        let hangups = following
            .sighup
            .then(|| Signals::new([rustix::process::Signal::HUP.as_raw()]))
            .transpose();
        let hangups = hangups.map_err(|error| {
            failed(Finding::critical(
                Fault::Setting,
                format!("cannot handle SIGHUP: {error}"),
                "raise the limit on open files",
            ))
        })?;
        let events = Arc::new(Notify::new());
        let watch = following.file_events.then(|| Arc::new(Mutex::new(Watch::new(events.clone()))));
        let mut follower = Self {
            target: target.clone(),
            following,
            watch,
            events,
            hangups,
            seen: None,
            trouble: None,
        };
        follower.first_load().await.map_err(failed)?;
        let (reloader, requests) = Reloader::channel();
        spawn_logged(follower.run(requests));
        Ok(reloader)
    }

    async fn first_load(&mut self) -> Result<(), Finding> {
        let give_up = crate::after(self.following.wait_for_files);
        let mut waiting_for = None;
        loop {
            let mut content = self.read().await;
            let target = self.target.clone();
            // Files that nobody has touched lately need not settle, which spares short commands.
            let fresh = blocking(move || changed_within(&target.paths(), GRACE)).await;
            if fresh {
                content = self.settle(content).await;
            }
            let Err(finding) = self.apply(content, false).await else { return Ok(()) };
            let mid_write =
                matches!(finding.fault(), Fault::KeyMismatch | Fault::Empty | Fault::Truncated)
                    && fresh
                    && self.trouble.as_ref().is_some_and(|trouble| trouble.since.elapsed() < GRACE);
            if Instant::now() >= give_up && !mid_write {
                return Err(finding);
            }
            if !mid_write && waiting_for.replace(finding.fault()) != Some(finding.fault()) {
                tracing::warn!("waiting for {}: {finding}", self.target.subject());
            }
            let pause = self.following.poll_interval.min(FIRST_LOAD_POLL);
            let _ = tokio::time::timeout(pause, self.events.notified()).await;
        }
    }

    async fn run(mut self, mut requests: mpsc::Receiver<ReloadRequest>) {
        let mut rest = Duration::ZERO;
        loop {
            let poll_at = crate::after(self.following.poll_interval);
            let due = self.due();
            let mut asked = Vec::new();
            let by_event = tokio::select! {
                biased;
                count = requests.recv_many(&mut asked, usize::MAX) => if count == 0 { return } else { false },
                Some(_) = async { self.hangups.as_mut()?.next().await } => false,
                () = sleep_until(due.map_or(poll_at, |due| due.min(poll_at))) => false,
                () = async { sleep(rest).await; self.events.notified().await }, if !rest.is_zero() => true,
                () = self.events.notified(), if rest.is_zero() => true,
            };
            let found_change = self.look(asked).await;
            // Other files in a busy directory must not keep us reading.
            rest = if by_event && !found_change {
                (rest * 2).clamp(MIN_REST, MAX_REST)
            } else {
                Duration::ZERO
            };
        }
    }

    /// When unchanged files deserve another try.
    fn due(&self) -> Option<Instant> {
        let trouble = self.trouble.as_ref()?;
        if trouble.fault == Fault::NotYetValid {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            return Some(
                Instant::now() + Duration::from_secs(1)
                    - Duration::from_nanos(now.subsec_nanos().into()),
            );
        }
        (!trouble.reported).then_some(trouble.since + GRACE)
    }

    /// Returns whether the files had changed.
    async fn look(&mut self, asked: Vec<ReloadRequest>) -> bool {
        let mut content = self.read().await;
        let changed = self.seen.as_ref() != Some(&content);
        if changed {
            content = self.settle(content).await;
            if let Some(trouble) = self.trouble.as_mut().filter(|trouble| trouble.reported) {
                *trouble = Trouble { since: Instant::now(), fault: trouble.fault, reported: false };
            }
        }
        // These two verdicts change with time alone.
        let worth_a_try = |trouble: &Trouble| {
            !trouble.reported
                || matches!(trouble.fault, Fault::NotYetValid | Fault::MissingIntermediate)
        };
        if !changed && asked.is_empty() && !self.trouble.as_ref().is_some_and(worth_a_try) {
            return false;
        }
        let patient = asked.is_empty()
            && self.trouble.as_ref().is_none_or(|trouble| trouble.since.elapsed() < GRACE);
        let outcome = self
            .apply(content, patient)
            .await
            .map_err(|finding| LoadError::new(self.target.subject(), finding));
        if let (Err(error), Some(trouble), Some(ledger)) =
            (&outcome, &mut self.trouble, self.target.ledger())
            && !patient
            && !std::mem::replace(&mut trouble.reported, true)
        {
            ledger.failed(error);
        }
        for request in asked {
            let _ = request.send(outcome.clone());
        }
        changed
    }

    /// A half-written set can parse, so content counts only once two reads agree.
    async fn settle(&self, mut content: Seen<T>) -> Seen<T> {
        let give_up = crate::after(GRACE);
        loop {
            sleep(self.following.settle_time).await;
            let again = self.read().await;
            // Files that never rest are judged as they are, rather than never.
            if again == content || Instant::now() >= give_up {
                return again;
            }
            content = again;
        }
    }

    async fn read(&self) -> Seen<T> {
        let (target, watch) = (self.target.clone(), self.watch.clone());
        blocking(move || {
            // Armed first, so that no write falls between the read and the watch.
            if let Some(watch) = watch {
                lock(&watch).arm(&target.paths());
            }
            Arc::new(target.read())
        })
        .await
    }

    async fn apply(&mut self, content: Seen<T>, patient: bool) -> Result<Reload, Finding> {
        self.seen = Some(content.clone());
        let target = self.target.clone();
        let outcome =
            blocking(move || target.apply((*content).as_ref().map_err(Finding::clone)?, patient))
                .await;
        self.trouble = outcome.as_ref().err().map(|finding| {
            let new = Trouble { since: Instant::now(), fault: finding.fault(), reported: false };
            Trouble { fault: finding.fault(), ..self.trouble.take().unwrap_or(new) }
        });
        outcome
    }
}

fn changed_within(paths: &[PathBuf], span: Duration) -> bool {
    let since = crate::Timestamp::from(SystemTime::now() - span).unix();
    paths.iter().filter_map(|path| path.metadata().ok()).any(|file| file.ctime() >= since)
}

/// A fault that lasts this long is no longer a write in progress.
const GRACE: Duration = Duration::from_secs(2);
const FIRST_LOAD_POLL: Duration = Duration::from_millis(200);
const MIN_REST: Duration = Duration::from_millis(2);
const MAX_REST: Duration = Duration::from_millis(40);
