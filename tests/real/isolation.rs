//! Load and faults that could spread, against the servers that set the limits.

use std::fs;
use std::time::Duration;

use freshtls::http::{Client, Request};
use freshtls::{HandshakeResult, Keyloader};
use futures_util::future::join_all;

use crate::support::*;

fn handshakes(keys: &Keyloader) -> u64 {
    keys.status().handshakes(HandshakeResult::Ok)
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn ninety_http1_callers_cost_nomad_one_handshake_each() {
    let pki = Pki::new();
    let (server, keys) = (NomadServer::start(&pki, Release::Current).await, pki.keys("cli").await);
    let url = format!("https://127.0.0.1:{}", server.http_port);
    let client = Client::builder(&keys, url).http1_only().build().unwrap();
    let call = async || {
        let response = client.get("/v1/status/leader").await.unwrap();
        assert_eq!(response.status(), 200);
        response.into_body().bytes(1024).await.unwrap();
    };
    // In rounds, so that all the connections are idle at once.
    for _ in 0..50 {
        soon("the calls", join_all((0..90).map(|_| call()))).await;
    }
    println!("{} handshakes", handshakes(&keys));
    assert!(handshakes(&keys) <= 95, "{}", handshakes(&keys));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_long_poll_at_each_of_many_rotations_locks_nobody_out_of_consul() {
    let pki = Pki::new();
    let (server, identity) = (ConsulAgent::start(&pki).await, pki.identity("agent"));
    let keys = Keyloader::builder(identity.files()).without_file_events().start().await.unwrap();
    let consul = server.client(&keys).build().unwrap();
    consul.kv_put("key", "old").await.unwrap();
    let index = consul.kv_get("key").indexed().await.unwrap().index;
    let (mut polls, mut most) = (Vec::new(), 0);
    // Consul allows one address 200 connections.
    for _ in 0..220 {
        let poll = consul.kv_get("key").after(index, Duration::from_secs(300));
        polls.push(tokio::spawn(poll));
        consul.leader().await.unwrap();
        pki.renew(&identity);
        keys.reload().await.unwrap();
        most = most.max(keys.status().draining_connections());
    }
    println!("at most {most} connections were draining");
    until("every poll has moved", async || keys.status().draining_connections() == 0).await;
    assert!(polls.iter().all(|poll| !poll.is_finished()));
    let newcomer = server.client(&pki.keys("newcomer").await).options(no_retries());
    newcomer.build().unwrap().kv_put("key", "new").await.unwrap();
    for poll in soon("the answers", join_all(polls)).await {
        assert_eq!(poll.unwrap().unwrap().value.as_ref().unwrap().value, b"new");
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_cookie_that_makes_nginx_close_the_connection_costs_other_requests_nothing() {
    let pki = Pki::new();
    let identity = pki.identity("nginx.test");
    fs::write(identity.path().join("slow"), [b'x'; 24_000]).unwrap();
    // Replies are slow, so that the other requests are in flight.
    let nginx = front::nginx(&identity, "ssl_verify_client on; limit_rate 8k;").await;
    let keys = pki.keys("agent").await;
    let client = Client::builder(&keys, &nginx.url).build().unwrap();
    client.get("/absent").await.unwrap();

    let others = join_all((0..20).map(|_| client.get("/slow"))).await;
    let huge = Request::get("/slow").header("cookie", "a".repeat(20_000)).body(String::new());
    let outcome = client.send(huge.unwrap()).await.map(|response| response.status());
    assert!(!outcome.as_ref().is_ok_and(|status| status.is_success()), "{outcome:?}");
    for response in others {
        assert_eq!(response.unwrap().into_body().bytes(1 << 20).await.unwrap().len(), 24_000);
    }
    assert!(handshakes(&keys) <= 4, "{}", handshakes(&keys));
}
