//! The upstreams and backends of a site. They limit a connection as Go's server does, which is
//! what lets one request harm another.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use freshtls::testing::{Authority, Leaf};
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::run::Bug;
use crate::oracle::{Oracle, Tag};

/// What the servers of one site have in common.
pub(super) struct Servers {
    oracle: Arc<Oracle>,
    bug: Option<Bug>,
    /// The number of the step under way. What an earlier step left at a server is let go.
    pub(super) step: watch::Sender<u64>,
    /// The requests of this step that are held or streamed to.
    pub(super) arrived: AtomicU64,
    pub(super) chunks_sent: AtomicU64,
    /// Only a planted bug uses these.
    common_handlers: Arc<Semaphore>,
    cut_all: watch::Sender<()>,
}

pub(super) struct Server {
    pub(super) url: String,
    /// The tagged calls that it has received.
    pub(super) calls: Arc<AtomicU64>,
}

impl Servers {
    pub(super) fn new(oracle: Arc<Oracle>, bug: Option<Bug>) -> Arc<Self> {
        Arc::new(Self {
            oracle,
            bug,
            step: watch::Sender::new(0),
            arrived: AtomicU64::new(0),
            chunks_sent: AtomicU64::new(0),
            common_handlers: Arc::new(Semaphore::new(HANDLERS)),
            cut_all: watch::Sender::new(()),
        })
    }

    /// With a CA it is an upstream that requires mTLS, and without one a plain backend.
    pub(super) async fn start(self: &Arc<Self>, ca: Option<&Authority>) -> Server {
        let listener = TcpListener::bind(SocketAddr::from(([127, 0, 0, 1], 0))).await.unwrap();
        let scheme = if ca.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let calls = Arc::<AtomicU64>::default();
        tokio::spawn(self.clone().accept(listener, ca.map(acceptor), calls.clone()));
        Server { url, calls }
    }

    async fn accept(
        self: Arc<Self>,
        listener: TcpListener,
        tls: Option<TlsAcceptor>,
        calls: Arc<AtomicU64>,
    ) {
        loop {
            let (tcp, _) = listener.accept().await.unwrap();
            let handlers = match self.bug {
                Some(Bug::SharesHandlers) => self.common_handlers.clone(),
                _ => Arc::new(Semaphore::new(HANDLERS)),
            };
            let connection = Connection {
                servers: self.clone(),
                calls: calls.clone(),
                serial: None,
                handlers,
                cut: CancellationToken::new(),
                closed: CancellationToken::new(),
            };
            tokio::spawn(connection.open(tcp, tls.clone()));
        }
    }

    async fn until_step_ends(&self, step: u64) {
        self.step.subscribe().wait_for(|now| *now > step).await.unwrap();
    }

    fn note_arrival(&self, step: u64) {
        let now = self.step.borrow();
        if *now == step {
            self.arrived.fetch_add(1, SeqCst);
        }
    }
}

#[derive(Clone)]
struct Connection {
    servers: Arc<Servers>,
    calls: Arc<AtomicU64>,
    /// Of the proxy's certificate. `None` at a plain backend.
    serial: Option<String>,
    handlers: Arc<Semaphore>,
    cut: CancellationToken,
    closed: CancellationToken,
}

type Body = UnsyncBoxBody<Bytes, Infallible>;

