use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::client::TlsStream;

use super::diagnosis;
use super::diagnosis::ServerRules;
use super::peer_trust::PeerTrust;
#[cfg(any(feature = "http", feature = "nomad"))]
use super::verdict::Verdict;
use super::verify::ClientSide;
use crate::error::call::Error;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::traffic::{HandshakeResult, OpenConnection};

/// A client's TLS connection. It keeps the generation that it was made with until it ends.
///
/// Its reads and writes fail once the server is revoked, its CA is removed, or its certificate expires.
#[derive(Debug)]
pub struct ClientStream<S> {
    tls: TlsStream<S>,
    open: OpenConnection,
    generation: Arc<Generation>,
    pub(crate) trust: Arc<PeerTrust>,
    identity: Arc<str>,
    rules: Option<Arc<dyn ServerRules>>,
    observer: Option<Weak<dyn Observer>>,
    refusal: Refusal,
}

/// Hears what a verified server says of the certificate that it was shown.
pub(crate) trait Observer: Send + Sync {
    /// At the end of a handshake, even one that has failed, so nothing in `side` is vouched for.
    fn saw(&self, _side: &Arc<ClientSide>) {}

    fn accepted(self: Arc<Self>, generation: &Generation);

    fn refused(self: Arc<Self>, generation: &Generation, error: &Error);
}

/// The server's refusal of our certificate, if it came before any data. HTTP/2 and yamux flatten
/// I/O errors to text, so the layers above them read it from here.
pub(crate) type Refusal = Arc<OnceLock<Error>>;

impl<S> ClientStream<S> {
    pub(super) fn new(
        tls: TlsStream<S>,
        mut open: OpenConnection,
        generation: Arc<Generation>,
        trust: Arc<PeerTrust>,
        identity: Arc<str>,
        rules: Option<Arc<dyn ServerRules>>,
        observer: Option<Weak<dyn Observer>>,
    ) -> Self {
        open.presume_ok();
        Self {
            tls,
            open,
            generation,
            trust,
            identity,
            rules,
            observer,
            refusal: Refusal::default(),
        }
    }

    /// The generation that the handshake used.
    pub fn generation(&self) -> &Arc<Generation> {
        &self.generation
    }

    /// The server's verified certificate.
    pub fn peer(&self) -> Option<Certificate> {
        self.trust.certificate()
    }

    /// The ALPN protocol that was agreed.
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        self.tls.get_ref().1.alpn_protocol()
    }

    /// The stream underneath.
    pub fn get_ref(&self) -> &S {
        self.tls.get_ref().0
    }

    #[cfg_attr(
        not(any(feature = "http", feature = "nomad")),
        expect(dead_code, reason = "only pools ask")
    )]
    pub(crate) fn refusal(&self) -> &Refusal {
        &self.refusal
    }

    /// Judges the error of the first read.
    fn explain(&mut self, error: io::Error) -> io::Error {
        let refusal = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(alert)) => diagnosis::refusal(
                *alert,
                &self.generation,
                diagnosis::Side::Client { rules: self.rules.as_deref(), verified: true },
            ),
            _ => None,
        };
        let Some(refusal) = refusal else {
            self.open.count(HandshakeResult::Failed);
            return error;
        };
        self.open.count(HandshakeResult::Refused);
        let refusal = self.refusal.get_or_init(|| refusal.of(&self.identity).caused_by(error));
        if let Some(observer) = self.observer.as_ref().and_then(Weak::upgrade) {
            observer.refused(&self.generation, refusal);
        }
        io::Error::new(io::ErrorKind::PermissionDenied, refusal.clone())
    }

    fn note_acceptance(&mut self) {
        self.open.count(HandshakeResult::Ok);
        if let Some(observer) = self.observer.as_ref().and_then(Weak::upgrade) {
            observer.accepted(&self.generation);
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> ClientStream<S> {
    /// Learns the server's verdict with no byte of any protocol, and tells the observer.
    ///
    /// Under TLS 1.3 only a refusal is spoken. So we close our half: a server that has accepted us
    /// closes too, in good order, or greets us.
    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(crate) async fn close_and_wait(mut self, patience: std::time::Duration) -> Verdict {
        let answer = tokio::time::timeout(patience, async {
            let _ = std::future::poll_fn(|cx| Pin::new(&mut self.tls).poll_shutdown(cx)).await;
            std::future::poll_fn(|cx| Pin::new(&mut self.tls).poll_fill_buf(cx).map_ok(drop)).await
        });
        match answer.await {
            Ok(Ok(())) => {
                self.note_acceptance();
                Verdict::Accepted
            }
            Ok(Err(error)) => {
                self.explain(error);
                self.refusal.get().cloned().map_or(Verdict::Inconclusive, Verdict::Refused)
            }
            Err(_silence) => Verdict::Inconclusive,
        }
    }

    /// A server that refuses us closes at once, so a write can fail while its alert lies unread.
    fn poll_written<T>(
        &mut self,
        cx: &mut Context<'_>,
        written: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let closed = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
        };
        match written {
            Poll::Ready(Err(error)) if closed(&error) && !self.open.is_counted() => {
                let unread = ready!(Pin::new(&mut self.tls).poll_fill_buf(cx)).err();
                Poll::Ready(Err(unread.map_or(error, |alert| self.explain(alert))))
            }
            other => other,
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for ClientStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.trust.check()?;
        let outcome = ready!(Pin::new(&mut self.tls).poll_read(cx, buf));
        if self.open.is_counted() {
            return Poll::Ready(outcome);
        }
        Poll::Ready(outcome.map(|()| self.note_acceptance()).map_err(|error| self.explain(error)))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ClientStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.trust.check_write(cx)?;
        let written = Pin::new(&mut self.tls).poll_write(cx, buf);
        self.poll_written(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.trust.check_write(cx)?;
        let written = Pin::new(&mut self.tls).poll_write_vectored(cx, bufs);
        self.poll_written(cx, written)
    }

    fn is_write_vectored(&self) -> bool {
        self.tls.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let written = Pin::new(&mut self.tls).poll_flush(cx);
        self.poll_written(cx, written)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_shutdown(cx)
    }
}
