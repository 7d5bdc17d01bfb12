//! Turns file system events into "look again".
//!
//! A watch on a file dies with the first rename over it, and a Kubernetes swap never names the
//! file. So we watch the directory of every link on the way, for the names on that way.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

use notify::event::{ModifyKind, RenameMode};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::events::{Change, Events};
use crate::error::printable::printable;
use crate::util::sync::lock;

/// The directories that one input of a follower watches.
pub(super) struct DirectoryWatch {
    hub: Option<Arc<Hub>>,
    events: Arc<Events>,
    directories: BTreeSet<PathBuf>,
    /// Shared by the follower's inputs.
    warned: Arc<AtomicBool>,
}

impl DirectoryWatch {
    /// One for each of a follower's inputs.
    pub(super) fn for_each(inputs: &[Arc<Events>]) -> Vec<Self> {
        let hub = Hub::shared()
            .inspect_err(|error| tracing::warn!("cannot watch files, so polling only: {error}"))
            .ok();
        let warned = Arc::new(AtomicBool::new(false));
        let watch = |events: &Arc<Events>| Self {
            hub: hub.clone(),
            events: events.clone(),
            directories: BTreeSet::new(),
            warned: warned.clone(),
        };
        inputs.iter().map(watch).collect()
    }

    /// Watches the directories that `paths` lead through now. Blocks.
    pub(super) fn arm(&mut self, paths: &[PathBuf]) {
        let Some(hub) = &self.hub else { return };
        let mut wanted = BTreeSet::new();
        let mut interests = HashSet::new();
        for hop in paths.iter().flat_map(|path| resolve(path)) {
            // A directory that is gone comes back in the nearest one that is left.
            let mut entry = hop.as_path();
            for above in hop.ancestors() {
                if above.is_dir() && !above.is_symlink() {
                    wanted.insert(above.to_owned());
                    break;
                }
                entry = above;
            }
            interests.insert(entry.to_owned());
        }
        self.events.set_interests(interests);
        for directory in self.directories.difference(&wanted) {
            hub.leave(directory, &self.events);
        }
        for directory in &wanted {
            let Err(error) = hub.join(directory, &self.events) else { continue };
            if directory.exists() && !self.warned.swap(true, Relaxed) {
                tracing::warn!(
                    "cannot watch {}, so polling only: {}",
                    printable(directory.display()),
                    printable(error)
                );
            }
        }
        self.directories = wanted;
    }
}

impl Drop for DirectoryWatch {
    fn drop(&mut self) {
        self.arm(&[]);
    }
}

/// Every link that is followed on the way to `path`, then the place where it ends.
pub(super) fn resolve(path: &Path) -> Vec<PathBuf> {
    let mut hops = Vec::new();
    let mut pending = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    'links: while hops.len() < MAX_LINKS {
        let mut reached = PathBuf::new();
        let mut components = pending.components();
        while let Some(component) = components.next() {
            if component == Component::ParentDir {
                reached.pop();
                continue;
            }
            let next = reached.join(component);
            if let Ok(target) = next.read_link() {
                hops.push(next);
                pending = reached.join(target).join(components.as_path());
                continue 'links;
            }
            reached = next;
        }
        hops.push(reached);
        break;
    }
    hops
}

/// The process's one watcher. Linux grants a user 128 inotify instances, so keyloaders share.
///
/// Adding a watch hangs on a dead mount, so a thread does that and nobody waits for it long.
struct Hub {
    commands: mpsc::Sender<Command>,
    directories: Directories,
}

type Directories = Arc<Mutex<HashMap<PathBuf, Directory>>>;

#[derive(Default)]
struct Directory {
    followers: Vec<Arc<Events>>,
    /// Device and inode of what is being watched under this path.
    watched: Option<(u64, u64)>,
}

enum Command {
    Watch { path: PathBuf, asker: Arc<Events>, reply: mpsc::Sender<notify::Result<()>> },
    Unwatch(PathBuf),
}

impl Hub {
    fn shared() -> notify::Result<Arc<Self>> {
        static SHARED: Mutex<Weak<Hub>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        if let Some(hub) = shared.upgrade() {
            return Ok(hub);
        }
        let directories = Directories::default();
        let routes = directories.clone();
        let watched = directories.clone();
        // The default mask reports opens too, so that each look would cause the next.
        let config = Config::default().with_event_kinds(EventKindMask::CORE);
        let watcher =
            RecommendedWatcher::new(move |event| route(&mut lock(&routes), event), config)?;
        let (commands, queue) = mpsc::channel();
        let thread = std::thread::Builder::new().name("freshtls-watches".into());
        thread
            .spawn(move || apply_commands(watcher, queue, &watched))
            .map_err(notify::Error::io)?;
        let hub = Arc::new(Self { commands, directories });
        *shared = Arc::downgrade(&hub);
        Ok(hub)
    }

