//! Lets the frames of many calls share one TLS record and one system call.
//!
//! yamux writes each header and body apart, and flushes after each frame.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_util::{AsyncRead, AsyncWrite};
use tokio::io::BufWriter;
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

pub(super) struct Batched<S> {
    stream: Compat<BufWriter<S>>,
    gathering: Arc<AtomicBool>,
}

/// Controls a [`Batched`] stream after yamux has taken it.
pub(super) struct Batcher(Arc<AtomicBool>);

impl<S: tokio::io::AsyncRead + tokio::io::AsyncWrite> Batched<S> {
    pub(super) fn new(stream: S) -> (Self, Batcher) {
        let gathering = Arc::new(AtomicBool::new(false));
        let stream = BufWriter::new(stream).compat();
        (Self { stream, gathering: gathering.clone() }, Batcher(gathering))
    }
}

impl Batcher {
    /// Polls once with flushes ignored, and once more to flush. No frame waits for a later one.
    pub(super) fn poll<T>(&self, mut poll: impl FnMut() -> Poll<T>) -> Poll<T> {
        self.0.store(true, Relaxed);
        let gathered = poll();
        self.0.store(false, Relaxed);
        if gathered.is_ready() { gathered } else { poll() }
    }
}

impl<S: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin> AsyncRead for Batched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<S: tokio::io::AsyncWrite + Unpin> AsyncWrite for Batched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.gathering.load(Relaxed) {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}
