//! One RPC connection.
//!
//! Calls use Nomad's first multiplexing mode. In the second, a stream that is reset just after
//! its request, as by a dropped future, makes the server close the whole connection.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::batch::{Batched, Batcher};
use super::channel::{Channel, lost};
use super::request::{Fields, MAX_HEADER_BYTES, header, round_trip};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::net::dialer::Dialer;
use crate::net::pool::Checkout;
use crate::net::protocol::{Capacity, Opened, Protocol, TlsInfo};
use crate::net::silence::WatchedTcp;
use crate::tls::stream::ClientStream;
use crate::util::sync::lock;

pub(super) struct Rpc;

/// The byte that opens a connection inside TLS.
#[derive(Clone, Copy)]
pub(super) enum Mode {
    Multiplexed = 3,
    Streaming = 5,
}

pub(super) async fn dial(
    dialer: &Arc<Dialer>,
    mode: Mode,
) -> Result<ClientStream<WatchedTcp>, Error> {
    let mut tls = dialer.connect_tls().await?;
    let written = tls.write_all(&[mode as u8]).await;
    written.map_err(|error| lost(error).unprocessed())?;
    Ok(tls)
}

impl Protocol for Rpc {
    type Sender = Streams;

    async fn open(dialer: &Arc<Dialer>) -> Result<Opened<Self>, Error> {
        let tls = dial(dialer, Mode::Multiplexed).await?;
        let options = &dialer.options;
        let info = Some(TlsInfo::of(&tls, options));
        let peer = tls.get_ref().peer();
        let mut config = yamux::Config::default();
        // Going over this limit would fail every call, so it is far above what the pool lends.
        config.set_max_num_streams(2048);
        let (stream, batcher) = Batched::new(tls);
        let connection = yamux::Connection::new(stream, config, yamux::Mode::Client);
        // The pool's limit on calls bounds this. In a bounded queue, a caller that is no longer
        // polled would hold a place.
        let (opener, requests) = mpsc::unbounded_channel();
        let heard = Arc::new(AtomicBool::new(false));
        let probe = until_dead(opener.downgrade(), heard.clone(), options.keepalive);
        let driver = async move {
            tokio::select! {
                biased;
                () = drive(connection, batcher, requests) => {}
                () = probe => {}
            }
        };
        let sender = Streams { opener, idle: Mutex::default(), heard };
        Ok(Opened {
            sender,
            driver: driver.boxed(),
            capacity: Capacity::Multiplexed(Arc::new(AtomicUsize::new(MAX_CALLS))),
            tls: info,
            peer,
        })
    }
}

pub(super) struct Streams {
    /// Dropped before `idle`, so that the driver stops before it would reset those streams.
    opener: Opener,
    idle: Mutex<Vec<Channel<yamux::Stream>>>,
    /// A reply has come since the last probe.
    heard: Arc<AtomicBool>,
}

type Opener = mpsc::UnboundedSender<oneshot::Sender<yamux::Stream>>;

/// Makes one call. The inner error is the server's.
pub(super) async fn exchange<T: DeserializeOwned>(
    checkout: Checkout<Rpc>,
    request: &[u8],
    repeatable: bool,
    limit: usize,
) -> Result<Result<T, String>, Error> {
    let streams = checkout.sender();
    let unsent = |error: Error| checkout.broke(error.unprocessed());
    let reused = if repeatable { lock(&streams.idle).pop() } else { None };
    let mut channel = match reused {
        Some(channel) => channel,
        None if repeatable => open(&streams.opener).await.map_err(unsent)?,
        // After a server reloads its certificate, its old connections look healthy but close at
        // the next new stream. One that has just answered will answer once more, so a write that
        // follows a ping is not lost to a reload.
        None => open_and_ping(&streams.opener).await.map_err(unsent)?,
    };
    let outcome = round_trip(&mut channel, request, limit).await;
    let outcome = outcome.map_err(|error| {
        if error.kind() == ErrorKind::ConnectionLost { checkout.broke(error) } else { error }
    })?;
    streams.heard.store(true, Relaxed);
    // The server closes the stream after some errors.
    let mut idle = lock(&streams.idle);
    if outcome.is_ok() && channel.is_reusable() && idle.len() < MAX_IDLE_STREAMS {
        idle.push(channel);
    } else {
        channel.finish();
    }
    Ok(outcome)
}

async fn open(opener: &Opener) -> Result<Channel<yamux::Stream>, Error> {
    let (request, stream) = oneshot::channel();
    // A refused request drops its sender, which the next line reports.
    let _ = opener.send(request);
    stream
        .await
        .map(Channel::new)
        .map_err(|_| Error::new(ErrorKind::ConnectionLost, "the connection has closed"))
}

async fn open_and_ping(opener: &Opener) -> Result<Channel<yamux::Stream>, Error> {
    let mut channel = open(opener).await?;
    let ping = Fields::default().encode(&header("Status.Ping"), &[]);
    let pong = round_trip::<IgnoredAny, _>(&mut channel, &ping, MAX_HEADER_BYTES).await?;
    pong.map(|_| channel)
        .map_err(|_| Error::new(ErrorKind::Unavailable, "the server answered a ping with an error"))
}

/// yamux itself never notices a dead peer.
async fn until_dead(
    opener: mpsc::WeakUnboundedSender<oneshot::Sender<yamux::Stream>>,
    heard: Arc<AtomicBool>,
    interval: Duration,
) {
    loop {
        sleep(interval).await;
        if heard.swap(false, Relaxed) {
            continue;
        }
        let Some(opener) = opener.upgrade() else { return };
        let Ok(Ok(channel)) = timeout(interval, open_and_ping(&opener)).await else { return };
        channel.finish();
    }
}

/// Moves all data and opens streams, until the connection fails or its last user is gone.
async fn drive(
    mut connection: yamux::Connection<Batched<ClientStream<WatchedTcp>>>,
    batcher: Batcher,
    mut requests: mpsc::UnboundedReceiver<oneshot::Sender<yamux::Stream>>,
) {
    let mut waiting = None;
    poll_fn(|cx| {
        loop {
            // Idle streams end with the connection. Nomad would log an error for resetting them,
            // and another for closing them, when its answer met our closed socket.
            if requests.is_closed() {
                return Poll::Ready(());
            }
            // A server opens no streams to us in this mode, so anything inbound is the end.
            if batcher.poll(|| connection.poll_next_inbound(cx)).is_ready() {
                return Poll::Ready(());
            }
            if waiting.is_none() {
                let Some(request) = std::task::ready!(requests.poll_recv(cx)) else {
                    return Poll::Ready(());
                };
                waiting = Some(request);
            }
            let Ok(stream) = std::task::ready!(connection.poll_new_outbound(cx)) else {
                return Poll::Ready(());
            };
            waiting.take().map(|request| request.send(stream));
        }
    })
    .await;
    drop((waiting, requests));
    let _ = timeout(CLOSE_TIMEOUT, poll_fn(|cx| connection.poll_close(cx))).await;
}

/// A server resets streams beyond 256 that it has not yet accepted.
const MAX_CALLS: usize = 200;
const MAX_IDLE_STREAMS: usize = 32;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The port of an address that names none.
pub(crate) const DEFAULT_PORT: u16 = 4647;
/// The one byte that precedes the TLS handshake.
pub(crate) const TLS_FOLLOWS: u8 = 4;
