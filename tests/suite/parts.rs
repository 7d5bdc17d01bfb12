//! The certificate, the CAs and the revocation lists: a bad one holds back no other.

use freshtls::testing::{Authority, CertDir, Issued, Leaf};
use freshtls::{Credentials, ErrorKind, Fault, Keyloader, Options, Reload};

use crate::ends::{End, Handshake, from_now};
use crate::server::Wire;
use crate::support::*;

fn own(issued: &Issued) -> Credentials {
    Credentials::new().certificate(issued.chain_pem(), issued.key_pem())
}

fn cut(pem: &str) -> &str {
    &pem[..pem.len() / 2]
}

fn serial(keys: &Keyloader) -> String {
    keys.current().leaf().unwrap().serial().into()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_push_that_overlaps_another_loses_none_of_its_lists() {
    let world = World::new(Wire::Http2).await;
    let served = world.ca.issue(Leaf::server());
    let server = freshtls::testing::StandIn::builder(freshtls::testing::Speaks::Http2, &world.ca);
    let server = server.start().await;
    server.reconfigure(&served, &world.ca.root_pem());
    let (root, list) = (world.ca.root_pem(), world.ca.crl(&[&served], from_now(3600)));
    for _ in 0..30 {
        let first = own(&world.issue()).ca(&*root);
        let (keys, sender) = Keyloader::pushed("web", first).await.unwrap();
        let revoke = sender.set(Credentials::new().ca(&*root).crl(&*list));
        let renew = sender.set(own(&world.issue()).ca(&*root));
        tokio::try_join!(revoke, renew).unwrap();
        let caller = Caller::new(world.wire, &keys, &[server.address()], Options::new());
        assert_eq!(caller.read().await.unwrap_err().kind(), ErrorKind::ServerUntrusted);
    }
    assert_eq!(server.seen().len(), 0);
}

#[tokio::test]
async fn a_push_clears_only_the_faults_of_the_parts_that_it_names() {
    let (logs, world) = (Logs::capture(), World::new(Wire::Http2).await);
    let (root, list) = (world.ca.root_pem(), world.ca.crl(&[], from_now(3600)));
    let (keys, sender) =
        Keyloader::pushed("default", own(&world.issue()).ca(&*root)).await.unwrap();
    for age in 1..4 {
        sender.set(own(&world.issue_valid(-7200, -60 * age))).await.unwrap_err();
        sender.set(Credentials::new().ca(&*root).crl(&*list)).await.unwrap();
        assert_eq!(metric(&keys, "last_reload_successful", ""), 0);
    }
    assert_eq!((logs.count("ERROR"), logs.count("has recovered")), (1, 0));
    sender.set(own(&world.issue())).await.unwrap();
    assert_eq!((metric(&keys, "last_reload_successful", ""), logs.count("has recovered")), (1, 1));
}

#[tokio::test]
async fn a_list_can_be_pushed_and_dropped_alone() {
    let ca = Authority::new("root");
    let first = own(&ca.issue(Leaf::client())).ca(ca.root_pem());
    let (keys, sender) = Keyloader::pushed("web", first).await.unwrap();
    let due = from_now(3600);
    assert_eq!(sender.set(Credentials::new().crl(ca.crl(&[], due))).await, Ok(Reload::Changed));
    assert_eq!(keys.current().crl_next_update(), Some(due));
    sender.set(Credentials::new().without_crls()).await.unwrap();
    assert_eq!(keys.current().crl_next_update(), None);
}

#[tokio::test]
async fn a_renewal_goes_in_beside_a_ca_file_that_stays_cut() {
    let world = World::new(Wire::Http2).await;
    let (caller, next) = (world.caller(), world.issue());
    world.dir.set_ca(cut(&world.ca.root_pem()));
    world.dir.rotate(&next);
    caller.until_served(next.serial()).await;
    until("the fault shows", || world.keys.status().health().last_error().is_some()).await;
    assert!(world.keys.status().health().last_error().unwrap().contains("ca.pem"));
    world.dir.set_ca(&world.ca.root_pem());
    until("it has recovered", || world.keys.status().health().last_error().is_none()).await;
}

#[tokio::test]
async fn a_removed_ca_and_a_new_list_go_in_beside_a_certificate_that_stays_cut() {
    let (ca, other) = (Authority::new("root"), Authority::new("other"));
    let server = End::with_crl(&ca, Leaf::server()).await;
    let (revoked, stranger) =
        (End::new(&ca, Leaf::client()).await, End::new(&other, Leaf::client()).await);
    server.trust(&[&ca, &other]).await;
    stranger.trust(&[&ca, &other]).await;
    Handshake::between(&server, &stranger).await.works();

    CertDir::replace(server.dir.cert(), cut(server.first.leaf_pem()));
    CertDir::replace(server.crl(), ca.crl(&[&revoked.first], from_now(3600)));
    CertDir::replace(server.dir.ca(), ca.root_pem());
    assert_eq!(soon(server.keys.reload()).await.unwrap_err().fault(), Fault::Truncated);
    Handshake::between(&server, &revoked).await.server_refuses("is on a revocation list");
    Handshake::between(&server, &stranger).await.server_refuses("CN=other");
    assert_eq!(serial(&server.keys), server.first.serial());
}

#[tokio::test]
async fn a_leaf_of_an_unknown_ca_waits_for_the_ca_file_until_ours_is_about_to_expire() {
    let (ca, next_ca) = (Authority::new("root"), Authority::new("next"));
    let end = End::new(&ca, Leaf::client()).await;
    let (short, foreign) = (
        ca.issue(Leaf::client().valid(from_now(-60), from_now(30))),
        next_ca.issue(Leaf::client()),
    );
    end.dir.set_ca(cut(&next_ca.root_pem()));
    for (written, in_use) in [(&foreign, &end.first), (&short, &short), (&foreign, &foreign)] {
        end.dir.rotate(written);
        soon(end.keys.reload()).await.unwrap_err();
        assert_eq!(serial(&end.keys), in_use.serial());
    }
}

#[tokio::test]
async fn a_ca_that_stays_for_lack_of_its_successor_keeps_its_list() {
    let (ca, next_ca) = (Authority::new("root"), Authority::new("next"));
    let server = End::with_crl(&ca, Leaf::server()).await;
    let client = End::new(&ca, Leaf::client()).await;
    server.set_crl(&ca.crl(&[&client.first], from_now(3600))).await;
    server.dir.set_ca(cut(&next_ca.root_pem()));
    CertDir::replace(server.crl(), next_ca.crl(&[], from_now(60)));
    soon(server.keys.reload()).await.unwrap_err();
    assert!(server.keys.current().crl_next_update().unwrap() <= from_now(60));
    Handshake::between(&server, &client).await.server_refuses("is on a revocation list");
}
