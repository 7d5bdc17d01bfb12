use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::client::TlsStream;

use super::diagnosis;
use super::diagnosis::ServerRules;
use crate::error::call::Error;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::traffic::{HandshakeResult, OpenConnection};
use crate::util::time::Timestamp;

/// A client's TLS connection. It keeps the generation that it was made with until it ends.
#[derive(Debug)]
pub struct ClientStream<S> {
    tls: TlsStream<S>,
    open: OpenConnection,
    generation: Arc<Generation>,
    identity: Arc<str>,
    rules: Option<Arc<dyn ServerRules>>,
    refusal: Refusal,
}

/// The server's refusal of our certificate, if it came before any data. HTTP/2 and yamux flatten
/// I/O errors to text, so the layers above them read it from here.
pub(crate) type Refusal = Arc<OnceLock<Error>>;

impl<S> ClientStream<S> {
    pub(super) fn new(
        tls: TlsStream<S>,
        mut open: OpenConnection,
        generation: Arc<Generation>,
        identity: Arc<str>,
        rules: Option<Arc<dyn ServerRules>>,
    ) -> Self {
        open.presume_ok();
        Self { tls, open, generation, identity, rules, refusal: Refusal::default() }
    }

    /// The generation that the handshake used.
    pub fn generation(&self) -> &Arc<Generation> {
        &self.generation
    }

    /// The server's verified certificate.
    pub fn peer(&self) -> Option<Certificate> {
        Some(Certificate::parse(self.peer_der()?)?.0)
    }

    /// The ALPN protocol that was agreed.
    pub fn alpn_protocol(&self) -> Option<&[u8]> {
        self.tls.get_ref().1.alpn_protocol()
    }

    /// The stream underneath.
    pub fn get_ref(&self) -> &S {
        self.tls.get_ref().0
    }

    /// When our identity or the server's certificate expires, whichever is first.
    #[cfg_attr(
        not(any(feature = "http", feature = "nomad")),
        expect(dead_code, reason = "only pools ask")
    )]
    pub(crate) fn expiry(&self) -> Timestamp {
        let ours = self.generation.not_after();
        self.peer_der().and_then(Certificate::expiry_of).map_or(ours, |theirs| theirs.min(ours))
    }

    fn peer_der(&self) -> Option<&[u8]> {
        Some(self.tls.get_ref().1.peer_certificates()?.first()?)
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
                diagnosis::Side::Client(self.rules.as_deref()),
            ),
            _ => None,
        };
        let Some(refusal) = refusal else {
            self.open.count(HandshakeResult::Failed);
            return error;
        };
        self.open.count(HandshakeResult::Refused);
        let refusal = self.refusal.get_or_init(|| refusal.of(&self.identity).caused_by(error));
        io::Error::new(io::ErrorKind::PermissionDenied, refusal.clone())
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> ClientStream<S> {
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
        let outcome = ready!(Pin::new(&mut self.tls).poll_read(cx, buf));
        if self.open.is_counted() {
            return Poll::Ready(outcome);
        }
        Poll::Ready(
            outcome
                .map(|()| self.open.count(HandshakeResult::Ok))
                .map_err(|error| self.explain(error)),
        )
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ClientStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.tls).poll_write(cx, buf);
        self.poll_written(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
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
