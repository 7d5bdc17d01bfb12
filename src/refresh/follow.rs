//! Follows files: decides when to read them, when they have settled, and when a fault has lasted.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::{Instant, sleep, timeout_at};

use super::deadline::ReadDeadline;
use super::events::Events;
use super::health::HealthRecord;
use super::requests::{Outcome, Reload, Reloader};
use super::task::{Refresh, Trigger, keep_fresh};
use super::watcher::DirectoryWatch;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::util::task::{blocking, spawn_logged};
use crate::util::time::{Timestamp, after};

/// Something that is kept equal to files: an identity or a token. The methods may block.
pub(crate) trait Followed: Send + Sync + 'static {
    type Content: PartialEq + Send + Sync + 'static;

    /// Completes "cannot load ...".
    fn subject(&self) -> String;

    fn paths(&self) -> Vec<PathBuf>;

    fn read(&self) -> Result<Self::Content, Finding>;

    /// Validates and publishes.
    fn apply(&self, content: &Self::Content, judgement: Judgement) -> Result<Reload, Finding>;

    /// `None` until the first content was applied.
    fn record(&self) -> Option<&HealthRecord>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Judgement {
    /// A writer may still be at work, so content that looks unfinished can be refused though it is
    /// valid. It is judged again once it has lasted.
    Provisional,
    Final,
}

/// When to look at the files.
#[derive(Clone, Debug)]
pub(crate) struct FollowOptions {
    pub(crate) file_events: bool,
    pub(crate) sighup: bool,
    pub(crate) poll_interval: Duration,
    pub(crate) settle_time: Duration,
    pub(crate) wait_for_files: Duration,
}

impl Default for FollowOptions {
    fn default() -> Self {
        Self {
            file_events: true,
            sighup: false,
            poll_interval: Duration::from_secs(1),
            settle_time: SETTLE_TIME,
            wait_for_files: Duration::ZERO,
        }
    }
}

pub(crate) struct Follower<T: Followed> {
    target: Arc<T>,
    following: FollowOptions,
    watch: Option<Arc<Mutex<DirectoryWatch>>>,
    events: Arc<Events>,
    deadline: ReadDeadline,
    /// The content that was last applied or refused.
    seen: Option<Seen<T>>,
    trouble: Option<Trouble>,
    /// How long to ignore file events, after some that changed nothing.
    rest: Duration,
    /// How long the last read took that found no change.
    read_time: Duration,
}

type Seen<T> = Arc<Result<<T as Followed>::Content, Finding>>;

/// The files have been unusable since `since`.
struct Trouble {
    since: Instant,
    fault: Fault,
    reported: bool,
}

impl Trouble {
    /// New content gets its own time to be finished.
    fn restart_if_reported(&mut self) {
        if self.reported {
            (self.since, self.reported) = (Instant::now(), false);
        }
    }

    /// These two verdicts change with time alone.
    fn is_worth_a_try(&self) -> bool {
        !self.reported || matches!(self.fault, Fault::NotYetValid | Fault::MissingIntermediate)
    }
}

impl<T: Followed> Follower<T> {
    /// Loads the target for the first time, then follows it until the reloader is dropped.
    pub(crate) async fn start(
        target: Arc<T>,
        following: FollowOptions,
    ) -> Result<Reloader, LoadError> {
        let failed = |finding| LoadError::new(target.subject(), finding);
        let (reloader, requests) = Reloader::with_sighup(following.sighup).map_err(failed)?;
        let events = Arc::new(Events::default());
        let watch = following
            .file_events
            .then(|| Arc::new(Mutex::new(DirectoryWatch::new(events.clone()))));
        let mut follower = Self {
            target: target.clone(),
            following,
            watch,
            events,
            deadline: ReadDeadline::default(),
            seen: None,
            trouble: None,
            rest: Duration::ZERO,
            read_time: Duration::ZERO,
        };
        follower.first_load().await.map_err(failed)?;
        spawn_logged(keep_fresh(follower, requests));
        Ok(reloader)
    }

    async fn first_load(&mut self) -> Result<(), Finding> {
        let give_up = after(self.following.wait_for_files);
        let mut waiting_for = None;
        loop {
            let mut content = self.read().await;
            let paths = self.target.paths();
            // Files that nobody has touched lately need not settle, which spares short commands.
            let fresh =
                self.deadline.run(&paths.clone(), move || changed_within(&paths, GRACE)).await;
            let fresh = fresh.unwrap_or(false);
            if fresh {
                content = self.settle(content).await;
            }
            let Err(finding) = self.apply(content, Judgement::Final).await else { return Ok(()) };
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
            let _ = tokio::time::timeout(pause, self.events.wake.notified()).await;
        }
    }

    /// When files deserve another look though nothing has told of a change.
    fn retry_at(&self) -> Option<Instant> {
        let trouble = self.trouble.as_ref()?;
        let in_a_second = Instant::now() + Duration::from_secs(1);
        match trouble.fault {
            Fault::NotYetValid => {
                let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                Some(in_a_second - Duration::from_nanos(now.subsec_nanos().into()))
            }
            _ if !trouble.reported => Some(trouble.since + GRACE),
            // No event tells that descriptors are free again, or that a mount is back.
            Fault::Unreadable => Some(in_a_second),
            _ => None,
        }
    }

