//! `tls://` routes.

use freshtls::Timestamp;
use freshtls::testing::{Leaf, Speaks};
use tokio::io::AsyncWriteExt;

use super::inbound_rig::revoke;
use super::rig::{Rig, TCP, dead_end};
use super::wire::get;
use crate::support::until;

#[tokio::test]
async fn either_end_of_a_tunnel_can_close_its_half() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(&rig.socket(), &upstream.url("tls"), &[]).await;
    for client_first in [true, false] {
        let (client, server) = (proxy.connect().await, upstream.accept().await);
        let (mut first, mut second) =
            if client_first { (client, server) } else { (server, client) };
        first.send("question").await;
        first.0.shutdown().await.unwrap();
        assert_eq!(second.rest().await, "question");
        second.send("answer").await;
        second.0.shutdown().await.unwrap();
        assert_eq!(first.rest().await, "answer");
    }
}

#[tokio::test]
async fn a_tunnel_offers_only_the_alpn_that_it_is_given() {
    let rig = Rig::new();
    let upstream = rig.scripted(&["h2", "http/1.1"]).await;
    for (flags, agreed) in [(&[][..], None), (&["--alpn", "h2"], Some(b"h2".to_vec()))] {
        let proxy = rig.proxy(TCP, &upstream.url("tls"), flags).await;
        let _client = proxy.connect().await;
        assert_eq!(upstream.accept_with_alpn().await.1, agreed);
    }
}

#[tokio::test]
async fn a_tunnel_fails_over_and_keeps_its_certificate_until_it_ends() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    let server = rig.server(Speaks::Http1).await;
    let live = format!("tls://{}", server.address());
    let mut proxy = rig.proxy(TCP, &format!("tls://{dead}"), &["--to", &live]).await;
    let mut old = proxy.connect().await;
    old.get("/").await.is(200, rig.first.serial());
    let next = rig.rotate();
    proxy.running.logged_line(&next).await;
    proxy.connect().await.get("/").await.is(200, &next);
    old.get("/").await.is(200, rig.first.serial());
}

#[tokio::test]
async fn a_server_is_blamed_for_hanging_up_only_if_the_client_was_still_there() {
    let rig = Rig::new();
    let (first, second) = (rig.scripted(&[]).await, rig.scripted(&[]).await);
    let proxy = rig.proxy(TCP, &first.url("tls"), &["--to", &second.url("tls")]).await;
    for client_leaves in [true, false] {
        let (mut client, mut server) = (proxy.connect().await, first.accept().await);
        if client_leaves {
            client.0.shutdown().await.unwrap();
            server.rest().await;
        }
        drop(server);
        assert!(client.breaks().await);
    }
    let _client = proxy.connect().await;
    second.accept().await;
}

#[tokio::test]
async fn a_tunnel_ends_at_its_maximum_age() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(TCP, &upstream.url("tls"), &["--max-age", "2s"]).await;
    let (mut client, mut server) = (proxy.connect().await, upstream.accept().await);
    server.send("young").await;
    assert_eq!((client.rest().await, server.rest().await), ("young".into(), String::new()));
}

#[tokio::test]
async fn a_tunnel_carries_nothing_to_a_server_that_is_revoked() {
    let rig = Rig::new();
    let (server, served) = (rig.server(Speaks::Http1).await, rig.ca.issue(Leaf::server()));
    server.reconfigure(&served, &rig.ca.root_pem());
    revoke(&rig, &[]);
    let to = format!("tls://{}", server.address());
    let mut proxy = rig.proxy(TCP, &to, &["--crl", &rig.path("crl.pem")]).await;
    let mut tunnel = proxy.connect().await;
    tunnel.get("/").await.is(200, "");
    revoke(&rig, &[&served]);
    proxy.running.logged_line("generation=2").await;
    tunnel.send(get("/")).await;
    assert!(tunnel.breaks().await);
    assert_eq!(server.seen().len(), 1);
    proxy.running.logged_line(served.serial()).await;
}

#[tokio::test]
async fn a_websocket_ends_when_its_server_expires() {
    let rig = Rig::new();
    let end = Timestamp::from_unix(Timestamp::now().unix() + 4);
    let upstream = rig.scripted_as(Leaf::server().valid(Timestamp::from_unix(0), end), &[]).await;
    let proxy = rig.proxy(TCP, &upstream.url("https"), &[]).await;
    let mut client = proxy.connect().await;
    let upgrade = "Connection: upgrade\r\nUpgrade: websocket\r\n\r\n";
    client.send(format!("GET / HTTP/1.1\r\nHost: localhost\r\n{upgrade}")).await;
    let mut server = upstream.accept().await;
    server.head().await;
    server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}")).await;
    client.head().await;
    until("it has expired", async || Timestamp::now() > end).await;
    client.send("too late").await;
    assert_eq!(server.rest().await, "");
}
