use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;
use tokio_util::sync::{CancellationToken, DropGuard, WaitForCancellationFutureOwned};

use super::peer_trust::PeerTrust;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::store::Store;
use crate::identity::traffic::OpenConnection;
use crate::util::time::{Timestamp, after};

/// A server's TLS connection. It keeps the generation that it was made with until it ends.
///
/// Its reads and writes fail once the client is revoked, its CA is removed, or its certificate expires.
pub struct ServerStream<S> {
    tls: TlsStream<S>,
    pub(super) peer: Peer,
    pub(crate) trust: Arc<PeerTrust>,
    store: Arc<Store>,
    /// Only the number, since a generation can hold large revocation lists.
    generation: u64,
    has_read: Option<Arc<AtomicBool>>,
    expiry: Timestamp,
    deadline: Option<DrainDeadline>,
    _open: OpenConnection,
}

/// A verified client. Handlers find it in a request's extensions, or as axum's `ConnectInfo`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peer {
    /// Its certificate.
    pub certificate: Certificate,
    /// Its address, if a [`Listener`](crate::tls::Listener) accepted it.
    pub address: Option<SocketAddr>,
}

struct DrainDeadline {
    /// One for reads and one for writes, as each may wait in a task of its own.
    passed: [Pin<Box<WaitForCancellationFutureOwned>>; 2],
    _ends_timer: DropGuard,
}

impl<S> ServerStream<S> {
    pub(super) fn new(
        tls: TlsStream<S>,
        certificate: Certificate,
        trust: Arc<PeerTrust>,
        open: OpenConnection,
        store: Arc<Store>,
        generation: &Generation,
        drain_deadline: Option<Duration>,
    ) -> Self {
        let expiry = trust.first_expiry.min(generation.not_after());
        let generation = generation.number();
        let peer = Peer { certificate, address: None };
        let deadline = drain_deadline.map(|deadline| {
            let retired = retirement(store.clone(), generation, expiry);
            let passed = CancellationToken::new();
            // A task keeps the time, so that it also runs while nobody reads or writes.
            let cancels = passed.clone().drop_guard();
            tokio::spawn(passed.clone().run_until_cancelled_owned(async move {
                retired.await;
                tokio::time::sleep(deadline).await;
                drop(cancels);
            }));
            DrainDeadline {
                passed: [(); 2].map(|()| Box::pin(passed.clone().cancelled_owned())),
                _ends_timer: passed.drop_guard(),
            }
        });
        Self { tls, peer, trust, store, generation, has_read: None, expiry, deadline, _open: open }
    }

    /// The verified client.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The ALPN protocol that was agreed.
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        self.tls.get_ref().1.alpn_protocol()
    }

    /// The stream underneath.
    pub fn get_ref(&self) -> &S {
        self.tls.get_ref().0
    }

    /// A flag that each read of some bytes sets.
    #[cfg(feature = "server")]
    pub(super) fn watch_reads(&mut self) -> Arc<AtomicBool> {
        self.has_read.get_or_insert_default().clone()
    }

    /// Ends when the handshake no longer vouches for this connection: our identity has changed,
    /// or a certificate on it has expired. Finish the work in hand then, and close.
    pub fn retired(&self) -> impl Future<Output = ()> + Send + use<S> {
        retirement(self.store.clone(), self.generation, self.expiry)
    }
}

async fn retirement(store: Arc<Store>, number: u64, expiry: Timestamp) {
    let expires = after(expiry.remaining().unwrap_or_default());
    let _ = tokio::time::timeout_at(expires, store.superseded(number)).await;
}

impl<S> ServerStream<S> {
    fn check_deadline(&mut self, direction: usize, cx: &mut Context<'_>) -> io::Result<()> {
        let Some(deadline) = &mut self.deadline else { return Ok(()) };
        if deadline.passed[direction].as_mut().poll(cx).is_pending() {
            return Ok(());
        }
        Err(io::Error::new(
            io::ErrorKind::ConnectionAborted,
            "the connection's drain deadline has passed",
        ))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for ServerStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.trust.check()?;
        self.check_deadline(READS, cx)?;
        let filled = buf.filled().len();
        let outcome = Pin::new(&mut self.tls).poll_read(cx, buf);
        if let Some(has_read) = self.has_read.as_ref().filter(|_| buf.filled().len() > filled) {
            has_read.store(true, Relaxed);
        }
        outcome
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ServerStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.trust.check_write(cx)?;
        self.check_deadline(WRITES, cx)?;
        Pin::new(&mut self.tls).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.trust.check_write(cx)?;
        self.check_deadline(WRITES, cx)?;
        Pin::new(&mut self.tls).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.tls.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_deadline(WRITES, cx)?;
        Pin::new(&mut self.tls).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_deadline(WRITES, cx)?;
        Pin::new(&mut self.tls).poll_shutdown(cx)
    }
}

impl<S> fmt::Debug for ServerStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerStream").field("peer", &self.peer).finish_non_exhaustive()
    }
}

const READS: usize = 0;
const WRITES: usize = 1;
