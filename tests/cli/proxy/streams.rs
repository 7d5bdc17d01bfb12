//! Bodies and upgrades, which pass as they come.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rig::{Proxy, Rig, TCP};
use super::wire::{Wire, get, soon};

const CHUNKED_POST: &str = "POST / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n";
pub(super) const CHUNKED_OK: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n";

/// Sends `start`, and returns the client and the upstream's end.
pub(super) async fn exchange(rig: &Rig, start: &str) -> (Proxy, Wire, Wire) {
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(TCP, &upstream.url("https"), &[]).await;
    let mut client = proxy.connect().await;
    client.send(start).await;
    (proxy, client, upstream.accept().await)
}

#[tokio::test]
async fn chunks_pass_both_ways_before_either_body_ends() {
    let rig = Rig::new();
    let (_proxy, mut client, mut server) =
        exchange(&rig, &format!("{CHUNKED_POST}\r\n2\r\nup\r\n")).await;
    server.head().await;
    assert_eq!(server.chunk().await.unwrap(), "up");
    server.send(format!("{CHUNKED_OK}\r\n4\r\ndown\r\n")).await;
    assert_eq!(client.head().await.status(), 200);
    assert_eq!(client.chunk().await.unwrap(), "down");
    client.send("4\r\nmore\r\n0\r\n\r\n").await;
    assert_eq!((server.chunk().await, server.chunk().await), (Some("more".into()), None));
    server.send("0\r\n\r\n").await;
    assert_eq!(client.chunk().await, None);
}

#[tokio::test]
async fn trailers_pass_both_ways() {
    let rig = Rig::new();
    let tail = |value| format!("Trailer: x-sum\r\n\r\n1\r\na\r\n0\r\nx-sum: {value}\r\n\r\n");
    let request = format!("{CHUNKED_POST}TE: trailers\r\nConnection: TE\r\n{}", tail(1));
    let (_proxy, mut client, mut server) = exchange(&rig, &request).await;
    let seen = server.message().await;
    assert_eq!(seen.trailers.concat().to_lowercase(), "x-sum: 1");
    assert_eq!(seen.header("te"), Some("trailers"));
    server.send(format!("{CHUNKED_OK}{}", tail(2))).await;
    assert_eq!(client.message().await.trailers.concat().to_lowercase(), "x-sum: 2");
}

#[tokio::test]
async fn a_response_that_is_cut_does_not_look_complete() {
    let rig = Rig::new();
    let (_proxy, mut client, mut server) = exchange(&rig, &get("/")).await;
    server.head().await;
    server.send(format!("{CHUNKED_OK}\r\n4\r\nhalf\r\n")).await;
    client.head().await;
    assert_eq!(client.chunk().await.unwrap(), "half");
    drop(server);
    assert_eq!(client.rest().await, "");
}

#[tokio::test]
async fn an_upload_that_is_cut_does_not_look_complete() {
    let rig = Rig::new();
    let (_proxy, client, mut server) =
        exchange(&rig, &format!("{CHUNKED_POST}\r\n4\r\nhalf\r\n")).await;
    server.head().await;
    assert_eq!(server.chunk().await.unwrap(), "half");
    drop(client);
    assert_eq!(server.rest().await, "");
}

#[tokio::test]
async fn a_client_that_leaves_ends_its_blocked_request() {
    let rig = Rig::new();
    let (_proxy, client, mut server) = exchange(&rig, &get("/wait")).await;
    server.head().await;
    drop(client);
    assert_eq!(server.rest().await, "");
}

#[tokio::test]
async fn a_websocket_upgrade_carries_bytes_across_a_rotation() {
    let rig = Rig::new();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let request = format!("GET /exec HTTP/1.1\r\nHost: localhost\r\n{upgrade}\r\n");
    let (mut proxy, mut client, mut server) = exchange(&rig, &request).await;
    assert_eq!(server.head().await.header("upgrade"), Some("websocket"));
    // The first bytes share a packet with the head, where a careless proxy loses them.
    server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\nhello")).await;
    let head = client.head().await;
    assert_eq!((head.status(), head.header("upgrade")), (101, Some("websocket")));
    assert_eq!(client.exactly(5).await, "hello");
    proxy.running.logged_line(&rig.rotate()).await;
    client.send("ping").await;
    client.0.shutdown().await.unwrap();
    assert_eq!(server.rest().await, "ping");
    server.send("pong").await;
    assert_eq!(client.exactly(4).await, "pong");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_gigabyte_each_way_leaves_memory_flat() {
    const BLOCK: usize = 1 << 20;
    async fn pour(from: &mut Wire, to: &mut Wire) {
        let block: Vec<u8> = (0..BLOCK).map(|at| (at % 251) as u8).collect();
        let write = async {
            for _ in 0..1024 {
                from.send(&block).await;
            }
        };
        let read = async {
            let mut received = vec![0; BLOCK];
            for _ in 0..1024 {
                soon(to.0.read_exact(&mut received)).await.unwrap();
                assert!(received == block);
            }
        };
        tokio::join!(write, read);
    }

    let (rig, length) = (Rig::new(), format!("Content-Length: {}\r\n\r\n", 1024 * BLOCK));
    let (proxy, mut client, mut server) =
        exchange(&rig, &format!("PUT / HTTP/1.1\r\nHost: localhost\r\n{length}")).await;
    server.head().await;
    let before = proxy.memory("VmHWM:");
    pour(&mut client, &mut server).await;
    server.send(format!("HTTP/1.1 200 OK\r\n{length}")).await;
    assert_eq!(client.head().await.status(), 200);
    pour(&mut server, &mut client).await;
    let after = proxy.memory("VmHWM:");
    println!("peak memory: {before} kB before, {after} kB after");
    assert!(after < before + 16 * 1024, "{before} kB grew to {after} kB");
}
