//! The front of an inbound route: who may connect, and for how long.

use super::limits::ConnectionPermit;
use super::stream::{Stream, as_tcp};
use crate::error::finding::Finding;
use crate::error::kind::ErrorKind;
use crate::identity::keyloader::Keyloader;
use crate::proxy::spec::RouteSpec;
use crate::tls::acceptor::Acceptor;
use crate::tls::server_stream::ServerStream;
use crate::util::throttle::Throttle;

pub(crate) struct TlsFront {
    acceptor: Acceptor,
    route: String,
    warnings: Throttle,
}

impl TlsFront {
    pub(crate) fn new(spec: &RouteSpec, keys: &Keyloader) -> Self {
        let route = &spec.config;
        let acceptor = Acceptor::new(keys, spec.peers.clone())
            .handshake_timeout(route.options.handshake_timeout);
        let acceptor = match (spec.kind.is_tunnel, route.http1_only) {
            (true, _) => acceptor.alpn(route.alpn.clone()),
            (false, true) => acceptor.alpn(["http/1.1"]),
            (false, false) => acceptor.alpn(["h2", "http/1.1"]),
        };
        Self { acceptor, route: route.name.clone(), warnings: Throttle::seconds(1) }
    }

    /// Shakes hands. The permit that comes back is cut when the client is no longer trusted.
    pub(crate) async fn accept(
        &self,
        stream: Stream,
        permit: ConnectionPermit,
    ) -> Option<(ServerStream<Stream>, ConnectionPermit)> {
        let from =
            as_tcp(&stream).and_then(|tcp| tcp.peer_addr().ok()).map(|address| address.to_string());
        let accepted = tokio::select! {
            accepted = permit.until_cut(self.acceptor.accept(stream)) => accepted?,
            () = permit.evicted() => return None,
        };
        let route = self.route.clone();
        let from = from.unwrap_or_default();
        match accepted {
            Ok(stream) => {
                let refused = stream.trust.clone().refused();
                let permit = permit.cut_after(async move {
                    let why = refused.await;
                    tracing::warn!(
                        route,
                        "cutting off {from}: {}",
                        why.finding().map_or("", Finding::cause)
                    );
                });
                Some((stream, permit))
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
