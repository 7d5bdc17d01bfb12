//! The limits and the drain rule of every HTTP connection that we accept, plain or TLS.
//!
//! A connection that has to go says so in its next response, and is shut down once nothing has been
//! in flight for [`DRAIN_GRACE`]. A busy client therefore never sends into a close.

use std::time::Duration;

use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Request, Response, StatusCode};

/// Tells an HTTP/1.1 client to send nothing more on this connection.
pub(crate) fn mark_as_last<B>(response: &mut Response<B>) {
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
}

/// By its size in HTTP/1.1.
pub(super) fn head_fits<B>(request: &Request<B>) -> bool {
    let mut size = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    for (name, value) in request.headers() {
        size += name.as_str().len() + ": \r\n".len() + value.len();
    }
    size <= MAX_HEAD_BYTES
}

pub(super) fn refusal<B>(status: StatusCode, is_http2: bool) -> Response<Option<B>> {
    let mut response = Response::new(None);
    *response.status_mut() = status;
    if !is_http2 {
        mark_as_last(&mut response);
    }
    response
}

pub(crate) const DRAIN_GRACE: Duration = Duration::from_millis(300);
/// How long a connection must be idle before it gives way to another. A busy client could lose a
/// request to the close.
pub(crate) const MIN_IDLE: Duration = Duration::from_secs(1);
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
pub(crate) const MAX_BUFFER_BYTES: usize = 64 << 10;
pub(super) const MAX_STREAMS: u32 = 200;
/// Requests that were cancelled before we got to them. Beyond this, a client is taken for hostile.
pub(super) const MAX_PENDING_RESETS: usize = 5 * MAX_STREAMS as usize;
pub(super) const STREAM_WINDOW: u32 = 1 << 20;
/// Room for several streams' windows, so that an upload which nobody reads holds up no other.
pub(super) const CONNECTION_WINDOW: u32 = 8 * STREAM_WINDOW;
