//! Byte tunnels to an upstream or a backend.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::either::Either;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::splice::{Broken, splice};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::certificate::Certificate;
use crate::net::address::Endpoint;
use crate::net::dialer::Dialer;
use crate::net::handshake::TlsSettings;
use crate::net::pool::Checkout;
use crate::net::protocol::{Capacity, Opened, Protocol, TlsInfo};
use crate::net::retry::Call;
use crate::net::servers::Servers;
use crate::net::silence::WatchedTcp;
use crate::net::tcp::connect_tcp;
use crate::proxy::access_log::AccessEntry;
use crate::proxy::ingress::stream::{Stream, all_sent, as_tcp, reset_on_close};
use crate::proxy::monitor::RouteState;
use crate::tls::connector::Connector;
use crate::tls::peer_trust::Carries;
use crate::tls::server_stream::ServerStream;
use crate::tls::stream::ClientStream;
use crate::util::sync::lock;

pub(crate) struct Tunneller {
    servers: Arc<Servers<RawStream>>,
    max_age: Duration,
    state: Arc<RouteState>,
}

impl Tunneller {
    pub(crate) fn new(state: Arc<RouteState>) -> Result<Self, Error> {
        let route = &state.spec.config;
        let addresses = state.spec.upstreams.clone();
        let connector = Connector::new(&state.keys)
            .alpn(route.alpn.clone())
            .handshake_timeout(route.options.handshake_timeout);
        let tls =
            TlsSettings { connector, server_name: route.server_name.0.clone(), preamble: &[] };
        let servers = Servers::new(&state.keys, tls, addresses, None, route.options.clone())?;
        Ok(Self { servers, max_age: route.max_age.unwrap_or(Duration::MAX), state })
    }

    /// `peer` is the verified client of an inbound route.
    pub(crate) async fn serve(&self, client: impl TunnelEnd, peer: Option<&Certificate>) {
        let entry = self.state.spec.config.access_log.then(AccessEntry::tunnel);
        let outcome = self.carry(client).await;
        if let Some(entry) = entry {
            entry.log(self.state.spec.name(), peer, outcome);
        }
    }

    /// Returns how it ended.
    async fn carry(&self, mut client: impl TunnelEnd) -> &'static str {
        // Set first, so that no end but a clean one looks clean, not even our own death.
        client.reset_on_close(true);
        let take = |checkout: Checkout<RawStream>, _| std::future::ready(Ok(checkout));
        let checkout = match self.servers.run(Call::READ, ("tunnel", ""), take).await {
            Ok(checkout) => checkout,
            Err(error) => {
                self.state.upstream_failed(&error);
                return "found no upstream";
            }
        };
        let Some(mut upstream) = lock(&checkout.sender().0).take() else {
            return "found no upstream";
        };
        upstream.reset_on_close(true);
        match timeout(self.max_age, splice(&mut client, &mut upstream)).await {
            Ok(Ok(())) => {
                client.reset_on_close(false);
                upstream.reset_on_close(false);
                self.state.upstream_answered();
                "closed"
            }
            Ok(Err(Broken::Upstream { error, answered, client_left })) => {
                self.upstream_broke(&checkout, &error, answered, client_left);
                OptionFuture::from(client.tcp().map(all_sent)).await;
                "broken by the upstream"
            }
            Ok(Err(Broken::Client)) => {
                OptionFuture::from(upstream.tcp().map(all_sent)).await;
                "broken by the client"
            }
            Err(_too_old) => {
                self.state.upstream_answered();
                "cut at its maximum age"
            }
        }
    }

    /// The client's bytes cannot be sent again, but later tunnels can go to the next server.
    fn upstream_broke(
        &self,
        checkout: &Checkout<RawStream>,
        error: &io::Error,
        answered: bool,
        client_left: bool,
    ) {
        // Some servers always close without TLS's farewell.
        if answered && error.kind() == io::ErrorKind::UnexpectedEof {
            return self.state.upstream_answered();
        }
        // A server may hang up on a client that has gone, such as a port check.
        if client_left
            && matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)
        {
            return;
        }
        let lost = Error::new(ErrorKind::ConnectionLost, format!("the tunnel broke: {error}"));
        self.servers.move_on_from(checkout.address());
        if let Some(node) = checkout.node() {
            node.note_failure();
        }
        self.state
            .upstream_failed(&self.servers.attribute(checkout.broke(lost), checkout.address()));
    }
}

pub(crate) trait TunnelEnd: AsyncRead + AsyncWrite + Unpin {
    /// `None` on a Unix socket.
    fn tcp(&self) -> Option<&TcpStream>;

    fn reset_on_close(&self, reset: bool) {
        if let Some(tcp) = self.tcp() {
            reset_on_close(tcp, reset);
        }
    }
}

impl TunnelEnd for Stream {
    fn tcp(&self) -> Option<&TcpStream> {
        as_tcp(self)
    }
}

impl TunnelEnd for ServerStream<Stream> {
    fn tcp(&self) -> Option<&TcpStream> {
        as_tcp(self.get_ref())
    }
}

type Upstream = Either<ClientStream<WatchedTcp>, Stream>;

impl TunnelEnd for Upstream {
    fn tcp(&self) -> Option<&TcpStream> {
        match self {
            Self::Left(tls) => Some(&tls.get_ref().socket),
            Self::Right(plain) => as_tcp(plain),
        }
    }
}

/// Connections that are used once. The pool lends them only its failover and backoff.
struct RawStream;

impl Protocol for RawStream {
    /// The second part tells the pool of the end when it is dropped.
    type Sender = (Mutex<Option<Upstream>>, DropGuard);

    async fn open(dialer: &Arc<Dialer>) -> Result<Opened<Self>, Error> {
        let (stream, info): (Upstream, _) = match &dialer.address.endpoint {
            Endpoint::Unix(path) => {
                (Either::Right(Either::Right(dialer.connect_unix(path).await?)), None)
            }
            _ if !dialer.address.tls => (
                Either::Right(Either::Left(connect_tcp(&dialer.address, &dialer.options).await?)),
                None,
            ),
            _ => {
                let tls = dialer.connect_tls().await?;
                tls.trust.set_carries(Carries::Bytes);
                let info = TlsInfo::of(&tls, &dialer.options);
                (Either::Left(tls), Some(info))
            }
        };
        let peer = stream.tcp().and_then(|tcp| tcp.peer_addr().ok()).map(|peer| peer.ip());
        let ended = CancellationToken::new();
        Ok(Opened {
            sender: (Mutex::new(Some(stream)), ended.clone().drop_guard()),
            driver: ended.cancelled_owned().boxed(),
            capacity: Capacity::SingleUse,
            tls: info,
            peer,
        })
    }
}
