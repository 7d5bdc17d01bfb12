//! A peer that is revoked, distrusted or expired gets no new request on a connection that it has.

use std::sync::Arc;

use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use freshtls::{ErrorKind, Fault, Keyloader, Timestamp};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::ends::{End, Handshake, from_now};
use crate::server::{Reply, Wire};
use crate::support::*;

on_every_wire!(
    a_busy_caller_stops_when_its_server_expires,
    a_busy_caller_stops_when_its_servers_issuer_expires,
    a_call_in_flight_outlasts_its_servers_certificate,
    a_call_in_flight_finishes_when_its_servers_root_is_dropped,
);

pub(crate) async fn until_past(end: Timestamp) {
    until("it has expired", || Timestamp::now() > end).await;
}

async fn stops_at(world: &World, end: Timestamp) {
    let caller = world.caller();
    caller.write().await.unwrap();
    while Timestamp::now() <= end {
        let _ = caller.write().await;
    }
    let before = world.server.seen().len();
    for _ in 0..25 {
        assert_eq!(caller.write().await.unwrap_err().kind(), ErrorKind::ServerUntrusted);
    }
    assert_eq!(world.server.seen().len(), before);
}

async fn a_busy_caller_stops_when_its_server_expires(wire: Wire) {
    let world = World::new(wire).await;
    let end = from_now(3);
    let leaf = Leaf::server().valid(from_now(-30), end);
    world.server.reconfigure(serving(&world.ca, leaf, &[&world.ca]));
    stops_at(&world, end).await;
}

async fn a_busy_caller_stops_when_its_servers_issuer_expires(wire: Wire) {
    let world = World::new(wire).await;
    let end = from_now(3);
    let issuer = world.ca.expiring_intermediate("short", end);
    world.server.reconfigure(serving(&issuer, Leaf::server(), &[&world.ca]));
    stops_at(&world, end).await;
}

async fn a_call_in_flight_outlasts_its_servers_certificate(wire: Wire) {
    let world = World::new(wire).await;
    let end = from_now(3);
    let leaf = Leaf::server().valid(from_now(-30), end);
    world.server.reconfigure(serving(&world.ca, leaf, &[&world.ca]));
    let call = world.begin(&world.caller(), Reply::Stream).await;
    until_past(end).await;
    world.server.release();
    assert_eq!(call.await.unwrap().unwrap(), world.first);
}

/// The server may have a new certificate long since, which an old connection does not show.
async fn a_call_in_flight_finishes_when_its_servers_root_is_dropped(wire: Wire) {
    let world = World::new(wire).await;
    let caller = world.caller();
    let call = world.begin(&caller, Reply::Hold).await;
    world.dir.set_ca(&Authority::new("next").root_pem());
    soon(world.keys.reload()).await.unwrap();
    world.server.release();
    assert_eq!(call.await.unwrap().unwrap(), world.first);
    assert_eq!(caller.write().await.unwrap_err().kind(), ErrorKind::ServerUntrusted);
}

async fn passes(from: &mut (impl AsyncWrite + Unpin), to: &mut (impl AsyncRead + Unpin)) -> bool {
    let sent = from.write_all(b"x").await.and(from.flush().await);
    sent.is_ok() && soon(to.read_u8()).await.is_ok()
}

#[derive(Clone, Copy, Debug)]
enum Withdrawal {
    Revoked,
    RootDropped,
    Expired,
    RootExpired,
}

#[tokio::test]
async fn neither_stream_carries_a_byte_for_a_peer_that_is_no_longer_trusted() {
    use Withdrawal::*;
    let try_one = async |(how, is_server): (Withdrawal, bool)| {
        let (end, far) = (from_now(3), from_now(3600));
        let ours = Authority::new("ours");
        let theirs =
            Authority::expiring("theirs", if matches!(how, RootExpired) { end } else { far });
        let leaf =
            Leaf::server().valid(from_now(-30), if matches!(how, Expired) { end } else { far });
        let (judge, peer) =
            (End::with_crl(&ours, Leaf::server()).await, End::new(&theirs, leaf).await);
        judge.trust(&[&ours, &theirs]).await;
        peer.trust(&[&ours, &theirs]).await;
        let (server, client) = if is_server { (&judge, &peer) } else { (&peer, &judge) };
        let (mut accepted, mut dialled) = Handshake::between(server, client).await.works();
        judge.rotate().await;
        assert!(passes(&mut dialled, &mut accepted).await, "{how:?}: a rotation cuts nothing");
        match how {
            Revoked => judge.set_crl(&theirs.crl(&[&peer.first], far)).await,
            RootDropped => judge.trust(&[&ours]).await,
            Expired | RootExpired => until_past(end).await,
        }
        assert!(!passes(&mut dialled, &mut accepted).await, "{how:?}, {is_server}");
        assert!(!passes(&mut accepted, &mut dialled).await, "{how:?}, {is_server}");
    };
    let cases = [Revoked, RootDropped, Expired, RootExpired].map(|how| [(how, true), (how, false)]);
    futures_util::future::join_all(cases.concat().into_iter().map(try_one)).await;
}

