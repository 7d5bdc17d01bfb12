//! The local end of a route.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use socket2::Socket;
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::runtime::Handle;
use tokio_util::either::Either;

use super::socket_file::{BACKLOG, SocketFile};
use super::stream::Stream;

pub(crate) struct Listener {
    /// `None` for TCP, and for a socket that we have inherited.
    pub(crate) file: Option<Arc<SocketFile>>,
    socket: Either<TcpListener, UnixListener>,
}

impl Listener {
    pub(crate) fn bind_tcp(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted connections inherit these, which saves two calls for each.
        socket.set_nodelay(true)?;
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        Ok(Self { file: None, socket: Either::Left(socket.listen(BACKLOG.into())?) })
    }

    /// It may be called on any thread.
    pub(crate) fn of_file(file: SocketFile, socket: Socket, runtime: &Handle) -> io::Result<Self> {
        let _runtime = runtime.enter();
        let socket = Either::Right(UnixListener::from_std(socket.into())?);
        Ok(Self { file: Some(Arc::new(file)), socket })
    }

    /// Takes over a listening socket. Its file, mode and owner stay the business of who made it.
    #[cfg(feature = "commands")]
    pub(crate) fn inherit(socket: std::os::fd::OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(socket);
        let address = socket.local_addr()?;
        socket.set_nonblocking(true)?;
        let socket = match (address.as_socket(), address.as_pathname()) {
            _ if socket.r#type()? != socket2::Type::STREAM => {
                return Err(io::Error::other("it is not a stream socket"));
            }
            (Some(_), _) => {
                socket.set_tcp_nodelay(true)?;
                socket.set_keepalive(true)?;
                Either::Left(TcpListener::from_std(socket.into())?)
            }
            (_, Some(_)) => Either::Right(UnixListener::from_std(socket.into())?),
            _ => return Err(io::Error::other("it has neither a port nor a path")),
        };
        Ok(Self { file: None, socket })
    }

    /// With the real port. `None` for a Unix socket.
    pub(crate) fn tcp_address(&self) -> Option<SocketAddr> {
        match &self.socket {
            Either::Left(tcp) => tcp.local_addr().ok(),
            Either::Right(_) => None,
        }
    }

    /// As it was spelled by who bound it. `None` for TCP.
    pub(crate) fn path(&self) -> Option<std::path::PathBuf> {
        match &self.socket {
            Either::Left(_) => None,
            Either::Right(unix) => Some(unix.local_addr().ok()?.as_pathname()?.into()),
        }
    }

    pub(crate) async fn accept(&self) -> io::Result<Stream> {
        Ok(match &self.socket {
            Either::Left(listener) => Either::Left(listener.accept().await?.0),
            Either::Right(listener) => Either::Right(listener.accept().await?.0),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let (Some(file), Either::Right(socket)) = (self.file.take(), &self.socket) {
            file.remove_aside(socket.as_fd().try_clone_to_owned());
        }
    }
}
