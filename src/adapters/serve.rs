use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use hyper_util::service::TowerToHyperService;
use tokio::task::JoinSet;
use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use crate::tls::listener::Listener;
use crate::tls::serve_http::{BoxError, serve_http};
use crate::util::time::after;

impl Listener {
    /// Serves HTTP/1.1 and HTTP/2 with a tower service, such as an axum `Router` or tonic's
    /// `Routes`. Each request has the [`Peer`](crate::tls::Peer) in its extensions. With the
    /// `axum` feature, handlers also get `ConnectInfo<Peer>` and `ConnectInfo<SocketAddr>`.
    ///
    /// A [retired](crate::tls::ServerStream::retired) connection tells its client to leave,
    /// finishes its requests and closes, so the client meets a new handshake. Over HTTP/1.1 only a
    /// response can say so, and the connection waits 0.3 s for a request. A client that is revoked or
    /// distrusted is cut off, and one that has expired may only finish its requests.
    ///
    /// A request's head may have 64 KiB. The first must come within 30 s, as must each later one
    /// over HTTP/1.1. An HTTP/2 client may have 200 requests in flight.
    ///
    /// When `stop` ends, every connection is retired, and this returns after the last. The
    /// acceptor's [drain deadline](crate::tls::Acceptor::drain_deadline) cuts those that outlast
    /// it, and dropping the future cuts them at once.
    pub async fn serve<S, B>(mut self, service: S, stop: impl Future<Output = ()>)
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let mut stop = pin!(stop);
        let stopping = CancellationToken::new();
        let mut connections = JoinSet::new();
        loop {
            let stream = tokio::select! {
                (stream, _) = self.accept() => stream,
                Some(_) = connections.join_next() => continue,
                () = &mut stop => break,
            };
            let peer = stream.peer().clone();
            let service = TowerToHyperService::new(service.clone());
            let handler = hyper::service::service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(peer.clone());
                #[cfg(feature = "axum")]
                super::axum::add_connect_info(request.extensions_mut(), &peer);
                hyper::service::Service::call(&service, request)
            });
            let stopping = stopping.clone();
            connections.spawn(serve_http(stream, handler, HEADER_TIMEOUT, stopping, pending));
        }
        let deadline = after(self.acceptor.drain_deadline.unwrap_or(Duration::MAX));
        drop(self);
        stopping.cancel();
        let drained = async { while connections.join_next().await.is_some() {} };
        if timeout_at(deadline, drained).await.is_err() {
            connections.shutdown().await;
        }
    }
}

const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
