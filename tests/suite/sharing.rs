//! Which calls share an HTTP/2 connection.

use std::collections::BTreeMap;

use freshtls::http::{Client, Method, Request};
use freshtls::{Consul, Token};

use crate::server::{Reply, Wire};
use crate::support::{World, soon};

/// The most calls that the server saw on one connection.
fn most_on_one_connection(world: &World) -> usize {
    let mut counts = BTreeMap::new();
    for seen in world.server.seen() {
        *counts.entry(seen.connection).or_insert(0) += 1;
    }
    counts.into_values().max().unwrap()
}

async fn abandon(world: &World, reply: Reply, count: usize) {
    let caller = world.caller();
    for _ in 0..count {
        let call = world.begin(&caller, reply.clone()).await;
        call.abort();
        call.await.unwrap_err();
    }
}

#[tokio::test]
async fn a_connection_takes_no_calls_after_fifty_were_abandoned() {
    for reply in [Reply::Hold, Reply::Stream] {
        let world = World::new(Wire::Http2).await;
        abandon(&world, reply, 120).await;
        assert_eq!(most_on_one_connection(&world), 50);
        assert_eq!(world.server.accepted(), 3);
    }
}

#[tokio::test]
async fn abandoned_calls_never_take_more_than_half_of_a_servers_streams() {
    let world = World::new(Wire::Http2).await;
    world.server.limit_http2_streams(8);
    abandon(&world, Reply::Hold, 20).await;
    assert_eq!(most_on_one_connection(&world), 4);
}

#[tokio::test]
async fn abandoned_rpc_calls_cost_no_connection() {
    let world = World::new(Wire::Rpc).await;
    abandon(&world, Reply::Hold, 120).await;
    assert_eq!(world.server.accepted(), 1);
}

#[tokio::test]
async fn a_call_in_flight_outlives_the_abandoned_calls_beside_it() {
    let world = World::new(Wire::Http2).await;
    let caller = world.caller();
    let patient = world.begin(&caller, Reply::Hold).await;
    for _ in 0..60 {
        world.begin(&caller, Reply::Hold).await.abort();
    }
    world.server.release();
    assert_eq!(soon(patient).await.unwrap().unwrap(), world.first);
}

#[tokio::test]
async fn a_reply_that_has_arrived_is_not_abandoned_by_leaving_it_unread() {
    let world = World::new(Wire::Http2).await;
    let client = Client::builder(&world.keys, world.url()).build().unwrap();
    for _ in 0..120 {
        let unread = soon(client.get("/")).await.unwrap();
        // The first reply is whole before the second is.
        soon(soon(client.get("/")).await.unwrap().into_body().bytes(100)).await.unwrap();
        drop(unread);
    }
    assert_eq!(world.server.accepted(), 1);
}

#[tokio::test]
async fn a_head_is_measured_as_http2_encodes_and_counts_it() {
    let world = World::new(Wire::Http2).await;
    let client = Client::builder(&world.keys, world.url()).build().unwrap();
    let connection_of = async |fields: Vec<String>| {
        let mut request = Request::get("/");
        for value in fields {
            request = request.header("x", value.as_bytes());
        }
        let response = soon(client.send(request.body(String::new()).unwrap())).await.unwrap();
        soon(response.into_body().bytes(100)).await.unwrap();
        world.server.last().connection
    };
    let shared = connection_of(Vec::new()).await;
    assert_eq!(connection_of(vec!["x".repeat(7000)]).await, shared);
    assert_ne!(connection_of(vec!["é".repeat(1700)]).await, shared);
    assert_ne!(connection_of(vec!["\\".repeat(3500)]).await, shared);
    assert_ne!(connection_of(vec!["{".repeat(4500)]).await, shared);
    assert_ne!(connection_of(vec!["x".into(); 260]).await, shared);
}

#[tokio::test]
async fn the_clients_token_counts_towards_the_size_of_a_head() {
    let world = World::new(Wire::Http2).await;
    let consul = Consul::builder(&world.keys, world.url()).build().unwrap();
    soon(consul.request(Method::GET, "kv/a").send()).await.unwrap();
    let shared = world.server.last().connection;
    let consul = consul.with_token(Token::fixed("x".repeat(9000)).unwrap());
    soon(consul.request(Method::GET, "kv/a").send()).await.unwrap();
    assert_ne!(world.server.last().connection, shared);
}

#[tokio::test]
async fn a_read_with_a_body_shares_no_connection() {
    let world = World::new(Wire::Http2).await;
    let consul = Consul::builder(&world.keys, world.url()).build().unwrap();
    soon(consul.request(Method::PUT, "kv/a").body("x").send()).await.unwrap();
    let shared = world.server.last().connection;
    soon(consul.request(Method::GET, "kv/a").body("x").send()).await.unwrap();
    assert_ne!(world.server.last().connection, shared);
}
