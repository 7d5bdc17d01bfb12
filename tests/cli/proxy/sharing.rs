//! Clients that stall, beside others on the same upstream.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;

use super::rig::{Proxy, Rig};
use super::wire::{Wire, get, post};
use crate::support::until;

#[derive(Default)]
struct Seen {
    connections: AtomicUsize,
    /// Pieces of endless replies that the server has been able to send.
    pieces: AtomicUsize,
    /// The connection of each upload.
    uploads: Mutex<Vec<usize>>,
    /// Lets `/held` be answered.
    release: tokio::sync::Notify,
}

/// A proxy whose upstream speaks `protocol`, or several with a space between them.
async fn start(rig: &Rig, protocol: &str) -> (Proxy, Arc<Seen>) {
    let upstream = rig.scripted(&Vec::from_iter(protocol.split(' '))).await;
    let proxy = rig.proxy(&rig.socket(), &upstream.url("https"), &[]).await;
    let seen = Arc::new(Seen::default());
    let record = seen.clone();
    tokio::spawn(async move {
        loop {
            let wire = upstream.accept().await;
            let seen = record.clone();
            let connection = seen.connections.fetch_add(1, SeqCst);
            let service = hyper::service::service_fn(move |request| {
                answer(request, connection, seen.clone())
            });
            tokio::spawn(async move {
                let server = auto::Builder::new(TokioExecutor::new());
                let _ = server.serve_connection(TokioIo::new(wire.0), service).await;
            });
        }
    });
    (proxy, seen)
}

/// `/endless/N` is a reply without end in pieces of N bytes. Any other path gets its body read.
async fn answer(
    request: Request<Incoming>,
    connection: usize,
    seen: Arc<Seen>,
) -> hyper::Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
    if let Some(length) = request.uri().path().strip_prefix("/endless/") {
        let piece = Bytes::from(vec![b'x'; length.parse().unwrap()]);
        let frames = stream::repeat(piece).map(move |piece| {
            seen.pieces.fetch_add(1, SeqCst);
            Ok(Frame::data(piece))
        });
        return Ok(Response::new(StreamBody::new(frames).boxed_unsync()));
    }
    if request.uri().path() == "/version" {
        let version = format!("{:?}", request.version());
        request.into_body().collect().await?;
        return Ok(Response::new(Full::from(version).boxed_unsync()));
    }
    if request.uri().path() == "/held" {
        seen.release.notified().await;
    }
    if request.uri().path() == "/upload" {
        seen.uploads.lock().unwrap().push(connection);
    }
    request.into_body().collect().await?;
    Ok(Response::new(Full::from("done").boxed_unsync()))
}

/// Starts downloads that nobody reads, and returns once the server can send no more. A neighbour
/// writes all the while.
async fn stall(proxy: &Proxy, seen: &Seen, count: usize, piece: usize) -> Vec<Wire> {
    let mut readers = Vec::new();
    // One after another, since the server shakes one hand at a time.
    for _ in 0..count {
        let mut reader = proxy.connect().await;
        reader.send(get(&format!("/endless/{piece}"))).await;
        assert_eq!(reader.head().await.status(), 200);
        readers.push(reader);
    }
    let mut neighbour = proxy.connect().await;
    until("the downloads have stalled", async || {
        let before = seen.pieces.load(SeqCst);
        for _ in 0..10 {
            neighbour.ask(&post("/", "x")).await.is(200, "done");
        }
        seen.pieces.load(SeqCst) == before
    })
    .await;
    readers
}

/// Starts uploads, each of which lacks its last chunk.
async fn begin_uploads(proxy: &Proxy, count: usize) -> Vec<Wire> {
    let head = "PUT /upload HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n";
    let mut clients = Vec::new();
    for _ in 0..count {
        let mut client = proxy.connect().await;
        client.send(format!("{head}1\r\nx\r\n")).await;
        clients.push(client);
    }
    clients
}

#[tokio::test]
async fn stalled_readers_of_short_lines_close_no_connection() {
    let rig = Rig::new();
    let (proxy, seen) = start(&rig, "h2").await;
    let mut held = proxy.connect().await;
    held.ask(&post("/", "x")).await.is(200, "done");
    held.send(post("/held", "x")).await;
    let _readers = stall(&proxy, &seen, 90, 100).await;
    seen.release.notify_one();
    held.message().await.is(200, "done");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn any_number_of_stalled_downloads_fits_in_the_budget() {
    crate::descriptors::raise_limit();
    for protocol in ["http/1.1", "h2"] {
        let rig = Rig::new();
        let (mut proxy, seen) = start(&rig, protocol).await;
        let before = proxy.memory("RssAnon:");
        let mut readers = stall(&proxy, &seen, 1200, 1 << 20).await;
        let all = proxy.memory("RssAnon:").saturating_sub(before) >> 10;
        // With an idle proxy, that is within the 128 MiB of `deploy/`.
        assert!(all < 112, "{all} MiB over {protocol}");
        proxy.running.logged_line("have read nothing for longest").await;
        assert!(readers[0].rest().await.len() < 4 << 20);
        readers[1199].exactly(4 << 20).await;
    }
}

#[tokio::test]
async fn uploads_share_no_connection_and_queue_beyond_64() {
    let rig = Rig::new();
    let (proxy, seen) = start(&rig, "h2 http/1.1").await;
    let mut clients = begin_uploads(&proxy, 80).await;
    until("the uploads arrive", async || seen.uploads.lock().unwrap().len() >= 64).await;
    proxy.connect().await.ask(&post("/", "x")).await.is(200, "done");
    let uploads = seen.uploads.lock().unwrap().clone();
    assert_eq!(uploads.len(), 64);
    assert_eq!(BTreeSet::from_iter(uploads).len(), 64);

    for client in &mut clients {
        client.send("0\r\n\r\n").await;
    }
    for client in &mut clients {
        client.message().await.is(200, "done");
    }
    assert_eq!(seen.uploads.lock().unwrap().len(), 80);
}

#[tokio::test]
async fn uploads_that_are_abandoned_make_room_for_those_that_queue() {
    let rig = Rig::new();
    let (proxy, seen) = start(&rig, "h2 http/1.1").await;
    let first = begin_uploads(&proxy, 64).await;
    until("the uploads arrive", async || seen.uploads.lock().unwrap().len() == 64).await;
    let _second = begin_uploads(&proxy, 64).await;
    drop(first);
    until("the others arrive", async || seen.uploads.lock().unwrap().len() == 128).await;
}

#[tokio::test]
async fn uploads_to_an_http1_server_do_not_queue() {
    let rig = Rig::new();
    let (proxy, seen) = start(&rig, "http/1.1").await;
    let _clients = begin_uploads(&proxy, 80).await;
    until("the uploads arrive", async || seen.uploads.lock().unwrap().len() == 80).await;
}

#[tokio::test]
async fn a_large_upload_takes_http1_which_has_no_window() {
    let rig = Rig::new();
    let (proxy, _) = start(&rig, "h2 http/1.1").await;
    let mut client = proxy.connect().await;
    client.ask(&post("/version", "x")).await.is(200, "HTTP/2");
    client.ask(&post("/version", &"x".repeat(1 << 20))).await.is(200, "HTTP/1.1");
}
