//! Inherited sockets, and blocking queries at a stop.

use freshtls::testing::{Answer, Speaks, StandIn};
use rustix::process::Signal;

use super::rig::{Proxy, Rig, TCP, with_socket};
use super::wire::{Wire, get, post};
use crate::support::until;

#[tokio::test]
async fn restarts_on_an_inherited_socket_fail_no_request() {
    let rig = Rig::new();
    let tcp = std::net::TcpListener::bind(TCP).unwrap();
    let unix = std::os::unix::net::UnixListener::bind(rig.path("proxy.sock")).unwrap();
    let sockets =
        [(tcp.local_addr().unwrap().to_string(), tcp.into()), (rig.socket(), unix.into())];
    for (address, socket) in sockets {
        let server = rig.server(Speaks::Http2).await;
        let mut command = with_socket(&rig.command(&address, &server.url(), &[]), &socket);
        let restarts = async {
            for _ in 0..5 {
                let (proxy, before) = (Proxy::start(&mut command).await, server.seen().len());
                until("it serves", async || server.seen().len() > before + 20).await;
                proxy.running.signal(Signal::TERM);
                assert_eq!(proxy.running.exit_code().await, Some(0));
            }
        };
        // Writes, which no client repeats, on new and on kept connections.
        let client = async |is_kept: bool| loop {
            let mut wire = Wire::connect(&address).await;
            loop {
                let reply = wire.ask(&post("/", "x")).await;
                reply.is(200, "");
                if !is_kept || reply.header("connection") == Some("close") {
                    break;
                }
            }
        };
        tokio::select! { () = restarts => {}, _ = client(true) => {}, _ = client(false) => {} }
    }
    assert!(std::fs::exists(rig.path("proxy.sock")).unwrap(), "the file is not ours to remove");
}

#[tokio::test]
async fn an_inherited_socket_that_no_route_names_is_reported() {
    let rig = Rig::new();
    let socket = std::os::unix::net::UnixListener::bind(rig.path("stray.sock")).unwrap().into();
    let mut command = with_socket(&rig.command(TCP, "https://127.0.0.1:1", &[]), &socket);
    let mut proxy = Proxy::start(&mut command).await;
    assert!(proxy.running.logged_line("no route serves").await.contains("stray.sock"));
}

#[tokio::test]
async fn sigterm_answers_a_blocking_query_with_the_present_value() {
    let rig = Rig::new();
    let server = StandIn::builder(Speaks::Http2, &rig.ca).handler(async |seen| {
        if !seen.target.contains("wait=1ms") {
            std::future::pending::<()>().await;
        }
        Answer::json("present").header("x-consul-index", "7")
    });
    let server = server.start().await;
    for query in ["index=7", "index=7&wait=10m&stale"] {
        let proxy = rig.proxy(TCP, &server.url(), &["--drain-timeout", "10m"]).await;
        let mut client = proxy.connect().await;
        client
            .send(format!("GET /v1/kv/a?{query} HTTP/1.1\r\nHost: localhost\r\nToken: t\r\n\r\n"))
            .await;
        until("it waits", async || server.seen().len() == 1).await;
        proxy.running.signal(Signal::TERM);
        let reply = client.message().await;
        reply.is(200, "present");
        assert_eq!(reply.header("x-consul-index"), Some("7"));
        assert_eq!(proxy.running.exit_code().await, Some(0));
        let again = server.take_seen().remove(1);
        assert_eq!(again.headers["token"], "t");
        assert_eq!(again.target.contains("stale"), query.contains("stale"));
    }
}

#[tokio::test]
async fn a_timeout_leaves_a_blocking_query_its_wait() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(TCP, &upstream.url("https"), &["--timeout", "1s"]).await;
    let (mut blocking, mut plain) = (proxy.connect().await, proxy.connect().await);
    blocking.send(get("/?index=7&wait=5m")).await;
    let mut server = upstream.accept().await;
    server.head().await;
    plain.send(get("/")).await;
    let _silent = upstream.accept().await;
    plain.message().await.is(504, "");
    server.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    blocking.message().await.is(204, "");
}
