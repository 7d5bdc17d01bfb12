//! Follows files: decides when to read them, when they have settled, and when a fault has lasted.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::deadline::ReadDeadline;
use super::events::{Events, are_only_renames};
use super::health::HealthRecord;
use super::reader::{Reader, Reading};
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

    /// The paths of each input. Each has a read and a deadline of its own.
    fn inputs(&self) -> Vec<Vec<PathBuf>>;

    fn read(&self, input: usize) -> Result<Self::Content, Finding>;

    /// Validates and publishes.
    fn apply(&self, snapshot: &Snapshot<'_, Self::Content>) -> Result<Reload, Faults>;

    /// Where to show a fault that has lasted. `None` before the first load, or if `apply` shows it.
    fn record(&self) -> Option<&HealthRecord>;

    /// Nothing follows the files any more.
    fn stopped(&self) {
        self.record().inspect(|record| record.stopped());
    }
}

/// What the files hold.
pub(crate) struct Snapshot<'a, C> {
    /// One for each input.
    pub(crate) readings: &'a [Reading<C>],
    /// For each input, whether its latest change is known to have been a rename.
    pub(crate) renamed: &'a [bool],
    /// It goes up when they change.
    pub(crate) number: u64,
    pub(crate) judgement: Judgement,
}

impl<C> Snapshot<'_, C> {
    /// The content of the only input, unless its read is still under way.
    pub(crate) fn only_content(&self) -> Result<Option<&C>, Finding> {
        let read = self.readings.first().and_then(Option::as_deref);
        read.map(|read| read.as_ref().map_err(Finding::clone)).transpose()
    }
}

/// Why some of the content was refused.
pub(crate) struct Faults {
    pub(crate) first: Finding,
    pub(crate) others: Vec<Finding>,
}

impl From<Finding> for Faults {
    fn from(first: Finding) -> Self {
        Self { first, others: Vec::new() }
    }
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
    readers: Vec<Reader<T::Content>>,
    events: Vec<Arc<Events>>,
    wake: Arc<Notify>,
    /// The content that was last applied or refused, and how often that has changed.
    seen: Seen<T>,
    changes: u64,
    pending: Option<PendingFault>,
    /// How long to ignore file events, after some that changed nothing.
    rest: Duration,
    /// How long the last read took that found no change.
    read_time: Duration,
}

type Seen<T> = Vec<Reading<<T as Followed>::Content>>;

/// Some of the files have been unusable since `since`.
struct PendingFault {
    since: Instant,
    faults: Vec<Fault>,
    is_reported: bool,
}

impl PendingFault {
    /// New content gets its own time to be finished.
    fn restart_if_reported(&mut self) {
        if self.is_reported {
            self.since = Instant::now();
            self.is_reported = false;
        }
    }

    /// These verdicts change with time alone, or when the clock is corrected.
    fn is_worth_a_try(&self) -> bool {
        let by_time =
            [Fault::NotYetValid, Fault::Expired, Fault::MissingIntermediate, Fault::WrongUsage];
        !self.is_reported || self.faults.iter().any(|fault| by_time.contains(fault))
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
        let wake = Arc::new(Notify::new());
        let inputs = target.inputs();
        let events: Vec<_> = inputs.iter().map(|_| Arc::new(Events::new(wake.clone()))).collect();
        let mut watches = match following.file_events {
            true => DirectoryWatch::for_each(&events).into_iter(),
            false => Vec::new().into_iter(),
        };
        let mut follower = Self {
            target: target.clone(),
            following,
            readers: inputs.into_iter().map(|paths| Reader::new(paths, watches.next())).collect(),
            events,
            wake,
            seen: Vec::new(),
            changes: 0,
            pending: None,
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
            let mut content = self.read(UNTIL_THE_DEADLINE).await;
            // Files that nobody has touched lately need not settle, which spares short commands.
            let fresh = self.has_changed_lately().await;
            if fresh {
                content = self.settle(content, UNTIL_THE_DEADLINE).await;
            }
            let Err(finding) = self.apply(content, Judgement::Final).await else { return Ok(()) };
            let mid_write =
                matches!(finding.fault(), Fault::KeyMismatch | Fault::Empty | Fault::Truncated)
                    && fresh
                    && self.may_be_mid_write();
            if Instant::now() >= give_up && !mid_write {
                return Err(finding);
            }
            if !mid_write && waiting_for.replace(finding.fault()) != Some(finding.fault()) {
                tracing::warn!("waiting for {}: {finding}", self.target.subject());
            }
            let pause = self.following.poll_interval.min(FIRST_LOAD_POLL);
            let _ = tokio::time::timeout(pause, self.wake.notified()).await;
        }
    }

