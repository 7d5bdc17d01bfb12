//! The output directory. All of it blocks.
//!
//! `cert.pem`, `key.pem` and `ca.pem` are links through the link `current`, so one rename replaces all three.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{
    DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown, symlink,
};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::process::geteuid;
use zeroize::Zeroizing;

use super::set::{FILE_NAMES, SetFiles, SetMetadata};
use super::settings::RenewSettings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::refresh::read::read_file;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

pub(super) struct Directory {
    pub(super) path: PathBuf,
    key_mode: Option<u32>,
    owner: Option<u32>,
    group: Option<u32>,
    /// The owner and the group of the files as they were seen last, in case all of them are removed.
    found: Mutex<Option<(u32, u32)>>,
}

#[derive(Clone, Copy)]
pub(super) enum Link {
    Current,
    Previous,
    /// The last set that the process was seen to use, or else was told of.
    Confirmed,
}

/// All that is on disk, not yet parsed.
#[derive(Clone, PartialEq)]
pub(super) struct Contents {
    /// What the three names lead to, or will once they are ours.
    pub(super) current: SetFiles,
    /// By [`FILE_NAMES`]: whether another writer's file has that name.
    pub(super) is_foreign: [bool; 3],
    /// A name is missing, or is a link to nothing.
    pub(super) has_bad_link: bool,
    pub(super) is_confirmed: bool,
    pub(super) confirmed: Option<SetFiles>,
    pub(super) previous: Option<SetFiles>,
    pub(super) memory: Result<Zeroizing<Vec<u8>>, Finding>,
}

impl Directory {
    /// Changes nothing.
    pub(super) fn new(path: &Path, settings: &RenewSettings) -> Self {
        let (owner, group) = settings.owner_and_group();
        let key_mode = settings.key_mode.as_ref().map(|mode| mode.value.0);
        let directory = Self { path: path.into(), key_mode, owner, group, found: Mutex::default() };
        directory.ownership();
        directory
    }

    pub(super) fn create(&self) -> Result<(), Error> {
        let made = make_directory(&self.path).and_then(|()| make_directory(&self.path.join(SETS)));
        made.map_err(|error| cannot_write(&self.path, &error))
    }

    pub(super) fn read(&self) -> Contents {
        let is_foreign = FILE_NAMES.map(|name| self.is_foreign(name));
        let current = self.target_of(Link::Current);
        let confirmed = self.target_of(Link::Confirmed);
        let previous = self.target_of(Link::Previous);
        let is_confirmed = current.is_some() && current == confirmed;
        let read_set = |target: &PathBuf| {
            let directory = self.path.join(target);
            read_files(FILE_NAMES.map(|name| directory.join(name)), &directory)
        };
        Contents {
            current: read_files(
                FILE_NAMES.map(|name| self.source_of(name)),
                &self.path.join(Link::Current.name()),
            ),
            is_foreign,
            has_bad_link: FILE_NAMES.iter().any(|name| self.is_linked(name) != self.has(name)),
            is_confirmed,
            previous: previous
                .filter(|it| Some(it) != current.as_ref() && Some(it) != confirmed.as_ref())
                .as_ref()
                .map(read_set),
            confirmed: confirmed.filter(|_| !is_confirmed).as_ref().map(read_set),
            memory: read_file(&self.path.join(MEMORY)).map(|file| file.bytes),
        }
    }

    /// The names appear only now, so a run that has failed leaves no link to nothing.
    pub(super) fn write(&self, files: &[&[u8]; 3], metadata: &SetMetadata) -> Result<(), Error> {
        let old_key = self.path.join(FILE_NAMES[1]).metadata();
        if let Ok(key) = old_key
            && self.key_mode.is_none()
            && key.mode() & 0o044 != 0
        {
            tracing::warn!(
                "the key in {:?} has mode {:04o}, and the next has 0600. Fix: if others read it, say so (--key-mode)",
                self.path,
                key.mode() & 0o777
            );
        }
        let written = self.add_set(metadata, |directory| {
            for (name, content) in FILE_NAMES.iter().zip(files) {
                let mode =
                    if *name == FILE_NAMES[1] { self.key_mode.unwrap_or(0o600) } else { 0o644 };
                self.write_file(&directory.join(name), content, mode)?;
            }
            Ok(())
        });
        written.and_then(|()| self.link_names()).map_err(|error| cannot_write(&self.path, &error))
    }

