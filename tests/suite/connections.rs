//! The life of pooled connections.

use freshtls::testing::{Authority, Leaf};
use freshtls::{Consul, HandshakeResult, Nomad, Options, Timestamp};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::server::{Reply, Wire};
use crate::support::{Caller, NEVER, World, ms, on_every_wire, secs, serving, soon, until};

on_every_wire!(
    a_connection_retires_at_its_maximum_age_but_finishes_its_call,
    a_connection_retires_before_our_certificate_expires,
    a_connection_retires_before_the_peers_certificate_expires,
    long_polls_never_starve_short_calls,
    dropped_futures_harm_no_other_call,
    dropping_the_client_closes_its_connections,
    refused_dials_back_off_until_a_new_certificate_arrives,
    an_address_may_be_a_dns_name_or_ipv6,
    the_tls_name_is_separate_from_the_address,
);

async fn a_connection_retires_at_its_maximum_age_but_finishes_its_call(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller_with(Options::new().max_connection_age(ms(200)));
    let held = world.begin(&caller, Reply::Hold).await;
    soon(async {
        while world.server.accepted() < 4 {
            caller.read().await.unwrap();
            sleep(ms(10)).await;
        }
    })
    .await;
    world.server.release();
    held.await.unwrap().unwrap();
    until("all have retired", || world.server.open() == 0).await;
    assert!(world.server.seen().iter().all(|call| !call.resumed));
}

async fn retires_just_before(world: &World, expiry: Timestamp) {
    let caller = world.caller_with(Options::new().keepalive(NEVER));
    caller.read().await.unwrap();
    caller.read().await.unwrap();
    tokio::time::pause();
    sleep(expiry.remaining().unwrap() - ms(500)).await;
    tokio::time::resume();
    caller.read().await.unwrap();
    let used: Vec<_> = world.server.seen().iter().map(|call| call.connection).collect();
    assert_eq!(used, [0, 0, 1]);
}

/// Sooner than an idle connection is closed anyway.
fn in_a_while() -> Timestamp {
    Timestamp::from_unix(Timestamp::now().unix() + 25)
}

async fn a_connection_retires_before_our_certificate_expires(wire: Wire) {
    let (world, expiry) = (World::new(wire).await, in_a_while());
    world.dir.rotate(&world.ca.issue(Leaf::client().valid(Timestamp::now(), expiry)));
    world.keys.reload().await.unwrap();
    retires_just_before(&world, expiry).await;
}

async fn a_connection_retires_before_the_peers_certificate_expires(wire: Wire) {
    let (world, expiry) = (World::new(wire).await, in_a_while());
    let leaf = Leaf::server().valid(Timestamp::now(), expiry);
    world.server.reconfigure(serving(&world.ca, leaf, &[&world.ca]));
    retires_just_before(&world, expiry).await;
}

async fn a_dead_peer_is_noticed(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller_with(Options::new().keepalive(ms(500)).timeout(secs(600)));
    world.server.script([Reply::Hold]);
    let freeze = async {
        world.server.until_seen(1).await;
        world.server.freeze();
    };
    tokio::join!(caller.read(), freeze).0.unwrap();
    assert_ne!(world.server.last().connection, 0);
}

#[tokio::test]
async fn a_dead_http2_peer_is_noticed() {
    a_dead_peer_is_noticed(Wire::Http2).await;
}

#[tokio::test]
async fn a_dead_rpc_peer_is_noticed() {
    a_dead_peer_is_noticed(Wire::Rpc).await;
}

async fn short_calls_pass(world: &World, long_polls: usize) {
    let caller = world.caller();
    world.server.script(vec![Reply::Hold; long_polls]);
    let short = async {
        world.server.until_seen(long_polls).await;
        caller.read().await.unwrap();
        caller.write().await.unwrap();
        world.server.release();
    };
    let (long, ()) = tokio::join!(join_all((0..long_polls).map(|_| caller.read())), short);
    assert!(long.iter().all(Result::is_ok), "{long:?}");
    assert_eq!(world.server.seen().len(), long_polls + 2);
}

async fn long_polls_never_starve_short_calls(wire: Wire) {
    // More than one multiplexed connection carries.
    short_calls_pass(&World::new(wire).await, if wire == Wire::Http1 { 40 } else { 300 }).await;
}