#[tokio::test]
async fn a_programs_own_pool_is_replaced_when_a_server_in_it_expires() {
    let ca = Authority::new("root");
    let end = from_now(3);
    let server = End::new(&ca, Leaf::server().valid(from_now(-30), end)).await;
    let client = End::new(&ca, Leaf::client()).await;
    let pools = client.keys.per_generation(|tls| Ok(Arc::new(tls))).unwrap();
    let pool = pools.current().unwrap();
    let (near, far) = tokio::io::duplex(1 << 16);
    let connector = tokio_rustls::TlsConnector::from((*pool).clone());
    let (acceptor, name) = (server.acceptor(), "localhost".try_into().unwrap());
    let (accepted, dialled) = tokio::join!(acceptor.accept(far), connector.connect(name, near));
    let _open = (accepted.unwrap(), dialled.unwrap());
    until_past(end).await;
    let next = pools.current().unwrap();
    assert!(!Arc::ptr_eq(&pool, &next) && Arc::ptr_eq(&next, &pools.current().unwrap()));
}

#[tokio::test]
async fn a_bundle_that_is_written_in_place_with_a_pause_drops_no_root() {
    let (first, second) = (Authority::new("first"), Authority::new("second"));
    let whole = first.root_pem() + &second.root_pem();
    let dir = CertDir::new(Writer::InPlace, &first.issue(Leaf::server()), &whole);
    let keys = Keyloader::builder(dir.files()).start().await.unwrap();
    std::fs::write(dir.ca(), first.root_pem()).unwrap();
    // The writer's pause, which is the fault itself.
    tokio::time::sleep(ms(300)).await;
    std::fs::write(dir.ca(), &whole).unwrap();
    soon(keys.reload()).await.unwrap();
    assert_eq!(keys.current().number(), 1);

    std::fs::write(dir.ca(), first.root_pem()).unwrap();
    until("a shorter bundle that lasts is taken", || keys.current().roots().count() == 1).await;
    assert_eq!(keys.status().health().failures(), 0);
}

#[tokio::test]
async fn a_renewal_that_has_lost_client_auth_replaces_no_working_leaf() {
    let world = World::new(Wire::Http2).await;
    let caller = world.caller();
    world.dir.rotate(&world.ca.issue(Leaf::client().server_only()));
    assert_eq!(soon(world.keys.reload()).await.unwrap_err().fault(), Fault::WrongUsage);
    assert_eq!(metric(&world.keys, "last_reload_successful", ""), 0);
    assert_eq!(caller.write().await.unwrap(), world.first);
}

#[tokio::test]
async fn an_identity_that_only_serves_needs_no_client_auth() {
    let ca = Authority::new("root");
    let (server, client) = End::pair(&ca).await;
    Handshake::between(&server, &client).await.works();
    let next = ca.issue(Leaf::server().server_only());
    server.dir.rotate(&next);
    soon(server.keys.reload()).await.unwrap();
    let (_, dialled) = Handshake::between(&server, &client).await.works();
    assert_eq!(dialled.peer().unwrap().serial(), next.serial());
}

#[tokio::test]
async fn a_renewal_that_has_lost_server_auth_replaces_no_leaf_that_serves() {
    let key = rcgen::KeyPair::generate().unwrap();
    let issue = |usages| {
        let mut params = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
        params.extended_key_usages = usages;
        let pem = params.self_signed(&key).unwrap().pem();
        freshtls::Credentials::new().certificate(pem, key.serialize_pem())
    };
    let first = issue(Vec::new()).ca(Authority::new("root").root_pem());
    let (keys, sender) = Keyloader::pushed("server", first).await.unwrap();
    let _acceptor = freshtls::tls::Acceptor::new(&keys, freshtls::tls::Peers::any());
    let next = issue(vec![rcgen::ExtendedKeyUsagePurpose::ClientAuth]);
    assert_eq!(sender.set(next).await.unwrap_err().fault(), Fault::WrongUsage);
}