    async fn has_changed_lately(&self) -> bool {
        if self.readers.iter().any(Reader::has_hung) {
            return false;
        }
        let paths = self.target.inputs().concat();
        let mut deadline = ReadDeadline::default();
        deadline.run(&paths.clone(), move || changed_within(&paths, GRACE)).await == Ok(true)
    }

    /// When files deserve another look though nothing has told of a change.
    fn retry_at(&self) -> Option<Instant> {
        let in_a_second = Instant::now() + Duration::from_secs(1);
        let faults = self.pending.as_ref().map_or(&[][..], |pending| &pending.faults);
        if faults.contains(&Fault::NotYetValid) {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            return Some(in_a_second - Duration::from_nanos(now.subsec_nanos().into()));
        }
        if let Some(pending) = self.pending.as_ref().filter(|pending| !pending.is_reported) {
            return Some(pending.since + GRACE);
        }
        // No event tells that descriptors are free again, that a mount is back, or that time has passed.
        let is_silent = faults.contains(&Fault::Unreadable)
            || self.pending.as_ref().is_some_and(PendingFault::is_worth_a_try)
            || self.readers.iter().any(Reader::is_reading);
        is_silent.then_some(in_a_second)
    }

    fn may_be_mid_write(&self) -> bool {
        self.pending.as_ref().is_none_or(|pending| pending.since.elapsed() < GRACE)
    }

    /// Shows the present fault, once.
    fn report(&mut self, error: &LoadError) {
        let Some(pending) = self.pending.as_mut().filter(|it| !it.is_reported) else { return };
        pending.is_reported = true;
        if let Some(record) = self.target.record() {
            record.failed(error);
        }
    }

    /// A half-written set can parse, so content counts only once two reads agree.
    async fn settle(&mut self, mut content: Seen<T>, patience: Duration) -> Seen<T> {
        let give_up = after(GRACE);
        loop {
            // A file that is renamed into place is whole, and only its siblings may be late.
            let is_whole = |events: &[Arc<Events>]| are_only_renames(events, SETTLE_TIME);
            let is_brief = is_whole(&self.events) && self.following.settle_time == SETTLE_TIME;
            sleep(if is_brief { RENAME_SETTLE_TIME } else { self.following.settle_time }).await;
            let mut again = self.read(patience).await;
            // Where every read is slow, one that has ended must do.
            for (latest, earlier) in again.iter_mut().zip(&content) {
                if latest.is_none() {
                    latest.clone_from(earlier);
                }
            }
            let has_settled = again == content && (!is_brief || is_whole(&self.events));
            // Files that never rest are judged as they are, rather than never.
            if has_settled || Instant::now() >= give_up {
                return again;
            }
            content = again;
        }
    }

    /// A read that takes longer than `patience` goes on, and a later look takes it up.
    async fn read(&mut self, patience: Duration) -> Seen<T> {
        let mut readings = Vec::new();
        // In turn while they are quick, since each further thread gets a heap of its own.
        for (input, reader) in self.readers.iter_mut().enumerate() {
            let target = self.target.clone();
            reader.begin(move || target.read(input));
            readings.push(reader.finish(HEAD_START).await);
        }
        for (reader, reading) in self.readers.iter_mut().zip(&mut readings) {
            if reader.is_reading() {
                *reading = reader.finish(patience).await;
            }
        }
        readings
    }

