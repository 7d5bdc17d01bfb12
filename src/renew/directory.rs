//! The output directory. All of it blocks.
//!
//! `cert.pem`, `key.pem` and `ca.pem` are links through the link `current`, so one rename replaces all three.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{
    DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown, symlink,
};
use std::path::{Path, PathBuf};

use super::set::{FILE_NAMES, Set};
use super::settings::RenewSettings;
use crate::error::call::Error;
use crate::error::finding::Finding;
use crate::error::kind::ErrorKind;
use crate::refresh::read::read_file;

pub(super) struct Directory {
    pub(super) path: PathBuf,
    key_mode: u32,
    owner: Option<u32>,
    group: Option<u32>,
    _lock: File,
}

#[derive(Clone, Copy)]
pub(super) enum Link {
    Current,
    Previous,
    /// The set that the process was last told of.
    Signalled,
}

impl Directory {
    /// Takes the directory for this process alone. Files that are there become its first set.
    pub(super) fn open(path: &Path, settings: &RenewSettings) -> Result<Self, Error> {
        let failed = |error| cannot_write(path, &error);
        make_directory(path).and_then(|()| make_directory(&path.join(SETS))).map_err(failed)?;
        let lock = OpenOptions::new()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path.join(".lock"))
            .map_err(failed)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(Error::new(
                    ErrorKind::Io,
                    format!(
                        "another `freshtls renew` writes to {path:?}. Fix: stop it, or choose another directory"
                    ),
                ));
            }
            locked => locked.map_err(|error| failed(error.into()))?,
        }
        let key = path.join(FILE_NAMES[1]).metadata().ok();
        let directory = Self {
            path: path.into(),
            key_mode: settings.key_mode.as_ref().map_or(0o600, |mode| mode.value.0),
            owner: settings
                .owner
                .as_ref()
                .map(|user| user.value.0)
                .or(key.as_ref().map(MetadataExt::uid)),
            group: settings
                .group
                .as_ref()
                .map(|group| group.value.0)
                .or(key.as_ref().map(MetadataExt::gid)),
            _lock: lock,
        };
        if let Some(key) = key.filter(|key| settings.key_mode.is_none() && key.mode() & 0o044 != 0)
        {
            tracing::warn!(
                "the key in {path:?} has mode {:04o}, and the next will have 0600. Fix: if others read it, say so (--key-mode)",
                key.mode() & 0o777
            );
        }
        directory.adopt().and_then(|()| directory.apply_access(settings)).map_err(failed)?;
        Ok(directory)
    }

    pub(super) fn read(&self, link: Link) -> Result<Set, Finding> {
        let directory = self.path.join(link.name());
        let [cert, key, ca] =
            FILE_NAMES.map(|name| read_file(&directory.join(name)).map(|file| file.bytes));
        let record = fs::read(directory.join(RECORD))
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Set::parse([cert?, key?, ca?], record.unwrap_or_default(), &self.path)
    }

    pub(super) fn write(&self, set: &Set) -> Result<(), Error> {
        let written = self.add_set(|directory| {
            for (name, content) in FILE_NAMES.iter().zip(&set.files) {
                self.write_file(
                    &directory.join(name),
                    content,
                    if *name == FILE_NAMES[1] { self.key_mode } else { 0o644 },
                )?;
            }
            self.write_file(&directory.join(RECORD), &serde_json::to_vec(&set.record)?, 0o644)
        });
        written.map_err(|error| cannot_write(&self.path, &error))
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

    pub(super) fn is_current(&self, link: Link) -> bool {
        self.target_of(link) == self.target_of(Link::Current)
    }

    fn target_of(&self, link: Link) -> Option<PathBuf> {
        self.path.join(link.name()).read_link().ok()
    }

    /// Files that another writer has left are copied first, so each name has the same content throughout.
    fn adopt(&self) -> io::Result<()> {
        let through_current = |name: &str| Path::new(Link::Current.name()).join(name);
        let is_ours =
            |name: &&str| self.path.join(name).read_link().ok() == Some(through_current(name));
        if FILE_NAMES.iter().any(|name| !is_ours(name) && self.path.join(name).exists()) {
            self.add_set(|directory| {
                for name in FILE_NAMES.iter().filter(|name| self.path.join(name).exists()) {
                    let (old, new) = (self.path.join(name), directory.join(name));
                    let content = zeroize::Zeroizing::new(fs::read(&old)?);
                    self.write_file(&new, &content, old.metadata()?.mode() & 0o777)?;
                }
                Ok(())
            })?;
            tracing::info!("took over the files in {:?}", self.path);
        }
        for name in FILE_NAMES.iter().filter(|name| !is_ours(name)) {
            self.point(name, &through_current(name))?;
        }
        Ok(())
    }

    /// A mode or an owner that has been asked for does not wait for the next renewal.
    fn apply_access(&self, settings: &RenewSettings) -> io::Result<()> {
        for file in FILE_NAMES.iter().map(|name| self.path.join(name)).filter(|file| file.exists())
        {
            if settings.owner.is_some() || settings.group.is_some() {
                chown(&file, self.owner, self.group)?;
            }
            if settings.key_mode.is_some() && file.ends_with(FILE_NAMES[1]) {
                fs::set_permissions(&file, Permissions::from_mode(self.key_mode))?;
            }
        }
        Ok(())
    }

    fn add_set(&self, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        self.remove_unused_sets()?;
        let sets = self.path.join(SETS);
        // It is removed again if anything fails before the swap.
        let new = tempfile::Builder::new().prefix("").tempdir_in(&sets)?;
        fill(new.path())?;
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
        let used = [Link::Current, Link::Previous].map(|link| self.target_of(link));
        for entry in fs::read_dir(self.path.join(SETS))? {
            let entry = entry?;
            if !used.contains(&Some(Path::new(SETS).join(entry.file_name()))) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    fn write_file(&self, path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        fchown(&file, self.owner, self.group)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content)?;
        file.sync_all()
    }

    fn point(&self, name: &str, target: &Path) -> io::Result<()> {
        let temporary = self.path.join(".link");
        let _ = fs::remove_file(&temporary);
        symlink(target, &temporary)?;
        fs::rename(&temporary, self.path.join(name))?;
        File::open(&self.path)?.sync_all()
    }
}

impl Link {
    fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Previous => "previous",
            Self::Signalled => ".signalled",
        }
    }
}

/// Readers must be able to enter it, whatever our umask.
fn make_directory(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    fs::DirBuilder::new().recursive(true).mode(0o755).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

fn cannot_write(path: &Path, error: &io::Error) -> Error {
    let fix = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space there",
        _ => "let this user write there, and give files to their owner and group",
    };
    Error::new(
        ErrorKind::Io,
        format!("cannot write to {path:?}: {error}. The files there stay as they are. Fix: {fix}"),
    )
}

const SETS: &str = ".sets";
const RECORD: &str = "renew.json";
