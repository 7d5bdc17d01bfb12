//! A renewal that a server refuses: it always shows, and with a fall-back it costs nothing.

use freshtls::metrics::Collector;
use freshtls::testing::{Authority, CertDir, Issued, Leaf};
use freshtls::{ErrorKind, Keyloader, Options};
use futures_util::future::join_all;
use rustls::version::{TLS12, TLS13};
use tokio::io::AsyncWriteExt;

use crate::ends::from_now;
use crate::server::{Reply, Server, Wire};
use crate::support::*;

on_every_wire!(
    a_refusal_shows_and_clears_though_no_call_is_made,
    never_worse_when_a_renewal_is_refused,
    a_server_that_changes_its_mind_fails_no_write,
    only_the_server_that_refuses_gets_the_old_certificate,
    the_fall_back_ends_with_its_duration,
);

fn falling_back() -> Options {
    Options::new().fall_back(NEVER)
}

/// Loads a leaf of `ca`, and returns its serial.
async fn renew_from(world: &World, ca: &Authority) -> String {
    load(world, &ca.issue(Leaf::client())).await
}

async fn load(world: &World, next: &Issued) -> String {
    world.dir.rotate(next);
    soon(world.keys.reload()).await.unwrap();
    next.serial().into()
}

fn trust(server: &Server, world: &World, cas: &[&Authority]) {
    server.reconfigure(serving(&world.ca, Leaf::server(), cas));
}

fn gauges(keys: &Keyloader) -> (i64, i64) {
    (metric(keys, "cert_refused", ""), metric(keys, "fallback_active", ""))
}

async fn assert_refused(world: &World, caller: &Caller) {
    assert_eq!(caller.write().await.unwrap_err().kind(), ErrorKind::CertificateRefused);
    assert_eq!(gauges(&world.keys), (1, 0));
}

async fn a_refusal_shows_and_clears_though_no_call_is_made(wire: Wire) {
    let (logs, world, new_ca) = (Logs::capture(), World::new(wire).await, Authority::new("new"));
    let caller = world.caller();
    caller.write().await.unwrap();
    let next = renew_from(&world, &new_ca).await;
    for _ in 0..3 {
        assert_refused(&world, &caller).await;
    }
    let (text, server) = (logs.text(), world.server.address.to_string());
    let lines: Vec<_> = text.lines().filter(|line| line.contains("refuses the current")).collect();
    let [line] = lines[..] else { panic!("{text}") };
    assert!(
        [&server, &next, &world.first, "Fix:"].iter().all(|part| line.contains(part)),
        "{line}"
    );
    assert_eq!(world.keys.status().refusals()[0].server(), server);

    trust(&world.server, &world, &[&new_ca]);
    until("it clears", || gauges(&world.keys) == (0, 0)).await;
    assert_eq!(world.server.seen().len(), 1);
}

async fn never_worse_when_a_renewal_is_refused(wire: Wire) {
    for version in [&TLS12, &TLS13] {
        let (world, new_ca) = (World::new(wire).await, Authority::new("new"));
        let trust = |cas: &[&Authority]| {
            world.server.reconfigure(serving_under(version, &world.ca, Leaf::server(), cas));
        };
        trust(&[&world.ca]);
        let caller = world.caller_with(falling_back());
        let old = world.issue_valid(-60, 600);
        load(&world, &old).await;
        caller.write().await.unwrap();
        let calls = Load::start(&caller);
        // More renewals than are kept, so it is the accepted one that stays.
        let mut latest = String::new();
        for _ in 0..6 {
            latest = renew_from(&world, &new_ca).await;
            for answer in join_all((0..5).map(|_| caller.write())).await {
                assert_eq!(answer.unwrap(), old.serial());
            }
        }
        assert_eq!(gauges(&world.keys), (1, 1));
        assert!(metric(&world.keys, "cert_expires_in_seconds", "") <= 600);
        let expiry = metric(&world.keys, "cert_not_after_timestamp_seconds", "leaf");
        assert_eq!(expiry, old.certificate().not_after().unix());
        assert!(Collector::new().keyloader(&world.keys).text().contains(old.serial()));

        trust(&[&world.ca, &new_ca]);
        until("it has moved over", || gauges(&world.keys) == (0, 0)).await;
        assert_eq!(caller.write().await.unwrap(), latest);
        calls.finish().await;
        assert!(metric(&world.keys, "cert_expires_in_seconds", "") > 600);
    }
}

async fn a_server_that_changes_its_mind_fails_no_write(wire: Wire) {
    let (world, new_ca) = (World::new(wire).await, Authority::new("new"));
    trust(&world.server, &world, &[&world.ca, &new_ca]);
    let caller = world.caller_with(falling_back().max_connection_age(ms(1)));
    let next = renew_from(&world, &new_ca).await;
    assert_eq!(caller.write().await.unwrap(), next);
    trust(&world.server, &world, &[&world.ca]);
    caller.until_served(&world.first).await;
}

