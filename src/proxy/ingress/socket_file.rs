//! The file of a Unix socket. Its mount may hang, so all of this blocks, on a thread that serves nobody.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use crate::proxy::route::SocketAccess;
use crate::util::sync::lock;

/// A file of our own.
pub(crate) struct SocketFile {
    /// With no link in it.
    path: PathBuf,
    as_made: Metadata,
    wanted: Mutex<SocketAccess>,
    removals: Arc<Removals>,
}

/// The files that are being removed.
#[derive(Default)]
pub(crate) struct Removals {
    paths: Mutex<Vec<PathBuf>>,
    ended: Condvar,
}

impl SocketFile {
    /// `real` is `path` without its links, and may be too long to bind. The error says why, and
    /// what to do.
    pub(crate) fn bind(
        path: &Path,
        real: &Path,
        access: SocketAccess,
        removals: &Arc<Removals>,
    ) -> Result<(Self, Socket), String> {
        let address = SockAddr::unix(path).map_err(|error| error.to_string())?;
        removals.wait_for(|removed| removed == real);
        remove_if_stale(path, &address)?;
        // /run is empty after a boot. If this fails and matters, binding says so.
        let _ = path.parent().map(|directory| fs::DirBuilder::new().mode(0o755).create(directory));
        let bind = || {
            let socket = unix_socket()?;
            // Linux gives the file this mode from its first moment. Elsewhere the call fails, but
            // nobody can connect before `listen`.
            let _ = rustix::fs::fchmod(&socket, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR);
            socket.bind(&address)?;
            Ok((socket, path.symlink_metadata()?))
        };
        let (socket, as_made) = bind().map_err(|error: io::Error| {
            format!("{error}. Fix: make its directory, writable by this user")
        })?;
        let file = Self {
            path: real.into(),
            as_made,
            wanted: Mutex::new(access),
            removals: removals.clone(),
        };
        let listen = || socket.listen(BACKLOG.into()).map_err(|error| error.to_string());
        match file.apply_access().and_then(|()| listen()) {
            Ok(()) => Ok((file, socket)),
            Err(why) => {
                file.remove();
                Err(why)
            }
        }
    }

    /// It does not block, and takes effect with the next [`apply_access`](Self::apply_access).
    pub(crate) fn want(&self, access: SocketAccess) {
        *lock(&self.wanted) = access;
    }

    /// What the route leaves out goes back to its default, or a group would keep its access.
    pub(crate) fn apply_access(&self) -> Result<(), String> {
        loop {
            let access = *lock(&self.wanted);
            let owner = access.owner.unwrap_or(self.as_made.uid());
            let group = access.group.unwrap_or(self.as_made.gid());
            let mode = Permissions::from_mode(access.mode.unwrap_or(0o600));
            let set = lchown(&self.path, Some(owner), Some(group))
                .and_then(|()| fs::set_permissions(&self.path, mode));
            // If this has hung, the reload that asked for it may have been refused since.
            if *lock(&self.wanted) == access {
                return set.map_err(|error| {
                    format!(
                        "cannot set its owner, group and mode: {error}. Fix: run as root, or name \
                         one of this user's groups"
                    )
                });
            }
        }
    }

    /// False if somebody has removed it, or a successor has replaced it.
    pub(crate) fn is_in_place(&self) -> bool {
        self.path.symlink_metadata().is_ok_and(|found| {
            (found.dev(), found.ino()) == (self.as_made.dev(), self.as_made.ino())
                && found.file_type().is_socket()
        })
    }

    /// Does not block. `socket` stays open until the file is gone, so that no successor finds the
    /// file stale, makes its own, and loses that to us.
    pub(crate) fn remove_aside(self: Arc<Self>, socket: impl Send + 'static) {
        struct Removal(Arc<SocketFile>);

        impl Drop for Removal {
            fn drop(&mut self) {
                let removals = &self.0.removals;
                lock(&removals.paths).retain(|path| *path != self.0.path);
                removals.ended.notify_all();
            }
        }

        lock(&self.removals.paths).push(self.path.clone());
        let removal = Removal(self);
        // With no thread to be had, the file stays, and the next start finds it stale.
        let _ = std::thread::Builder::new().name("freshtls".into()).spawn(move || {
            removal.0.remove();
            drop(socket);
            drop(removal);
        });
    }

    fn remove(&self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Removals {
    /// Waits until no file that `matters` is being removed, for 2 s at most.
    pub(crate) fn wait_for(&self, matters: impl Fn(&Path) -> bool) {
        let is_pending = |paths: &mut Vec<PathBuf>| paths.iter().any(|path| matters(path));
        let waited = self.ended.wait_timeout_while(lock(&self.paths), PATIENCE, is_pending);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }
}

/// `path` with the links of its directories resolved, as far as those exist.
pub(crate) fn real_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or(path.into());
    for directory in path.ancestors().skip(1) {
        if let (Ok(real), Ok(rest)) = (directory.canonicalize(), path.strip_prefix(directory)) {
            return real.join(rest);
        }
    }
    path
}

fn unix_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true).map(|()| socket)
}

fn remove_if_stale(path: &Path, address: &SockAddr) -> Result<(), String> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(
            "something that is not a socket is there. Fix: choose another path, or remove it"
                .into(),
        );
    }
    match unix_socket().and_then(|probe| probe.connect(address)) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)
            .map_err(|error| format!("cannot remove the stale socket: {error}")),
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(format!(
            "cannot tell whether the socket there is in use: {error}. Fix: remove it if it is not"
        )),
        _ => Err("another process is listening there. Fix: stop it, or choose another path".into()),
    }
}

pub(crate) const BACKLOG: u16 = 4096;
const PATIENCE: Duration = Duration::from_secs(2);
