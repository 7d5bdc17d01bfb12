//! A request and its reply, the same in both versions of HTTP.

use std::error::Error;

use crate::oracle::Tag;

pub(super) type Failure = Box<dyn Error + Send + Sync>;

/// How a client reaches the proxy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Way {
    Outbound,
    InboundHttp1,
    InboundHttp2,
}

pub(super) const WAYS: [Way; 3] = [Way::Outbound, Way::InboundHttp1, Way::InboundHttp2];

#[derive(Clone)]
pub(super) struct Request {
    pub(super) path: String,
    pub(super) cookie: Vec<u8>,
    /// A request with a length is a POST.
    pub(super) length: usize,
    /// How much of that length is ever sent.
    pub(super) sent: usize,
    /// The server does not answer before this time, by `clock_ms`.
    pub(super) answer_at: u64,
}

pub(super) struct Reply {
    pub(super) status: u16,
    pub(super) body: String,
}

impl Request {
    pub(super) fn get(path: String) -> Self {
        Self { path, cookie: b"a=b".to_vec(), length: 0, sent: 0, answer_at: 0 }
    }

    /// A call that the server judges, and answers with its tag.
    pub(super) fn tagged(tag: Tag) -> Self {
        let length = if tag.write { 200 } else { 0 };
        Self { length, sent: length, answer_at: tag.answer_at, ..Self::get(format!("/call/{tag}")) }
    }

    pub(super) fn method(&self) -> &'static str {
        if self.length > 0 { "POST" } else { "GET" }
    }
}
