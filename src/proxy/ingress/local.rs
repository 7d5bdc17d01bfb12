//! Serves one local HTTP/1.1 connection.
//!
//! When the client pauses, the connection is taken back from hyper. An idle client then costs
//! little in place of two buffers, and may stay idle for ever while a slow head is timed.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select};
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, TRAILER, UPGRADE};
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::time::{Sleep, sleep};

use super::limits::ConnectionPermit;
use super::local_bodies::{ReadBody, TrackedBody};
use super::local_io::{Local, LocalIo, Phase, RequestTraits};
use super::stream::{Stream, poll_closed, poll_readable};
use crate::proxy::egress::forward::Forwarder;
use crate::tls::http_policy::{DRAIN_GRACE, MAX_BUFFER_BYTES, MAX_HEAD_BYTES, mark_as_last};

pub(crate) async fn serve_local(stream: Stream, forwarder: &Forwarder, permit: &ConnectionPermit) {
    let io = LocalIo::new(stream, permit.clone());
    // Boxed, so that the idle task has no room for it.
    while Box::pin(serve_until_idle(&io, forwarder, permit)).await == Next::Detach {
        // The start of the next request may have come with the last one.
        if !io.lock().unread.is_empty() {
            continue;
        }
        tokio::select! {
            biased;
            _ = poll_fn(|cx| poll_readable(&io.lock().stream, cx)) => {}
            () = drained(permit) => return,
            () = permit.evicted() => return,
        }
    }
}

/// Ends when a connection that is idle has to go. A busy client gets a moment for one more
/// request, whose response then tells it to close.
async fn drained(permit: &ConnectionPermit) {
    permit.draining().cancelled().await;
    Box::pin(sleep(DRAIN_GRACE)).await;
}

/// What is to become of the connection.
#[derive(PartialEq)]
enum Next {
    /// It is idle, so take it back from hyper.
    Detach,
    Close,
}

async fn serve_until_idle(io: &LocalIo, forwarder: &Forwarder, permit: &ConnectionPermit) -> Next {
    let service = hyper::service::service_fn(|request| answer(request, io, forwarder, permit));
    let mut connection = http1::Builder::new()
        .half_close(true)
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(io.clone()), service)
        .with_upgrades();
    let mut watchdog = Watchdog::new(permit, forwarder.header_timeout);
    // The phase changes only while hyper runs, so the watchdog after it is always up to date.
    let next = tokio::select! {
        biased;
        _ = &mut connection => Next::Close,
        next = poll_fn(|cx| watchdog.poll(&mut io.lock(), cx)) => next,
    };
    if next == Next::Detach
        && let Some(parts) = connection.into_parts()
    {
        // Copied, or even an empty rest would keep hyper's whole buffer.
        io.lock().unread = Bytes::copy_from_slice(&parts.read_buf);
        return Next::Detach;
    }
    Next::Close
}

fn answer(
    request: Request<Incoming>,
    io: &LocalIo,
    forwarder: &Forwarder,
    permit: &ConnectionPermit,
) -> impl Future<Output = Result<Response<TrackedBody>, Infallible>> {
    let is_upgrade = request.headers().contains_key(UPGRADE);
    let asks_close = request.headers().get(CONNECTION).is_some_and(|value| value == "close");
    let mut local = io.lock();
    local.phase = Phase::Forwarding;
    let number = local.request.number.wrapping_add(1);
    local.request = RequestTraits {
        number,
        is_read: request.method().is_safe(),
        is_upgrade,
        has_unread_body: !request.body().is_end_stream(),
        is_last: asks_close && !is_upgrade,
    };
    let request = request.map(|body| ReadBody {
        io: (!body.is_end_stream()).then(|| io.clone()),
        body,
        number,
    });
    async move {
        let mut response = forwarder.forward(request, permit, None).await;
        if permit.draining().is_cancelled() {
            mark_as_last(&mut response);
        }
        let mut local = io.lock();
        local.phase = Phase::Responding;
        local.request.is_upgrade &= response.status() == StatusCode::SWITCHING_PROTOCOLS;
        drop(local);
        let has_trailers = response.headers().contains_key(TRAILER);
        let io = io.clone();
        Ok(response.map(|body| TrackedBody { body, has_trailers, unfinished: false, io }))
    }
}

/// The time limits of a connection while hyper has it.
struct Watchdog<'a> {
    permit: &'a ConnectionPermit,
    header_timeout: Duration,
    head: Timer,
    silence: Timer,
    /// Not reset by requests: a busy client is detached once in a while, not each time.
    linger: Timer,
    unwanted: Option<BoxFuture<'a, ()>>,
}

type Timer = Option<Pin<Box<Sleep>>>;

impl<'a> Watchdog<'a> {
    fn new(permit: &'a ConnectionPermit, header_timeout: Duration) -> Self {
        Self { permit, header_timeout, head: None, silence: None, linger: None, unwanted: None }
    }

    fn poll(&mut self, local: &mut Local, cx: &mut Context<'_>) -> Poll<Next> {
        let phase = if local.is_unflushed() { Phase::Responding } else { local.phase };
        match phase {
            Phase::Head => elapsed(&mut self.head, self.header_timeout, cx).map(|()| Next::Close),
            Phase::Forwarding | Phase::Responding => {
                (self.head, self.unwanted) = (None, None);
                self.poll_departed(local, cx).map(|()| Next::Close)
            }
            // Only hyper knows where such a request ends, so it keeps the connection.
            Phase::Idle if local.request.has_unread_body || local.request.is_upgrade => {
                // A whole request can come and go between two looks.
                if std::mem::take(&mut local.has_written) {
                    (self.head, self.unwanted) = (None, None);
                }
                let permit = self.permit;
                let unwanted = self.unwanted.get_or_insert_with(|| {
                    select(permit.evicted(), Box::pin(drained(permit))).map(drop).boxed()
                });
                unwanted.as_mut().poll(cx).map(|()| Next::Close)
            }
            Phase::Idle => elapsed(&mut self.linger, LINGER, cx).map(|()| Next::Detach),
        }
    }

    /// A client that has closed its sending half may have left, or may be waiting for the reply.
    /// It always gets the reply to a write. Otherwise it counts as gone after a silence.
    fn poll_departed(&mut self, local: &mut Local, cx: &mut Context<'_>) -> Poll<()> {
        if ready!(poll_closed(&mut local.stream, cx)).is_err() {
            return Poll::Ready(());
        }
        let awaits_outcome = local.phase == Phase::Forwarding && !local.request.is_read;
        if std::mem::take(&mut local.has_written) {
            self.silence = None;
        }
        // A client that has left cannot be slow to read.
        if awaits_outcome || local.is_unflushed() {
            return Poll::Pending;
        }
        elapsed(&mut self.silence, MAX_SILENCE, cx)
    }
}

/// Starts the timer if it is not running.
fn elapsed(timer: &mut Timer, span: Duration, cx: &mut Context<'_>) -> Poll<()> {
    timer.get_or_insert_with(|| Box::pin(sleep(span))).as_mut().poll(cx)
}

const LINGER: Duration = Duration::from_millis(5);
const MAX_SILENCE: Duration = Duration::from_secs(1);
