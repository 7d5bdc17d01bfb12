//! A stand-in's protocol, what it sees of a request, and what it answers.

use std::fmt;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use hyper::HeaderMap;

/// A stand-in's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speaks {
    /// HTTP/1.1.
    Http1,
    /// HTTP/2, or HTTP/1.1 to a client that does not offer it.
    Http2,
    /// Nomad's RPC, plain or multiplexed.
    NomadRpc,
}

/// One request, as a stand-in saw it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Seen {
    /// The serial of the connection's client certificate.
    pub serial: String,
    /// Which connection it came on, counted from 1.
    pub connection: usize,
    /// Whether that connection resumed a TLS session.
    pub resumed: bool,
    /// The HTTP method. Empty for RPC.
    pub method: String,
    /// The path and query, or the RPC method.
    pub target: String,
    /// The HTTP headers.
    pub headers: HeaderMap,
    /// The body. That of an RPC is given as JSON.
    pub body: Bytes,
}

/// What a stand-in does with a request.
#[must_use]
pub struct Answer {
    pub(super) status: u16,
    pub(super) headers: Vec<(String, String)>,
    pub(super) content: Content,
}

pub(super) enum Content {
    Json(serde_json::Value),
    Text(String),
    Raw(BoxStream<'static, Bytes>),
    HangUp,
}

impl Answer {
    /// Success: JSON over HTTP, and the same value as msgpack over RPC.
    pub fn json(value: impl Into<serde_json::Value>) -> Self {
        Self::of(200, Content::Json(value.into()))
    }

    /// This status and text over HTTP. Over RPC the text is the error.
    pub fn error(status: u16, text: &str) -> Self {
        Self::of(status, Content::Text(text.into()))
    }

    /// Success, with a body that is sent as it comes. Over RPC the bytes follow the header.
    pub fn stream(chunks: impl Stream<Item = Bytes> + Send + 'static) -> Self {
        Self::of(200, Content::Raw(chunks.boxed()))
    }

    /// Closes the whole connection, with no reply.
    pub fn hang_up() -> Self {
        Self::of(500, Content::HangUp)
    }

    /// Adds an HTTP header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    fn of(status: u16, content: Content) -> Self {
        Self { status, headers: Vec::new(), content }
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer").field("status", &self.status).finish_non_exhaustive()
    }
}
