use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::acceptor::Acceptor;
use super::server_stream::ServerStream;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::descriptors;

/// Accepts TCP connections, and yields those whose handshake worked.
///
/// Handshakes run side by side. At most 1,024 are under way; a further one ends the oldest, so
/// silent peers block nobody. The process's last 64 descriptors are kept free for reloads and
/// dials: a client that would need one is turned away.
///
/// With the `axum` and `tonic` features it plugs into those servers,
/// and with `server` it serves any tower service by itself.
#[derive(Debug)]
pub struct Listener {
    tcp: TcpListener,
    pub(crate) acceptor: Acceptor,
    handshakes: JoinSet<(SocketAddr, Result<ServerStream<TcpStream>, Error>)>,
    oldest_first: VecDeque<AbortHandle>,
    last_warning: Option<Instant>,
}

impl Listener {
    /// Takes over a listening socket.
    pub fn new(tcp: TcpListener, acceptor: Acceptor) -> Self {
        Self {
            tcp,
            acceptor,
            handshakes: JoinSet::new(),
            oldest_first: VecDeque::new(),
            last_warning: None,
        }
    }

    /// Where it listens.
    ///
    /// # Errors
    /// When the system cannot tell.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }

    /// The next verified connection. Failures are counted in the metrics, and logged at most
    /// once a second. Cancel safe.
    pub async fn accept(&mut self) -> (ServerStream<TcpStream>, SocketAddr) {
        loop {
            tokio::select! {
                biased;
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok((address, Ok(mut stream))) => {
                        stream.peer.address = Some(address);
                        return (stream, address);
                    }
                    // Port checks connect and leave, which is not worth a warning.
                    Ok((address, Err(error))) if error.kind() == ErrorKind::ConnectionLost => tracing::debug!("{address}: {error}"),
                    Ok((address, Err(error))) => self.warn(format_args!("{address}: {error}")),
                    Err(_) => self.warn(format_args!("ended the oldest handshake, as too many are under way")),
                },
                accepted = self.tcp.accept() => match accepted {
                    Ok((tcp, address)) if !descriptors::is_reserved(&tcp) || self.end_oldest() => self.shake_hands(tcp, address),
                    Ok(_) => self.warn(format_args!("turned a client away, to keep descriptors free for reloads. Fix: raise the limit on open files")),
                    // That peer left before its turn, which is no reason to end another's handshake.
                    Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset) => {}
                    Err(error) => {
                        self.warn(format_args!("cannot accept a connection: {error}"));
                        // Out of descriptors, most likely, and a silent peer may be holding one.
                        self.end_oldest();
                        sleep(Duration::from_millis(20)).await;
                    }
                },
            }
        }
    }

    fn shake_hands(&mut self, tcp: TcpStream, address: SocketAddr) {
        if self.oldest_first.len() >= MAX_HANDSHAKES {
            self.oldest_first.retain(|handshake| !handshake.is_finished());
        }
        if self.oldest_first.len() >= MAX_HANDSHAKES {
            self.end_oldest();
        }
        let _ = tcp.set_nodelay(true);
        let acceptor = self.acceptor.clone();
        self.oldest_first
            .push_back(self.handshakes.spawn(async move { (address, acceptor.accept(tcp).await) }));
    }

    /// Returns whether any handshake was under way.
    fn end_oldest(&mut self) -> bool {
        std::iter::from_fn(|| self.oldest_first.pop_front())
            .find(|handshake| !handshake.is_finished())
            .inspect(AbortHandle::abort)
            .is_some()
    }

    fn warn(&mut self, message: std::fmt::Arguments<'_>) {
        if self.last_warning.is_none_or(|last| last.elapsed() >= Duration::from_secs(1)) {
            self.last_warning = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

const MAX_HANDSHAKES: usize = 1024;
