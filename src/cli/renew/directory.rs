//! The output directory. All of it blocks.
//!
//! The certificate, its key and its CA file are links through the link `current`, so one rename
//! replaces all of them. Everything else is in a subdirectory, which a server that reads its config here skips.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use super::access::Access;
use super::keystore::pack;
use super::names::{BUNDLE, HOMES, KEYSTORE, Names};
use super::set::{FILE_NAMES, SetFiles, SetMetadata};
use super::settings::RenewSettings;
use crate::check::stale::CertFile;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::refresh::read::read_file;
use crate::util::replacement::{Replacement, remove_leftovers};
use crate::util::time::Timestamp;

pub(super) struct Directory {
    pub(super) path: PathBuf,
    /// Where the sets, their links, the locks and the memory are.
    pub(super) home: PathBuf,
    pub(super) names: Names,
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
    /// The current set lacks the bundle or the keystore.
    pub(super) lacks_further_file: bool,
    pub(super) is_confirmed: bool,
    pub(super) confirmed: Option<SetFiles>,
    pub(super) previous: Option<SetFiles>,
    pub(super) memory: Result<Zeroizing<Vec<u8>>, Finding>,
}

impl Directory {
    /// Changes nothing.
    pub(super) fn new(path: &Path, settings: &RenewSettings) -> Self {
        let names = settings.file_names();
        let (home, access) = (names.home_in(path), Access::new(settings));
        let directory = Self { path: path.into(), home, names, access };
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
            has_bad_link: self.ours().any(|name| self.is_linked(name) != self.has(name)),
            lacks_further_file: self
                .ours()
                .any(|name| !FILE_NAMES.contains(&name) && !self.has(name)),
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
            self.write_further_files(directory, files[0], files[1])
        });
        written.and_then(|()| self.link_names()).map_err(|error| cannot_write(&self.path, &error))
    }

    /// Replaces the memory in one step.
    pub(super) fn remember(&self, content: &[u8]) -> Result<(), Error> {
        let write = || {
            remove_leftovers(&self.home)?;
            Replacement::of(&self.home.join(MEMORY))?.commit(content)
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
    /// name has the same content throughout. The further files are made only if it `is_whole`.
    pub(super) fn adopt(
        &self,
        metadata: Option<&SetMetadata>,
        is_whole: bool,
    ) -> Result<(), Error> {
        let copy = |directory: &Path| {
            let mut contents = Vec::new();
            for name in FILE_NAMES {
                match read_file(&self.source_of(name)) {
                    Ok(file) => {
                        self.write_file(directory, name, &file.bytes)?;
                        contents.push(file.bytes);
                    }
                    Err(finding) if finding.fault() == Fault::Missing => {}
                    Err(finding) => return Err(io::Error::other(finding.to_string())),
                }
            }
            match &contents[..] {
                [cert, key, ..] if is_whole => self.write_further_files(directory, cert, key),
                _ => Ok(()),
            }
        };
        let copied = metadata.map_or(Ok(()), |metadata| self.add_set(metadata, copy));
        copied.and_then(|()| self.link_names()).map_err(|error| cannot_write(&self.path, &error))
    }

    /// A mode or an owner that has been asked for does not wait for the next renewal.
    pub(super) fn apply_access(&self) -> Result<(), Error> {
        for name in self.ours().filter(|name| self.is_linked(name) && self.has(name)) {
            let applied = self.access.apply_settings(&self.outer(name), holds_key(name));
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
        let mut keys = vec![self.source_of(key), confirmed_key];
        keys.extend(
            self.ours().filter(|name| !FILE_NAMES.contains(name)).map(|name| self.outer(name)),
        );
        self.access.observe(&self.path, &keys, &self.outer(cert));
    }

    /// The files of a set whose names in `out` are ours to write.
    fn ours(&self) -> impl Iterator<Item = &'static str> {
        let all: Vec<_> = self.names.all().into_iter().map(|(file, _)| file).collect();
        all.into_iter().filter(|file| !self.is_another_certificates(file))
    }

    /// Certificates may share a CA file, which the first one writes for as long as it is renewed.
    fn is_another_certificates(&self, file: &str) -> bool {
        if file != FILE_NAMES[2] {
            return false;
        }
        let link = self.outer(file);
        let target = link.read_link().unwrap_or_default();
        let is_in_a_set = target.ends_with("current/ca.pem") && target.iter().any(|it| it == HOMES);
        let is_renewed = || {
            let cert = CertFile::read(&link.with_file_name(&target).with_file_name(FILE_NAMES[0]));
            cert.is_ok_and(|cert| cert.leaf().not_after() > Timestamp::now())
        };
        self.names.shares_ca_file || (is_in_a_set && !self.is_linked(file) && is_renewed())
    }

    /// Where the user has that file of a set.
    fn outer(&self, file: &str) -> PathBuf {
        self.path.join(self.names.of_file(file).unwrap_or(file))
    }

    /// Where the link to that file leads. Within `out` it is relative, so that `out` can be mounted.
    pub(super) fn through_current(&self, file: &str) -> PathBuf {
        let home = match self.names.of_file(file) {
            Some(name) if name.contains('/') => {
                std::path::absolute(&self.home).unwrap_or(self.home.clone())
            }
            Some(_) | None => self.names.home_in(Path::new("")),
        };
        home.join(Link::Current.name()).join(file)
    }

    fn write_further_files(&self, set: &Path, cert: &[u8], key: &[u8]) -> io::Result<()> {
        if self.names.of_file(BUNDLE).is_some() {
            let bundle =
                Zeroizing::new([key.trim_ascii(), b"\n", cert.trim_ascii(), b"\n"].concat());
            self.write_file(set, BUNDLE, &bundle)?;
        }
        if let Some(password) = &self.names.keystore_password {
            let keystore = pack(cert, key, password)
                .map_err(|why| io::Error::new(io::ErrorKind::InvalidData, why))?;
            self.write_file(set, KEYSTORE, &keystore)?;
        }
        Ok(())
    }

    /// `None` if there is no such link, or its set is gone.
    fn target_of(&self, link: Link) -> Option<PathBuf> {
        let link = self.path_of(link);
        link.read_link().ok().filter(|_| link.exists())
    }

    fn is_linked(&self, name: &str) -> bool {
        self.outer(name).read_link().is_ok_and(|target| target == self.through_current(name))
    }

    fn is_foreign(&self, name: &str) -> bool {
        !self.is_linked(name) && self.outer(name).exists() && !self.is_another_certificates(name)
    }

    /// Whether the current set has that file.
    fn has(&self, name: &str) -> bool {
        self.path_of(Link::Current).join(name).exists()
    }

    fn source_of(&self, name: &str) -> PathBuf {
        let is_direct = self.is_foreign(name) || self.is_linked(name) || !self.has(name);
        if is_direct { self.outer(name) } else { self.path_of(Link::Current).join(name) }
    }

    fn link_names(&self) -> io::Result<()> {
        for name in self.ours() {
            match (self.has(name), self.is_linked(name)) {
                (true, false) => self.point(&self.outer(name), &self.through_current(name))?,
                // `cp` will not write through a link to nothing.
                (false, true) => fs::remove_file(self.outer(name))?,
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
        self.access.grant(&file, holds_key(name))?;
        file.write_all(content)?;
        file.sync_all()
    }

    /// Replaces `link` in one step.
    pub(super) fn point(&self, link: &Path, target: &Path) -> io::Result<()> {
        let is_near = link.starts_with(&self.home) || link.parent() == Some(&self.path);
        // No rename crosses from one file system to another.
        let temporary =
            if is_near { self.home.join("link.new") } else { link.with_extension("freshtls-new") };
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

fn holds_key(file: &str) -> bool {
    [FILE_NAMES[1], BUNDLE, KEYSTORE].contains(&file)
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
        io::ErrorKind::InvalidData => "correct that, or leave the keystore out (`pkcs12_name`)",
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
