//! Passes one request on to an `https://` upstream.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;

use super::splice::splice;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::http::client::Client;
use crate::http::response_body::ResponseBody;
use crate::proxy::ingress::guard::Guard;
use crate::proxy::ingress::slots::Slot;
use crate::proxy::monitor::RouteState;
use crate::proxy::route::Route;

pub(crate) type ReplyBody = Either<ResponseBody, Full<Bytes>>;

pub(crate) struct Forwarder {
    client: Client,
    /// HTTP/2 has no upgrades.
    upgrade_client: Client,
    /// `None` on a Unix socket, which no browser reaches.
    guard: Option<Guard>,
    state: Arc<RouteState>,
    pub(crate) header_timeout: Duration,
}

impl Forwarder {
    pub(crate) fn new(
        route: &Route,
        guard: Option<Guard>,
        state: Arc<RouteState>,
    ) -> Result<Self, Error> {
        let mut builder =
            Client::builder(&route.keys, &route.upstreams[0]).options(route.options.clone());
        for upstream in &route.upstreams[1..] {
            builder = builder.address(upstream);
        }
        for origin in route.redirects.iter() {
            builder = builder.allow_redirect(origin);
        }
        if let Some(name) = &route.server_name.0 {
            builder = builder.server_name(name);
        }
        if route.http1_only {
            builder = builder.http1_only();
        }
        let upgrade_client = builder.clone().http1_only().build()?;
        Ok(Self {
            client: builder.build()?,
            upgrade_client,
            guard,
            state,
            header_timeout: route.header_timeout,
        })
    }

    pub(crate) async fn forward(
        &self,
        request: Request<Incoming>,
        slot: &Slot,
    ) -> Response<ReplyBody> {
        let response = if let Some(objection) =
            self.guard.as_ref().and_then(|guard| guard.objection(&request))
        {
            own_reply(StatusCode::FORBIDDEN, objection)
        } else if request.method() == Method::CONNECT {
            own_reply(
                StatusCode::METHOD_NOT_ALLOWED,
                "this proxy has fixed upstreams, and does not take CONNECT",
            )
        } else {
            self.pass_on(request, slot).await.unwrap_or_else(|error| {
                let status = match error.kind() {
                    ErrorKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
                    ErrorKind::InvalidInput => StatusCode::BAD_REQUEST,
                    _ => StatusCode::BAD_GATEWAY,
                };
                // An upload that its client abandons says nothing about the upstream.
                if status != StatusCode::BAD_REQUEST {
                    self.state.upstream_failed(&error);
                }
                own_reply(status, error)
            })
        };
        self.state.count(response.status());
        response
    }

    async fn pass_on(
        &self,
        mut request: Request<Incoming>,
        slot: &Slot,
    ) -> Result<Response<ReplyBody>, Error> {
        let upgrade = upgrade_protocol(request.headers())
            .map(|protocol| (protocol, hyper::upgrade::on(&mut request)));
        // The upstream is never taken from the request, be it from Host or from an absolute target.
        if request.uri().authority().is_some() {
            *request.uri_mut() =
                request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
        }
        let headers = request.headers_mut();
        let takes_trailers =
            tokens(headers, header::TE).any(|token| token.eq_ignore_ascii_case("trailers"));
        let chunked = headers.contains_key(header::TRANSFER_ENCODING);
        remove_hop_by_hop(headers);
        // Without this, hyper takes a GET of unknown length to have no body, and drops it.
        if chunked {
            headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if takes_trailers {
            headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        let client = match &upgrade {
            Some((protocol, _)) => {
                ask_upgrade(headers, protocol.clone());
                &self.upgrade_client
            }
            None => &self.client,
        };

        let mut response = client.send(request).await?;
        self.state.upstream_answered();
        let agreed = upgrade_protocol(response.headers())
            .filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        remove_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        if let Some(((_, local), protocol)) = upgrade.zip(agreed) {
            ask_upgrade(response.headers_mut(), protocol);
            let (upstream, slot) = (hyper::upgrade::on(&mut response), slot.clone());
            tokio::spawn(async move {
                let (local, upstream) = tokio::try_join!(local, upstream).ok()?;
                slot.until_cut(splice(TokioIo::new(local), TokioIo::new(upstream))).await
            });
        }
        Ok(response.map(Either::Left))
    }
}

fn own_reply(status: StatusCode, text: impl std::fmt::Display) -> Response<ReplyBody> {
    let mut response = Response::new(Either::Right(format!("freshtls: {text}\n").into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(str::trim)
}

/// Cleartext HTTP/2 is not passed on: its requests would bypass the guard and keep a certificate.
fn upgrade_protocol(headers: &HeaderMap) -> Option<HeaderValue> {
    let protocol = headers.get(header::UPGRADE)?;
    let asked =
        tokens(headers, header::CONNECTION).any(|token| token.eq_ignore_ascii_case("upgrade"));
    (asked && !tokens(headers, header::UPGRADE).any(|token| token.eq_ignore_ascii_case("h2c")))
        .then(|| protocol.clone())
}

fn ask_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// Also removes `Host`, which the client sets for its upstream, and `Expect`, which is answered here.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    // A body that is sent in chunks must not also claim a length.
    if headers.contains_key(header::TRANSFER_ENCODING) || headers.contains_key(header::TRAILER) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let listed: Vec<HeaderName> = tokens(headers, header::CONNECTION)
        .filter(|token| {
            !["close", "keep-alive"].iter().any(|usual| token.eq_ignore_ascii_case(usual))
        })
        .filter_map(|token| token.parse().ok())
        .collect();
    for name in listed {
        headers.remove(name);
    }
    while let Some(name) = headers.keys().find(|name| is_hop_by_hop(name)).cloned() {
        headers.remove(name);
    }
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "host"
            | "keep-alive"
            | "transfer-encoding"
            | "te"
            | "upgrade"
            | "expect"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
    )
}
