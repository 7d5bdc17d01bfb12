//! One caller's or one server's trouble stays its own.

use std::io;

use bytes::Bytes;
use freshtls::http::{Client, Method, Request};
use freshtls::{Consul, ErrorKind, Nomad, Options, Token};
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use serde_json::json;

use crate::server::{Reply, Wire};
use crate::support::{World, closed_port, ms, on_every_wire, secs, soon, until};

on_every_wire!(
    no_fault_spreads_from_a_caller_that_is_not_polled,
    a_caller_that_was_not_polled_through_a_rotation_takes_the_new_certificate,
);

async fn no_fault_spreads_from_a_caller_that_is_not_polled(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    // One call is left behind after each number of polls, so at every step of its way.
    let mut paused = Vec::new();
    for polls in 1..=8 {
        let serial = world.rotate().await;
        let mut call = Box::pin(caller.write());
        let mut ended = false;
        for _ in 0..polls {
            ended = ended || call.as_mut().now_or_never().is_some();
            tokio::task::yield_now().await;
        }
        paused.extend((!ended).then_some(call));
        assert_eq!(caller.write().await.unwrap(), serial);
    }
    assert!(!paused.is_empty());
    assert!(join_all(paused).await.iter().all(Result::is_ok));
}

async fn a_caller_that_was_not_polled_through_a_rotation_takes_the_new_certificate(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    let mut paused = Box::pin(caller.write());
    assert!(paused.as_mut().now_or_never().is_none());
    caller.read().await.unwrap();
    let serial = world.rotate().await;
    assert_eq!(paused.await.unwrap(), serial);
}

#[tokio::test]
async fn a_caller_that_is_not_polled_does_not_hold_up_discovery() {
    let world = World::new(Wire::Http2).await;
    let rpc = World::new(Wire::Rpc).await.server;
    rpc.reconfigure(world.server_config());
    let catalog = json!([{"Address": "127.0.0.1", "ServicePort": rpc.address.port()}]);
    world.server.script([Reply::Error(200, None, catalog.to_string())]);
    let consul = Consul::builder(&world.keys, world.url()).build().unwrap();
    let nomad = Nomad::builder(&world.keys).discover(&consul).build().unwrap();
    let mut paused = Box::pin(nomad.call::<String>("Job.GetJob", &()));
    assert!(paused.as_mut().now_or_never().is_none());
    assert_eq!(soon(nomad.call::<String>("Job.GetJob", &())).await.unwrap(), world.first);
    assert_eq!(soon(paused).await.unwrap(), world.first);
    assert_eq!(world.server.seen().len(), 1);
}

#[test]
fn a_client_outlives_the_runtime_that_was_dialling() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let lasting = runtime();
    let world = lasting.block_on(World::new(Wire::Http2));
    let caller = world.caller();
    runtime().block_on(async { assert!(caller.read().now_or_never().is_none()) });
    assert_eq!(lasting.block_on(caller.read()).unwrap(), world.first);
}

#[tokio::test]
async fn abandoned_uploads_reset_only_their_own_streams() {
    let world = World::new(Wire::Http2).await;
    let second = world.another_server("127.0.0.1:0").await;
    let client = Client::builder(&world.keys, world.url());
    let client = client.address(format!("https://{}", second.address)).build().unwrap();
    for _ in 0..40 {
        let chunks = [Ok(Frame::data(Bytes::from("half"))), Err(io::Error::other("gone away"))];
        let body = StreamBody::new(stream::iter(chunks).then(async |chunk| {
            tokio::task::yield_now().await;
            chunk
        }));
        let error = soon(client.send(Request::put("/upload").body(body).unwrap())).await;
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(error.to_string().contains("gone away") && error.may_have_been_processed());
    }
    soon(client.get("/")).await.unwrap();
    assert_eq!((world.server.accepted(), second.accepted()), (1, 0));
}

#[tokio::test]
async fn one_callers_short_timeouts_do_not_pile_up_connections() {
    let world = World::new(Wire::Http2).await;
    let consul = Consul::builder(&world.keys, world.url()).build().unwrap();
    let began = std::time::Instant::now();
    let request = || consul.request(Method::PUT, "kv/a");
    soon(request().send()).await.unwrap();
    world.server.script(vec![Reply::Hold; 40]);
    for _ in 0..40 {
        assert_eq!(request().timeout(ms(10)).send().await.unwrap_err().kind(), ErrorKind::TimedOut);
    }
    assert!(world.server.accepted() as u64 <= 2 + began.elapsed().as_secs());
}