    fn join(&self, path: &Path, events: &Arc<Events>) -> notify::Result<()> {
        let identity =
            path.metadata().map(|found| (found.dev(), found.ino())).map_err(notify::Error::io)?;
        let (reply, outcome) = mpsc::channel();
        {
            let mut directories = lock(&self.directories);
            let directory = directories.entry(path.to_owned()).or_default();
            if !directory.followers.iter().any(|known| Arc::ptr_eq(known, events)) {
                directory.followers.push(events.clone());
            }
            if directory.watched.replace(identity) == Some(identity) {
                return Ok(());
            }
            // Queued under the lock, so that commands to one directory keep their order.
            let _ = self.commands.send(Command::Watch {
                path: path.into(),
                asker: events.clone(),
                reply,
            });
        }
        let late = |_| Err(notify::Error::generic("the watcher is held up by a file system"));
        outcome.recv_timeout(MAX_WAIT).unwrap_or_else(late)
    }

    fn leave(&self, path: &Path, events: &Arc<Events>) {
        let mut directories = lock(&self.directories);
        events.forget(path);
        let Some(directory) = directories.get_mut(path) else { return };
        directory.followers.retain(|known| !Arc::ptr_eq(known, events));
        if directory.followers.is_empty() {
            directories.remove(path);
            let _ = self.commands.send(Command::Unwatch(path.into()));
        }
    }
}

/// Calls into the watcher wait for its thread, which takes `directories`: never hold that across
/// one.
fn apply_commands(
    mut watcher: RecommendedWatcher,
    queue: mpsc::Receiver<Command>,
    directories: &Directories,
) {
    for change in queue {
        let (Command::Watch { path, .. } | Command::Unwatch(path)) = &change;
        let _ = watcher.unwatch(path);
        let Command::Watch { path, asker, reply } = change else { continue };
        let outcome = watcher.watch(&path, RecursiveMode::NonRecursive);
        let mut directories = lock(directories);
        let Some(directory) = directories.get_mut(&path) else { continue };
        if outcome.is_err() {
            directory.watched = None;
            let _ = reply.send(outcome);
            continue;
        }
        // All may have missed an event meanwhile, but for an asker that is about to read.
        let asker_waits = reply.send(outcome).is_ok();
        for follower in &directory.followers {
            if !(asker_waits && Arc::ptr_eq(follower, &asker)) {
                follower.wake.notify_one();
            }
        }
    }
}

fn route(directories: &mut HashMap<PathBuf, Directory>, event: notify::Result<Event>) {
    let watch_anew = |path: &Path, directory: &mut Directory| {
        directory.watched = None;
        for follower in &directory.followers {
            follower.note(Change::Other, path);
        }
    };
    let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
        // Events were lost, so anything may have happened.
        for (path, directory) in directories {
            watch_anew(path, directory);
        }
        return;
    };
    let change = match event.kind {
        EventKind::Modify(ModifyKind::Name(RenameMode::To | RenameMode::Both)) => Change::Renamed,
        _ => Change::Other,
    };
    for path in &event.paths {
        // A directory that was removed and made again can get its old inode number.
        if let Some(itself) = directories.get_mut(path) {
            watch_anew(path, itself);
        }
        let Some(parent) = path.parent() else { continue };
        let Some(directory) = directories.get(parent) else { continue };
        for follower in directory.followers.iter().filter(|follower| follower.cares_for(path)) {
            follower.note(change, parent);
        }
    }
}

const MAX_LINKS: usize = 40;
const MAX_WAIT: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::slice::from_ref;

    use super::*;
    use crate::refresh::events::are_only_renames;

    const EVER: Duration = Duration::MAX;

    #[tokio::test]
    async fn a_rename_beside_a_busy_log_is_whole_but_not_beside_a_write_in_place() {
        let dir = tempfile::tempdir().unwrap();
        let events = Arc::new(Events::default());
        let [cert, ca, log, next] = ["cert", "ca", "log", "next"].map(|name| dir.path().join(name));
        let mut watch = DirectoryWatch::for_each(from_ref(&events)).remove(0);
        watch.arm(&[cert.clone(), ca.clone()]);
        fs::write(log, "a line").unwrap();
        fs::write(&next, "whole").unwrap();
        fs::rename(next, cert).unwrap();
        until_only_renames(&events, true).await;
        fs::write(ca, "the first half").unwrap();
        until_only_renames(&events, false).await;
    }

    #[tokio::test]
    async fn a_swapped_link_is_whole_though_its_old_target_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let events = Arc::new(Events::default());
        let [old, new, link, next] = ["1", "2", "data", "next"].map(|name| dir.path().join(name));
        for version in [&old, &new] {
            fs::create_dir(version).unwrap();
            fs::write(version.join("cert"), "whole").unwrap();
        }
        symlink(&old, &link).unwrap();
        let mut watch = DirectoryWatch::for_each(from_ref(&events)).remove(0);
        let paths = [link.join("cert")];
        watch.arm(&paths);

        symlink(&new, &next).unwrap();
        fs::rename(next, &link).unwrap();
        until_only_renames(&events, true).await;
        fs::remove_dir_all(old).unwrap();
        until_only_renames(&events, false).await;
        watch.arm(&paths);
        assert!(are_only_renames(from_ref(&events), EVER));
        fs::write(new.join("cert"), "the first half").unwrap();
        until_only_renames(&events, false).await;
    }

    async fn until_only_renames(events: &Arc<Events>, wanted: bool) {
        while are_only_renames(from_ref(events), EVER) != wanted {
            tokio::time::timeout(Duration::from_secs(20), events.wake.notified()).await.unwrap();
        }
    }
}
