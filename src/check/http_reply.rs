//! Sends one GET, and reads what its reply says of our certificate.
//!
//! nginx, and any server that is set up like it, completes each handshake and refuses in HTTP.

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{DATE, HOST};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::net::address::Address;
use crate::net::silence::WatchedTcp;
use crate::tls::stream::ClientStream;
use crate::util::time::Timestamp;

pub(super) enum HttpReply {
    /// With the server's clock, if it tells it.
    Accepts(Option<Timestamp>),
    /// With the status, and the words that show it.
    Refuses(String),
    /// A status that servers give for a certificate, and for much else.
    Unclear(StatusCode, Option<Timestamp>),
}

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(super) async fn get(
    tls: ClientStream<WatchedTcp>,
    address: &Address,
) -> Result<HttpReply, BoxError> {
    let path = if address.prefix.is_empty() { "/" } else { &address.prefix };
    let response = if tls.alpn_protocol() == Some(b"h2") {
        let (mut sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(tls)).await?;
        tokio::spawn(connection);
        let request = Request::get(format!("https://{address}{path}"));
        sender.send_request(request.body(String::new())?).await?
    } else {
        let (mut sender, connection) = http1::handshake(TokioIo::new(tls)).await?;
        tokio::spawn(connection);
        let request = Request::get(path).header(HOST, address.to_string());
        sender.send_request(request.body(String::new())?).await?
    };
    Ok(judge(response).await)
}

async fn judge(response: Response<Incoming>) -> HttpReply {
    let status = response.status();
    let date = response.headers().get(DATE).and_then(|date| date.to_str().ok());
    let date = date.and_then(|date| httpdate::parse_http_date(date).ok()).map(Timestamp::from);
    if CERTIFICATE_STATUSES.contains(&status.as_u16()) {
        return HttpReply::Refuses(format!("HTTP {}", status.as_u16()));
    }
    if !AMBIGUOUS_STATUSES.contains(&status.as_u16()) {
        return HttpReply::Accepts(date);
    }
    let Ok(body) = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await else {
        return HttpReply::Unclear(status, date);
    };
    let body = body.to_bytes();
    let page = String::from_utf8_lossy(&body);
    match REFUSALS.iter().find(|words| page.contains(*words)) {
        Some(words) => HttpReply::Refuses(format!("HTTP {}: {words}", status.as_u16())),
        None => HttpReply::Unclear(status, date),
    }
}

/// nginx's own, for a bad certificate and for none.
const CERTIFICATE_STATUSES: [u16; 2] = [495, 496];
const AMBIGUOUS_STATUSES: [u16; 4] = [400, 401, 403, 421];
const REFUSALS: [&str; 2] = ["The SSL certificate error", "No required SSL certificate was sent"];
const MAX_PAGE_BYTES: usize = 64 << 10;
