//! Byte tunnels to a `tls://` upstream.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::Route;
use super::listener::Stream;
use super::monitor::RouteState;
use crate::net::{
    Address, Call, Capacity, Checkout, Opened, Options, Protocol, Servers, TlsInfo, connect_tcp,
};
use crate::tls::{ClientStream, Connector};
use crate::{Error, lock};

pub(super) struct Tunneller {
    servers: Arc<Servers<Bytes>>,
    max_age: Duration,
    state: Arc<RouteState>,
}

impl Tunneller {
    pub(super) fn new(route: &Route, state: Arc<RouteState>) -> Result<Self, Error> {
        // Port 0 is refused, so a tunnel must name its port.
        let parse = |url: &String| {
            Address::host_port(url.trim_start_matches("tls://").trim_end_matches('/'), 0)
        };
        let addresses = route.upstreams.iter().map(parse).collect::<Result<_, _>>()?;
        route.server_name.as_deref().map(crate::tls::server_name).transpose()?;
        let connector = Connector::new(&route.keys)
            .alpn(route.alpn.clone())
            .handshake_timeout(route.options.handshake_timeout);
        let protocol = Bytes { connector, server_name: route.server_name.clone() };
        let servers = Servers::new(&route.keys, protocol, addresses, None, route.options.clone());
        Ok(Self { servers, max_age: route.max_age.unwrap_or(Duration::MAX), state })
    }

    pub(super) async fn serve(&self, local: Stream) {
        let checkout = match self
            .servers
            .run(Call::READ, |checkout: Checkout<Bytes>, _| std::future::ready(Ok(checkout)))
            .await
        {
            Ok(checkout) => checkout,
            Err(error) => return self.state.upstream_failed(&error),
        };
        let Some(upstream) = lock(&checkout.sender().0).take() else { return };
        let refusal = upstream.refusal().clone();
        let _ = tokio::time::timeout(self.max_age, splice(local, upstream)).await;
        match refusal.get() {
            Some(refusal) => self.state.upstream_failed(
                &self.servers.attribute(checkout.broke(refusal.clone()), checkout.address()),
            ),
            None => self.state.upstream_answered(),
        }
    }
}

/// Connections that are used once. The pool lends them only its failover and backoff.
struct Bytes {
    connector: Connector,
    server_name: Option<String>,
}

impl Protocol for Bytes {
    /// The second part tells the pool of the end when it is dropped.
    type Sender = (Mutex<Option<ClientStream<TcpStream>>>, oneshot::Sender<()>);

    async fn open(&self, address: &Address, options: &Options) -> Result<Opened<Self>, Error> {
        let tcp = connect_tcp(address, options).await?;
        let name = self.server_name.as_deref().unwrap_or(address.host());
        let tls = self.connector.connect(name, tcp).await?;
        let (alive, ended) = oneshot::channel();
        let info = Some(TlsInfo::of(&tls, options));
        Ok(Opened {
            sender: (Mutex::new(Some(tls)), alive),
            driver: ended.map(drop).boxed(),
            capacity: Capacity::SingleUse,
            tls: info,
        })
    }
}

/// Copies both ways until both have ended. The end of one is passed on as a half-close.
pub(super) async fn splice(
    local: impl AsyncRead + AsyncWrite,
    upstream: impl AsyncRead + AsyncWrite,
) {
    let (from_local, to_local) = tokio::io::split(local);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    let _ = tokio::try_join!(pump(from_local, to_upstream), pump(from_upstream, to_local));
}

/// tokio's own copy drops what it holds when a read fails, as it does after a peer's last bytes
/// if that peer closes without TLS's farewell.
async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(16 << 10);
    loop {
        buffer.clear();
        match from.read_buf(&mut buffer).await {
            Ok(1..) => {}
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            _ => return to.shutdown().await.or(Ok(())),
        }
        // A peer that has stopped reading may still have an answer for the other direction.
        if to.write_all(&buffer).await.and(to.flush().await).is_err() {
            return Ok(());
        }
    }
}
