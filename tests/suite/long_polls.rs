//! Blocking queries across rotations.

use std::collections::HashSet;

use freshtls::HandshakeResult;
use freshtls::http::Client;
use freshtls::testing::{Authority, Leaf};
use futures_util::future::join_all;
use tokio::task::JoinHandle;

use crate::server::{Reply, Wire};
use crate::support::{Answer, Caller, World, ms, on_every_wire, secs, soon, until};

on_every_wire!(
    a_long_poll_moves_to_the_new_certificate_and_keeps_its_deadline,
    a_long_poll_stays_where_it_is_if_the_new_certificate_is_refused,
    long_polls_at_each_of_many_rotations_leave_no_old_connection,
);

async fn begin_poll(world: &World, caller: &Caller) -> JoinHandle<Answer> {
    let (caller, before) = (caller.clone(), world.server.seen().len());
    let poll = tokio::spawn(async move { caller.poll(secs(60)).await });
    world.server.until_seen(before + 1).await;
    poll
}

async fn a_long_poll_moves_to_the_new_certificate_and_keeps_its_deadline(wire: Wire) {
    let world = World::with(wire, |keys| keys.settle_time(ms(200))).await;
    let poll = begin_poll(&world, &world.caller()).await;
    let serial = world.rotate().await;
    world.server.until_seen(2).await;
    until("the old connection closes", || world.server.open() == 1).await;
    let moved = world.server.last();
    assert_eq!(moved.serial, serial);
    assert!(moved.wait.unwrap() <= secs(60) - ms(200), "{moved:?}");
    assert!(moved.wait.unwrap() > secs(30), "{moved:?}");
    assert!(!poll.is_finished());
    world.server.release();
    assert_eq!(soon(poll).await.unwrap().unwrap(), serial);
}

async fn a_long_poll_stays_where_it_is_if_the_new_certificate_is_refused(wire: Wire) {
    let world = World::new(wire).await;
    let poll = begin_poll(&world, &world.caller()).await;
    world.dir.rotate(&Authority::new("stranger").issue(Leaf::client()));
    world.keys.reload().await.unwrap();
    let refusals = || world.keys.status().handshakes(HandshakeResult::Refused);
    until("it has tried twice to move", || refusals() >= 2).await;
    world.server.release();
    assert_eq!(soon(poll).await.unwrap().unwrap(), world.first);
}

async fn long_polls_at_each_of_many_rotations_leave_no_old_connection(wire: Wire) {
    let world = World::with(wire, |keys| keys.settle_time(ms(0))).await;
    let caller = world.caller();
    let (mut polls, mut serial) = (Vec::new(), String::new());
    for _ in 0..30 {
        polls.push(begin_poll(&world, &caller).await);
        serial = world.rotate().await;
    }
    until("all have moved", || world.keys.status().draining_connections() == 0).await;
    world.server.release();
    for answer in soon(join_all(polls)).await {
        assert_eq!(answer.unwrap().unwrap(), serial);
    }
}

#[tokio::test]
async fn the_plain_client_hides_an_error_that_only_the_move_met() {
    let world = World::with(Wire::Http1, |keys| keys.settle_time(ms(200))).await;
    let client = Client::builder(&world.keys, world.url()).build().unwrap();
    world.server.script([Reply::Hold, Reply::Error(429, None, String::new())]);
    let poll = tokio::spawn(async move { client.get("/v1/kv/a?index=7&stale").await });
    world.server.until_seen(1).await;
    world.rotate().await;
    world.server.until_seen(3).await;
    // The first asked for no particular wait, and so for the servers' five minutes.
    let moved = world.server.last();
    assert!(moved.target.starts_with("/v1/kv/a?index=7&stale&wait="), "{moved:?}");
    assert!((secs(270)..secs(300)).contains(&moved.wait.unwrap()), "{moved:?}");
    world.server.release();
    assert_eq!(soon(poll).await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn a_slow_request_that_is_no_blocking_query_is_sent_once() {
    let world = World::new(Wire::Http2).await;
    let client = Client::builder(&world.keys, world.url()).build().unwrap();
    world.server.script([Reply::Hold]);
    let slow = tokio::spawn(async move { client.get("/report?index=7").await });
    world.server.until_seen(1).await;
    world.rotate().await;
    tokio::time::pause();
    tokio::time::sleep(secs(6)).await;
    tokio::time::resume();
    world.server.release();
    soon(slow).await.unwrap().unwrap();
    let connections: HashSet<_> = world.server.seen().iter().map(|seen| seen.connection).collect();
    assert_eq!((connections.len(), world.server.accepted()), (1, 1));
}
