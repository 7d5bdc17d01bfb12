//! The output directory. All of it blocks.
//!
//! `cert.pem`, `key.pem` and `ca.pem` are links through the link `current`, so one rename replaces
//! all three. Everything else is in a subdirectory, which a server that reads its config here skips.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use super::access::Access;
use super::set::{FILE_NAMES, SetFiles, SetMetadata};
use super::settings::RenewSettings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::refresh::read::read_file;
use crate::util::time::Timestamp;

pub(super) struct Directory {
    pub(super) path: PathBuf,
    /// Where the sets, their links, the locks and the memory are.
    pub(super) home: PathBuf,
    access: Access,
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
        let directory =
            Self { path: path.into(), home: home_in(path), access: Access::new(settings) };
        directory.observe_access();
        directory
    }

    pub(super) fn create(&self) -> Result<(), Error> {
        make_directory(&self.home.join(SETS)).map_err(|error| cannot_write(&self.path, &error))
    }

    pub(super) fn read(&self) -> Contents {
        let is_foreign = FILE_NAMES.map(|name| self.is_foreign(name));
        let current = self.target_of(Link::Current);
        let confirmed = self.target_of(Link::Confirmed);
        let previous = self.target_of(Link::Previous);
        let is_confirmed = current.is_some() && current == confirmed;
        let read_set = |target: &PathBuf| {
            let directory = self.home.join(target);
            read_files(FILE_NAMES.map(|name| directory.join(name)), &directory)
        };
        Contents {
            current: read_files(
                FILE_NAMES.map(|name| self.source_of(name)),
                &self.home.join(Link::Current.name()),
            ),
            is_foreign,
            has_bad_link: FILE_NAMES.iter().any(|name| self.is_linked(name) != self.has(name)),
            is_confirmed,
            previous: previous
                .filter(|it| Some(it) != current.as_ref() && Some(it) != confirmed.as_ref())
                .as_ref()
                .map(read_set),
            confirmed: confirmed.filter(|_| !is_confirmed).as_ref().map(read_set),
            memory: read_file(&self.home.join(MEMORY)).map(|file| file.bytes),
        }
    }

    /// The names appear only now, so a run that has failed leaves no link to nothing.
    pub(super) fn write(&self, files: &[&[u8]; 3], metadata: &SetMetadata) -> Result<(), Error> {
        let written = self.add_set(metadata, |directory| {
            for (name, content) in FILE_NAMES.iter().zip(files) {
                self.write_file(directory, name, content)?;
            }
            Ok(())
        });
        written.and_then(|()| self.link_names()).map_err(|error| cannot_write(&self.path, &error))
    }

    /// Replaces the memory in one step.
    pub(super) fn remember(&self, content: &[u8]) -> Result<(), Error> {
        let temporary = self.home.join("memory.new");
        let write = || {
            let mut options = OpenOptions::new();
            let _ = fs::remove_file(&temporary);
            let mut file = options.write(true).create_new(true).mode(0o600).open(&temporary)?;
            file.write_all(content)?;
            file.sync_all()?;
            fs::rename(&temporary, self.home.join(MEMORY))?;
            File::open(&self.home)?.sync_all()
        };
        write().map_err(|error| cannot_write(&self.path, &error))
    }

    /// Makes `link` lead where `source` does.
    pub(super) fn copy_link(&self, source: Link, link: Link) -> Result<(), Error> {
        let target = self.path_of(source).read_link();
        let copied = target.and_then(|target| self.point(&self.path_of(link), &target));
        copied.map_err(|error| cannot_write(&self.path, &error))
    }

    /// Makes the names our links. With `metadata`, what they hold first becomes a new set, so each
    /// name has the same content throughout.
    pub(super) fn adopt(&self, metadata: Option<&SetMetadata>) -> Result<(), Error> {
        let copy = |directory: &Path| {
            for name in FILE_NAMES {
                match read_file(&self.source_of(name)) {
                    Ok(file) => self.write_file(directory, name, &file.bytes)?,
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
        for name in FILE_NAMES.into_iter().filter(|name| self.is_linked(name) && self.has(name)) {
            let applied = self.access.apply_settings(&self.path.join(name), name == FILE_NAMES[1]);
            applied.map_err(|error| cannot_write(&self.path, &error))?;
        }
        Ok(())
    }

    pub(super) fn path_of(&self, link: Link) -> PathBuf {
        self.home.join(link.name())
    }

    fn observe_access(&self) {
        let [cert, key, _] = FILE_NAMES;
        let confirmed_key = self.path_of(Link::Confirmed).join(key);
        self.access.observe(
            &self.path,
            [&self.source_of(key), &confirmed_key],
            &self.path.join(cert),
        );
    }

    /// `None` if there is no such link, or its set is gone.
    fn target_of(&self, link: Link) -> Option<PathBuf> {
        let link = self.path_of(link);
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
                (true, false) => self.point(&self.path.join(name), &through_current(name))?,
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
        self.observe_access();
        let sets = self.home.join(SETS);
        make_directory(&sets)?;
        self.remove_unused_sets()?;
        // It is removed again if anything fails before the swap.
        let new = tempfile::Builder::new().prefix("").tempdir_in(&sets)?;
        fill(new.path())?;
        self.write_file(new.path(), METADATA, &serde_json::to_vec(metadata)?)?;
        fs::set_permissions(&new, Permissions::from_mode(0o755))?;
        File::open(&new)?.sync_all()?;
        File::open(&sets)?.sync_all()?;
        if let Some(current) = self.target_of(Link::Current) {
            self.point(&self.path_of(Link::Previous), &current)?;
        }
        self.point(
            &self.path_of(Link::Current),
            &Path::new(SETS).join(new.keep().file_name().unwrap_or_default()),
        )
    }

    /// A set is removed one write after it was last linked, so that a slow reader still finds it.
    fn remove_unused_sets(&self) -> io::Result<()> {
        let mut used = Vec::new();
        for link in [Link::Current, Link::Previous, Link::Confirmed] {
            match self.path_of(link).read_link() {
                Ok(target) => used.push(target),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                // It is there, and no link.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                Err(error) => return Err(error),
            }
        }
        for entry in fs::read_dir(self.home.join(SETS))? {
            let entry = entry?;
            let is_used = used.contains(&Path::new(SETS).join(entry.file_name()));
            if !is_used && entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    fn write_file(&self, set: &Path, name: &str, content: &[u8]) -> io::Result<()> {
        let mut options = OpenOptions::new();
        let mut file = options.write(true).create_new(true).mode(0o600).open(set.join(name))?;
        self.access.grant(&file, name == FILE_NAMES[1])?;
        file.write_all(content)?;
        file.sync_all()
    }

    /// Replaces `link` in one step.
    pub(super) fn point(&self, link: &Path, target: &Path) -> io::Result<()> {
        let temporary = self.home.join("link.new");
        let _ = fs::remove_file(&temporary);
        symlink(target, &temporary)?;
        // As after a restore by `cp -rL`. No link can replace a directory.
        if link.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let aside = PathBuf::from(format!("{}.{}", link.display(), Timestamp::now().unix()));
            fs::rename(link, &aside)?;
            tracing::warn!(
                "{link:?} must be a link, so the directory of that name is now {aside:?}"
            );
        }
        fs::rename(&temporary, link)?;
        File::open(link.parent().unwrap_or(&self.path))?.sync_all()
    }
}

impl Link {
    fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Previous => "previous",
            Self::Confirmed => "confirmed",
        }
    }
}

/// It has the name of the certificate's file.
pub(super) fn home_in(out: &Path) -> PathBuf {
    out.join(".freshtls").join(FILE_NAMES[0])
}

/// Where the link `name` in `out` leads.
pub(super) fn through_current(name: &str) -> PathBuf {
    home_in(Path::new("")).join(Link::Current.name()).join(name)
}

fn read_files(paths: [PathBuf; 3], set: &Path) -> SetFiles {
    // All of the metadata may be missing, and damage to it counts as that.
    let metadata = match read_file(&set.join(METADATA)) {
        Ok(file) => serde_json::from_slice(&file.bytes).unwrap_or_default(),
        Err(_) => SetMetadata::default(),
    };
    SetFiles { files: paths.map(|path| read_file(&path)), metadata }
}

/// Readers must be able to enter it and each parent that we make, whatever our umask.
pub(super) fn make_directory(path: &Path) -> io::Result<()> {
    let is_missing = |it: &&Path| !it.as_os_str().is_empty() && !it.is_dir();
    let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
    fs::create_dir_all(path)?;
    for made in missing {
        fs::set_permissions(made, Permissions::from_mode(0o755))?;
    }
    Ok(())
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

pub(super) const SETS: &str = "sets";
const METADATA: &str = "renew.json";
pub(super) const MEMORY: &str = "memory.json";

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
