//! Joins a route's ingress to its egress, for one connection after another.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::FutureExt;

use super::egress::forward::Forwarder;
use super::egress::tunnel::Tunneller;
use super::ingress::guard::Guard;
use super::ingress::local::serve_local;
use super::ingress::slots::Slot;
use super::ingress::stream::Stream;
use super::ingress::tls::TlsFront;
use super::monitor::RouteState;
use super::shape::Shape;
use crate::error::call::Error;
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
        shape: Shape,
        listening_on: Option<IpAddr>,
    ) -> Result<Self, Error> {
        let (route, state) = (&state.route, state.clone());
        Ok(match (shape.is_inbound, shape.is_tunnel) {
            (false, false) => {
                let (hosts, origins) = (route.hosts.clone(), route.origins.clone());
                let guard = listening_on.map(|listening_on| Guard { listening_on, hosts, origins });
                Self::Requests(Forwarder::new(state, shape, guard)?)
            }
            (false, true) => Self::Bytes(Tunneller::new(state, shape)?),
            (true, false) => Self::InboundRequests(
                TlsFront::new(route, shape)?,
                Arc::new(Forwarder::new(state, shape, None)?),
            ),
            (true, true) => {
                Self::InboundBytes(TlsFront::new(route, shape)?, Tunneller::new(state, shape)?)
            }
        })
    }

    pub(super) async fn serve(&self, stream: Stream, slot: Slot) -> Option<()> {
        // All but the first are boxed, so that an idle local client's task has no room for them.
        match self {
            Self::Requests(forwarder) => {
                slot.until_cut(serve_local(stream, forwarder, &slot)).await
            }
            Self::Bytes(tunneller) => Box::pin(slot.until_cut(tunneller.serve(stream, None))).await,
            Self::InboundRequests(front, forwarder) => {
                Box::pin(serve_inbound(front, forwarder, stream, slot)).await
            }
            Self::InboundBytes(front, tunneller) => {
                Box::pin(async {
                    let (stream, slot) = front.accept(stream, slot).await?;
                    let peer = stream.peer().certificate.clone();
                    slot.until_cut(tunneller.serve(stream, Some(&peer))).await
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
    slot: Slot,
) -> Option<()> {
    let (stream, slot) = front.accept(stream, slot).await?;
    let shared = (forwarder.clone(), slot.clone(), stream.peer().certificate.clone());
    let handler = hyper::service::service_fn(move |request| {
        let (forwarder, slot, peer) = shared.clone();
        async move { Ok::<_, Infallible>(forwarder.forward(request, &slot, Some(&peer)).await) }
            .boxed()
    });
    slot.until_cut(serve_http(stream, handler, forwarder.header_timeout, slot.draining().clone()))
        .await
}
