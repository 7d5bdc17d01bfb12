//! An end that was an error never looks like a clean one, and a half-close is no error.

use tokio::io::AsyncWriteExt;

use super::rig::{Rig, TCP, dead_end};
use super::streams::{CHUNKED_OK, exchange};
use super::wire::post;

#[tokio::test]
async fn a_client_that_half_closes_after_a_write_gets_the_reply() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    for listen in [TCP.into(), rig.socket()] {
        let proxy = rig.proxy(&listen, &upstream.url("https"), &[]).await;
        let (mut writer, mut reader) = (proxy.connect().await, proxy.connect().await);
        writer.send(post("/write", "data")).await;
        writer.0.shutdown().await.unwrap();
        let mut server = upstream.accept().await;
        assert_eq!(server.message().await.body, "data");

        // A read is given up after a silence, so by then the write has outlasted one too.
        reader.send(super::wire::get("/wait")).await;
        let mut blocked = upstream.accept().await;
        reader.0.shutdown().await.unwrap();
        assert!(blocked.rest().await.starts_with("GET /wait"));

        server.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone").await;
        writer.message().await.is(200, "done");
    }
}

#[tokio::test]
async fn a_cut_response_that_only_a_close_would_end_is_a_reset() {
    let rig = Rig::new();
    let (_proxy, mut client, mut server) = exchange(&rig, "GET / HTTP/1.0\r\n\r\n").await;
    server.head().await;
    server.send(format!("{CHUNKED_OK}\r\n4\r\nhalf\r\n")).await;
    client.head().await;
    assert_eq!(client.exactly(4).await, "half");
    drop(server);
    assert!(client.breaks().await);
}

#[tokio::test]
async fn a_tunnel_that_breaks_is_a_reset_after_all_that_came_before() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(TCP, &upstream.url("tls"), &[]).await;
    let (mut client, mut server) = (proxy.connect().await, upstream.accept().await);
    server.send("half").await;
    drop(server);
    assert_eq!(client.exactly(4).await, "half");
    assert!(client.breaks().await);
}

#[tokio::test]
async fn a_tunnel_that_is_cut_at_its_maximum_age_is_a_reset_at_both_ends() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(TCP, &upstream.url("tls"), &["--max-age", "1s"]).await;
    let (mut client, mut server) = (proxy.connect().await, upstream.accept().await);
    assert!(client.breaks().await && server.breaks().await);
}

#[tokio::test]
async fn a_tunnel_with_no_upstream_is_a_reset() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    let proxy = rig.proxy(TCP, &format!("tls://{dead}"), &[]).await;
    assert!(proxy.connect().await.breaks().await);
}
