//! The wire side of a stand-in.

use std::convert::Infallible;
use std::fmt;
use std::future::{pending, poll_fn};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::server::TlsStream;
use tokio_util::compat::TokioAsyncReadCompatExt;
use tokio_util::sync::CancellationToken;

use super::exchange::{Answer, Content, Seen, Speaks};
use crate::hashicorp::nomad::channel::Channel;
use crate::identity::certificate::Certificate;
use crate::util::accept::next_connection;
use crate::util::sync::lock;
use crate::util::throttle::Throttle;

pub(super) struct Shared {
    pub(super) speaks: Speaks,
    pub(super) max_streams: u32,
    pub(super) config: ArcSwap<ServerConfig>,
    pub(super) handler: Handler,
    pub(super) seen: Mutex<Vec<Seen>>,
    pub(super) accepted: AtomicUsize,
    pub(super) open: AtomicUsize,
    /// The parent of every open connection's token.
    pub(super) connections: Mutex<CancellationToken>,
}

type Handler = Box<dyn Fn(Seen) -> BoxFuture<'static, Answer> + Send + Sync>;

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.speaks.fmt(f)
    }
}

pub(super) async fn accept(listener: TcpListener, shared: Arc<Shared>, stop: CancellationToken) {
    let warnings = Throttle::seconds(5);
    let next = || next_connection(|| listener.accept(), &warnings, || ());
    while let Some((tcp, _)) = stop.run_until_cancelled(next()).await {
        let (shared, cut) = (shared.clone(), lock(&shared.connections).child_token());
        let number = shared.accepted.fetch_add(1, Relaxed) + 1;
        shared.open.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            cut.run_until_cancelled(serve(tcp, number, &shared, &cut)).await;
            shared.open.fetch_sub(1, Relaxed);
        });
    }
    lock(&shared.connections).cancel();
}

async fn serve(
    mut tcp: TcpStream,
    number: usize,
    shared: &Arc<Shared>,
    cut: &CancellationToken,
) -> Option<()> {
    tcp.set_nodelay(true).ok()?;
    if shared.speaks == Speaks::NomadRpc && tcp.read_u8().await.ok()? != 4 {
        return None;
    }
    let tls = tokio_rustls::TlsAcceptor::from(shared.config.load_full()).accept(tcp).await.ok()?;
    let session = tls.get_ref().1;
    let peer = Seen {
        serial: Certificate::parse(session.peer_certificates()?.first()?)?.0.serial().into(),
        connection: number,
        resumed: session.handshake_kind() == Some(rustls::HandshakeKind::Resumed),
        ..Seen::default()
    };
    let connection = Arc::new(Connection { shared: shared.clone(), peer, cut: cut.clone() });
    match shared.speaks {
        Speaks::NomadRpc => connection.serve_rpc(tls).await,
        Speaks::Http1 | Speaks::Http2 => connection.serve_http(tls).await,
    }
}

struct Connection {
    shared: Arc<Shared>,
    peer: Seen,
    cut: CancellationToken,
}

impl Connection {
    async fn answer(&self, seen: Seen) -> Answer {
        lock(&self.shared.seen).push(seen.clone());
        let answer = (self.shared.handler)(seen).await;
        if matches!(answer.content, Content::HangUp) {
            self.cut.cancel();
            return pending().await;
        }
        answer
    }

    async fn serve_http(self: Arc<Self>, tls: TlsStream<TcpStream>) -> Option<()> {
        let mut server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        server.http2().max_concurrent_streams(self.shared.max_streams);
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let connection = self.clone();
            async move {
                let (head, body) = request.into_parts();
                let seen = Seen {
                    method: head.method.to_string(),
                    target: head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
                    headers: head.headers,
                    body: body.collect().await?.to_bytes(),
                    ..connection.peer.clone()
                };
                let Answer { status, headers, content } = connection.answer(seen).await;
                let body = match content {
                    Content::Json(value) => Either::Left(Full::<Bytes>::from(value.to_string())),
                    Content::Text(text) => Either::Left(Full::from(text)),
                    Content::HangUp => Either::Left(Full::default()),
                    Content::Raw(chunks) => Either::Right(StreamBody::new(
                        chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))),
                    )),
                };
                let mut response = Response::builder();
                for (name, value) in headers {
                    response = response.header(name, value);
                }
                Ok::<_, hyper::Error>(
                    response.status(status).body(body).expect("the answer is valid HTTP"),
                )
            }
        });
        server.serve_connection(TokioIo::new(tls), service).await.ok()
    }

    async fn serve_rpc(self: Arc<Self>, mut tls: TlsStream<TcpStream>) -> Option<()> {
        match tls.read_u8().await {
            Ok(1) => return self.serve_calls(Channel::new(tls.compat())).await,
            Ok(_multiplexed) => {}
            // Like Nomad, it answers a client's goodbye with its own.
            Err(_) => return tls.shutdown().await.ok(),
        }
        let mut streams = yamux::Connection::new(
            BufWriter::new(tls).compat(),
            yamux::Config::default(),
            yamux::Mode::Server,
        );
        let mut tasks = JoinSet::new();
        loop {
            let stream = poll_fn(|cx| streams.poll_next_inbound(cx)).await?.ok()?;
            tasks.spawn(self.clone().serve_calls(Channel::new(stream)));
            while tasks.try_join_next().is_some() {}
        }
    }

    async fn serve_calls<S>(self: Arc<Self>, mut channel: Channel<S>) -> Option<()>
    where
        S: futures_util::AsyncRead + futures_util::AsyncWrite + Unpin,
    {
        loop {
            let header: Value = channel.receive(usize::MAX).await.ok()?;
            let body: Value = channel.receive(usize::MAX).await.ok()?;
            let target = header["ServiceMethod"].as_str()?.to_owned();
            let content = self
                .answer(Seen { target, body: body.to_string().into(), ..self.peer.clone() })
                .await
                .content;
            let (error, body, mut chunks) = match content {
                Content::Json(value) => (String::new(), Some(value), None),
                Content::Text(text) => (text, Some(json!({})), None),
                Content::Raw(chunks) => (String::new(), None, Some(chunks)),
                Content::HangUp => return None,
            };
            let mut reply = Vec::new();
            for value in [json!({"Error": error, "Seq": header["Seq"], "ServiceMethod": header["ServiceMethod"]})].into_iter().chain(body) {
                rmp_serde::encode::write(&mut reply, &value).ok()?;
            }
            channel.send(&reply).await.ok()?;
            while let Some(chunk) = async { chunks.as_mut()?.next().await }.await {
                channel.send(&chunk).await.ok()?;
            }
        }
    }
}
