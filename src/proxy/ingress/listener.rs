//! The local end of a route.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use socket2::Socket;
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::either::Either;

use super::socket_file::{BACKLOG, SocketFile};
use super::stream::Stream;
use crate::net::silence::WatchedTcp;
use crate::util::keepalive::{CLIENT_KEEPALIVE, set_keepalive};
use crate::util::sync::lock;

pub(crate) struct Listener {
    /// `None` for TCP, and for a socket that we have inherited.
    pub(crate) file: Option<Arc<SocketFile>>,
    socket: Either<TcpListener, UnixListener>,
    /// How long a TCP client may be silent.
    silence_limit: Option<Duration>,
    /// Clients that were still waiting for room when their route was changed.
    given_back: Mutex<Vec<Stream>>,
    has_given_back: Notify,
}

impl Listener {
    fn new(
        file: Option<SocketFile>,
        socket: Either<TcpListener, UnixListener>,
    ) -> io::Result<Self> {
        let silence_limit = match &socket {
            // Accepted connections inherit these, which saves five calls for each.
            Either::Left(tcp) => {
                socket2::SockRef::from(tcp).set_tcp_nodelay(true)?;
                Some(set_keepalive(tcp, CLIENT_KEEPALIVE)?)
            }
            Either::Right(_) => None,
        };
        Ok(Self {
            file: file.map(Arc::new),
            socket,
            silence_limit,
            given_back: Mutex::default(),
            has_given_back: Notify::new(),
        })
    }

    pub(crate) fn bind_tcp(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Self::new(None, Either::Left(socket.listen(BACKLOG.into())?))
    }

    /// It may be called on any thread.
    pub(crate) fn of_file(file: SocketFile, socket: Socket, runtime: &Handle) -> io::Result<Self> {
        let _runtime = runtime.enter();
        Self::new(Some(file), Either::Right(UnixListener::from_std(socket.into())?))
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
            (Some(_), _) => Either::Left(TcpListener::from_std(socket.into())?),
            (_, Some(_)) => Either::Right(UnixListener::from_std(socket.into())?),
            _ => return Err(io::Error::other("it has neither a port nor a path")),
        };
        Self::new(None, socket)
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
        loop {
            if let Some(stream) = lock(&self.given_back).pop() {
                return Ok(stream);
            }
            tokio::select! {
                biased;
                accepted = self.accept_new() => return accepted,
                () = self.has_given_back.notified() => {}
            }
        }
    }

    /// Leaves a client to the route that has this socket next.
    pub(crate) fn give_back(&self, stream: Stream) {
        lock(&self.given_back).push(stream);
        self.has_given_back.notify_one();
    }

    async fn accept_new(&self) -> io::Result<Stream> {
        Ok(match &self.socket {
            Either::Left(listener) => {
                let (socket, client) = listener.accept().await?;
                // A client on this host cannot vanish, and would pay for a timer.
                let limit =
                    self.silence_limit.filter(|_| !client.ip().to_canonical().is_loopback());
                Either::Left(WatchedTcp::new(socket, limit))
            }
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
