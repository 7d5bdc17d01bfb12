//! Opens TCP and Unix connections.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::{SockRef, Socket};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::address::{Address, Endpoint};
use super::host::RESOLVER_PATIENCE;
use super::options::Options;
use super::silence::WatchedTcp;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::keepalive::set_keepalive;

/// Resolves the host anew, and connects to the first of its addresses that answers.
pub(crate) async fn connect_tcp(address: &Address, options: &Options) -> Result<WatchedTcp, Error> {
    let Endpoint::Tcp { host, port } = &address.endpoint else {
        return Err(Error::invalid("this needs a TCP address"));
    };
    let failed = |step: &str, error: io::Error| {
        Error::new(ErrorKind::Unreachable, format!("cannot {step}: {error}")).caused_by(error)
    };
    let connect = async {
        // An old address may be somebody else's by now, which only TLS would notice.
        let resolved = if address.tls {
            host.resolve_or_recall(RESOLVER_PATIENCE.min(options.connect_timeout / 2)).await
        } else {
            host.resolve().await
        };
        let mut addresses = resolved.map_err(|error| failed("resolve the name", error))?.to_vec();
        for address in &mut addresses {
            address.set_port(*port);
        }
        host.nodes().sort(&mut addresses);
        race(addresses.into_iter()).await.map_err(|error| failed("connect", error))
    };
    let stream = timeout(options.connect_timeout, connect).await.map_err(|_| {
        let limit = humantime::format_duration(options.connect_timeout);
        Error::new(ErrorKind::Unreachable, format!("cannot connect: no answer in {limit}"))
    })??;
    let limit = stream.set_nodelay(true).and_then(|()| set_keepalive(&stream, options.keepalive));
    let limit = limit.map_err(|error| failed("set up the connection", error))?;
    Ok(WatchedTcp::new(stream, Some(limit)))
}

/// Finding the path hangs on a dead mount, so it has a thread, which holds one of `turns`.
#[cfg(feature = "http")]
pub(super) async fn connect_unix(
    path: &std::path::Path,
    turns: &std::sync::Arc<tokio::sync::Semaphore>,
    options: &Options,
) -> Result<tokio::net::UnixStream, Error> {
    let path = path.to_owned();
    let connect = async {
        let turn = turns.clone().acquire_owned().await;
        let socket = crate::util::task::blocking(move || {
            let _turn = turn;
            let socket = Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None)?;
            socket.set_nonblocking(true)?;
            socket.connect(&socket2::SockAddr::unix(path)?).map(|()| socket)
        });
        tokio::net::UnixStream::from_std(socket.await?.into())
    };
    let hung = |_| io::Error::new(io::ErrorKind::TimedOut, "its file system does not answer");
    timeout(options.connect_timeout, connect).await.map_err(hung).flatten().map_err(|error| {
        Error::new(ErrorKind::Unreachable, format!("cannot connect: {error}")).caused_by(error)
    })
}

/// Starts the next address when one fails or is slow, so that a dead one hides no other.
async fn race(addresses: impl Iterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut addresses = addresses.peekable();
    let mut running = FuturesUnordered::new();
    let mut last_error = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    loop {
        running.extend(addresses.next().map(TcpStream::connect));
        let ended = match addresses.peek() {
            Some(_) => timeout(HEAD_START, running.next()).await,
            None => Ok(running.next().await),
        };
        match ended {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_) => {}
        }
    }
}

/// Cuts a connection from outside, whichever tasks hold it.
#[derive(Debug)]
pub(crate) struct ShutdownHandle(Socket);

impl ShutdownHandle {
    /// `None` without a drain deadline, as it costs a descriptor.
    pub(crate) fn attach(stream: &impl AsFd, options: &Options) -> Option<Self> {
        options.drain_deadline.and_then(|_| SockRef::from(stream).try_clone().ok()).map(Self)
    }

    pub(crate) fn shut_down(self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

const HEAD_START: Duration = Duration::from_millis(250);