    async fn apply(&mut self, content: Seen<T>, judgement: Judgement) -> Result<Reload, Finding> {
        self.changes += u64::from(self.seen != content);
        self.seen.clone_from(&content);
        let target = self.target.clone();
        let number = self.changes;
        let renamed: Vec<_> = self.events.iter().map(|it| it.ends_in_rename(GRACE)).collect();
        let apply = move || {
            target.apply(&Snapshot { readings: &content, renamed: &renamed, number, judgement })
        };
        let earlier = self.pending.take();
        blocking(apply).await.map_err(|Faults { first, others }| {
            let faults = others.iter().chain([&first]).map(Finding::fault).collect();
            self.pending = Some(match earlier {
                Some(earlier) => PendingFault { faults, ..earlier },
                None => PendingFault { since: Instant::now(), faults, is_reported: false },
            });
            first
        })
    }
}

impl<T: Followed> Refresh for Follower<T> {
    fn stopped(&self) {
        self.target.stopped();
    }

    async fn due(&mut self) {
        // A large CA directory takes long to read, so it is not read at each poll or stray event.
        let poll = self.following.poll_interval;
        let cheap_gap = self.read_time * REST_PER_READ;
        let longest_poll =
            if self.following.file_events { poll.saturating_mul(MAX_POLL_STRETCH) } else { poll };
        let poll_at = after(cheap_gap.clamp(poll, longest_poll));
        let next_look = self.retry_at().map_or(poll_at, |retry_at| retry_at.min(poll_at));
        let event = async {
            if !self.rest.is_zero() {
                sleep(cheap_gap.clamp(self.rest, MAX_REST_AFTER_SLOW_READ)).await;
            }
            self.wake.notified().await;
        };
        self.rest = match timeout_at(next_look, event).await {
            Ok(()) => (self.rest * 2).clamp(MIN_REST, MAX_REST),
            Err(_) => Duration::ZERO,
        };
    }

    async fn refresh(&mut self, trigger: Trigger) -> Outcome {
        let patience = if trigger == Trigger::Reload { UNTIL_THE_DEADLINE } else { GRACE };
        for reader in &mut self.readers {
            if trigger == Trigger::Reload {
                // It began before the request, and so cannot answer it.
                reader.finish(patience).await;
            }
            if trigger != Trigger::Due {
                reader.try_early();
            }
        }
        let began = Instant::now();
        let mut content = self.read(patience).await;
        let is_worth_a_try = match trigger {
            Trigger::Due => self.pending.as_ref().is_some_and(PendingFault::is_worth_a_try),
            Trigger::Hangup => self.pending.is_some(),
            Trigger::Reload => true,
        };
        if self.seen != content {
            self.rest = Duration::ZERO;
            content = self.settle(content, patience).await;
            if let Some(pending) = &mut self.pending {
                pending.restart_if_reported();
            }
        } else if !is_worth_a_try {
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
/// Longer than a read may take.
const UNTIL_THE_DEADLINE: Duration = Duration::from_secs(3600);
const HEAD_START: Duration = Duration::from_millis(100);
const SETTLE_TIME: Duration = Duration::from_millis(40);
const RENAME_SETTLE_TIME: Duration = Duration::from_millis(2);
const FIRST_LOAD_POLL: Duration = Duration::from_millis(200);
const REST_PER_READ: u32 = 30;
const MAX_POLL_STRETCH: u32 = 5;
const MIN_REST: Duration = Duration::from_millis(2);
const MAX_REST: Duration = Duration::from_millis(40);
const MAX_REST_AFTER_SLOW_READ: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests;
