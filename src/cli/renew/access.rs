//! Who owns the files and may read the key. Whoever could read one key can read the next. It blocks.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::process::geteuid;

use super::settings::RenewSettings;
use crate::util::sync::lock;

pub(super) struct Access {
    key_mode: Option<u32>,
    owner: Option<u32>,
    group: Option<u32>,
    /// As it was seen last, in case all the files are removed.
    found: Mutex<Option<Found>>,
}

struct Found {
    owner: u32,
    group: u32,
    key_mode: u32,
    key_acl: Option<Vec<u8>>,
}

impl Access {
    pub(super) fn new(settings: &RenewSettings) -> Self {
        let (owner, group) = settings.owner_and_group();
        let key_mode = settings.key_mode.as_ref().map(|mode| mode.value.0);
        Self { key_mode, owner, group, found: Mutex::default() }
    }

    /// Takes note of the first of `keys` that is there, or else of the owner of `cert`.
    pub(super) fn observe(&self, out: &Path, keys: &[PathBuf], cert: &Path) {
        let mut found = lock(&self.found);
        for key in keys {
            let Ok(file) = key.metadata() else { continue };
            let mut key_mode = file.mode() & 0o777;
            if is_behind_closed_directory(key, out) {
                key_mode &= 0o770;
            }
            let key_acl = read_acl(key);
            *found = Some(Found { owner: file.uid(), group: file.gid(), key_mode, key_acl });
            return;
        }
        // Only root could give a key to the owner of a certificate that somebody else has put here.
        if let (None, true, Ok(file)) = (&*found, geteuid().is_root(), cert.metadata()) {
            let (owner, group) = (file.uid(), file.gid());
            *found = Some(Found { owner, group, key_mode: NEW_KEY_MODE, key_acl: None });
        }
    }

    /// For a file that is still empty, and that only we can read.
    pub(super) fn grant(&self, file: &File, is_key: bool) -> io::Result<()> {
        let found = lock(&self.found);
        let found = found.as_ref();
        let owner = self.owner.or(found.map(|found| found.owner));
        fchown(file, owner, self.group.or(found.map(|found| found.group)))?;
        if !is_key {
            return file.set_permissions(Permissions::from_mode(0o644));
        }
        if let Some(acl) = found.and_then(|found| found.key_acl.as_ref()) {
            write_acl(file, acl)?;
        }
        let mode = self.key_mode.or(found.map(|found| found.key_mode)).unwrap_or(NEW_KEY_MODE);
        file.set_permissions(Permissions::from_mode(mode))
    }

    /// Changes only what the settings name.
    pub(super) fn apply_settings(&self, file: &Path, is_key: bool) -> io::Result<()> {
        if self.owner.is_some() || self.group.is_some() {
            chown(file, self.owner, self.group)?;
        }
        match self.key_mode.filter(|_| is_key) {
            Some(mode) => fs::set_permissions(file, Permissions::from_mode(mode)),
            None => Ok(()),
        }
    }
}

/// A link may lead to a key that only its directories keep from everybody, as certbot's did.
fn is_behind_closed_directory(key: &Path, out: &Path) -> bool {
    let (Ok(key), Ok(out)) = (key.canonicalize(), out.canonicalize()) else { return true };
    let is_closed = |directory: &Path| !directory.metadata().is_ok_and(|it| it.mode() & 0o001 != 0);
    key.ancestors().skip(1).filter(|directory| !out.starts_with(directory)).any(is_closed)
}

#[cfg(target_os = "linux")]
fn read_acl(path: &Path) -> Option<Vec<u8>> {
    let mut acl = vec![0; 4096];
    let length = rustix::fs::getxattr(path, ACL, &mut acl[..]).ok()?;
    acl.truncate(length);
    Some(acl)
}

#[cfg(target_os = "linux")]
fn write_acl(file: &File, acl: &[u8]) -> io::Result<()> {
    Ok(rustix::fs::fsetxattr(file, ACL, acl, rustix::fs::XattrFlags::empty())?)
}

#[cfg(not(target_os = "linux"))]
fn read_acl(_: &Path) -> Option<Vec<u8>> {
    None
}

#[cfg(not(target_os = "linux"))]
fn write_acl(_: &File, _: &[u8]) -> io::Result<()> {
    Ok(())
}

const NEW_KEY_MODE: u32 = 0o600;
#[cfg(target_os = "linux")]
const ACL: &str = "system.posix_acl_access";
