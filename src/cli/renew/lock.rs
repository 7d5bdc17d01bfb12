//! Who may write to a directory. All of it blocks, but never waits for a lock.
//!
//! One process owns it for as long as it runs. Whoever writes also holds a second lock, which the
//! owner lets go between its steps, so that `--once --force` can work beside it.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::directory::{Directory, cannot_write};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;

pub(super) struct DirectoryLock {
    path: PathBuf,
    busy_path: PathBuf,
    /// `None` for a guest.
    owned: Option<File>,
    busy: File,
}

impl DirectoryLock {
    /// With `may_be_guest`, another owner is no error.
    pub(super) fn open(directory: &Directory, may_be_guest: bool) -> Result<Self, Error> {
        let path = directory.path.clone();
        let failed = |error| cannot_write(&path, &error);
        let owned = open(&directory.home.join("lock")).map_err(failed)?;
        let owned = match owned.try_lock() {
            Ok(()) => Some(owned),
            Err(TryLockError::WouldBlock) if may_be_guest => None,
            Err(TryLockError::WouldBlock) => return Err(in_use(&path)),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        };
        let busy_path = directory.home.join("busy");
        Ok(Self { busy: open(&busy_path).map_err(failed)?, busy_path, owned, path })
    }

    pub(super) fn is_guest(&self) -> bool {
        self.owned.is_none()
    }

    /// False once somebody has removed the directory, and the locks with it.
    pub(super) fn is_in_place(&self) -> bool {
        match (self.busy.metadata(), self.busy_path.metadata()) {
            (Ok(held), Ok(named)) => (held.dev(), held.ino()) == (named.dev(), named.ino()),
            (Err(_), _) | (_, Err(_)) => false,
        }
    }

    /// Whether we may write now.
    pub(super) fn try_enter(&self) -> Result<bool, Error> {
        match self.busy.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(cannot_write(&self.path, &error)),
        }
    }

    /// A guest keeps the lock until it ends.
    pub(super) fn leave(&self) {
        if !self.is_guest() {
            let _ = self.busy.unlock();
        }
    }
}

pub(super) fn in_use(path: &Path) -> Error {
    let why = format!(
        "another `freshtls renew` writes to {path:?}. Fix: stop it, or choose another directory. To \
         have a new certificate now, use --once --force"
    );
    Error::new(ErrorKind::Conflict, why)
}

pub(super) fn open(lock: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(lock)
}
