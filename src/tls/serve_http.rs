//! HTTP/1.1 and HTTP/2 on an accepted connection, until it is retired.

use std::time::Duration;

use futures_util::future::join;
use hyper::body::{Body, Incoming};
use hyper::service::Service;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::server_stream::ServerStream;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Once the connection is retired or `stop` is cancelled, it finishes its requests and closes.
pub(crate) async fn serve_http<I, S, B>(
    stream: ServerStream<I>,
    service: S,
    header_timeout: Duration,
    stop: CancellationToken,
) where
    I: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    S: Service<
            Request<Incoming>,
            Response = Response<B>,
            Error: Into<BoxError>,
            Future: Send + 'static,
        > + Send
        + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    // A client may have begun its first request just as the identity changed, or as we stop.
    let (retired, first_request) =
        (stop.run_until_cancelled_owned(stream.retired()), sleep(FIRST_REQUEST));
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(header_timeout);
    let mut connection = Box::pin(
        builder.serve_connection_with_upgrades(TokioIo::new(stream), service).into_owned(),
    );
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = join(retired, first_request) => {}
    }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}

const FIRST_REQUEST: Duration = Duration::from_millis(250);