async fn only_the_server_that_refuses_gets_the_old_certificate(wire: Wire) {
    let (world, new_ca) = (World::new(wire).await, Authority::new("new"));
    let ready = world.another_server("127.0.0.1:0").await;
    trust(&ready, &world, &[&world.ca, &new_ca]);
    let (to_lagging, to_ready) = (
        world.caller_with(falling_back()),
        Caller::new(wire, &world.keys, &[ready.address], falling_back()),
    );
    let next = renew_from(&world, &new_ca).await;
    assert_eq!(to_lagging.write().await.unwrap(), world.first);
    assert_eq!(to_ready.write().await.unwrap(), next);
    assert_eq!(gauges(&world.keys), (1, 1));
    // A client that has not asked for it never gets it.
    let strict = world.caller().write().await;
    assert_eq!(strict.unwrap_err().kind(), ErrorKind::CertificateRefused);
    assert_eq!(gauges(&world.keys), (1, 1));
    drop(to_lagging);
    until("a client that is gone counts no more", || gauges(&world.keys) == (0, 0)).await;
}

async fn the_fall_back_ends_with_its_duration(wire: Wire) {
    let (logs, world) = (Logs::capture(), World::new(wire).await);
    let caller = world.caller_with(Options::new().fall_back(secs(4)));
    renew_from(&world, &Authority::new("new")).await;
    assert_eq!(caller.write().await.unwrap(), world.first);
    until("it has run out", || logs.count("has run out") == 1).await;
    assert_refused(&world, &caller).await;
}

#[tokio::test]
async fn there_is_no_fall_back_to_a_certificate_that_has_expired() {
    let world = World::new(Wire::Http2).await;
    let short = world.issue_valid(-60, 6);
    load(&world, &short).await;
    let caller = world.caller_with(falling_back());
    renew_from(&world, &Authority::new("new")).await;
    assert_eq!(caller.write().await.unwrap(), short.serial());
    until("it has expired", || short.certificate().not_after().remaining().is_none()).await;
    assert_refused(&world, &caller).await;
}

#[tokio::test]
async fn there_is_no_fall_back_to_a_certificate_that_is_revoked() {
    let world = World::new(Wire::Http2).await;
    let (old, crl) = (world.issue(), world.spare_file("crl.pem"));
    load(&world, &old).await;
    CertDir::replace(&crl, world.ca.crl(&[], from_now(3600)));
    let keys = Keyloader::builder(world.dir.files().crl(&crl)).start().await.unwrap();
    let world = World { keys, ..world };
    let caller = world.caller_with(falling_back());
    renew_from(&world, &Authority::new("new")).await;
    assert_eq!(caller.write().await.unwrap(), old.serial());
    CertDir::replace(&crl, world.ca.crl(&[&old], from_now(3600)));
    soon(world.keys.reload()).await.unwrap();
    assert_refused(&world, &caller).await;
}

#[tokio::test]
async fn old_trust_does_not_come_back_with_the_old_certificate() {
    let (world, new_ca) = (World::new(Wire::Http2).await, Authority::new("new"));
    let caller = world.caller_with(falling_back());
    renew_from(&world, &new_ca).await;
    assert_eq!(caller.write().await.unwrap(), world.first);
    world.dir.set_ca(&new_ca.root_pem());
    soon(world.keys.reload()).await.unwrap();
    assert_eq!(caller.write().await.unwrap_err().kind(), ErrorKind::ServerUntrusted);
    // As a Vault that has its new certificate, and still its old list of client CAs.
    world.server.reconfigure(serving(&new_ca, Leaf::server(), &[&world.ca]));
    assert_eq!(caller.write().await.unwrap(), world.first);
}

#[tokio::test]
async fn a_403_a_lost_connection_and_a_timeout_are_no_refusals() {
    let world = World::new(Wire::Http2).await;
    let caller = world.caller_with(falling_back().timeout(secs(3)));
    let next = world.rotate().await;
    for reply in [Reply::Error(403, None, "Permission denied".into()), Reply::Die, Reply::Hold] {
        world.server.script([reply]);
        caller.write().await.unwrap_err();
        assert_eq!((caller.write().await.unwrap(), gauges(&world.keys)), (next.clone(), (0, 0)));
    }
    assert!(world.server.seen().iter().all(|seen| seen.serial == next));
}

#[tokio::test]
async fn an_alert_from_a_server_that_is_not_verified_is_no_refusal() {
    const FATAL_UNKNOWN_CA: &[u8] = b"\x15\x03\x03\x00\x02\x02\x30";
    let world = World::new(Wire::Http2).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let caller =
        Caller::new(Wire::Http2, &world.keys, &[listener.local_addr().unwrap()], falling_back());
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Ok((mut tcp, _)) = listener.accept().await {
            tcp.write_all(FATAL_UNKNOWN_CA).await.unwrap();
            open.push(tcp);
        }
    });
    world.rotate().await;
    caller.write().await.unwrap_err();
    assert_eq!(gauges(&world.keys), (0, 0));
}

#[tokio::test]
async fn a_renewal_with_the_wrong_usage_is_not_loaded_and_so_needs_no_fall_back() {
    let world = World::new(Wire::Http1).await;
    let caller = world.caller_with(falling_back());
    world.dir.rotate(&world.ca.issue(Leaf::client().server_only()));
    assert!(soon(world.keys.reload()).await.unwrap_err().to_string().contains("clientAuth"));
    assert_eq!(caller.write().await.unwrap(), world.first);
    let good = world.rotate().await;
    assert_eq!((caller.write().await.unwrap(), gauges(&world.keys)), (good, (0, 0)));
}
