//! Which requests may share an HTTP/2 connection: those whose demands on it are bounded.

use hyper::Version;
use hyper::http::request::Parts;

use super::grpc::is_grpc;
use super::long_poll::blocking_wait;
use super::request_body::{MAX_REPLAYABLE_BYTES, Payload};
use super::semantics::is_read;
use crate::net::sharing::Sharing;

/// `streams` is the client's choice for a body that is streamed.
pub(super) fn sharing_for(head: &Parts, payload: &Payload, streams: Sharing) -> Sharing {
    let alone = if needs_http2(head) { Sharing::Unshared } else { Sharing::Serial };
    // Over HTTP/2, nginx and Go close the connection at a head that they find too large. Over
    // HTTP/1.1 they answer it.
    if is_oversized(head) {
        return alone;
    }
    // What a server leaves unread stays in the send window of the whole connection.
    match payload {
        Payload::Whole(body) if body.is_empty() => Sharing::Shared,
        _ if is_read(&head.method) || !blocking_wait(&head.uri).is_zero() => Sharing::Unshared,
        Payload::Whole(body) if body.len() <= MAX_REPLAYABLE_BYTES => Sharing::Shared,
        Payload::Stream { .. } if streams == Sharing::Shared => Sharing::Shared,
        // Over HTTP/2, Go takes only 1 MiB in each round trip.
        Payload::Whole(_) | Payload::Stream { .. } => alone,
    }
}

fn needs_http2(head: &Parts) -> bool {
    head.version == Version::HTTP_2 || is_grpc(&head.headers)
}

/// Servers apply their limit to the encoded head as well as to the decoded one.
fn is_oversized(head: &Parts) -> bool {
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    let mut size = PSEUDO_FIELDS * FIELD_OVERHEAD + encoded_size(target.as_bytes());
    for (name, value) in &head.headers {
        size += FIELD_OVERHEAD + encoded_size(name.as_ref()) + encoded_size(value.as_bytes());
    }
    size > MAX_SHARED_HEAD_BYTES
}

/// At least the length of `text`, and at least that of its Huffman code (RFC 7541, appendix B).
/// h2 uses that code even where it is the longer.
fn encoded_size(text: &[u8]) -> usize {
    let bytes_for = |byte: &u8| match byte {
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => 1,
        b' ' | b'%' | b'&' | b'*' | b','..=b'/' | b':' | b';' | b'=' | b'_' => 1,
        b'\\' => 3,
        b'!'..=b'~' => 2,
        _ => 4,
    };
    text.iter().map(bytes_for).sum()
}

/// Vault and nginx allow about 8 KiB.
const MAX_SHARED_HEAD_BYTES: usize = 8000;
/// What HTTP/2 adds for each field when it measures a head.
const FIELD_OVERHEAD: usize = 32;
/// The method, the scheme, the authority and the path.
const PSEUDO_FIELDS: usize = 4;
