//! The limits and the drain rule of every HTTP connection that we accept, plain or TLS.
//!
//! A connection that has to go says so in its next response, and is shut down once nothing has been
//! in flight for [`DRAIN_GRACE`]. A busy client therefore never sends into a close.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Body;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Response, StatusCode};

/// Tells an HTTP/1.1 client to send nothing more on this connection.
pub(crate) fn mark_as_last<B>(response: &mut Response<B>) {
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
}

/// Keeps `guard` until the response has been sent or given up.
pub(crate) fn hold_until_sent<B: Body, G>(
    response: Response<B>,
    guard: G,
) -> Response<impl Body<Data = B::Data, Error = B::Error>> {
    response.map(|body| {
        body.map_err(move |error| {
            let _held = &guard;
            error
        })
    })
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
