//! Local connections outlive certificates, and upstream connections outlive local ones.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use freshtls::Timestamp;
use freshtls::testing::{Leaf, Speaks};
use tokio::task::JoinSet;

use super::rig::{BOTH, Rig, TCP};
use super::wire::{get, post, soon};
use crate::support::until;

#[tokio::test]
async fn ten_rotations_a_second_fail_no_request_and_close_no_local_connection() {
    for speaks in BOTH {
        let rig = Rig::new();
        let server = rig.server(speaks).await;
        let proxy = rig.proxy(&rig.socket(), &server.url(), &[]).await;
        let (last, mut clients) = (Arc::new(OnceLock::<String>::new()), JoinSet::new());
        for request in [get("/read"), post("/write", "body")].into_iter().cycle().take(8) {
            let (mut client, last) = (proxy.connect().await, last.clone());
            clients.spawn(async move {
                for count in 1_usize.. {
                    let reply = client.ask(&request).await;
                    reply.is(200, "");
                    if last.get().is_some_and(|last| reply.body.contains(last)) {
                        return count;
                    }
                }
                unreachable!()
            });
        }
        let mut pace = tokio::time::interval(Duration::from_millis(100));
        pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        for _ in 0..40 {
            rig.rotate();
            pace.tick().await;
        }
        // On a busy machine, none of those may have settled.
        for _ in 0..2 {
            let serial = rig.rotate();
            until("the server sees it", async || {
                server.seen().iter().any(|seen| seen.serial == serial)
            })
            .await;
        }
        last.set(rig.rotate()).unwrap();
        let sent: usize = soon(clients.join_all()).await.iter().sum();
        let seen = server.seen();
        let serials: HashSet<_> = seen.iter().map(|seen| &seen.serial).collect();
        println!("{speaks:?}: {sent} requests under {} certificates", serials.len());
        assert_eq!(seen.len(), sent, "each request arrives once");
        assert!(serials.len() > 2, "certificates changed while the load ran");
    }
}

#[tokio::test]
async fn one_shot_clients_with_an_empty_host_share_one_handshake() {
    for speaks in BOTH {
        let rig = Rig::new();
        let server = rig.server(speaks).await;
        let proxy = rig.proxy(&rig.socket(), &server.url(), &[]).await;
        for _ in 0..30 {
            let mut client = proxy.connect().await;
            // As Nomad 1.5 writes it.
            let reply = client.ask("GET / HTTP/1.1\r\nHost: \r\nConnection: close\r\n\r\n").await;
            reply.is(200, rig.first.serial());
            assert_eq!(client.rest().await, "");
        }
        assert_eq!(server.accepted_connections(), 1, "{speaks:?}");
    }
}

#[tokio::test]
async fn a_blocked_request_outlasts_a_rotation() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let mut proxy = rig.proxy(TCP, &upstream.url("https"), &[]).await;
    let mut client = proxy.connect().await;
    client.send(get("/wait")).await;
    let mut old = upstream.accept().await;
    old.head().await;
    proxy.running.logged_line(&rig.rotate()).await;
    old.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate").await;
    client.message().await.is(200, "late");
    assert_eq!(old.rest().await, "", "the old certificate's connection is then closed");
}

#[tokio::test]
async fn an_expired_certificate_does_not_replace_a_good_one() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let mut proxy = rig.proxy(TCP, &server.url(), &[]).await;
    let past = Leaf::client().valid(Timestamp::from_unix(1000), Timestamp::from_unix(2000));
    rig.dir.rotate(&rig.ca.issue(past));
    proxy.running.logged_line("expired").await;
    let mut client = proxy.connect().await;
    client.get("/").await.is(200, rig.first.serial());
    let next = rig.rotate();
    until("a good one is used", async || client.get("/").await.body.contains(&next)).await;
}
