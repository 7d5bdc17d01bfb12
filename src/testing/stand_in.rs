use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::authority::{Authority, Issued, Leaf, roots};
use super::exchange::{Answer, Seen, Speaks};
use super::serve::{Shared, accept};
use crate::identity::provider::default_provider;
use crate::util::sync::lock;

/// A loopback server that requires a client certificate, and records which one each request
/// came with. It stops when dropped.
///
/// It is plain rustls with session resumption on, as in Go's servers, and checks a certificate
/// only at the handshake. It stands in for the transport, not for any product's API.
#[derive(Debug)]
pub struct StandIn {
    shared: Arc<Shared>,
    address: SocketAddr,
    _stop: DropGuard,
}

impl StandIn {
    /// Begins a server that has a [`Leaf::server`] certificate from `ca`, trusts its root, and
    /// answers every request with the client's serial as a JSON string.
    pub fn builder(speaks: Speaks, ca: &Authority) -> StandInBuilder {
        let config =
            ArcSwap::from_pointee(server_config(speaks, &ca.issue(Leaf::server()), &ca.root_pem()));
        let shared = Shared {
            speaks,
            max_streams: 250,
            config,
            handler: Box::new(|seen| async move { Answer::json(seen.serial) }.boxed()),
            seen: Mutex::default(),
            accepted: AtomicUsize::new(0),
            open: AtomicUsize::new(0),
            connections: Mutex::default(),
        };
        StandInBuilder { shared, address: ([127, 0, 0, 1], 0).into() }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its address as an `https://` URL.
    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// Every request so far, oldest first.
    pub fn seen(&self) -> Vec<Seen> {
        lock(&self.shared.seen).clone()
    }

    /// As [`seen`](Self::seen), and forgets them, which keeps a long run's memory flat.
    pub fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut lock(&self.shared.seen))
    }

    /// The serial that the latest request came with.
    pub fn last_serial(&self) -> Option<String> {
        lock(&self.shared.seen).last().map(|seen| seen.serial.clone())
    }

    /// How many TCP connections it has accepted.
    pub fn accepted_connections(&self) -> usize {
        self.shared.accepted.load(Relaxed)
    }

    /// How many of them are still open.
    pub fn open_connections(&self) -> usize {
        self.shared.open.load(Relaxed)
    }

    /// Gives new connections another certificate and other trust roots.
    pub fn reconfigure(&self, identity: &Issued, ca_pem: &str) {
        self.shared.config.store(Arc::new(server_config(self.shared.speaks, identity, ca_pem)));
    }

    /// Cuts every connection and forgets every TLS session, as a restart does.
    pub fn restart(&self) {
        let mut config = ServerConfig::clone(&self.shared.config.load());
        config.session_storage = rustls::server::ServerSessionMemoryCache::new(256);
        self.shared.config.store(Arc::new(config));
        std::mem::take(&mut *lock(&self.shared.connections)).cancel();
    }
}

/// Sets up a [`StandIn`].
#[derive(Debug)]
#[must_use]
pub struct StandInBuilder {
    shared: Shared,
    address: SocketAddr,
}

impl StandInBuilder {
    /// Where to listen. Default: any free port of 127.0.0.1.
    pub fn bind(self, address: SocketAddr) -> Self {
        Self { address, ..self }
    }

    /// HTTP/2's limit on concurrent requests. Default: 250, as in Go.
    pub fn max_streams(mut self, limit: u32) -> Self {
        self.shared.max_streams = limit;
        self
    }

    /// Answers each request. On RPC, that includes the `Status.Ping` before a write.
    pub fn handler<F: Future<Output = Answer> + Send + 'static>(
        mut self,
        handler: impl Fn(Seen) -> F + Send + Sync + 'static,
    ) -> Self {
        self.shared.handler = Box::new(move |seen| handler(seen).boxed());
        self
    }

    /// Listens, on the current Tokio runtime.
    pub async fn start(self) -> StandIn {
        let listener = TcpListener::bind(self.address).await.expect("the address is free");
        let address = listener.local_addr().expect("a listener has an address");
        let shared = Arc::new(self.shared);
        let stop = CancellationToken::new();
        tokio::spawn(accept(listener, shared.clone(), stop.clone()));
        StandIn { shared, address, _stop: stop.drop_guard() }
    }
}

fn server_config(speaks: Speaks, identity: &Issued, ca_pem: &str) -> ServerConfig {
    let verifier = WebPkiClientVerifier::builder_with_provider(roots(ca_pem), default_provider())
        .build()
        .expect("there is a root");
    let builder = ServerConfig::builder_with_provider(default_provider())
        .with_safe_default_protocol_versions();
    let (chain, key) = identity.der();
    let builder = builder.expect("the provider is complete").with_client_cert_verifier(verifier);
    let mut config = builder.with_single_cert(chain, key).expect("the key matches");
    if speaks == Speaks::Http2 {
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    }
    config
}
