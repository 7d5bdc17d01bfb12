//! The limits of an inbound route are those of an outbound one, over HTTP/1.1 and HTTP/2.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::inbound_rig::{ANY, Http2, Inbound, OK, PREFACE, agree_on_http2};
use super::wire::{Wire, get, soon};

#[tokio::test]
async fn a_head_may_have_64_kib_over_either_version() {
    let inbound = Inbound::start("https", &ANY).await;
    let (large, too_large) = ("c".repeat(60 << 10), "c".repeat(65 << 10));
    let mut http2 = Http2::connect(&inbound.rig, &inbound.proxy.address).await;
    let reply = http2.get("/", &large).await;
    let mut backend = inbound.accept().await;
    assert_eq!(backend.message().await.header("cookie"), Some(&*large));
    // The refusal is its own, and the request before it goes on.
    assert_eq!(soon(http2.get("/", &too_large).await).await.unwrap().status(), 431);
    backend.send(OK).await;
    assert_eq!(soon(reply).await.unwrap().status(), 200);

    let with = |cookie| format!("GET / HTTP/1.1\r\nHost: a\r\nCookie: {cookie}\r\n\r\n");
    let mut http1 = inbound.client().await;
    http1.send(with(&large)).await;
    assert_eq!(backend.message().await.header("cookie"), Some(&*large));
    backend.send(OK).await;
    http1.message().await.is(200, "");
    http1.ask(with(&too_large).trim_end()).await.is(431, "");
    inbound.client().await.ask(&with(&too_large)).await.is(431, "");
}

#[tokio::test]
async fn a_client_that_cancels_1000_requests_at_once_gets_its_other_one() {
    let inbound = Inbound::start("https", &ANY).await;
    let mut tls = agree_on_http2(&inbound.rig, &inbound.proxy.address).await;
    tls.write_all(&[PREFACE, &request(1)].concat()).await.unwrap();
    let mut backend = inbound.accept().await;
    backend.message().await;
    tls.write_all(&cancelled_requests(1000)).await.unwrap();
    assert_eq!(next_of(&mut tls, &[PING, GOAWAY]).await.0, PING);
    backend.send(OK).await;
    let (kind, stream, _) = next_of(&mut tls, &[HEADERS, GOAWAY]).await;
    assert_eq!((kind, stream), (HEADERS, 1));
}

#[tokio::test]
async fn a_client_that_cancels_more_is_closed() {
    let inbound = Inbound::start("https", &ANY).await;
    let mut tls = agree_on_http2(&inbound.rig, &inbound.proxy.address).await;
    tls.write_all(&[PREFACE, &request(1)].concat()).await.unwrap();
    let _backend = inbound.accept().await;
    tls.write_all(&cancelled_requests(1001)).await.unwrap();
    assert_eq!(next_of(&mut tls, &[PING, GOAWAY]).await.0, GOAWAY);
}

#[tokio::test]
async fn a_client_that_never_sends_a_request_is_closed() {
    let flags = ["--allow-peer", "any", "--header-timeout", "200ms"];
    let inbound = Inbound::start("https", &flags).await;
    for sent in [&[], &PREFACE[..5], &PREFACE[..24], PREFACE] {
        let mut wire = Wire::new(agree_on_http2(&inbound.rig, &inbound.proxy.address).await);
        wire.send(sent).await;
        wire.breaks().await;
    }
}

#[tokio::test]
async fn an_http2_client_may_send_200_requests_of_1_mib_each_within_8_mib() {
    let inbound = Inbound::start("https", &ANY).await;
    let mut tls = agree_on_http2(&inbound.rig, &inbound.proxy.address).await;
    tls.write_all(PREFACE).await.unwrap();
    // A server's first frame has its settings, each as an ID of two bytes and a value of four.
    let mut head = [0; 9];
    soon(tls.read_exact(&mut head)).await.unwrap();
    let mut settings = vec![0; head[2].into()];
    soon(tls.read_exact(&mut settings)).await.unwrap();
    let value = |id| &settings.chunks(6).find(|setting| setting[..2] == [0, id]).unwrap()[2..];
    assert_eq!(value(MAX_CONCURRENT_STREAMS), 200_u32.to_be_bytes());
    assert_eq!(value(INITIAL_WINDOW_SIZE), (1_u32 << 20).to_be_bytes());
    // The connection's window begins at 65,535 bytes.
    let (_, stream, increment) = next_of(&mut tls, &[WINDOW_UPDATE]).await;
    assert_eq!((stream, increment), (0, ((8_u32 << 20) - 65_535).to_be_bytes().to_vec()));
}

/// With a ping at the end, and small enough to arrive in one segment.
fn cancelled_requests(count: usize) -> Vec<u8> {
    let mut burst = Vec::new();
    for stream in (3..).step_by(2).take(count) {
        burst.extend(request(stream));
        burst.extend(frame(RST_STREAM, 0, stream, &8_u32.to_be_bytes()));
    }
    burst.extend(frame(PING, 0, 0, &[0; 8]));
    burst
}

fn request(stream: u32) -> Vec<u8> {
    // GET, https, / and the authority "a", from HPACK's static table.
    frame(HEADERS, END_STREAM_AND_HEADERS, stream, b"\x82\x87\x84\x01\x01a")
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags], &stream.to_be_bytes()[..], payload].concat()
}

/// The kind, the stream and the payload of the next frame of these kinds.
async fn next_of(tls: &mut (impl AsyncReadExt + Unpin), kinds: &[u8]) -> (u8, u32, Vec<u8>) {
    loop {
        let length_and_kind = soon(tls.read_u32()).await.unwrap();
        let _flags = tls.read_u8().await.unwrap();
        let stream = tls.read_u32().await.unwrap();
        let mut payload = vec![0; length_and_kind as usize >> 8];
        tls.read_exact(&mut payload).await.unwrap();
        if kinds.contains(&(length_and_kind as u8)) {
            return (length_and_kind as u8, stream, payload);
        }
    }
}

const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const MAX_CONCURRENT_STREAMS: u8 = 3;
const INITIAL_WINDOW_SIZE: u8 = 4;
const END_STREAM_AND_HEADERS: u8 = 5;

#[tokio::test]
async fn a_reply_that_varies_by_client_may_not_be_cached_beyond_the_proxy() {
    let inbound = Inbound::start("https", &ANY).await;
    for (vary, passed_on) in [("Accept, Client-Cert", "*"), ("Accept", "Accept")] {
        let mut client = inbound.client().await;
        client.send(get("/")).await;
        let mut backend = inbound.accept().await;
        backend.head().await;
        backend.send(OK.replace("OK", &format!("OK\r\nConnection: close\r\nVary: {vary}"))).await;
        assert_eq!(client.message().await.header("vary"), Some(passed_on));
    }
}
