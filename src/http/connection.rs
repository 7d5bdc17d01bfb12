//! One HTTP/1.1 or HTTP/2 connection, and one exchange on it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::client::conn::{http1, http2};
use hyper::header::{CONNECTION, HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, PathAndQuery, Scheme};
use hyper::{Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::semantics::with_wait_left;
use super::{Outgoing, Payload, ResponseBody};
use crate::net::{
    Address, Capacity, Checkout, Endpoint, Opened, Options, Protocol, Resend, TlsInfo, connect_tcp,
};
use crate::tls::{ClientStream, Connector};
use crate::{Error, ErrorKind, lock};

pub(crate) struct Http {
    pub(super) connector: Connector,
    pub(super) server_name: Option<String>,
}

pub(crate) enum Sender {
    Http1(Mutex<http1::SendRequest<Outgoing>>, HeaderValue),
    Http2(http2::SendRequest<Outgoing>, Authority),
}

impl Protocol for Http {
    type Sender = Sender;

    async fn open(&self, address: &Address, options: &Options) -> Result<Opened<Self>, Error> {
        if let Endpoint::Unix(path) = &address.endpoint {
            let stream = UnixStream::connect(path).await.map_err(|error| {
                Error::new(ErrorKind::Unreachable, format!("cannot connect: {error}"))
                    .caused_by(error)
            })?;
            return open_http1(stream, address.host(), None).await;
        }
        let authority = address.to_string();
        let authority =
            authority.strip_suffix(if address.tls { ":443" } else { ":80" }).unwrap_or(&authority);
        let tcp = connect_tcp(address, options).await?;
        if !address.tls {
            return open_http1(tcp, authority, None).await;
        }
        let name = self.server_name.as_deref().unwrap_or(address.host());
        let tls = self.connector.connect(name, tcp).await?;
        let info = TlsInfo::of(&tls, options);
        match tls.alpn_protocol() {
            Some(b"h2") => open_http2(tls, authority, info, options).await,
            _ => open_http1(tls, authority, Some(info)).await,
        }
    }
}

async fn open_http1<S>(
    stream: S,
    authority: &str,
    tls: Option<TlsInfo>,
) -> Result<Opened<Http>, Error>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let host = HeaderValue::from_str(authority).map_err(Error::invalid)?;
    let (sender, connection) =
        http1::handshake(TokioIo::new(stream)).await.map_err(|error| lost(error).unprocessed())?;
    let driver = connection.with_upgrades().map(drop).boxed();
    Ok(Opened {
        sender: Sender::Http1(Mutex::new(sender), host),
        driver,
        capacity: Capacity::Serial,
        tls,
    })
}

async fn open_http2(
    tls: ClientStream<TcpStream>,
    authority: &str,
    info: TlsInfo,
    options: &Options,
) -> Result<Opened<Http>, Error> {
    let authority = authority.parse().map_err(Error::invalid)?;
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(options.keepalive)
        .keep_alive_timeout(options.keepalive);
    // Each stream's window fits into the connection's, so unread bodies cannot stall the others.
    builder
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * (MAX_STREAMS as u32 + 1));
    builder.initial_max_send_streams(0).max_header_list_size(MAX_HEADER_BYTES);
    // Frames that cross our reset of a stream count as errors, and would close the connection.
    builder.max_local_error_reset_streams(None);
    let greeting = async {
        let (sender, mut connection) = builder
            .handshake(TokioIo::new(tls))
            .await
            .map_err(|error| lost(error).unprocessed())?;
        // The server's settings tell how many calls fit, and that it has accepted our certificate.
        // hyper has no event for their arrival.
        while connection.current_max_send_streams() == 0 {
            if timeout(Duration::from_millis(1), &mut connection).await.is_ok() {
                return Err(Error::new(
                    ErrorKind::Unreachable,
                    "the server closed the connection after the handshake",
                ));
            }
        }
        Ok((sender, connection))
    };
    let silent = |_| {
        Err(Error::new(ErrorKind::TimedOut, "the server agreed on HTTP/2, but sent no settings")
            .unprocessed())
    };
    let greeted = timeout(options.handshake_timeout, greeting).await.unwrap_or_else(silent);
    let (sender, mut connection) = greeted.map_err(|error| info.refusal().unwrap_or(error))?;
    let streams =
        Arc::new(AtomicUsize::new(connection.current_max_send_streams().min(MAX_STREAMS)));
    let limit = streams.clone();
    let driver = poll_fn(move |cx| {
        limit.store(connection.current_max_send_streams().min(MAX_STREAMS), Relaxed);
        Pin::new(&mut connection).poll(cx).map(drop)
    });
    Ok(Opened {
        sender: Sender::Http2(sender, authority),
        driver: driver.boxed(),
        capacity: Capacity::Multiplexed(streams),
        tls: Some(info),
    })
}

