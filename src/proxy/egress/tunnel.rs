//! Byte tunnels to a `tls://` upstream.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::splice::{Broken, splice};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::net::address::Address;
use crate::net::dialer::{Dialer, TlsSettings};
use crate::net::pool::Checkout;
use crate::net::protocol::{Capacity, Opened, Protocol, TlsInfo};
use crate::net::retry::Call;
use crate::net::servers::Servers;
use crate::proxy::ingress::stream::{Stream, all_sent, as_tcp, reset_on_close};
use crate::proxy::monitor::RouteState;
use crate::proxy::route::Route;
use crate::tls::connector::Connector;
use crate::tls::stream::ClientStream;
use crate::util::sync::lock;

pub(crate) struct Tunneller {
    servers: Arc<Servers<Bytes>>,
    max_age: Duration,
    state: Arc<RouteState>,
}

impl Tunneller {
    pub(crate) fn new(route: &Route, state: Arc<RouteState>) -> Result<Self, Error> {
        // Port 0 is refused, so a tunnel must name its port.
        let parse = |url: &String| {
            Address::host_port(url.trim_start_matches("tls://").trim_end_matches('/'), 0)
        };
        let addresses = route.upstreams.iter().map(parse).collect::<Result<_, _>>()?;
        let connector = Connector::new(&route.keys)
            .alpn(route.alpn.clone())
            .handshake_timeout(route.options.handshake_timeout);
        let tls =
            TlsSettings { connector, server_name: route.server_name.0.clone(), preamble: &[] };
        let servers = Servers::new(&route.keys, tls, addresses, None, route.options.clone())?;
        Ok(Self { servers, max_age: route.max_age.unwrap_or(Duration::MAX), state })
    }

    pub(crate) async fn serve(&self, mut local: Stream) {
        // Set first, so that no end but a clean one looks clean, not even our own death.
        as_tcp(&local).inspect(|tcp| reset_on_close(tcp, true));
        let take = |checkout: Checkout<Bytes>, _| std::future::ready(Ok(checkout));
        let checkout = match self.servers.run(Call::READ, take).await {
            Ok(checkout) => checkout,
            Err(error) => return self.state.upstream_failed(&error),
        };
        let Some(mut upstream) = lock(&checkout.sender().0).take() else { return };
        reset_on_close(upstream.get_ref(), true);
        match timeout(self.max_age, splice(&mut local, &mut upstream)).await {
            Ok(Ok(())) => {
                as_tcp(&local).inspect(|tcp| reset_on_close(tcp, false));
                reset_on_close(upstream.get_ref(), false);
                self.state.upstream_answered();
            }
            Ok(Err(Broken::Upstream { error, answered })) => {
                self.upstream_broke(&checkout, &error, answered);
                if let Some(tcp) = as_tcp(&local) {
                    all_sent(tcp).await;
                }
            }
            Ok(Err(Broken::Client)) => all_sent(upstream.get_ref()).await,
            Err(_too_old) => self.state.upstream_answered(),
        }
    }

    /// The client's bytes cannot be sent again, but later tunnels can go to the next server.
    fn upstream_broke(&self, checkout: &Checkout<Bytes>, error: &io::Error, answered: bool) {
        // Some servers always close without TLS's farewell.
        if answered && error.kind() == io::ErrorKind::UnexpectedEof {
            return self.state.upstream_answered();
        }
        let lost = Error::new(ErrorKind::ConnectionLost, format!("the tunnel broke: {error}"));
        self.servers.move_on_from(checkout.address());
        self.state
            .upstream_failed(&self.servers.attribute(checkout.broke(lost), checkout.address()));
    }
}

/// Connections that are used once. The pool lends them only its failover and backoff.
struct Bytes;

impl Protocol for Bytes {
    /// The second part tells the pool of the end when it is dropped.
    type Sender = (Mutex<Option<ClientStream<TcpStream>>>, DropGuard);

    async fn open(dialer: &Arc<Dialer>) -> Result<Opened<Self>, Error> {
        let tls = dialer.connect_tls().await?;
        let ended = CancellationToken::new();
        let info = Some(TlsInfo::of(&tls, &dialer.options));
        Ok(Opened {
            sender: (Mutex::new(Some(tls)), ended.clone().drop_guard()),
            driver: ended.cancelled_owned().boxed(),
            capacity: Capacity::SingleUse,
            tls: info,
        })
    }
}