    /// Replaces the memory in one step.
    pub(super) fn remember(&self, content: &[u8]) -> Result<(), Error> {
        let temporary = self.path.join(".memory.new");
        let write = || {
            let mut options = OpenOptions::new();
            let _ = fs::remove_file(&temporary);
            let mut file = options.write(true).create_new(true).mode(0o600).open(&temporary)?;
            file.write_all(content)?;
            file.sync_all()?;
            fs::rename(&temporary, self.path.join(MEMORY))?;
            File::open(&self.path)?.sync_all()
        };
        write().map_err(|error| cannot_write(&self.path, &error))
    }

    /// Makes `link` lead where `source` does.
    pub(super) fn copy_link(&self, source: Link, link: Link) -> Result<(), Error> {
        let copied = self
            .path
            .join(source.name())
            .read_link()
            .and_then(|target| self.point(link.name(), &target));
        copied.map_err(|error| cannot_write(&self.path, &error))
    }

    /// Makes the names our links. With `metadata`, what they hold first becomes a new set, so each
    /// name has the same content throughout.
    pub(super) fn adopt(&self, metadata: Option<&SetMetadata>) -> Result<(), Error> {
        let copy = |directory: &Path| {
            for name in FILE_NAMES {
                let source = self.source_of(name);
                match read_file(&source) {
                    Ok(file) => {
                        let mode = source.metadata()?.mode() & 0o777;
                        self.write_file(&directory.join(name), &file.bytes, mode)?;
                    }
                    Err(finding) if finding.fault() == Fault::Missing => {}
                    Err(finding) => return Err(io::Error::other(finding.to_string())),
                }
            }
            Ok(())
        };
        let copied = metadata.map_or(Ok(()), |metadata| self.add_set(metadata, copy));
        copied.and_then(|()| self.link_names()).map_err(|error| cannot_write(&self.path, &error))
    }

    /// A mode or an owner that has been asked for does not wait for the next renewal.
    pub(super) fn apply_access(&self) -> Result<(), Error> {
        let apply = |file: &Path| {
            if self.owner.is_some() || self.group.is_some() {
                chown(file, self.owner, self.group)?;
            }
            if let Some(mode) = self.key_mode.filter(|_| file.ends_with(FILE_NAMES[1])) {
                fs::set_permissions(file, Permissions::from_mode(mode))?;
            }
            Ok(())
        };
        for name in FILE_NAMES.iter().filter(|name| self.is_linked(name) && self.has(name)) {
            apply(&self.path.join(name)).map_err(|error| cannot_write(&self.path, &error))?;
        }
        Ok(())
    }

    /// Those of the settings, or else of the key, or else of the certificate. `None` is our own.
    fn ownership(&self) -> (Option<u32>, Option<u32>) {
        let [cert, key, _] = FILE_NAMES;
        let confirmed_key = Path::new(Link::Confirmed.name()).join(key);
        let mut found = lock(&self.found).to_owned();
        // Only root could give a key to the owner of a certificate that somebody else has put here.
        let cert = geteuid().is_root().then_some(Path::new(cert));
        for name in [Path::new(key), &confirmed_key].into_iter().chain(cert) {
            if let Ok(file) = self.path.join(name).metadata() {
                found = Some((file.uid(), file.gid()));
                break;
            }
        }
        *lock(&self.found) = found;
        let (owner, group) = found.unzip();
        (self.owner.or(owner), self.group.or(group))
    }

    /// `None` if there is no such link, or its set is gone.
    fn target_of(&self, link: Link) -> Option<PathBuf> {
        let link = self.path.join(link.name());
        link.read_link().ok().filter(|_| link.exists())
    }

    fn is_linked(&self, name: &str) -> bool {
        self.path.join(name).read_link().is_ok_and(|target| target == through_current(name))
    }

    fn is_foreign(&self, name: &str) -> bool {
        !self.is_linked(name) && self.path.join(name).exists()
    }

    /// Whether the current set has that file.
    fn has(&self, name: &str) -> bool {
        self.path.join(through_current(name)).exists()
    }

    fn source_of(&self, name: &str) -> PathBuf {
        let is_direct = self.is_foreign(name) || self.is_linked(name) || !self.has(name);
        self.path.join(if is_direct { name.into() } else { through_current(name) })
    }

    fn link_names(&self) -> io::Result<()> {
        for name in FILE_NAMES {
            match (self.has(name), self.is_linked(name)) {
                (true, false) => self.point(name, &through_current(name))?,
                // `cp` will not write through a link to nothing.
                (false, true) => fs::remove_file(self.path.join(name))?,
                (true, true) | (false, false) => {}
            }
        }
        Ok(())
    }

