//! Passes one request on to an upstream or a backend.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Body;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;

use super::download::Download;
use super::headers::{
    Peer, ask_upgrade, forbid_caching_by_client, prepare_request, remove_hop_by_hop,
    upgrade_protocol,
};
use super::splice::splice;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::http::client::{Client, DEFAULT_TIMEOUT};
use crate::http::exchange::SameOrigin;
use crate::http::long_poll::{blocking_wait, with_wait};
use crate::http::response_body::ResponseBody;
use crate::net::options::Options;
use crate::net::retry::longest_hold;
use crate::net::sharing::Sharing;
use crate::proxy::access_log::AccessEntry;
use crate::proxy::ingress::guard::Guard;
use crate::proxy::ingress::limits::ConnectionPermit;
use crate::proxy::monitor::RouteState;
use crate::proxy::spec::unix_path;

pub(crate) type ReplyBody = Either<Download, Full<Bytes>>;

pub(crate) struct Forwarder {
    client: Client,
    /// HTTP/2 has no upgrades.
    upgrade_client: Client,
    /// `None` on a Unix socket, which no browser reaches, and on an inbound route.
    guard: Option<Guard>,
    pub(crate) state: Arc<RouteState>,
    pub(crate) header_timeout: Duration,
}

impl Forwarder {
    pub(crate) fn new(state: Arc<RouteState>, guard: Option<Guard>) -> Result<Self, Error> {
        let route = &state.spec.config;
        let url =
            |text: &String| unix_path(text).map_or(text.clone(), |path| format!("unix://{path}"));
        let options = Options { frugal: true, ..route.options.clone() };
        let mut builder = Client::builder(&state.keys, url(&route.upstreams[0])).options(options);
        // The clients are strangers to each other, and any of them may stall its upload.
        builder.streamed_bodies = Sharing::Unshared;
        builder.follows_redirects = !state.spec.kind.is_inbound;
        for upstream in &route.upstreams[1..] {
            builder = builder.address(url(upstream));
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
            header_timeout: route.header_timeout,
            state,
        })
    }

    /// `peer` is the verified client of an inbound route.
    pub(crate) async fn forward(
        &self,
        request: Request<impl Body<Data = Bytes, Error = hyper::Error> + Send + 'static>,
        permit: &ConnectionPermit,
        peer: Option<&Peer>,
    ) -> Response<ReplyBody> {
        let entry = self.state.spec.config.access_log.then(|| AccessEntry::request(&request));
        let response = match self.rejection(&request) {
            Some((status, why)) => own_reply(status, why),
            None => self
                .pass_on(request, permit, peer)
                .await
                .unwrap_or_else(|error| self.explain(error)),
        };
        self.account_for(response, entry, peer)
    }

    /// For a request that has found no room in the budget.
    pub(crate) fn turn_away<B>(&self, request: &Request<B>, peer: &Peer) -> Response<ReplyBody> {
        let entry = self.state.spec.config.access_log.then(|| AccessEntry::request(request));
        let why = "this route has all the requests that the proxy's limit on open files allows. \
            Fix: raise that limit (LimitNOFILE)";
        self.account_for(own_reply(StatusCode::SERVICE_UNAVAILABLE, why), entry, Some(peer))
    }

    /// For the request of a user who may not connect.
    pub(crate) fn refuse<B>(&self, request: &Request<B>, why: &str) -> Response<ReplyBody> {
        let entry = self.state.spec.config.access_log.then(|| AccessEntry::request(request));
        self.account_for(own_reply(StatusCode::FORBIDDEN, why), entry, None)
    }

    fn account_for(
        &self,
        response: Response<ReplyBody>,
        entry: Option<AccessEntry>,
        peer: Option<&Peer>,
    ) -> Response<ReplyBody> {
        self.state.count(response.status());
        if let Some(entry) = entry {
            entry.log(
                self.state.spec.name(),
                peer.map(|peer| &peer.certificate),
                response.status().as_str(),
            );
        }
        response
    }

    fn rejection<B>(&self, request: &Request<B>) -> Option<(StatusCode, &'static str)> {
        if let Some(rejection) = self.guard.as_ref().and_then(|guard| guard.rejection(request)) {
            Some((StatusCode::FORBIDDEN, rejection))
        } else if request.method() == Method::CONNECT {
            Some((
                StatusCode::METHOD_NOT_ALLOWED,
                "this proxy has fixed upstreams, and does not take CONNECT",
            ))
        } else if self.state.spec.allowed.as_ref().is_some_and(|list| !list.allows(request)) {
            Some((
                StatusCode::FORBIDDEN,
                "this route does not pass that request. Fix: list it in `allow_request`. A rule passes a \
                 query only if it lists the parameters, as in ?raw&index=*, or ends in ?*",
            ))
        } else {
            None
        }
    }

    fn explain(&self, error: Error) -> Response<ReplyBody> {
        let status = match error.kind() {
            ErrorKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            // An upload that its client abandons says nothing about the upstream.
            ErrorKind::InvalidInput => return own_reply(StatusCode::BAD_REQUEST, error),
            _ => StatusCode::BAD_GATEWAY,
        };
        self.state.upstream_failed(&error);
        own_reply(status, error)
    }

    async fn pass_on(
        &self,
        mut request: Request<impl Body<Data = Bytes, Error = hyper::Error> + Send + 'static>,
        permit: &ConnectionPermit,
        peer: Option<&Peer>,
    ) -> Result<Response<ReplyBody>, Error> {
        let upgrade = upgrade_protocol(request.headers())
            .map(|protocol| (protocol, hyper::upgrade::on(&mut request)));
        // The guard has accepted it, and servers compare it with the Host that we set.
        let origin =
            self.guard.as_ref().and_then(|_| request.headers().get(header::ORIGIN).cloned());
        prepare_request(&mut request, peer);
        if origin.is_some() {
            request.extensions_mut().insert(SameOrigin);
        }
        let wait = blocking_wait(request.uri());
        let limit = self
            .state
            .spec
            .config
            .options
            .timeout
            .map_or(DEFAULT_TIMEOUT, |limit| limit.saturating_add(longest_hold(wait)));
        let mut response = if let Some((protocol, _)) = &upgrade {
            ask_upgrade(request.headers_mut(), protocol.clone());
            self.upgrade_client.send_within(request, limit).await?
        } else if !wait.is_zero()
            && request.method() == Method::GET
            && request.body().is_end_stream()
        {
            Box::pin(self.poll_until_drain(request.map(|_| String::new()), limit, permit)).await?
        } else {
            self.client.send_within(request, limit).await?
        };
        self.state.upstream_answered();
        let agreed = upgrade_protocol(response.headers())
            .filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        remove_hop_by_hop(response.headers_mut());
        if peer.is_some() {
            forbid_caching_by_client(response.headers_mut());
        }
        let allowed = response.headers_mut().get_mut(header::ACCESS_CONTROL_ALLOW_ORIGIN);
        if let Some((allowed, origin)) = allowed.filter(|allowed| *allowed != "*").zip(origin) {
            *allowed = origin;
        }
        *response.version_mut() = Version::HTTP_11;
        if let Some(((_, local), protocol)) = upgrade.zip(agreed) {
            ask_upgrade(response.headers_mut(), protocol);
            let upstream = hyper::upgrade::on(&mut response);
            let permit = permit.clone();
            tokio::spawn(async move {
                let (local, upstream) = tokio::try_join!(local, upstream).ok()?;
                permit.until_cut(splice(TokioIo::new(local), TokioIo::new(upstream))).await
            });
        }
        Ok(response.map(|body| Either::Left(Download::new(body, peer.map(|_| permit.clone())))))
    }

    /// When the route drains, a blocking query gets the present value, as at the end of its wait.
    async fn poll_until_drain(
        &self,
        mut request: Request<String>,
        limit: Duration,
        permit: &ConnectionPermit,
    ) -> Result<Response<ResponseBody>, Error> {
        let waiting = self.client.send_within(request.clone(), limit);
        if let Some(outcome) = permit.draining().run_until_cancelled(waiting).await {
            return outcome;
        }
        if let Some(at_once) = with_wait(request.uri(), Duration::from_millis(1)) {
            *request.uri_mut() = at_once;
        }
        self.client.send_within(request, limit).await
    }
}

pub(crate) fn own_reply(status: StatusCode, text: impl std::fmt::Display) -> Response<ReplyBody> {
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