/// Sends one request, and returns with the head of its response.
pub(crate) async fn exchange(
    checkout: Checkout<Http>,
    head: &Parts,
    payload: &Payload,
    resend: Resend,
) -> Result<Response<ResponseBody>, Error> {
    let unusable = || {
        checkout
            .broke(Error::new(ErrorKind::ConnectionLost, "the connection has closed").unprocessed())
    };
    if let Sender::Http1(sender, _) = checkout.sender()
        && !lock(sender).is_ready()
    {
        // Ready in a moment, unless the server answered the last request without reading it all.
        let ready = timeout(READY_TIMEOUT, poll_fn(|cx| lock(sender).poll_ready(cx))).await;
        ready.ok().and_then(Result::ok).ok_or_else(unusable)?;
    }
    let shortened = with_wait_left(&head.uri, resend);
    let target = target(&checkout.address().prefix, shortened.as_ref().unwrap_or(&head.uri))?;
    let Some(body) = payload.take() else {
        let mut error = Error::new(
            ErrorKind::ConnectionLost,
            "the request's body was a stream, and cannot be sent again",
        );
        error.0.last_attempt = true;
        return Err(error);
    };
    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    request.headers_mut().clone_from(&head.headers);
    let sent = match checkout.sender() {
        Sender::Http1(sender, host) => {
            *request.uri_mut() = target.into();
            request.headers_mut().entry(HOST).or_insert_with(|| host.clone());
            let response = lock(sender).try_send_request(request);
            response.await
        }
        Sender::Http2(sender, authority) => {
            let host =
                request.headers_mut().remove(HOST).and_then(|host| host.as_bytes().try_into().ok());
            let uri = Uri::builder()
                .scheme(Scheme::HTTPS)
                .authority(host.unwrap_or_else(|| authority.clone()));
            *request.uri_mut() = uri.path_and_query(target).build().map_err(Error::invalid)?;
            *request.version_mut() = Version::HTTP_2;
            sender.clone().try_send_request(request).await
        }
    };
    match sent {
        Ok(mut response) => {
            if matches!(
                response.status(),
                StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
            ) {
                response.extensions_mut().insert(checkout.address().clone());
            }
            let closes = response.headers().get(CONNECTION).is_some_and(|value| value == "close");
            let checkout = (response.status() != StatusCode::SWITCHING_PROTOCOLS && !closes)
                .then_some(checkout);
            Ok(response.map(|incoming| ResponseBody::new(incoming, checkout)))
        }
        Err(mut failure) => {
            let unsent =
                failure.take_message().map(|request| payload.put_back(request.into_body()));
            let mut error = match payload.failure() {
                Some(own_fault) => own_fault,
                None => explain(&checkout, failure.into_error(), unsent.is_some()),
            };
            error.0.last_attempt = payload.is_spent();
            Err(error)
        }
    }
}

/// Explains a failed exchange, and retires its connection unless only one stream has suffered.
pub(super) fn explain(checkout: &Checkout<Http>, failure: hyper::Error, unsent: bool) -> Error {
    let (unprocessed, own_stream) = (unsent || turned_away(&failure), is_stream_error(&failure));
    let mut error = lost(failure);
    error.0.unprocessed = unprocessed;
    if own_stream { error } else { checkout.broke(error) }
}

fn target(prefix: &str, uri: &Uri) -> Result<PathAndQuery, Error> {
    match uri.path_and_query() {
        Some(target) if prefix.is_empty() => Ok(target.clone()),
        target => format!("{prefix}{}", target.map_or("/", PathAndQuery::as_str))
            .try_into()
            .map_err(Error::invalid),
    }
}

/// A refused stream, or one above a GOAWAY's last ID, was never handed to the application.
fn turned_away(error: &hyper::Error) -> bool {
    causes(error).filter_map(|cause| cause.downcast_ref::<h2::Error>()).any(|h2| {
        match h2.reason() {
            Some(h2::Reason::REFUSED_STREAM) => h2.is_remote(),
            Some(h2::Reason::NO_ERROR) => h2.is_remote() && h2.is_go_away(),
            _ => false,
        }
    })
}

/// A server that refuses streams has no use for more on that connection, so that does not count.
fn is_stream_error(error: &hyper::Error) -> bool {
    let mut h2_errors = causes(error).filter_map(|cause| cause.downcast_ref::<h2::Error>());
    h2_errors.any(|h2| h2.is_reset() && h2.reason() != Some(h2::Reason::REFUSED_STREAM))
}

fn causes(error: &hyper::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
}

pub(super) fn lost(error: hyper::Error) -> Error {
    let detail = causes(&error).map(ToString::to_string).collect::<Vec<_>>().join(": ");
    let explained = if error.is_parse() {
        Error::new(ErrorKind::InvalidReply, format!("the reply is not valid HTTP: {detail}"))
    } else {
        Error::new(ErrorKind::ConnectionLost, format!("the connection was lost: {detail}"))
    };

    explained.caused_by(error)
}

const MAX_STREAMS: usize = 100;
const STREAM_WINDOW: u32 = 1 << 20;
const MAX_HEADER_BYTES: u32 = 256 << 10;
const READY_TIMEOUT: Duration = Duration::from_millis(500);