#[tokio::test]
async fn long_polls_never_starve_short_calls_under_a_tiny_stream_limit() {
    let world = World::new(Wire::Http2).await;
    world.server.limit_http2_streams(2);
    short_calls_pass(&world, 10).await;
    assert_eq!(world.server.accepted(), 6);
}

async fn dropped_futures_harm_no_other_call(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    let held = world.begin(&caller, Reply::Hold).await;
    for reply in [Reply::Hold, Reply::Stream].into_iter().cycle().take(20) {
        world.begin(&caller, reply).await.abort();
        assert_eq!(caller.write().await.unwrap(), world.first);
    }
    for _ in 0..50 {
        let _ = timeout(ms(0), caller.read()).await;
        assert_eq!(caller.write().await.unwrap(), world.first);
    }
    world.server.release();
    assert_eq!(held.await.unwrap().unwrap(), world.first);
    match wire {
        Wire::Http1 => {}
        // One is replaced after 50 abandoned calls.
        Wire::Http2 => assert!(world.server.accepted() <= 2),
        Wire::Rpc => assert_eq!(world.server.accepted(), 1),
    }
}

async fn dropping_the_client_closes_its_connections(wire: Wire) {
    let world = World::new(wire).await;
    world.caller_with(Options::new().drain_deadline(secs(600))).read().await.unwrap();
    until("the server sees it close", || world.server.open() == 0).await;
    until("the status agrees", || world.keys.status().current_connections() == 0).await;
}

async fn refused_dials_back_off_until_a_new_certificate_arrives(wire: Wire) {
    let world = World::with(wire, |keys| keys.without_file_events().settle_time(ms(0))).await;
    world.dir.rotate(&Authority::new("stranger").issue(Leaf::client()));
    world.keys.reload().await.unwrap();
    let caller = world.caller();
    let began = std::time::Instant::now();
    for _ in 0..6 {
        caller.read().await.unwrap_err();
    }
    assert!(began.elapsed() >= ms(20 + 40 + 80 + 160 + 320));
    // Every few seconds, it is also tried in the background.
    let dials = world.keys.status().handshakes(HandshakeResult::Refused);
    assert!((6..=6 + began.elapsed().as_secs() / 2).contains(&dials), "{dials}");

    // The clock stands still while this task is busy, so only the certificate can end the pause.
    let good = world.issue();
    world.dir.rotate(&good);
    tokio::time::pause();
    let dialled = async {
        world.keys.reload().await.unwrap();
        while world.server.accepted() <= dials as usize {
            assert!(began.elapsed() < secs(20), "the pause goes on");
            tokio::task::yield_now().await;
        }
        tokio::time::resume();
    };
    assert_eq!(tokio::join!(caller.read(), dialled).0.unwrap(), good.serial());
}

async fn an_address_may_be_a_dns_name_or_ipv6(wire: Wire) {
    let world = World::new(wire).await;
    let name = format!("localhost:{}", world.server.address.port());
    Caller::new(wire, &world.keys, &[name], Options::new()).read().await.unwrap();
    let sni = if wire == Wire::Rpc { "server.global.nomad" } else { "localhost" };
    assert_eq!(world.server.last().sni.unwrap(), sni);

    let six = world.another_server("[::1]:0").await;
    Caller::new(wire, &world.keys, &[six.address], Options::new()).read().await.unwrap();
    assert_eq!(six.last().serial, world.first);
}

async fn the_tls_name_is_separate_from_the_address(wire: Wire) {
    let world = World::new(wire).await;
    let name = "server.dc1.example";
    world.server.reconfigure(serving(&world.ca, Leaf::new(name), &[&world.ca]));
    let nomad = Nomad::builder(&world.keys).address(world.server.address.to_string());
    let consul = Consul::builder(&world.keys, world.url());
    let caller = match wire {
        Wire::Rpc => Caller::Rpc(nomad.server_name(name).build().unwrap()),
        _ => Caller::Http(consul.server_name(name).build().unwrap()),
    };
    caller.read().await.unwrap();
    assert_eq!(world.server.last().sni.unwrap(), name);
}
