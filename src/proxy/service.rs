//! Joins a route's ingress to its egress, for one connection after another.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use super::egress::forward::Forwarder;
use super::egress::headers::Peer;
use super::egress::tunnel::Tunneller;
use super::ingress::brief::after_its_body;
use super::ingress::guard::Guard;
use super::ingress::limits::{ConnectionPermit, Streams};
use super::ingress::local::serve_local;
use super::ingress::stream::{Stream, as_tcp, reset_on_close};
use super::ingress::tls::TlsFront;
use super::ingress::users::UserGate;
use super::monitor::RouteState;
use crate::error::call::Error;
use crate::tls::guarded_body::GuardedBody;
use crate::tls::serve_http::serve_http;

pub(super) enum Service {
    Requests(Option<UserGate>, Forwarder),
    Bytes(Option<UserGate>, Tunneller),
    InboundRequests(TlsFront, Arc<Forwarder>),
    InboundBytes(TlsFront, Tunneller),
}

impl Service {
    /// `listening_on` is `None` for a Unix socket.
    pub(super) fn new(
        state: &Arc<RouteState>,
        listening_on: Option<SocketAddr>,
    ) -> Result<Self, Error> {
        let spec = &state.spec;
        let keys = &state.keys;
        let state = state.clone();
        let users = listening_on.map(|address| UserGate::new(spec, address)).transpose()?.flatten();
        Ok(match (spec.kind.is_inbound, spec.kind.is_tunnel) {
            (false, false) => {
                let guard = listening_on.map(|address| Guard::new(spec, address.ip()));
                Self::Requests(users, Forwarder::new(state, guard)?)
            }
            (false, true) => Self::Bytes(users, Tunneller::new(state)?),
            (true, false) => Self::InboundRequests(
                TlsFront::new(spec, keys),
                Arc::new(Forwarder::new(state, None)?),
            ),
            (true, true) => Self::InboundBytes(TlsFront::new(spec, keys), Tunneller::new(state)?),
        })
    }

    pub(super) async fn serve(&self, stream: Stream, permit: ConnectionPermit) -> Option<()> {
        if let (Self::Requests(_, forwarder), Stream::Right(unix)) = (self, &stream)
            && let Some(id) = unix.peer_cred().ok().and_then(|peer| peer.pid())
        {
            forwarder.state.note_caller(id.cast_unsigned());
        }
        // All but the first are boxed, so that an idle local client's task has no room for them.
        match self {
            Self::Requests(users, forwarder) => match rejection(users.as_ref(), &stream) {
                None => permit.until_cut(serve_local(stream, forwarder, &permit)).await,
                Some(why) => Box::pin(permit.until_cut(refuse(stream, forwarder, why))).await,
            },
            Self::Bytes(users, tunneller) => {
                if rejection(users.as_ref(), &stream).is_some() {
                    reset_on_close(as_tcp(&stream)?, true);
                    return None;
                }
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

fn rejection(users: Option<&UserGate>, client: &Stream) -> Option<String> {
    users?.rejection(as_tcp(client)?)
}

async fn refuse(stream: Stream, forwarder: &Forwarder, why: String) {
    let answer = service_fn(|request| {
        let reply = forwarder.refuse(&request, &why);
        after_its_body(request, reply).map(Ok::<_, Infallible>)
    });
    let connection =
        http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), answer);
    let _ = tokio::time::timeout(forwarder.header_timeout, connection).await;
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
    let handler = service_fn(move |request: Request<Incoming>| {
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
