//! An mTLS server that misbehaves on cue and records what it saw.
//!
//! Unlike freshtls it offers session resumption, as Go servers do.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{AsyncReadExt as _, AsyncWriteExt as _, FutureExt, StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rmpv::Value;
use rustls::{HandshakeKind, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::compat::TokioAsyncReadCompatExt;
use tokio_util::sync::CancellationToken;

use crate::support::{serial_of, until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wire {
    Http1,
    Http2,
    Rpc,
}

/// What to do with a call. Whatever is answered in the end is the caller's serial.
#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Serial,
    /// Nothing until `release`.
    Hold,
    /// Half of the reply, and the rest after `release`.
    Stream,
    /// Closes the connection.
    Die,
    Endless,
    Deep,
    /// RPC sends only the text.
    Error(u16, Option<(&'static str, String)>, String),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Seen {
    pub(crate) serial: String,
    pub(crate) chain_length: usize,
    pub(crate) resumed: bool,
    pub(crate) sni: Option<String>,
    pub(crate) connection: usize,
    /// The path and query, or the RPC method.
    pub(crate) target: String,
    pub(crate) token: Option<String>,
    /// How long a blocking query asked to be held.
    pub(crate) wait: Option<Duration>,
}

pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    state: Arc<State>,
}

struct State {
    wire: Wire,
    config: Mutex<ServerConfig>,
    script: Mutex<VecDeque<Reply>>,
    seen: Mutex<Vec<Seen>>,
    accepted: AtomicUsize,
    open: AtomicUsize,
    max_streams: AtomicUsize,
    frozen: Mutex<CancellationToken>,
    released: CancellationToken,
    stopped: CancellationToken,
}

impl Server {
    pub(crate) async fn start(wire: Wire, config: ServerConfig, bind: &str) -> Self {
        let listener = TcpListener::bind(bind).await.unwrap();
        let state = Arc::new(State {
            wire,
            config: Mutex::new(config),
            script: Mutex::default(),
            seen: Mutex::default(),
            accepted: AtomicUsize::new(0),
            open: AtomicUsize::new(0),
            max_streams: AtomicUsize::new(250),
            frozen: Mutex::default(),
            released: CancellationToken::new(),
            stopped: CancellationToken::new(),
        });
        let server = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        tokio::spawn(state.stopped.clone().run_until_cancelled_owned(async move {
            loop {
                let (tcp, _) = listener.accept().await.unwrap();
                tokio::spawn(state.clone().connection(tcp));
            }
        }));
        server
    }

    /// Queues replies for the next calls.
    pub(crate) fn script(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.script.lock().unwrap().extend(replies);
    }

    pub(crate) fn release(&self) {
        self.state.released.cancel();
    }

    /// The connections that are open now stay open, but are never served again.
    pub(crate) fn freeze(&self) {
        std::mem::take(&mut *self.state.frozen.lock().unwrap()).cancel();
    }

    pub(crate) fn reconfigure(&self, config: ServerConfig) {
        *self.state.config.lock().unwrap() = config;
    }

    pub(crate) fn limit_http2_streams(&self, limit: usize) {
        self.state.max_streams.store(limit, SeqCst);
    }

    /// Every call but RPC pings, which the client sends of its own accord.
    pub(crate) fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().unwrap().clone()
    }

    pub(crate) fn last(&self) -> Seen {
        self.state.seen.lock().unwrap().last().unwrap().clone()
    }

    pub(crate) async fn until_seen(&self, calls: usize) {
        until("the calls arrive", || self.state.seen.lock().unwrap().len() >= calls).await;
    }

    pub(crate) fn accepted(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    pub(crate) fn open(&self) -> usize {
        self.state.open.load(SeqCst)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.state.stopped.cancel();
    }
}

#[derive(Clone)]
struct Link {
    state: Arc<State>,
    peer: Seen,
    closed: CancellationToken,
}

impl State {
    async fn connection(self: Arc<Self>, tcp: TcpStream) {
        let number = self.accepted.fetch_add(1, SeqCst);
        self.open.fetch_add(1, SeqCst);
        let closed = self.stopped.child_token();
        let frozen = self.frozen.lock().unwrap().clone();
        let mut serve = self.clone().serve(tcp, number, closed.clone()).boxed();
        let serve_until_frozen = async {
            tokio::select! {
                biased;
                () = frozen.cancelled() => pending().await,
                _ = &mut serve => {}
            }
        };
        closed.run_until_cancelled(serve_until_frozen).await;
        self.open.fetch_sub(1, SeqCst);
    }

    async fn serve(
        self: Arc<Self>,
        mut tcp: TcpStream,
        connection: usize,
        closed: CancellationToken,
    ) -> Option<()> {
        tcp.set_nodelay(true).ok()?;
        let mut config = self.config.lock().unwrap().clone();
        match self.wire {
            Wire::Http1 => config.alpn_protocols = vec![b"http/1.1".into()],
            Wire::Http2 => config.alpn_protocols = vec![b"h2".into()],
            Wire::Rpc => assert_eq!(tcp.read_u8().await.ok()?, 4),
        }
        let tls = TlsAcceptor::from(Arc::new(config)).accept(tcp).await.ok()?;
        let session = tls.get_ref().1;
        let chain = session.peer_certificates().unwrap_or_default();
        let peer = Seen {
            serial: chain.first().map(|leaf| serial_of(leaf)).unwrap_or_default(),
            chain_length: chain.len(),
            resumed: session.handshake_kind() == Some(HandshakeKind::Resumed),
            sni: session.server_name().map(Into::into),
            connection,
            ..Seen::default()
        };
        let link = Link { state: self.clone(), peer, closed };
        let http = link.clone();
        let service = hyper::service::service_fn(move |request| http.clone().http(request));
        match self.wire {
            Wire::Http1 => {
                http1::Builder::new().serve_connection(TokioIo::new(tls), service).await.ok()
            }
            Wire::Http2 => http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(self.max_streams.load(SeqCst) as u32)
                .max_pending_accept_reset_streams(1000)
                .serve_connection(TokioIo::new(tls), service)
                .await
                .ok(),
            Wire::Rpc => link.multiplex(tls).await,
        }
    }
}

type Chunks = stream::BoxStream<'static, Bytes>;
type Frames = stream::BoxStream<'static, Result<Frame<Bytes>, Infallible>>;

impl Link {
    /// Records a call, and does what comes before the head of its reply. Unscripted, a blocking
    /// query is held. A call with `Poison` in its target always closes its connection.
    async fn receive(
        &self,
        target: String,
        token: Option<String>,
        wait: Option<Duration>,
    ) -> Reply {
        let scripted = || self.state.script.lock().unwrap().pop_front();
        let reply = if target.contains("Poison") {
            Reply::Die
        } else {
            scripted().unwrap_or(if wait.is_some() { Reply::Hold } else { Reply::Serial })
        };
        self.state.seen.lock().unwrap().push(Seen { target, token, wait, ..self.peer.clone() });
        match reply {
            Reply::Hold => self.state.released.cancelled().await,
            Reply::Die => {
                self.closed.cancel();
                pending().await
            }
            _ => {}
        }
        reply
    }

    /// `whole` is the ordinary body; `list` opens a list of one, and `endless` one without end.
    fn body(&self, reply: &Reply, whole: Vec<u8>, list: u8, endless: &'static [u8]) -> Chunks {
        let once = |bytes: Vec<u8>| stream::iter([Bytes::from(bytes)]);
        match reply {
            Reply::Stream => {
                let rest = Bytes::copy_from_slice(&whole[2..]);
                let rest = self.state.released.clone().cancelled_owned().map(|()| rest);
                once(whole[..2].into()).chain(rest.into_stream()).boxed()
            }
            Reply::Endless => {
                once(endless.into()).chain(stream::repeat(vec![b' '; 8192].into())).boxed()
            }
            Reply::Deep => once([vec![list; 100_000], whole].concat()).boxed(),
            _ => once(whole).boxed(),
        }
    }

    async fn http(
        self,
        request: Request<Incoming>,
    ) -> Result<Response<StreamBody<Frames>>, Infallible> {
        let (head, body) = request.into_parts();
        let _ = http_body_util::BodyExt::collect(body).await;
        let token = ["x-consul-token", "x-vault-token"]
            .iter()
            .find_map(|name| Some(head.headers.get(*name)?.to_str().ok()?.to_owned()));
        let target = head.uri.path_and_query().unwrap().to_string();
        let wait = target.split(['?', '&']).find_map(|pair| pair.strip_prefix("wait="));
        let wait = wait.map(|wait| humantime::parse_duration(wait).unwrap());
        let reply = self.receive(target, token, wait).await;
        let mut response = Response::builder();
        let mut whole = format!("\"{}\"", self.peer.serial);
        if let Reply::Error(status, header, text) = &reply {
            response = response.status(*status);
            if let Some((name, value)) = header {
                response = response.header(*name, value);
            }
            whole.clone_from(text);
        }
        let frames = self.body(&reply, whole.into(), b'[', b"[").map(Frame::data).map(Ok);
        Ok(response.body(StreamBody::new(frames.boxed())).unwrap())
    }

    async fn multiplex(self, mut tls: TlsStream<TcpStream>) -> Option<()> {
        tls.flush().await.ok()?;
        assert_eq!(tls.read_u8().await.ok()?, 3);
        let mut config = yamux::Config::default();
        config.set_max_num_streams(2048);
        let mut connection = yamux::Connection::new(tls.compat(), config, yamux::Mode::Server);
        loop {
            let stream = poll_fn(|cx| connection.poll_next_inbound(cx)).await?.ok()?;
            tokio::spawn(self.closed.clone().run_until_cancelled_owned(self.clone().rpc(stream)));
        }
    }

    async fn rpc(self, mut stream: yamux::Stream) -> Option<()> {
        loop {
            let (header, arguments) = read_call(&mut stream).await?;
            let reply = match header["ServiceMethod"].as_str()? {
                "Status.Ping" => Reply::Serial,
                method => {
                    let token = arguments["AuthToken"].as_str().map(Into::into);
                    let wait = arguments["MaxQueryTime"].as_u64().map(Duration::from_nanos);
                    self.receive(method.into(), token, wait).await
                }
            };
            let error = if let Reply::Error(.., text) = &reply { text.as_str() } else { "" };
            stream
                .write_all(&encode(Value::Map(vec![("Error".into(), error.into())])))
                .await
                .ok()?;
            let whole = encode(self.peer.serial.as_str().into());
            let mut body = self.body(&reply, whole, 0x91, b"\xdd\x00\x10\x00\x00");
            while let Some(chunk) = body.next().await {
                stream.write_all(&chunk).await.ok()?;
            }
        }
    }
}

async fn read_call(stream: &mut yamux::Stream) -> Option<(Value, Value)> {
    let mut bytes = Vec::new();
    loop {
        let mut rest = bytes.as_slice();
        let mut next = || rmpv::decode::read_value(&mut rest).ok();
        if let Some(call) = next().zip(next()) {
            return Some(call);
        }
        let mut buffer = [0; 1024];
        let count = stream.read(&mut buffer).await.ok().filter(|count| *count > 0)?;
        bytes.extend(&buffer[..count]);
    }
}

fn encode(value: Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, &value).unwrap();
    bytes
}
