//! A local client's connection as hyper reads and writes it, with a record of how far it has got.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::limits::ConnectionPermit;
use super::stream::{Stream, as_tcp, hold_until_shutdown, reset_on_close};
use crate::proxy::egress::download::Stall;
use crate::util::sync::lock;

/// Clones share the connection: hyper has one, and whoever watches over hyper has another.
#[derive(Clone)]
pub(crate) struct LocalIo(Arc<Mutex<Local>>);

pub(crate) struct Local {
    pub(crate) stream: Stream,
    /// Comes before what is in the stream.
    pub(crate) unread: Bytes,
    pub(crate) phase: Phase,
    /// Of the latest request.
    pub(crate) request: RequestTraits,
    /// Something was written since this was last cleared.
    pub(crate) has_written: bool,
    output: Output,
    /// The socket has refused a write since it last took all that hyper held.
    is_full: bool,
    /// The bytes of memory that the response holds if the client stops reading.
    pub(crate) held_in_a_stall: usize,
    stall: Option<Stall>,
    permit: ConnectionPermit,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    /// The client owes the rest of a request's head.
    Head,
    /// The upstream has not answered yet.
    Forwarding,
    /// The response's body is on its way.
    Responding,
    /// The response is complete, and nothing has come since.
    Idle,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct RequestTraits {
    pub(crate) number: u32,
    /// Nothing is lost if it is given up.
    pub(crate) is_read: bool,
    /// It asks for one, which has not been declined.
    pub(crate) is_upgrade: bool,
    pub(crate) has_unread_body: bool,
    /// The client has asked to close after the response.
    pub(crate) is_last: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Output {
    Flushed,
    Unflushed,
    /// A response has broken off.
    Broken,
    ShutDown,
}

impl LocalIo {
    /// A client that has connected owes a head, and may send it even if we are draining.
    pub(crate) fn new(stream: Stream, permit: ConnectionPermit) -> Self {
        Self(Arc::new(Mutex::new(Local {
            stream,
            unread: Bytes::new(),
            phase: Phase::Head,
            request: RequestTraits::default(),
            has_written: false,
            output: Output::Flushed,
            is_full: false,
            held_in_a_stall: 0,
            stall: None,
            permit,
        })))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Local> {
        lock(&self.0)
    }
}

impl Local {
    /// Whether hyper still holds a part of a response.
    pub(crate) fn is_unflushed(&self) -> bool {
        self.output == Output::Unflushed
    }

    /// While this holds, the task is woken once it ends.
    pub(crate) fn is_full(&self) -> bool {
        self.is_full
    }

    pub(crate) fn break_off(&mut self) {
        self.output = Output::Broken;
    }

    fn note_write(&mut self, has_ended: bool) {
        self.is_full |= !has_ended;
        if has_ended {
            self.stall = None;
        } else if self.stall.is_none() && self.held_in_a_stall > 0 {
            self.stall = Some(Stall::begin(self.held_in_a_stall, self.permit.clone()));
        }
    }

    fn set_output(&mut self, output: Output) {
        if matches!(self.output, Output::Flushed | Output::Unflushed) {
            self.output = output;
        }
    }

    fn for_writing(&mut self) -> Pin<&mut Stream> {
        self.set_output(Output::Unflushed);
        self.has_written = true;
        // The end of the response and the close then share a packet.
        if self.request.is_last
            && self.phase == Phase::Idle
            && let Some(tcp) = as_tcp(&self.stream)
        {
            hold_until_shutdown(tcp);
        }
        Pin::new(&mut self.stream)
    }
}

/// To an HTTP/1.0 client, and after an upgrade, a plain close would look like a good end.
impl Drop for Local {
    fn drop(&mut self) {
        let was_cut = match self.output {
            Output::Unflushed | Output::Broken => true,
            Output::Flushed => self.request.is_upgrade,
            Output::ShutDown => false,
        };
        if was_cut && let Some(tcp) = as_tcp(&self.stream) {
            reset_on_close(tcp, true);
        }
    }
}

impl AsyncRead for LocalIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut local = self.lock();
        if local.unread.is_empty() {
            ready!(Pin::new(&mut local.stream).poll_read(cx, buf))?;
        } else {
            let count = local.unread.len().min(buf.remaining());
            buf.put_slice(&local.unread.split_to(count));
        }
        if local.phase == Phase::Idle {
            local.phase = Phase::Head;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for LocalIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut local = self.lock();
        let written = local.for_writing().poll_write(cx, buf);
        local.note_write(written.is_ready());
        written
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut local = self.lock();
        let written = local.for_writing().poll_write_vectored(cx, bufs);
        local.note_write(written.is_ready());
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.lock().stream.is_write_vectored()
    }

    /// hyper flushes only once it has written all that it holds.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut local = self.lock();
        local.set_output(Output::Flushed);
        if std::mem::take(&mut local.is_full) {
            cx.waker().wake_by_ref();
        }
        Pin::new(&mut local.stream).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut local = self.lock();
        local.set_output(Output::ShutDown);
        Pin::new(&mut local.stream).poll_shutdown(cx)
    }
}