async fn a_request_that_closes_its_connection_does_so_to_others_once(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    let polls = join_all((0..20).map(|_| caller.poll(secs(60))));
    let poison = async {
        world.server.until_seen(20).await;
        let error = caller.poison().await.unwrap_err();
        world.server.release();
        error
    };
    let (polls, error) = soon(async { tokio::join!(polls, poison) }).await;
    assert!(polls.iter().all(Result::is_ok), "{polls:?}");
    assert!(error.to_string().contains("each time it gets this request"), "{error}");
    let poisoned = world.server.seen().iter().filter(|seen| seen.wait.is_none()).count();
    assert_eq!((poisoned, world.server.seen().len() - poisoned), (3, 40));
}

#[tokio::test]
async fn a_request_that_closes_its_http2_connection_does_so_to_others_once() {
    a_request_that_closes_its_connection_does_so_to_others_once(Wire::Http2).await;
}

#[tokio::test]
async fn a_call_that_closes_its_rpc_connection_does_so_to_others_once() {
    a_request_that_closes_its_connection_does_so_to_others_once(Wire::Rpc).await;
}

#[tokio::test]
async fn a_request_with_a_huge_head_shares_no_connection() {
    let world = World::new(Wire::Http2).await;
    let consul = Consul::builder(&world.keys, world.url()).build().unwrap();
    let huge = |path| consul.request(Method::GET, path).header("cookie", &"x".repeat(10_000));
    world.server.script([Reply::Hold]);
    let write = tokio::spawn(consul.request(Method::PUT, "kv/a").send());
    world.server.until_seen(1).await;
    soon(huge("Poison").send()).await.unwrap_err();
    world.server.release();
    soon(write).await.unwrap().unwrap();

    let before = world.server.accepted();
    for _ in 0..5 {
        soon(huge("kv/a").send()).await.unwrap();
    }
    // This server has only HTTP/2, so it first turns down an offer of HTTP/1.1.
    assert_eq!(world.server.accepted(), before + 2, "such requests reuse their own connections");
}

#[tokio::test]
async fn ninety_http1_callers_cost_one_handshake_each() {
    let world = World::new(Wire::Http1).await;
    let caller = world.caller();
    for _ in 0..10 {
        assert!(join_all((0..90).map(|_| caller.write())).await.iter().all(Result::is_ok));
    }
    assert!(world.server.accepted() <= 90, "{}", world.server.accepted());
    until("those beyond 64 are closed", || world.server.open() <= 64).await;
}

#[tokio::test]
async fn deriving_and_revoking_move_on_from_a_dead_address() {
    let (world, dead) = (World::new(Wire::Http2).await, closed_port());
    let identities = || {
        let consul =
            Consul::builder(&world.keys, format!("https://{}", dead.local_addr().unwrap()))
                .address(world.url())
                .token(Token::fixed("ours").unwrap())
                .options(Options::new().retry_window(secs(0)));
        consul.build().unwrap().service_identities("cluster").build()
    };
    soon(identities().revoke("web", "task").unwrap().confirmed()).await;
    assert!(world.server.last().target.starts_with("/v1/acl/token/"));

    world.server.script([Reply::Error(401, None, "ACL support disabled".into())]);
    assert!(soon(identities().derive("web", "task")).await.unwrap().is_none());
}

/// A stand-in: Consul answers so only from about 1.15.
#[tokio::test]
async fn a_revocation_is_not_confirmed_by_a_consul_that_does_not_know_our_token() {
    let world = World::new(Wire::Http2).await;
    let cannot_find = || Reply::Error(404, None, "Cannot find token to delete".into());
    world.server.script([cannot_find(), Reply::Error(403, None, "ACL not found".into())]);
    world.server.script([cannot_find(), Reply::Hold]);
    let consul = Consul::builder(&world.keys, world.url()).token(Token::fixed("ours").unwrap());
    let identities = consul.build().unwrap().service_identities("cluster").build();
    let revocation = identities.revoke("web", "task").unwrap();
    world.server.until_seen(4).await;
    assert_eq!(world.server.last().target, "/v1/acl/token/self");
    assert!(!revocation.is_confirmed());
    assert!(identities.health().last_error().unwrap().contains("ACL not found"));
    world.server.release();
    soon(revocation.confirmed()).await;
}
