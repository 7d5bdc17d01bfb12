//! The local end of a route.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, TcpSocket, UnixListener, lookup_host};
use tokio_util::either::Either;

use super::stream::Stream;
use crate::error::printable::printable;
use crate::proxy::route::Route;
use crate::proxy::shape::{Shape, unix_path};

/// Where a route asks to listen.
#[derive(Clone, PartialEq)]
pub(crate) enum LocalAddress {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl LocalAddress {
    /// The error says why, and what to do.
    pub(crate) async fn of(route: &Route, shape: Shape) -> Result<Self, String> {
        if let Some(path) = unix_path(&route.listen) {
            return Ok(Self::Unix(path.into()));
        }
        if route.socket_mode.or(route.socket_owner).or(route.socket_group).is_some() {
            return Err(
                "a mode, owner or group protects only a Unix socket. Fix: listen on unix:PATH"
                    .into(),
            );
        }
        let host_port = match route.listen.split_once("://") {
            Some((_, rest)) if shape.is_inbound => rest.trim_end_matches('/'),
            _ => &route.listen,
        };
        let found = lookup_host(host_port).await;
        let found = found.map_err(|error| format!("{error}. Fix: give unix:PATH or HOST:PORT"))?;
        let address =
            found.min_by_key(|address| address.is_ipv6()).ok_or("the name has no address")?;
        if !address.ip().to_canonical().is_loopback() && !route.allow_remote && !shape.is_inbound {
            return Err(
                "it is not a loopback address, so anyone on the network could use our identity. \
                Fix: use unix:PATH or 127.0.0.1, or allow that (--allow-remote)"
                    .into(),
            );
        }
        Ok(Self::Tcp(address))
    }

    pub(crate) fn is_any_port(&self) -> bool {
        matches!(self, Self::Tcp(address) if address.port() == 0)
    }
}

pub(crate) struct Listener {
    /// `None` for TCP, and for a socket that we have inherited. It is dropped first, so that it is
    /// never removed after a successor has found it stale.
    file: Option<SocketFile>,
    socket: Either<TcpListener, UnixListener>,
    pub(crate) asked: LocalAddress,
}

impl Listener {
    /// The error says why, and what to do.
    pub(crate) fn bind(asked: LocalAddress, route: &Route) -> Result<Self, String> {
        let (file, socket) = match &asked {
            LocalAddress::Unix(path) => {
                bind_unix(path, route).map(|(file, socket)| (Some(file), Either::Right(socket)))?
            }
            LocalAddress::Tcp(address) => {
                let socket = bind_tcp(*address)
                    .map_err(|error| format!("{error}. Fix: choose a free port"))?;
                (None, Either::Left(socket))
            }
        };
        Ok(Self { file, socket, asked })
    }

    /// Takes over a listening socket. Its file, mode and owner stay the business of who made it.
    #[cfg(feature = "routes")]
    pub(crate) fn inherit(socket: std::os::fd::OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(socket);
        let address = socket.local_addr()?;
        socket.set_nonblocking(true)?;
        let (asked, socket) = match (address.as_socket(), address.as_pathname()) {
            _ if socket.r#type()? != Type::STREAM => {
                return Err(io::Error::other("it is not a stream socket"));
            }
            (Some(address), _) => {
                socket.set_tcp_nodelay(true)?;
                socket.set_keepalive(true)?;
                (LocalAddress::Tcp(address), Either::Left(TcpListener::from_std(socket.into())?))
            }
            (_, Some(path)) => (
                LocalAddress::Unix(path.into()),
                Either::Right(UnixListener::from_std(socket.into())?),
            ),
            _ => return Err(io::Error::other("it has neither a port nor a path")),
        };
        Ok(Self { file: None, socket, asked })
    }

    /// Gives a socket of our own the mode and owner that a changed route asks for.
    pub(crate) fn restrict(&self, route: &Route) -> Result<(), String> {
        self.file.as_ref().map_or(Ok(()), |file| file.restrict(route))
    }

    pub(crate) fn address(&self) -> String {
        match (&self.socket, &self.asked) {
            (_, LocalAddress::Unix(path)) => format!("unix:{}", printable(path.display())),
            (Either::Left(tcp), LocalAddress::Tcp(asked)) => {
                tcp.local_addr().unwrap_or(*asked).to_string()
            }
            (Either::Right(_), LocalAddress::Tcp(asked)) => asked.to_string(),
        }
    }

    /// `None` for a Unix socket.
    pub(crate) fn ip(&self) -> Option<IpAddr> {
        match &self.asked {
            LocalAddress::Tcp(address) => Some(address.ip()),
            LocalAddress::Unix(_) => None,
        }
    }

    pub(crate) async fn accept(&self) -> io::Result<Stream> {
        Ok(match &self.socket {
            Either::Left(listener) => Either::Left(listener.accept().await?.0),
            Either::Right(listener) => Either::Right(listener.accept().await?.0),
        })
    }
}

fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted connections inherit these, which saves two calls for each.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG.into())
}

fn bind_unix(path: &Path, route: &Route) -> Result<(SocketFile, UnixListener), String> {
    if route.socket_mode > Some(0o777) || path.as_os_str().is_empty() {
        return Err("a Unix socket needs a path, and a mode of at most 0777".into());
    }
    let address = SockAddr::unix(path)
        .map_err(|error| format!("{error}. Fix: use a path of under 100 bytes"))?;
    remove_if_stale(path, &address)?;
    // /run is empty after a boot. If this fails and matters, binding says so.
    let _ = path.parent().map(|directory| fs::DirBuilder::new().mode(0o755).create(directory));
    let bind = || {
        let socket = unix_socket()?;
        // Linux gives the file this mode from its first moment. Elsewhere the call fails, but
        // nobody can connect before `listen` below.
        let _ = rustix::fs::fchmod(&socket, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR);
        socket.bind(&address)?;
        Ok((socket, SocketFile { path: path.to_owned(), as_made: path.symlink_metadata()? }))
    };
    let (socket, file) = bind().map_err(|error: io::Error| {
        format!("{error}. Fix: make its directory, writable by this user")
    })?;
    file.restrict(route)?;
    let listener =
        socket.listen(BACKLOG.into()).and_then(|()| UnixListener::from_std(socket.into()));
    Ok((file, listener.map_err(|error| error.to_string())?))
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

fn unix_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true).map(|()| socket)
}

/// Removes our socket's file when dropped, unless a successor has replaced it.
struct SocketFile {
    path: PathBuf,
    as_made: Metadata,
}

impl SocketFile {
    /// What the route leaves out goes back to its default, or a group would keep its access.
    fn restrict(&self, route: &Route) -> Result<(), String> {
        let owner = route.socket_owner.unwrap_or(self.as_made.uid());
        let group = route.socket_group.unwrap_or(self.as_made.gid());
        let mode = Permissions::from_mode(route.socket_mode.unwrap_or(0o600));
        let set = lchown(&self.path, Some(owner), Some(group))
            .and_then(|()| fs::set_permissions(&self.path, mode));
        set.map_err(|error| {
            format!(
                "cannot set its owner, group and mode: {error}. Fix: run as root, or name one of \
                 this user's groups"
            )
        })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self
            .path
            .symlink_metadata()
            .is_ok_and(|found| found.ino() == self.as_made.ino() && found.file_type().is_socket())
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

const BACKLOG: u16 = 4096;
