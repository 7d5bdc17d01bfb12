//! What the watcher tells of one input of a follower.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::util::sync::lock;

#[derive(Default)]
pub(super) struct Events {
    /// Shared by the follower's inputs.
    pub(super) wake: Arc<Notify>,
    latest: Mutex<Latest>,
    /// The entries that matter, and the directories in which all do.
    interests: Mutex<HashSet<PathBuf>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    /// A whole file has been renamed into place.
    Renamed,
    /// Anything else, such as a write that may be unfinished.
    Other,
}

#[derive(Default)]
struct Latest {
    rename: Option<Instant>,
    /// By the watched directory in which it happened.
    others: HashMap<PathBuf, Instant>,
}

impl Events {
    pub(super) fn new(wake: Arc<Notify>) -> Self {
        Self { wake, ..Self::default() }
    }

    pub(super) fn set_interests(&self, paths: HashSet<PathBuf>) {
        *lock(&self.interests) = paths;
    }

    pub(super) fn cares_for(&self, path: &Path) -> bool {
        let interests = lock(&self.interests);
        interests.contains(path) || path.parent().is_some_and(|parent| interests.contains(parent))
    }

    pub(super) fn note(&self, change: Change, directory: &Path) {
        let mut latest = lock(&self.latest);
        match change {
            Change::Renamed => latest.rename = Some(Instant::now()),
            Change::Other => _ = latest.others.insert(directory.into(), Instant::now()),
        }
        self.wake.notify_one();
    }

    /// Whether the latest change was a rename, within the last `span`.
    pub(super) fn ends_in_rename(&self, span: Duration) -> bool {
        let latest = lock(&self.latest);
        let is_last = |rename: Instant| latest.others.values().all(|other| *other < rename);
        latest.rename.is_some_and(|rename| rename.elapsed() < span && is_last(rename))
    }

    /// No path leads through `directory` any more, so its changes cannot tear our files. Kubernetes
    /// removes the old version right after a swap.
    pub(super) fn forget(&self, directory: &Path) {
        lock(&self.latest).others.remove(directory);
    }
}

/// Whether the last `span` has had a rename in some input, and no other change in any.
pub(super) fn are_only_renames(inputs: &[Arc<Events>], span: Duration) -> bool {
    let is_recent = |time: &Instant| time.elapsed() < span;
    let mut has_rename = false;
    for events in inputs {
        let latest = lock(&events.latest);
        if latest.others.values().any(is_recent) {
            return false;
        }
        has_rename |= latest.rename.as_ref().is_some_and(is_recent);
    }
    has_rename
}
