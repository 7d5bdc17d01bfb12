//! No crowd takes the descriptors that other clients, other routes, reloads and the admin port need.

use std::fs;

use freshtls::testing::Speaks;
use tokio::net::TcpStream;

use super::inbound_rig::{ANY, Http2, Inbound, OK, PREFACE, agree_on_http2};
use super::rig::{Rig, TCP};
use super::wire::{Wire, get, soon};
use crate::support::{Running, after, freshtls, plain_get, until};

#[tokio::test]
async fn a_crowd_of_http2_streams_leaves_room_for_new_clients_and_reloads() {
    let flags = ["--allow-peer", "any", "--header-timeout", "3s"];
    let mut inbound = Inbound::start_after("ulimit -n 256", "https", &flags).await;
    let mut replies = tokio::task::JoinSet::new();
    for _ in 0..2 {
        let mut client = Http2::connect(&inbound.rig, &inbound.proxy.address).await;
        for _ in 0..200 {
            replies.spawn(client.get("/held", "").await);
        }
    }
    inbound.proxy.running.logged_line("limit on open files").await;
    inbound.rotate().await;
    let mut newcomer = inbound.client().await;
    newcomer.send(get("/new")).await;
    let mut held = Vec::new();
    loop {
        let mut backend = inbound.accept().await;
        if backend.message().await.first_line.contains("/new") {
            backend.send(OK).await;
            break;
        }
        held.push(backend);
    }
    newcomer.message().await.is(200, "");
    // Those that found no room in time are told so.
    let refused = soon(replies.join_next()).await.unwrap().unwrap().unwrap();
    assert_eq!(refused.status(), 503);
}

#[tokio::test]
async fn streams_beyond_the_descriptors_wait_their_turn() {
    let flags = ["--allow-peer", "any", "--header-timeout", "40s"];
    let mut inbound = Inbound::start_after("ulimit -n 128", "https", &flags).await;
    let mut client = Http2::connect(&inbound.rig, &inbound.proxy.address).await;
    let mut replies = Vec::new();
    for _ in 0..150 {
        replies.push(client.get("/", "").await);
    }
    inbound.proxy.running.logged_line("all that the limit on open files allows").await;
    for _ in 0..150 {
        let mut backend = inbound.accept().await;
        backend.message().await;
        backend.send(OK.replace("OK", "OK\r\nConnection: close")).await;
    }
    for reply in replies {
        assert_eq!(soon(reply).await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn idle_inbound_clients_make_room_even_if_they_ignore_the_request_to_leave() {
    let flags = [&ANY[..], &["--header-timeout", "1h"]].concat();
    let inbound = Inbound::start_after("ulimit -n 128", "https", &flags).await;
    let (rig, url) = (&inbound.rig, &inbound.proxy.address);
    let (mut polite, mut deaf) = (Vec::new(), Vec::new());
    let mut backend = None;
    for _ in 0..50 {
        let mut client = Http2::connect(rig, url).await;
        let reply = client.get("/", "").await;
        if backend.is_none() {
            backend = Some(inbound.accept().await);
        }
        backend.as_mut().unwrap().message().await;
        backend.as_mut().unwrap().send(OK).await;
        assert_eq!(soon(reply).await.unwrap().status(), 200);
        polite.push(client);
    }
    for _ in 0..50 {
        deaf.push(Wire::new(agree_on_http2(rig, url).await));
        deaf.last_mut().unwrap().send(PREFACE).await;
    }
}

#[tokio::test]
async fn among_200_routes_a_crowd_gets_many_connections_and_locks_nobody_out() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let silent = rig.scripted(&[]).await;
    let mut routes = route(&rig, "crowded", &silent.url("https"));
    for index in 1..200 {
        routes += &route(&rig, &format!("r{index}"), &server.url());
    }
    let (mut running, admin) = start(&rig, &routes, 1024).await;
    until("all serve", async || plain_get(&admin, "/health").await.ends_with("ok\n")).await;
    let mut crowd = Vec::new();
    for _ in 0..300 {
        crowd.push(connect(&rig, "crowded").await);
        crowd.last_mut().unwrap().send(get("/")).await;
    }
    let mut upstreams = Vec::new();
    for _ in 0..50 {
        upstreams.push(silent.accept().await);
    }
    running.logged_line("limit on open files").await;
    let (next, mut other) = (rig.rotate(), connect(&rig, "r7").await);
    until("it has rotated", async || other.get("/").await.body.contains(&next)).await;
    assert!(plain_get(&admin, "/health").await.ends_with("ok\n"));
}

#[tokio::test]
async fn idle_clients_of_one_route_make_room_for_busy_ones_of_another() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    let upstream = rig.scripted(&[]).await;
    let routes = route(&rig, "idle", &server.url()) + &route(&rig, "busy", &upstream.url("tls"));
    let (mut running, _) = start(&rig, &routes, 256).await;
    let mut open = Vec::new();
    for _ in 0..80 {
        open.push(connect(&rig, "idle").await);
        open.last_mut().unwrap().get("/").await.is(200, "");
    }
    running.logged_line("limit on open files").await;
    // A route's own share is about 21 here.
    for _ in 0..40 {
        open.extend([connect(&rig, "busy").await, upstream.accept().await]);
    }
}

#[tokio::test]
async fn silent_connections_to_the_admin_port_make_way_for_a_health_check() {
    let rig = Rig::new();
    let (_running, admin) = start(&rig, &route(&rig, "a", "https://127.0.0.1:1"), 1024).await;
    let mut silent = Vec::new();
    for _ in 0..20 {
        silent.push(TcpStream::connect(&admin).await.unwrap());
    }
    assert!(plain_get(&admin, "/health").await.ends_with("ok\n"));
    // It has not waited for their time to run out, as the last one that was let in still has some.
    let mut last = Wire::new(silent.swap_remove(15));
    assert_eq!(last.get("/health").await.status(), 200);
}

fn route(rig: &Rig, name: &str, to: &str) -> String {
    let listen = format!("unix:{}", rig.path(name));
    format!("[[route]]\nname = {name:?}\nlisten = {listen:?}\nto = {to:?}\n{}", rig.toml())
}

async fn connect(rig: &Rig, name: &str) -> Wire {
    Wire::connect(&format!("unix:{}", rig.path(name))).await
}

/// Also the admin port's address.
async fn start(rig: &Rig, routes: &str, descriptors: usize) -> (Running, String) {
    fs::write(rig.path("routes.toml"), routes).unwrap();
    let command = freshtls(&["proxy", "--config", &rig.path("routes.toml"), "--metrics", TCP]);
    let mut running = Running::start(&mut after(&format!("ulimit -n {descriptors}"), &command));
    let admin = running.logged("metrics are at http://").await;
    (running, admin)
}
