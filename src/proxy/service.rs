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
use super::ingress::local::serve_local;
use super::ingress::slots::{Slot, Streams};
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
        let (spec, keys, state) = (&state.spec, &state.keys, state.clone());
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
    // A client that has no address any more has left.
    let address = as_tcp(&stream)?.peer_addr().ok()?.ip().to_canonical();
    let (stream, slot) = front.accept(stream, slot).await?;
    let peer = Peer { certificate: stream.peer().certificate.clone(), address };
    let shared = (forwarder.clone(), slot.clone(), Streams::of(&slot), peer);
    let handler = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (forwarder, slot, streams, peer) = shared.clone();
        async move {
            let permit = streams.acquire(forwarder.header_timeout).await;
            let response = match permit {
                Some(_) => forwarder.forward(request, &slot, Some(&peer)).await,
                None => forwarder.turn_away(&request, &peer),
            };
            Ok::<_, Infallible>(response.map(|body| GuardedBody::new(Some(body), permit)))
        }
        .boxed()
    });
    let draining = slot.draining().clone();
    let room_wanted = || slot.room_wanted();
    slot.until_cut(serve_http(stream, handler, forwarder.header_timeout, draining, room_wanted))
        .await
}