impl Connection {
    async fn open(mut self, tcp: TcpStream, tls: Option<TlsAcceptor>) {
        let _ = tcp.set_nodelay(true);
        let Some(tls) = tls else { return self.serve(tcp).await };
        let Ok(stream) = tls.accept(tcp).await else { return };
        let leaf = &stream.get_ref().1.peer_certificates().unwrap()[0];
        self.serial = Some(crate::oracle::serial_of(leaf));
        self.serve(stream).await;
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder
            .http2()
            .max_concurrent_streams(HANDLERS as u32)
            .max_pending_accept_reset_streams(4 * HANDLERS)
            .max_header_list_size(1 << 20)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW);
        let service = hyper::service::service_fn(|request| {
            // In a task of its own, since a handler runs on when its client has left.
            tokio::spawn(self.clone().answer(request))
        });
        let mut cut_all = self.servers.cut_all.subscribe();
        tokio::select! {
            _ = builder.serve_connection(TokioIo::new(stream), service) => {}
            () = self.cut.cancelled() => {}
            _ = cut_all.changed() => {}
        }
        self.closed.cancel();
    }

    async fn answer(self, request: Request<Incoming>) -> Response<Body> {
        if self.serial.is_some() && is_too_large(&request) {
            return self.refuse(request.version()).await;
        }
        let path = request.uri().path().to_owned();
        match path.split('/').collect::<Vec<_>>()[1..] {
            ["call", tag] => self.answer_call(Tag::parse(tag), request.into_body()).await,
            ["hold", step] => self.hold(step.parse().unwrap(), request.into_body()).await,
            ["stream", step, size, count] => {
                self.stream(step.parse().unwrap(), size.parse().unwrap(), count.parse().unwrap())
            }
            _ => reply(404, path),
        }
    }

    async fn refuse(&self, version: Version) -> Response<Body> {
        match self.servers.bug {
            Some(Bug::LargeHeadCutsAll) => self.servers.cut_all.send_replace(()),
            Some(Bug::HidesHeadLimit) => return reply(500, String::new()),
            // Over HTTP/2 such a field is an error of the whole connection.
            _ if version == Version::HTTP_2 => {
                self.cut.cancel();
                self.closed.cancelled().await;
            }
            _ => {}
        }
        reply(431, String::new())
    }

    async fn answer_call(&self, tag: Tag, body: Incoming) -> Response<Body> {
        let _handler = self.handlers.acquire().await.unwrap();
        if body.collect().await.is_err() {
            return reply(400, "the body broke off".into());
        }
        self.calls.fetch_add(1, SeqCst);
        self.servers.oracle.judge_write(tag);
        if let Some(serial) = &self.serial {
            self.servers.oracle.judge_certificate(tag.certificate, serial);
        }
        tag.until_answer_is_due().await;
        reply(200, tag.to_string())
    }

    /// Reads nothing and says nothing, as a handler whose storage is silent.
    async fn hold(&self, step: u64, _unread: Incoming) -> Response<Body> {
        self.servers.note_arrival(step);
        let _handler = self.handlers.acquire().await.unwrap();
        self.servers.until_step_ends(step).await;
        reply(200, String::new())
    }

    /// Sends `count` chunks as fast as they are taken, and stays open until the step ends.
    fn stream(&self, step: u64, size: usize, count: usize) -> Response<Body> {
        self.servers.note_arrival(step);
        let servers = self.servers.clone();
        let chunks = stream::repeat(Bytes::from(vec![b'x'; size])).take(count).map(move |chunk| {
            servers.chunks_sent.fetch_add(1, SeqCst);
            Ok(Frame::data(chunk))
        });
        let servers = self.servers.clone();
        let end = async move { servers.until_step_ends(step).await };
        let open = chunks.chain(stream::pending()).take_until(end);
        Response::new(StreamBody::new(open).boxed_unsync())
    }
}

fn reply(status: u16, text: String) -> Response<Body> {
    Response::builder().status(status).body(Full::from(text).boxed_unsync()).unwrap()
}

/// HTTP/2 measures a field as it is coded, and Huffman's code has at least 19 bits for a byte
/// that is not ASCII.
fn is_too_large(request: &Request<Incoming>) -> bool {
    let Some(cookie) = request.headers().get("cookie") else { return false };
    let wide = cookie.as_bytes().iter().filter(|byte| !byte.is_ascii()).count();
    let is_coded = request.version() == Version::HTTP_2;
    cookie.len() > UPSTREAM_FIELD_LIMIT || (is_coded && wide * 19 / 8 > UPSTREAM_FIELD_LIMIT)
}

fn acceptor(ca: &Authority) -> TlsAcceptor {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca.root_pem().as_bytes()).unwrap()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let identity = ca.issue(Leaf::server());
    let chain = identity.chain_pem();
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).map(Result::unwrap).collect();
    let key = PrivateKeyDer::from_pem_slice(identity.key_pem().as_bytes()).unwrap();
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(chain, key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    TlsAcceptor::from(Arc::new(config))
}

/// For each connection. It counts the handlers of streams that were reset.
const HANDLERS: usize = 250;
/// One unread upload fills the whole connection's.
const WINDOW: u32 = 256 << 10;
const UPSTREAM_FIELD_LIMIT: usize = 8 << 10;
