//! One HTTP/1.1 or HTTP/2 connection.

use std::error::Error as _;
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::client::conn::{http1, http2};
use hyper::header::HeaderValue;
use hyper::http::uri::Authority;
use hyper::rt::Executor;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::AlertDescription;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::failure::lost;
use super::request_body::Outgoing;
use super::short_reads::ShortReads;
use super::window::Window;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::net::address::{Address, Endpoint};
use crate::net::dialer::Dialer;
use crate::net::options::Options;
use crate::net::protocol::{Capacity, Opened, Protocol, TlsInfo};
use crate::net::silence::WatchedTcp;
use crate::net::tcp::connect_tcp;
use crate::tls::stream::ClientStream;

pub(crate) struct Http;

pub(crate) enum Sender {
    Http1(Mutex<http1::SendRequest<Outgoing>>, HeaderValue),
    Http2(http2::SendRequest<Outgoing>, Authority, Window),
}

impl Protocol for Http {
    type Sender = Sender;

    /// Go starts no handler on a connection while 250 still run, even for streams that were reset.
    const COUNTS_ABANDONED_CALLS: bool = true;

    fn is_outdated(sender: &Sender) -> bool {
        match sender {
            Sender::Http1(..) => false,
            Sender::Http2(.., window) => window.is_outdated(),
        }
    }

    async fn open(dialer: &Arc<Dialer>) -> Result<Opened<Self>, Error> {
        let address = &dialer.address;
        let options = &dialer.options;
        if let Endpoint::Unix(path) = &address.endpoint {
            let stream = dialer.connect_unix(path).await?;
            return open_http1(stream, address.host(), None, None, options).await;
        }
        let authority = &authority(address);
        if !address.tls {
            let tcp = connect_tcp(address, options).await?;
            let peer = tcp.peer();
            return open_http1(tcp, authority, None, peer, options).await;
        }
        let tls = dialer.connect_tls().await?;
        let info = TlsInfo::of(&tls, options);
        let peer = tls.get_ref().peer();
        match tls.alpn_protocol() {
            Some(b"h2") => open_http2(tls, authority, info, dialer).await,
            _ => open_http1(tls, authority, Some(info), peer, options).await,
        }
    }

    async fn open_serial(dialer: &Arc<Dialer>) -> Result<Opened<Self>, Error> {
        let options = &dialer.options;
        match dialer.connect_tls_offering("http/1.1").await {
            Ok(tls) if tls.alpn_protocol().is_some() => {
                let info = TlsInfo::of(&tls, options);
                let peer = tls.get_ref().peer();
                return open_http1(tls, &authority(&dialer.address), Some(info), peer, options)
                    .await;
            }
            Err(error) if !refuses_protocol(&error) => return Err(error),
            // The server has not agreed, so it may have only HTTP/2.
            Ok(_) | Err(_) => {}
        }
        Self::open(dialer).await
    }
}

fn authority(address: &Address) -> String {
    let whole = address.to_string();
    let usual_port = if address.tls { ":443" } else { ":80" };
    whole.strip_suffix(usual_port).unwrap_or(&whole).to_owned()
}

fn refuses_protocol(error: &Error) -> bool {
    let io_error = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    let tls_error = io_error.and_then(|io_error| io_error.get_ref()?.downcast_ref());
    tls_error == Some(&rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol))
}

async fn open_http1<S>(
    stream: S,
    authority: &str,
    tls: Option<TlsInfo>,
    peer: Option<IpAddr>,
    options: &Options,
) -> Result<Opened<Http>, Error>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let host = HeaderValue::from_str(authority).map_err(Error::invalid)?;
    // The buffer's size limits the reply's head. A read just short of 16 KiB keeps it at that.
    let (buffer, limit) =
        if options.frugal { (64 << 10, (16 << 10) - 1) } else { (512 << 10, usize::MAX) };
    let (sender, connection) = http1::Builder::new()
        .max_buf_size(buffer)
        .handshake(TokioIo::new(ShortReads { stream, limit }))
        .await
        .map_err(|error| lost(error).unprocessed())?;
    let driver = connection.with_upgrades().map(drop).boxed();
    Ok(Opened {
        sender: Sender::Http1(Mutex::new(sender), host),
        driver,
        capacity: Capacity::Serial,
        tls,
        peer,
    })
}

async fn open_http2(
    tls: ClientStream<WatchedTcp>,
    authority: &str,
    info: TlsInfo,
    dialer: &Dialer,
) -> Result<Opened<Http>, Error> {
    let options = &dialer.options;
    let peer = tls.get_ref().peer();
    let window = Window::new(dialer.round_trip(tls.get_ref()), options.frugal);
    let authority = authority.parse().map_err(Error::invalid)?;
    let mut builder = http2::Builder::new(BoxingExecutor);
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(options.keepalive)
        .keep_alive_timeout(options.keepalive);
    builder
        .initial_stream_window_size(window.bytes)
        .initial_connection_window_size(window.for_connection(MAX_STREAMS));
    builder.initial_max_send_streams(0).max_header_list_size(MAX_HEADER_BYTES);
    // Frames that cross our reset of a stream count as errors, and would close the connection.
    builder.max_local_error_reset_streams(None);
    let greeting = async {
        // Boxed, since hyper makes each request's task as large as the connection's.
        let (sender, mut connection) = builder
            .handshake(TokioIo::new(Box::new(tls)))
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
    let greeted = greeted.inspect_err(|_| dialer.address.note_failure_of(peer));
    let (sender, mut connection) = greeted.map_err(|error| info.refusal().unwrap_or(error))?;
    let streams =
        Arc::new(AtomicUsize::new(connection.current_max_send_streams().min(MAX_STREAMS)));
    let limit = streams.clone();
    let driver = poll_fn(move |cx| {
        limit.store(connection.current_max_send_streams().min(MAX_STREAMS), Relaxed);
        Pin::new(&mut connection).poll(cx).map(drop)
    });
    Ok(Opened {
        sender: Sender::Http2(sender, authority, window),
        driver: driver.boxed(),
        capacity: Capacity::Multiplexed(streams),
        tls: Some(info),
        peer,
    })
}

/// hyper starts a task of over a kilobyte for each request, which tokio copies many times unless
/// it is boxed.
#[derive(Clone)]
struct BoxingExecutor;

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for BoxingExecutor {
    fn execute(&self, task: F) {
        TokioExecutor::new().execute(Box::pin(task));
    }
}

const MAX_STREAMS: usize = 100;
const MAX_HEADER_BYTES: u32 = 256 << 10;
