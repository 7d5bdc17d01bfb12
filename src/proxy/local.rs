//! One local HTTP/1.1 connection.
//!
//! When the client pauses, the connection is taken back from hyper. An idle client then costs
//! little in place of two buffers, and may stay idle for ever while a slow head is timed.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, TRAILER, UPGRADE};
use hyper::server::conn::http1;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::sleep;

use super::forward::{Forwarder, ReplyBody};
use super::listener::{Stream, hold_until_shutdown, readable};
use super::server::Place;

pub(super) async fn serve(stream: Stream, forwarder: Arc<Forwarder>, place: Place) -> Option<()> {
    let progress = Arc::new(Progress {
        place,
        answering: false.into(),
        // A client that has connected owes a head, and may send it even if we are draining.
        head_begun: true.into(),
        unflushed: false.into(),
        pinned: false.into(),
        last_request: false.into(),
    });
    let mut draining = pin!(progress.place.draining().cancelled());
    let mut io = Local { stream, unread: Bytes::new(), progress: progress.clone() };
    loop {
        // Boxed, so that the idle task has no room for it.
        io = Box::pin(until_idle(io, &forwarder, draining.as_mut())).await?;
        tokio::select! {
            biased;
            ready = readable(&io.stream) => ready.ok()?,
            () = &mut draining => return None,
        }
    }
}

/// Serves requests. Returns the connection once it is idle, or `None` once it is over.
async fn until_idle(
    io: Local,
    forwarder: &Arc<Forwarder>,
    mut draining: Pin<&mut impl Future<Output = ()>>,
) -> Option<Local> {
    let progress = io.progress.clone();
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        progress.answering.store(true, Relaxed);
        let upgrades = request.headers().contains_key(UPGRADE);
        progress.pinned.store(upgrades || !request.body().is_end_stream(), Relaxed);
        let closes = request.headers().get(CONNECTION).is_some_and(|value| value == "close");
        progress.last_request.store(closes && !upgrades, Relaxed);
        let answering = Answering(progress.clone());
        async move {
            let response = forwarder.forward(request, &answering.0.place).await;
            let has_trailers = response.headers().contains_key(TRAILER);
            Ok::<Response<_>, Infallible>(response.map(|body| Tracked {
                body,
                has_trailers,
                _answering: answering,
            }))
        }
    });
    let mut builder = http1::Builder::new();
    builder
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_BUFFER_BYTES);
    let mut connection = builder.serve_connection(TokioIo::new(io), service).with_upgrades();
    let (mut head_timer, mut linger_timer, mut closing) = (None, None, false);
    loop {
        let idle = poll_fn(|cx| {
            if Pin::new(&mut connection).poll(cx).is_ready() {
                return Poll::Ready(false);
            }
            if progress.answering.load(Relaxed) || progress.unflushed.load(Relaxed) {
                head_timer = None;
            } else if progress.head_begun.load(Relaxed) {
                let timer =
                    head_timer.get_or_insert_with(|| Box::pin(sleep(forwarder.header_timeout)));
                return timer.as_mut().poll(cx).map(|()| false);
            } else if !progress.pinned.load(Relaxed) && !closing {
                // Not reset by requests: a busy client is handed over once in a while, not each time.
                let timer = linger_timer.get_or_insert_with(|| Box::pin(sleep(LINGER)));
                return timer.as_mut().poll(cx).map(|()| true);
            }
            if !closing && draining.as_mut().poll(cx).is_ready() {
                closing = true;
                Pin::new(&mut connection).graceful_shutdown();
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        });
        let parts = idle.await.then(|| connection.into_parts())??;
        let mut io = parts.io.into_inner();
        if parts.read_buf.is_empty() {
            return Some(io);
        }
        // The start of the next request came with the last one.
        io.unread = parts.read_buf;
        connection = builder.serve_connection(TokioIo::new(io), parts.service).with_upgrades();
    }
}

/// What tells whether hyper holds anything that would be lost with it.
struct Progress {
    place: Place,
    /// From the head of a request until its response has been taken whole.
    answering: AtomicBool,
    /// Bytes have been read since then.
    head_begun: AtomicBool,
    unflushed: AtomicBool,
    /// The last request had a body or was an upgrade, so only hyper knows where it ends.
    pinned: AtomicBool,
    /// The client has asked to close after this response.
    last_request: AtomicBool,
}

struct Answering(Arc<Progress>);

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.head_begun.store(false, Relaxed);
        self.0.answering.store(false, Relaxed);
    }
}

struct Tracked {
    body: ReplyBody,
    has_trailers: bool,
    _answering: Answering,
}

impl Body for Tracked {
    type Data = Bytes;
    type Error = <ReplyBody as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    /// HTTP/1.1 has trailers only after chunks, which hyper uses when it knows no length.
    fn size_hint(&self) -> SizeHint {
        if self.has_trailers { SizeHint::default() } else { self.body.size_hint() }
    }
}

struct Local {
    stream: Stream,
    /// Comes before what is in the stream.
    unread: Bytes,
    progress: Arc<Progress>,
}

impl Local {
    fn before_write(&self) {
        let progress = &self.progress;
        progress.unflushed.store(true, Relaxed);
        // The end of the response and the close then share a packet.
        if progress.last_request.load(Relaxed) && !progress.answering.load(Relaxed) {
            hold_until_shutdown(&self.stream);
        }
    }
}

impl AsyncRead for Local {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        } else {
            let count = self.unread.len().min(buf.remaining());
            buf.put_slice(&self.unread.split_to(count));
        }
        self.progress.head_begun.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Local {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.before_write();
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.before_write();
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    /// hyper flushes only once it has written all that it holds.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.progress.unflushed.store(false, Relaxed);
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

const LINGER: Duration = Duration::from_millis(5);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_BUFFER_BYTES: usize = 256 << 10;
