//! The front of an inbound route: who may connect, and for how long.

use super::slots::Slot;
use super::stream::{Stream, as_tcp};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::proxy::route::Route;
use crate::proxy::shape::Shape;
use crate::tls::acceptor::Acceptor;
use crate::tls::names::Peers;
use crate::tls::server_stream::ServerStream;
use crate::util::throttle::Throttle;

pub(crate) struct TlsFront {
    acceptor: Acceptor,
    route: String,
    warnings: Throttle,
}

impl TlsFront {
    pub(crate) fn new(route: &Route, shape: Shape) -> Result<Self, Error> {
        let peers = match &route.peers[..] {
            [only] if is_anybody(only) => Peers::any(),
            names
                if names
                    .iter()
                    .any(|name| is_anybody(name) || name.contains('*') || name.is_empty()) =>
            {
                return Err(Error::invalid(
                    "a peer is one whole DNS name or URI, or else `any` alone",
                ));
            }
            names => Peers::named(names),
        };
        let acceptor =
            Acceptor::new(&route.keys, peers).handshake_timeout(route.options.handshake_timeout);
        let acceptor = match (shape.is_tunnel, route.http1_only) {
            (true, _) => acceptor.alpn(route.alpn.clone()),
            (false, true) => acceptor.alpn(["http/1.1"]),
            (false, false) => acceptor.alpn(["h2", "http/1.1"]),
        };
        Ok(Self { acceptor, route: route.name.clone(), warnings: Throttle::seconds(1) })
    }

    /// Shakes hands. The slot that comes back is cut if the client is later revoked or distrusted.
    pub(crate) async fn accept(
        &self,
        stream: Stream,
        slot: Slot,
    ) -> Option<(ServerStream<Stream>, Slot)> {
        let from =
            as_tcp(&stream).and_then(|tcp| tcp.peer_addr().ok()).map(|address| address.to_string());
        let accepted = tokio::select! {
            accepted = slot.until_cut(self.acceptor.accept(stream)) => accepted?,
            () = slot.evicted() => return None,
        };
        let (route, from) = (self.route.clone(), from.unwrap_or_default());
        match accepted {
            Ok(stream) => {
                let (distrusted, serial) =
                    (stream.distrusted(), stream.peer().certificate.serial().to_owned());
                let slot = slot.cut_after(async move {
                    distrusted.await;
                    tracing::warn!(route, "cutting off {from}, whose certificate (serial {serial}) is no longer trusted");
                });
                Some((stream, slot))
            }
            Err(error) => {
                // Port checks connect and leave, which is not worth a warning.
                if error.kind() != ErrorKind::ConnectionLost && self.warnings.allows() {
                    tracing::warn!(route, "{from}: {error}");
                }
                None
            }
        }
    }
}

fn is_anybody(name: &str) -> bool {
    name == "*" || name == "any"
}
