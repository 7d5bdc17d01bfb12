//! HTTP/1.1 and HTTP/2 on an accepted connection, until it is retired.

use std::future::{pending, ready};
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::{Body, Incoming};
use hyper::service::{Service, service_fn};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::guarded_body::GuardedBody;
use super::http_activity::Activity;
use super::http_policy::{
    CONNECTION_WINDOW, DRAIN_GRACE, MAX_BUFFER_BYTES, MAX_HEAD_BYTES, MAX_PENDING_RESETS,
    MAX_STREAMS, MIN_IDLE, STREAM_WINDOW, head_fits, mark_as_last, refusal,
};
use super::peer_trust::Carries;
use super::server_stream::ServerStream;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Once the connection is retired or `stop` is cancelled, it finishes its requests and closes. While
/// it is idle, it also closes when `room_wanted` ends.
pub(crate) async fn serve_http<I, S, B, R>(
    mut stream: ServerStream<I>,
    service: S,
    header_timeout: Duration,
    stop: CancellationToken,
    room_wanted: impl Fn() -> R,
) where
    I: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    S: Service<
            Request<Incoming>,
            Response = Response<B>,
            Error: Into<BoxError>,
            Future: Send + 'static,
        > + Send
        + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    R: Future<Output = ()>,
{
    let activity = Activity::new(stream.watch_reads(), stream.alpn_protocol() == Some(b"h2"));
    let retired = stop.run_until_cancelled_owned(stream.retired());
    let mut drained = pin!(drain(&activity, retired).fuse());
    let mut unwanted = pin!(unwanted(&activity, header_timeout, room_wanted));

    let tracked = activity.clone();
    let trust = stream.trust.clone();
    trust.set_carries(Carries::Requests);
    let service = service_fn(move |request: Request<Incoming>| {
        let is_http2 = request.version() == Version::HTTP_2;
        let in_flight = tracked.begin(is_http2);
        let answer = if !trust.is_trusted() {
            // The client has ignored the retirement. This status tells it to try a new connection.
            Err(StatusCode::MISDIRECTED_REQUEST)
        } else if !is_http2 && !head_fits(&request) {
            // This builder limits an HTTP/1.1 head only by its buffer, which the last read can overshoot.
            Err(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
        } else {
            Ok(service.call(request))
        };
        let trust = trust.clone();
        async move {
            let mut response = match answer {
                Ok(answer) => answer.await?.map(Some),
                Err(status) => refusal(status, is_http2),
            };
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                trust.set_carries(Carries::Bytes);
            }
            if !is_http2 && in_flight.0.is_draining.load(Relaxed) {
                mark_as_last(&mut response);
            }
            Ok::<_, S::Error>(response.map(|body| GuardedBody::new(body, in_flight)))
        }
    });
    let builder = builder(header_timeout);
    let connection = builder.serve_connection_with_upgrades(TokioIo::new(stream), service);
    let mut connection = Box::pin(connection.into_owned());
    loop {
        tokio::select! {
            biased;
            () = &mut drained => connection.as_mut().graceful_shutdown(),
            _ = connection.as_mut() => return,
            () = &mut unwanted => break,
        }
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = shutdown_is_ignored(&activity) => {}
    }
}

fn builder(header_timeout: Duration) -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(header_timeout)
        .max_buf_size(MAX_BUFFER_BYTES);
    builder
        .http2()
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buf_size(MAX_BUFFER_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    builder
}

/// Ends when a retired connection is to take no more requests.
async fn drain(activity: &Activity, retired: impl Future) {
    retired.await;
    activity.is_draining.store(true, Relaxed);
    // HTTP/2 has a way to say so that loses no request. A first one may be on its way, though.
    if activity.is_http2() && activity.has_had_request() {
        return;
    }
    sleep(DRAIN_GRACE).await;
    if !activity.is_http2() {
        activity.idle_until(DRAIN_GRACE, || ready(())).await;
    }
}

/// Ends when the first request is overdue, or an idle connection has to make room.
async fn unwanted<R: Future>(
    activity: &Activity,
    header_timeout: Duration,
    room_wanted: impl Fn() -> R,
) {
    // hyper times neither HTTP/2 nor the bytes that tell the two versions apart.
    let overdue = async {
        sleep(header_timeout).await;
        if activity.has_had_request() {
            pending().await
        }
    };
    tokio::select! {
        () = overdue => {}
        () = activity.idle_until(MIN_IDLE, room_wanted) => {}
    }
}

/// HTTP/2 waits for the client to acknowledge a shutdown. One that does answer may still be reading
/// the end of a response.
async fn shutdown_is_ignored(activity: &Activity) {
    activity.has_read.store(false, Relaxed);
    sleep(DRAIN_GRACE).await;
    let is_deaf =
        activity.is_http2() && activity.idle_since().is_some() && !activity.has_read.load(Relaxed);
    if activity.has_had_request() && !is_deaf {
        pending().await
    }
}