    fn add_set(
        &self,
        metadata: &SetMetadata,
        fill: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let sets = self.path.join(SETS);
        make_directory(&sets)?;
        self.remove_unused_sets()?;
        // It is removed again if anything fails before the swap.
        let new = tempfile::Builder::new().prefix("").tempdir_in(&sets)?;
        fill(new.path())?;
        self.write_file(&new.path().join(METADATA), &serde_json::to_vec(metadata)?, 0o644)?;
        fs::set_permissions(&new, Permissions::from_mode(0o755))?;
        File::open(&new)?.sync_all()?;
        File::open(&sets)?.sync_all()?;
        if let Some(current) = self.target_of(Link::Current) {
            self.point(Link::Previous.name(), &current)?;
        }
        self.point(
            Link::Current.name(),
            &Path::new(SETS).join(new.keep().file_name().unwrap_or_default()),
        )
    }

    /// A set is removed one write after it was last linked, so that a slow reader still finds it.
    fn remove_unused_sets(&self) -> io::Result<()> {
        let mut used = Vec::new();
        for link in [Link::Current, Link::Previous, Link::Confirmed] {
            match self.path.join(link.name()).read_link() {
                Ok(target) => used.push(target),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                // It is there, and no link.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                Err(error) => return Err(error),
            }
        }
        for entry in fs::read_dir(self.path.join(SETS))? {
            let entry = entry?;
            let is_used = used.contains(&Path::new(SETS).join(entry.file_name()));
            if !is_used && entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    fn write_file(&self, path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        let (owner, group) = self.ownership();
        fchown(&file, owner, group)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content)?;
        file.sync_all()
    }

    fn point(&self, name: &str, target: &Path) -> io::Result<()> {
        let temporary = self.path.join(".link");
        let _ = fs::remove_file(&temporary);
        symlink(target, &temporary)?;
        let link = self.path.join(name);
        // As after a restore by `cp -rL`. No link can replace a directory.
        if link.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let aside = self.path.join(format!("{name}.{}", Timestamp::now().unix()));
            fs::rename(&link, &aside)?;
            tracing::warn!(
                "{link:?} must be a link, so the directory of that name is now {aside:?}"
            );
        }
        fs::rename(&temporary, link)?;
        File::open(&self.path)?.sync_all()
    }
}

impl Link {
    fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Previous => "previous",
            Self::Confirmed => ".signalled",
        }
    }
}

fn through_current(name: &str) -> PathBuf {
    Path::new(Link::Current.name()).join(name)
}

fn read_files(paths: [PathBuf; 3], set: &Path) -> SetFiles {
    // All of the metadata may be missing, and damage to it counts as that.
    let metadata = match read_file(&set.join(METADATA)) {
        Ok(file) => serde_json::from_slice(&file.bytes).unwrap_or_default(),
        Err(_) => SetMetadata::default(),
    };
    SetFiles { files: paths.map(|path| read_file(&path)), metadata }
}

/// Readers must be able to enter it, whatever our umask.
fn make_directory(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::DirBuilder::new().recursive(true).mode(0o755).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

pub(super) fn cannot_write(path: &Path, error: &io::Error) -> Error {
    let fix = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space there",
        io::ErrorKind::AlreadyExists | io::ErrorKind::NotADirectory => {
            "name a directory, and not a file"
        }
        io::ErrorKind::PermissionDenied => {
            "let this user write there, and give files to their owner and group"
        }
        io::ErrorKind::ReadOnlyFilesystem => "mount it for writing, or name another directory",
        _ => "see the system's log, since more than that error is not known",
    };
    Error::new(
        ErrorKind::Io,
        format!("cannot write to {path:?}: {error}. The files there stay as they are. Fix: {fix}"),
    )
}

const SETS: &str = ".sets";
const METADATA: &str = "renew.json";
pub(super) const MEMORY: &str = ".memory.json";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_denial_is_blamed_on_permissions() {
        let text = |kind: io::ErrorKind| cannot_write(Path::new("out"), &kind.into()).to_string();
        assert!(text(io::ErrorKind::PermissionDenied).contains("let this user write"));
        assert!(text(io::ErrorKind::ReadOnlyFilesystem).contains("mount it for writing"));
        assert!(text(io::ErrorKind::StaleNetworkFileHandle).contains("is not known"));
    }
}
