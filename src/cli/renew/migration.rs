//! Moves a directory of versions 1 and 2, which kept everything in `out` itself. It blocks.
//!
//! The old layout stays whole until the new one is, and the names have the same content throughout.
//! So a run that is stopped at any step simply begins again.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::directory::{Directory, Link, SETS, cannot_write, make_directory};
use super::lock;
use super::plan::facts::Condition;
use super::plan::stage::{Delivery, Stage};
use super::plan::time::Time;
use super::set::FILE_NAMES;
use crate::error::call::Error;
use crate::error::finding::{Fault, LoadError};
use crate::error::kind::ErrorKind;
use crate::refresh::read::read_file;
use crate::util::digest::Digest;

enum Step {
    /// A hard link keeps the owner and the mode, and needs no space.
    LinkFile {
        from: PathBuf,
        to: PathBuf,
    },
    Point {
        link: PathBuf,
        target: PathBuf,
    },
    Remember(Vec<u8>),
    RemoveFile(PathBuf),
    /// This comes last, since it is what shows the old layout.
    RemoveSets,
}

pub(super) fn has_old_layout(out: &Path) -> bool {
    out.join(OLD_SETS).is_dir()
}

pub(super) fn migrate(directory: &Directory) -> Result<(), Error> {
    let out = &directory.path;
    // Another certificate may have come into the directory, and the old one had the usual name.
    if !directory.home.ends_with(FILE_NAMES[0]) || !has_old_layout(out) {
        return Ok(());
    }
    let failed = |error| cannot_write(out, &error);
    let old_lock = lock::open(&out.join(".lock")).map_err(failed)?;
    match old_lock.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            let why = format!("an earlier version of `freshtls renew` still writes to {out:?}");
            return Err(Error::new(ErrorKind::Conflict, why)
                .with_fix("restart it, so that it is this version"));
        }
        Err(TryLockError::Error(error)) => return Err(failed(error)),
    }
    for step in steps(directory)? {
        step.take(directory)?;
    }
    tracing::info!("moved the files of an earlier version into {:?}", directory.home);
    directory.apply_access()
}

fn steps(directory: &Directory) -> Result<Vec<Step>, Error> {
    let out = &directory.path;
    let failed = |error| cannot_write(out, &error);
    let mut steps = Vec::new();
    let mut old_files = Vec::new();
    for (name, link) in
        [("current", Link::Current), ("previous", Link::Previous), (".signalled", Link::Confirmed)]
    {
        // Anything else of that name is not ours.
        let Ok(target) = out.join(name).read_link() else { continue };
        let Ok(set) = target.strip_prefix(OLD_SETS) else { continue };
        old_files.push(name);
        if !out.join(&target).is_dir() {
            continue;
        }
        let new = Path::new(SETS).join(set);
        for file in fs::read_dir(out.join(&target)).map_err(failed)? {
            let file = file.map_err(failed)?;
            let to = directory.home.join(&new).join(file.file_name());
            if file.path().is_file() {
                steps.push(Step::LinkFile { from: file.path(), to });
            }
        }
        steps.push(Step::Point { link: directory.path_of(link), target: new });
    }
    match read_file(&out.join(".memory.json")) {
        // What cannot be converted is reported when it is read.
        Ok(old) => steps.push(Step::Remember(convert(&old.bytes).unwrap_or(old.bytes.to_vec()))),
        Err(finding) if finding.fault() == Fault::Missing => {}
        Err(finding) => return Err(LoadError::new("the memory", finding).into()),
    }
    for name in FILE_NAMES {
        let link = out.join(name);
        if link.read_link().is_ok_and(|target| target == Path::new("current").join(name)) {
            steps.push(Step::Point { link, target: directory.through_current(name) });
        }
    }
    old_files.extend([".memory.json", ".memory.new", ".link", ".busy", ".lock"]);
    steps.extend(old_files.into_iter().map(|name| Step::RemoveFile(out.join(name))));
    steps.push(Step::RemoveSets);
    Ok(steps)
}

impl Step {
    fn take(&self, directory: &Directory) -> Result<(), Error> {
        let unless = |kind, result: io::Result<()>| match result {
            Err(error) if error.kind() == kind => Ok(()),
            other => other,
        };
        let result = match self {
            Self::LinkFile { from, to } => {
                let set = to.parent().unwrap_or(to);
                make_directory(set)
                    .and_then(|()| unless(io::ErrorKind::AlreadyExists, fs::hard_link(from, to)))
                    .and_then(|()| File::open(set)?.sync_all())
            }
            Self::Point { link, target } => directory.point(link, target),
            Self::Remember(memory) => return directory.remember(memory),
            Self::RemoveFile(path) => unless(io::ErrorKind::NotFound, fs::remove_file(path)),
            Self::RemoveSets => fs::remove_dir_all(directory.path.join(OLD_SETS)),
        };
        result.map_err(|error| cannot_write(&directory.path, &error))
    }
}

