//! One line for each request or tunnel. A query, a header or a body may hold a secret, so none shows.

use hyper::Request;
use percent_encoding::percent_decode_str;
use tokio::time::Instant;

use crate::error::printable::printable;
use crate::error::redact::{redact, redact_value};
use crate::identity::certificate::Certificate;

pub(crate) struct AccessEntry {
    what: String,
    began: Instant,
}

impl AccessEntry {
    pub(crate) fn request<B>(request: &Request<B>) -> Self {
        // Some endpoints take a token as a part of their path, and escaping must not hide it.
        let path = percent_decode_str(request.uri().path()).decode_utf8_lossy();
        let segments: Vec<_> = redact(&path).split('/').map(redact_value).collect();
        let shown: String = segments.join("/").chars().take(MAX_PATH_CHARS).collect();
        Self { what: printable(format!("{} {shown:?}", request.method())), began: Instant::now() }
    }

    pub(crate) fn tunnel() -> Self {
        Self { what: "tunnel".into(), began: Instant::now() }
    }

    pub(crate) fn log(self, route: &str, peer: Option<&Certificate>, outcome: &str) {
        let (peer, serial) =
            (peer.map(|peer| peer.names().join(",")), peer.map(Certificate::serial));
        let milliseconds = self.began.elapsed().as_millis() as u64;
        tracing::info!(route, peer, serial, milliseconds, "{} {outcome}", self.what);
    }
}

const MAX_PATH_CHARS: usize = 512;