    fn may_be_mid_write(&self) -> bool {
        !self.deadline.has_passed()
            && self.trouble.as_ref().is_none_or(|trouble| trouble.since.elapsed() < GRACE)
    }

    /// Shows the present trouble, once.
    fn report(&mut self, error: &LoadError) {
        if let (Some(trouble), Some(record)) = (&mut self.trouble, self.target.record())
            && !trouble.reported
        {
            trouble.reported = true;
            record.failed(error);
        }
    }

    /// A half-written set can parse, so content counts only once two reads agree.
    async fn settle(&mut self, mut content: Seen<T>) -> Seen<T> {
        let give_up = after(GRACE);
        loop {
            // A file that is renamed into place is whole, and only its siblings may be late.
            let is_whole = |events: &Events| events.are_only_renames(SETTLE_TIME);
            let is_brief = is_whole(&self.events) && self.following.settle_time == SETTLE_TIME;
            sleep(if is_brief { RENAME_SETTLE_TIME } else { self.following.settle_time }).await;
            let again = self.read().await;
            let has_settled = again == content && (!is_brief || is_whole(&self.events));
            // Files that never rest are judged as they are, rather than never.
            if has_settled || Instant::now() >= give_up {
                return again;
            }
            content = again;
        }
    }

    async fn read(&mut self) -> Seen<T> {
        let (target, watch) = (self.target.clone(), self.watch.clone());
        let read = move || {
            // Armed first, so that no write falls between the read and the watch. A read that
            // hangs may hold the lock, and then the poll must do.
            if let Some(mut watch) = watch.as_ref().and_then(|watch| watch.try_lock().ok()) {
                watch.arm(&target.paths());
            }
            target.read()
        };
        Arc::new(self.deadline.run(&self.target.paths(), read).await.flatten())
    }

    async fn apply(&mut self, content: Seen<T>, judgement: Judgement) -> Result<Reload, Finding> {
        self.seen = Some(content.clone());
        let target = self.target.clone();
        let outcome =
            blocking(move || target.apply((*content).as_ref().map_err(Finding::clone)?, judgement))
                .await;
        self.trouble = outcome.as_ref().err().map(|finding| {
            let new = Trouble { since: Instant::now(), fault: finding.fault(), reported: false };
            Trouble { fault: finding.fault(), ..self.trouble.take().unwrap_or(new) }
        });
        outcome
    }
}

impl<T: Followed> Refresh for Follower<T> {
    async fn due(&mut self) {
        // A large CA directory takes long to read, so it is not read at each poll or stray event.
        let (poll, cheap_gap) = (self.following.poll_interval, self.read_time * REST_PER_READ);
        let longest_poll =
            if self.watch.is_some() { poll.saturating_mul(MAX_POLL_STRETCH) } else { poll };
        let poll_at = after(cheap_gap.clamp(poll, longest_poll));
        let next_look = self.retry_at().map_or(poll_at, |retry_at| retry_at.min(poll_at));
        let event = async {
            if !self.rest.is_zero() {
                sleep(cheap_gap.clamp(self.rest, MAX_REST_AFTER_SLOW_READ)).await;
            }
            self.events.wake.notified().await;
        };
        self.rest = match timeout_at(next_look, event).await {
            Ok(()) => (self.rest * 2).clamp(MIN_REST, MAX_REST),
            Err(_) => Duration::ZERO,
        };
    }

    async fn refresh(&mut self, trigger: Trigger) -> Outcome {
        if trigger != Trigger::Due {
            self.deadline.try_early();
        }
        let began = Instant::now();
        let mut content = self.read().await;
        if self.seen.as_ref() != Some(&content) {
            self.rest = Duration::ZERO;
            content = self.settle(content).await;
            if let Some(trouble) = &mut self.trouble {
                trouble.restart_if_reported();
            }
        } else if trigger != Trigger::Reload
            && !self.trouble.as_ref().is_some_and(Trouble::is_worth_a_try)
        {
            self.read_time = began.elapsed();
            return Ok(Reload::Unchanged);
        }

        // A program that asks has finished its own writes.
        let is_final = trigger == Trigger::Reload || !self.may_be_mid_write();
        let judgement = if is_final { Judgement::Final } else { Judgement::Provisional };
        let outcome = self.apply(content, judgement).await;
        let outcome = outcome.map_err(|finding| LoadError::new(self.target.subject(), finding));
        if is_final && let Err(error) = &outcome {
            self.report(error);
        }
        outcome
    }
}

fn changed_within(paths: &[PathBuf], span: Duration) -> bool {
    let since = Timestamp::from(SystemTime::now() - span).unix();
    paths.iter().filter_map(|path| path.metadata().ok()).any(|file| file.ctime() >= since)
}

/// A fault that lasts this long is no longer a write in progress.
const GRACE: Duration = Duration::from_secs(2);
const SETTLE_TIME: Duration = Duration::from_millis(40);
const RENAME_SETTLE_TIME: Duration = Duration::from_millis(2);
const FIRST_LOAD_POLL: Duration = Duration::from_millis(200);
const REST_PER_READ: u32 = 30;
const MAX_POLL_STRETCH: u32 = 5;
const MIN_REST: Duration = Duration::from_millis(2);
const MAX_REST: Duration = Duration::from_millis(40);
const MAX_REST_AFTER_SLOW_READ: Duration = Duration::from_secs(1);
