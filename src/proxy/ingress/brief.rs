//! Connections that get one answer of our own, and are closed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::tls::http_policy::MAX_HEAD_BYTES;
use crate::tls::serve_http::BoxError;

/// They take descriptors that reloads need too, so they are few, and silent ones give way.
#[derive(Default)]
pub(crate) struct BriefConnections {
    tasks: JoinSet<()>,
    room_wanted: Arc<Notify>,
}

impl BriefConnections {
    /// Answers in the background, and returns when there is room for the next connection.
    pub(crate) async fn serve<F, B>(
        &mut self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        answer: impl Fn(Request<Incoming>) -> F + Send + 'static,
    ) where
        F: Future<Output = Response<B>> + Send,
        B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let asked = CancellationToken::new();
        let room_wanted = self.room_wanted.clone();
        let gives_way = asked.clone().run_until_cancelled_owned(async move {
            sleep(MIN_SILENCE).await;
            room_wanted.notified().await;
        });
        let service = service_fn(move |request| {
            asked.cancel();
            let response = answer(request);
            async { Ok::<_, Infallible>(response.await) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_header_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        self.tasks.spawn(async move {
            tokio::select! {
                biased;
                _ = timeout(CONNECTION_LIMIT, connection) => {}
                Some(()) = gives_way => {}
            }
        });
        while self.tasks.try_join_next().is_some() {}
        if self.tasks.len() > MAX_CONNECTIONS {
            self.room_wanted.notify_one();
            self.tasks.join_next().await;
        }
    }
}

/// Answers that are under way are finished.
impl Drop for BriefConnections {
    fn drop(&mut self) {
        self.tasks.detach_all();
    }
}

/// A close with a body unread is a reset, which can overtake the reply.
pub(crate) async fn after_its_body<T>(request: Request<Incoming>, reply: T) -> T {
    let mut body = request.into_body();
    let read = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = timeout(Duration::from_secs(1), read).await;
    reply
}

const MAX_CONNECTIONS: usize = 16;
const CONNECTION_LIMIT: Duration = Duration::from_secs(5);
const MIN_SILENCE: Duration = Duration::from_millis(50);
