use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

use super::acceptor::Acceptor;
use super::server_stream::ServerStream;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::accept::next_connection;
use crate::util::descriptors::is_reserved;
use crate::util::keepalive::{CLIENT_KEEPALIVE, set_keepalive};
use crate::util::throttle::Throttle;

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
    warnings: Throttle,
}

impl Listener {
    /// Takes over a listening socket.
    pub fn new(tcp: TcpListener, acceptor: Acceptor) -> Self {
        Self {
            tcp,
            acceptor,
            handshakes: JoinSet::new(),
            oldest_first: VecDeque::new(),
            warnings: Throttle::seconds(1),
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
            // A silent peer may be holding the descriptor that is missing.
            let make_room = || {
                end_oldest(&mut self.oldest_first);
            };
            let ended = tokio::select! {
                biased;
                Some(ended) = self.handshakes.join_next() => ended,
                (tcp, address) = next_connection(|| self.tcp.accept(), &self.warnings, make_room) => {
                    self.shake_hands(tcp, address);
                    continue;
                }
            };
            match ended {
                Ok((address, Ok(mut stream))) => {
                    stream.peer.address = Some(address);
                    return (stream, address);
                }
                // Port checks connect and leave, which is not worth a warning.
                Ok((address, Err(error))) if error.kind() == ErrorKind::ConnectionLost => {
                    tracing::debug!("{address}: {error}");
                }
                Ok((address, Err(error))) => self.warn(format_args!("{address}: {error}")),
                Err(_) => self.warn("ended the oldest handshake, as too many are under way"),
            }
        }
    }

    fn shake_hands(&mut self, tcp: TcpStream, address: SocketAddr) {
        if is_reserved(&tcp) && !end_oldest(&mut self.oldest_first) {
            return self.warn(
                "turned a client away, to keep descriptors free for reloads. Fix: raise the limit on open files",
            );
        }
        if self.oldest_first.len() >= MAX_HANDSHAKES {
            self.oldest_first.retain(|handshake| !handshake.is_finished());
        }
        if self.oldest_first.len() >= MAX_HANDSHAKES {
            end_oldest(&mut self.oldest_first);
        }
        let _ = tcp.set_nodelay(true);
        let _ = set_keepalive(&tcp, CLIENT_KEEPALIVE);
        let acceptor = self.acceptor.clone();
        self.oldest_first
            .push_back(self.handshakes.spawn(async move { (address, acceptor.accept(tcp).await) }));
    }

    fn warn(&self, message: impl Display) {
        if self.warnings.allows() {
            tracing::warn!("{message}");
        }
    }
}

/// Returns whether any handshake was under way.
fn end_oldest(oldest_first: &mut VecDeque<AbortHandle>) -> bool {
    while let Some(handshake) = oldest_first.pop_front() {
        if !handshake.is_finished() {
            handshake.abort();
            return true;
        }
    }
    false
}

const MAX_HANDSHAKES: usize = 1024;
