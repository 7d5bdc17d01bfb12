use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::replacement::Replacement;

/// Where a task's token goes. The file is replaced by a rename, so a reader never sees a part of
/// it, and a link that the task has put there is not followed.
#[derive(Clone, Debug)]
#[must_use]
pub struct TokenFile {
    path: PathBuf,
    mode: u32,
    owner: Option<u32>,
    group: Option<u32>,
}

impl TokenFile {
    /// A file such as `secrets/si_token`, with mode 0400 and this process's owner. Its directory
    /// must exist: one that we made would not be the task's private mount.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), mode: 0o400, owner: None, group: None }
    }

    /// Its permissions.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode: mode & 0o777, ..self }
    }

    /// Its owner.
    pub fn owner(self, uid: u32) -> Self {
        Self { owner: Some(uid), ..self }
    }

    /// Its group.
    pub fn group(self, gid: u32) -> Self {
        Self { group: Some(gid), ..self }
    }

    /// Does all that can fail for lack of a directory or a right, before there is a secret. Blocks.
    pub(super) fn stage(self) -> Result<Staged, Error> {
        let prepare = || {
            let temporary = Replacement::of(&self.path)?;
            temporary.file().set_permissions(Permissions::from_mode(self.mode))?;
            fchown(temporary.file(), self.owner, self.group).map(|()| temporary)
        };
        Ok(Staged {
            temporary: prepare().map_err(|error| unwritable(&self.path, error))?,
            path: self.path,
        })
    }
}

pub(super) struct Staged {
    temporary: Replacement,
    path: PathBuf,
}

impl Staged {
    /// Blocks.
    pub(super) fn commit(self, secret: &SecretString) -> Result<(), Error> {
        let written = self.temporary.commit(secret.expose_secret().as_bytes());
        written.map_err(|error| unwritable(&self.path, error))
    }
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    let fix = match error.kind() {
        io::ErrorKind::NotFound => "create the task's secrets directory first",
        _ => "let this process write that directory; setting another owner needs root",
    };
    Error::new(
        ErrorKind::Io,
        format!("cannot write the token to {}: {}. Fix: {fix}", path.display(), error.kind()),
    )
    .caused_by(error)
}
