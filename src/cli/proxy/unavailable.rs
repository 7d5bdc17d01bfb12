//! Answers for a route that waits, on a socket that is open whether or not the route serves.

use std::convert::Infallible;

use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use tokio::sync::watch;

use crate::error::call::Error;
use crate::proxy::egress::forward::own_reply;
use crate::proxy::ingress::brief::{BriefConnections, after_its_body};
use crate::proxy::ingress::guard::Guard;
use crate::proxy::ingress::listener::Listener;
use crate::proxy::ingress::stream::{as_tcp, reset_on_close};
use crate::proxy::spec::RouteSpec;
use crate::util::accept::next_connection;
use crate::util::throttle::Throttle;

/// From the first failure on, until it is dropped. Before that, clients stay in the socket's queue,
/// which is what lets a restart fail no request.
pub(crate) async fn turn_clients_away(
    spec: &RouteSpec,
    listener: &Listener,
    mut failure: watch::Receiver<Option<Error>>,
) -> Infallible {
    let _ = failure.wait_for(Option::is_some).await;
    let warnings = Throttle::seconds(5);
    let mut connections = BriefConnections::default();
    loop {
        let stream = next_connection(|| listener.accept(), &warnings, || ()).await;
        // Without an identity there is no handshake, and a tunnel has no words.
        if spec.kind.is_inbound || spec.kind.is_tunnel {
            as_tcp(&stream).inspect(|tcp| reset_on_close(tcp, true));
            continue;
        }
        let why = failure.borrow().as_ref().map(Error::to_string).unwrap_or_default();
        let guard = listener.tcp_address().map(|address| Guard::new(spec, address.ip()));
        let answer = move |request: Request<Incoming>| {
            let reply = match guard.as_ref().and_then(|guard| guard.rejection(&request)) {
                Some(rejection) => own_reply(StatusCode::FORBIDDEN, rejection),
                None => own_reply(StatusCode::SERVICE_UNAVAILABLE, format_args!("waiting: {why}")),
            };
            after_its_body(request, reply)
        };
        connections.serve(stream, answer).await;
    }
}
