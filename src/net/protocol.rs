//! What a pool needs of the protocol that its connections speak.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures_util::future::BoxFuture;

use super::dialer::Dialer;
use super::options::Options;
use super::silence::WatchedTcp;
use super::tcp::ShutdownHandle;
use crate::error::call::Error;
use crate::identity::generation::Generation;
use crate::tls::peer_trust::PeerTrust;
use crate::tls::stream::{ClientStream, Refusal};

/// HTTP, Nomad RPC, or the bytes of a tunnel.
pub(crate) trait Protocol: Send + Sync + Sized + 'static {
    /// What calls are made through. Dropping it closes the connection.
    type Sender: Send + Sync + 'static;

    /// Whether servers go on counting an abandoned call against a multiplexed connection.
    const COUNTS_ABANDONED_CALLS: bool = false;

    fn open(dialer: &Arc<Dialer>) -> impl Future<Output = Result<Opened<Self>, Error>> + Send;

    /// Whether a new connection would suit calls better by now.
    fn is_outdated(_sender: &Self::Sender) -> bool {
        false
    }

    /// Opens a connection that does not multiplex, if the protocol and the server allow that.
    fn open_serial(
        dialer: &Arc<Dialer>,
    ) -> impl Future<Output = Result<Opened<Self>, Error>> + Send {
        Self::open(dialer)
    }
}

/// A connection that has just been made.
pub(crate) struct Opened<P: Protocol> {
    pub(crate) sender: P::Sender,
    /// Moves the bytes, and ends with the connection.
    pub(crate) driver: BoxFuture<'static, ()>,
    pub(crate) capacity: Capacity,
    /// `None` without TLS.
    pub(crate) tls: Option<TlsInfo>,
    /// `None` on a Unix socket.
    pub(crate) peer: Option<IpAddr>,
}

/// How many calls a connection carries.
pub(crate) enum Capacity {
    /// This many at once. The server may change the number.
    Multiplexed(Arc<AtomicUsize>),
    /// One after another. A call that is abandoned spoils the connection.
    Serial,
    /// One, which must begin at once.
    #[cfg_attr(not(feature = "proxy"), expect(dead_code, reason = "for tunnels"))]
    SingleUse,
}

/// What the pool must know of a TLS connection.
pub(crate) struct TlsInfo {
    pub(super) generation: Arc<Generation>,
    pub(super) trust: Arc<PeerTrust>,
    pub(super) refusal: Refusal,
    pub(super) shutdown: Option<ShutdownHandle>,
}

impl TlsInfo {
    pub(crate) fn of(stream: &ClientStream<WatchedTcp>, options: &Options) -> Self {
        Self {
            generation: stream.generation().clone(),
            trust: stream.trust.clone(),
            refusal: stream.refusal().clone(),
            shutdown: ShutdownHandle::attach(&stream.get_ref().socket, options),
        }
    }

    #[cfg(feature = "http")]
    pub(crate) fn refusal(&self) -> Option<Error> {
        self.refusal.get().cloned()
    }
}