/// The keys of version 2 that have changed.
#[derive(Deserialize)]
struct OldMemory {
    watch: Option<OldWatch>,
    rollback: Option<OldRollback>,
    unsignalled: Option<Digest>,
    revoked: Option<Digest>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
struct OldWatch {
    set: Digest,
    at: Time,
    before: Vec<(Digest, Condition)>,
}

#[derive(Deserialize)]
struct OldRollback {
    to: Digest,
    was_tried: bool,
}

fn convert(old: &[u8]) -> serde_json::Result<Vec<u8>> {
    let OldMemory { watch, rollback, unsignalled, revoked, mut rest } =
        serde_json::from_slice(old)?;
    let since = watch.as_ref().map_or(Time::default(), |watch| watch.at);
    let stage = match (rollback, &watch, unsignalled) {
        (Some(OldRollback { to, was_tried }), ..) => Stage::RollingBack { to, since, was_tried },
        (None, Some(_), _) => Stage::Awaited { since, is_told: false },
        (None, None, Some(_)) => Stage::Untold,
        (None, None, None) => Stage::Owed,
    };
    let set = watch.as_ref().map(|watch| watch.set).or(unsignalled);
    let baseline = watch.map(|watch| watch.before).unwrap_or_default();
    rest.insert("delivery".into(), json!(Delivery { set, stage, baseline }));
    rest.insert("revoked".into(), json!(Vec::from_iter(revoked)));
    serde_json::to_vec_pretty(&rest)
}

const OLD_SETS: &str = ".sets";

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::cli::renew::directory::MEMORY;
    use crate::cli::renew::settings::RenewSettings;
    use crate::cli::renew::storage::MemoryFile;

    #[test]
    fn a_migration_that_is_stopped_at_any_step_loses_nothing() {
        for has_memory in [false, true] {
            let count = steps(&old_directory(has_memory).1).unwrap().len();
            assert!(count > 20);
            for taken in 0..=count {
                let (_out, directory) = old_directory(has_memory);
                for step in &steps(&directory).unwrap()[..taken] {
                    step.take(&directory).unwrap();
                }
                assert_names(&directory);
                migrate(&directory).unwrap();
                assert_names(&directory);
                assert_moved(&directory, has_memory);
            }
        }
    }

    #[test]
    fn each_stage_of_a_delivery_is_carried_over() {
        let [one, two] = [1, 2].map(Digest::numbered);
        let watch = json!({"set": one, "at": 7, "before": [[two, "working"]]});
        let since = Time(7);
        for (old, stage) in [
            (json!({"watch": watch}), Stage::Awaited { since, is_told: false }),
            (
                json!({"watch": watch, "rollback": {"to": two, "was_tried": true}}),
                Stage::RollingBack { to: two, since, was_tried: true },
            ),
            (json!({"watch": null, "unsignalled": one}), Stage::Untold),
        ] {
            let new = convert(old.to_string().as_bytes()).unwrap();
            let delivery = serde_json::from_slice::<MemoryFile>(&new).unwrap().planner.delivery;
            let baseline =
                Vec::from_iter(old["watch"].is_object().then_some((two, Condition::Working)));
            assert_eq!(delivery, Delivery { set: Some(one), stage, baseline });
        }
    }

    /// Version 1 had no memory.
    fn old_directory(has_memory: bool) -> (tempfile::TempDir, Directory) {
        let out = tempfile::tempdir().unwrap();
        let path = |name: &str| out.path().join(name);
        for (link, set) in [("current", "c"), ("previous", "p"), (".signalled", "s")] {
            fs::create_dir_all(path(&format!(".sets/{set}"))).unwrap();
            for name in FILE_NAMES.into_iter().chain(["renew.json"]) {
                fs::write(path(&format!(".sets/{set}/{name}")), format!("{set} {name}")).unwrap();
            }
            symlink(format!(".sets/{set}"), path(link)).unwrap();
        }
        for name in FILE_NAMES {
            symlink(format!("current/{name}"), path(name)).unwrap();
        }
        fs::write(path(".lock"), "").unwrap();
        if has_memory {
            fs::write(path(".busy"), "").unwrap();
            let memory = json!({"issuances": [[5], []], "revoked": Digest::numbered(3)});
            fs::write(path(".memory.json"), memory.to_string()).unwrap();
        }
        let directory = Directory::new(out.path(), &RenewSettings::default());
        directory.create().unwrap();
        (out, directory)
    }

    fn assert_names(directory: &Directory) {
        for name in FILE_NAMES {
            assert_eq!(fs::read_to_string(directory.path.join(name)).unwrap(), format!("c {name}"));
        }
    }

    fn assert_moved(directory: &Directory, has_memory: bool) {
        let entries = fs::read_dir(&directory.path).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(names, [".freshtls", "ca.pem", "cert.pem", "key.pem"]);
        for (link, set) in [(Link::Current, "c"), (Link::Previous, "p"), (Link::Confirmed, "s")] {
            let metadata = fs::read_to_string(directory.path_of(link).join("renew.json"));
            assert_eq!(metadata.unwrap(), format!("{set} renew.json"));
        }
        if has_memory {
            let memory = fs::read(directory.home.join(MEMORY)).unwrap();
            let stored = serde_json::from_slice::<MemoryFile>(&memory).unwrap().planner;
            assert_eq!(stored.issuances, [vec![Time(5)], vec![]]);
            assert_eq!(stored.revoked, [Digest::numbered(3)]);
        }
    }
}
