//! Reads files within limits, and explains why one cannot be read. All of it blocks.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, accessat};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgroups};

use super::watcher::resolve;
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;

pub(crate) fn read_file(path: &Path) -> Result<NamedBytes, Finding> {
    read_file_up_to(path, MAX_FILE_MIB << 20)
}

/// A file of settings.
#[cfg(feature = "consul")]
pub(crate) fn read_config(path: &Path) -> Result<NamedBytes, Finding> {
    read_file_up_to(path, MAX_CONFIG_BYTES)
}

pub(crate) fn read_file_up_to(path: &Path, limit: u64) -> Result<NamedBytes, Finding> {
    let explain = |error| explain(path, &error);
    // Looked at before opening, since opening a device can have effects, and again after.
    check_kind(path, &fs::metadata(path).map_err(explain)?, limit)?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = File::from(
        rustix::fs::open(path, flags, Mode::empty()).map_err(|errno| explain(errno.into()))?,
    );
    let metadata = file.metadata().map_err(explain)?;
    check_kind(path, &metadata, limit)?;
    // Sized up front, so that growing leaves no copy of a key behind.
    let mut source = NamedBytes::new(path, Vec::with_capacity(metadata.len() as usize + 1));
    if file.take(limit + 1).read_to_end(&mut source.bytes).map_err(explain)? as u64 > limit {
        return Err(too_large(path, limit));
    }
    Ok(source)
}

fn check_kind(path: &Path, metadata: &Metadata, limit: u64) -> Result<(), Finding> {
    let kind = match metadata.file_type() {
        kind if kind.is_file() && metadata.len() > limit => {
            return Err(too_large(path, limit));
        }
        kind if kind.is_file() => return Ok(()),
        kind if kind.is_dir() => "a directory",
        kind if kind.is_fifo() => "a pipe",
        kind if kind.is_socket() => "a socket",
        _ => "a device",
    };
    let fix = "name a regular file, which can be read again after each rotation";
    Err(Finding::critical(Fault::Unreadable, format!("this is {kind}, not a file"), fix).at(path))
}

pub(crate) fn too_large(path: &Path, limit: u64) -> Finding {
    let limit = if limit < 1 << 20 {
        format!("{} KiB", limit >> 10)
    } else {
        format!("{} MiB", limit >> 20)
    };
    let fix = "check the path, and that the writer replaces the file rather than appending to it";
    Finding::critical(Fault::Unreadable, format!("the file is larger than {limit}"), fix).at(path)
}

pub(crate) fn explain(path: &Path, error: &io::Error) -> Finding {
    let finding = match error.kind() {
        io::ErrorKind::NotFound => {
            match path.ancestors().find_map(|link| dangling(link).map(|target| (link, target))) {
                Some((link, target)) => Finding::critical(
                    Fault::Missing,
                    format!("{} is a link to {target}, which does not exist", link.display()),
                    "repair the link; in a container, mount its target too",
                ),
                None => Finding::critical(
                    Fault::Missing,
                    "the file does not exist",
                    "check the path, and that its writer has run",
                ),
            }
        }
        io::ErrorKind::PermissionDenied => denied(path),
        _ if matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE)) => {
            let fix = "raise the limit on open files (LimitNOFILE), or find what holds them";
            Finding::critical(Fault::Unreadable, "no file descriptor is free to read it with", fix)
        }
        _ => Finding::critical(
            Fault::Unreadable,
            format!("cannot read it: {error}"),
            "check the path and its file system",
        ),
    };
    finding.at(path)
}

fn dangling(link: &Path) -> Option<String> {
    fs::read_link(link).ok().filter(|_| !link.exists()).map(|target| target.display().to_string())
}

fn denied(path: &Path) -> Finding {
    let mut groups: Vec<_> = getgroups()
        .unwrap_or_default()
        .into_iter()
        .chain([getegid()])
        .map(|gid| gid.as_raw())
        .collect();
    groups.sort_unstable();
    groups.dedup();
    let us =
        format!("permission denied: we run as uid {} with gids {groups:?}", geteuid().as_raw());
    let may = |path: &Path, access| accessat(CWD, path, access, AtFlags::EACCESS).is_ok();
    let hops = resolve(path);
    let closed_directory = hops.iter().filter_map(|hop| hop.parent()).find_map(|parent| {
        parent.ancestors().filter(|above| above.is_dir() && !may(above, Access::EXEC_OK)).last()
    });
    let (obstacle, kind, right) = match closed_directory {
        Some(directory) => (directory, "the directory", "search (x)"),
        None => (
            hops.last().map_or(path, |last| last),
            if path.is_dir() { "the directory" } else { "the file" },
            "read",
        ),
    };
    let owner = fs::metadata(obstacle).map_or_else(
        |_| "cannot be examined".into(),
        |found| {
            format!(
                "has owner {}, group {} and mode {:04o}",
                found.uid(),
                found.gid(),
                found.mode() & 0o7777
            )
        },
    );
    let fix = format!(
        "give our user or one of our groups {right} access to it, also in the settings of its writer \
         (`perms`, `user` and `group` in consul-template, `fsGroup` in Kubernetes)"
    );
    Finding::critical(
        Fault::PermissionDenied,
        format!("{us}, and {kind} {} {owner}", obstacle.display()),
        fix,
    )
}

pub(crate) const MAX_FILE_MIB: u64 = 4;
/// A parser's tree can be hundreds of times the size of its text.
#[cfg(feature = "consul")]
pub(crate) const MAX_CONFIG_BYTES: u64 = 512 << 10;
