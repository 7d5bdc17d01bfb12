//! Joins a route's ingress to its egress, for one connection after another.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use hyper::Request;
use hyper::body::Incoming;

use super::egress::forward::Forwarder;
use super::egress::headers::Peer;
use super::egress::tunnel::Tunneller;
use super::ingress::guard::Guard;
use super::ingress::limits::{ConnectionPermit, Streams};
use super::ingress::local::serve_local;
use super::ingress::stream::{Stream, as_tcp};
use super::ingress::tls::TlsFront;
use super::monitor::RouteState;
use crate::error::call::Error;
use crate::tls::guarded_body::GuardedBody;
use crate::tls::serve_http::serve_http;

pub(super) enum Service {
    Requests(Forwarder),
    Bytes(Tunneller),
    InboundRequests(TlsFront, Arc<Forwarder>),
    InboundBytes(TlsFront, Tunneller),
}

impl Service {
    /// `listening_on` is `None` for a Unix socket.
    pub(super) fn new(
        state: &Arc<RouteState>,
        listening_on: Option<IpAddr>,
    ) -> Result<Self, Error> {
        let spec = &state.spec;
        let keys = &state.keys;
        let state = state.clone();
        Ok(match (spec.kind.is_inbound, spec.kind.is_tunnel) {
            (false, false) => {
                let guard = listening_on.map(|address| Guard::new(spec, address));
                Self::Requests(Forwarder::new(state, guard)?)
            }
            (false, true) => Self::Bytes(Tunneller::new(state)?),
            (true, false) => Self::InboundRequests(
                TlsFront::new(spec, keys),
                Arc::new(Forwarder::new(state, None)?),
            ),
            (true, true) => Self::InboundBytes(TlsFront::new(spec, keys), Tunneller::new(state)?),
        })
    }

    pub(super) async fn serve(&self, stream: Stream, permit: ConnectionPermit) -> Option<()> {
        // All but the first are boxed, so that an idle local client's task has no room for them.
        match self {
            Self::Requests(forwarder) => {
                permit.until_cut(serve_local(stream, forwarder, &permit)).await
            }
            Self::Bytes(tunneller) => {
                Box::pin(permit.until_cut(tunneller.serve(stream, None))).await
            }
            Self::InboundRequests(front, forwarder) => {
                Box::pin(serve_inbound(front, forwarder, stream, permit)).await
            }
            Self::InboundBytes(front, tunneller) => {
                Box::pin(async {
                    let (stream, permit) = front.accept(stream, permit).await?;
                    let peer = stream.peer().certificate.clone();
                    permit.until_cut(tunneller.serve(stream, Some(&peer))).await
                })
                .await
            }
        }
    }
}

async fn serve_inbound(
    front: &TlsFront,
    forwarder: &Arc<Forwarder>,
    stream: Stream,
    permit: ConnectionPermit,
) -> Option<()> {
    // A client that has no address any more has left.
    let address = as_tcp(&stream)?.peer_addr().ok()?.ip().to_canonical();
    let (stream, permit) = front.accept(stream, permit).await?;
    let peer = Peer { certificate: stream.peer().certificate.clone(), address };
    let shared = (forwarder.clone(), permit.clone(), Streams::of(&permit), peer);
    let handler = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (forwarder, permit, streams, peer) = shared.clone();
        async move {
            let stream = streams.acquire(forwarder.header_timeout).await;
            let response = match stream {
                Some(_) => forwarder.forward(request, &permit, Some(&peer)).await,
                None => forwarder.turn_away(&request, &peer),
            };
            Ok::<_, Infallible>(response.map(|body| GuardedBody::new(Some(body), stream)))
        }
        .boxed()
    });
    let draining = permit.draining().clone();
    let room_wanted = || permit.room_wanted();
    permit
        .until_cut(serve_http(stream, handler, forwarder.header_timeout, draining, room_wanted))
        .await
}
