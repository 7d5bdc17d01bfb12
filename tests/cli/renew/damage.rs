//! A directory that somebody else has changed, or that is not whole.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use freshtls::testing::{Authority, Speaks, StandIn};
use rustix::process::geteuid;

use super::rig::{DUE, Rig, Service};
use crate::support::until;

#[tokio::test]
async fn a_copy_that_is_installed_over_the_certificate_is_taken_over() {
    let (rig, service) = running().await;
    replace(&rig, "out/cert.pem", &rig.read("out/cert.pem"));
    until_in_order(&rig, &service).await;
    assert_eq!(rig.vault.signed().len(), 1);
    assert_a_renewal_arrives(&rig).await;
}

#[tokio::test]
async fn a_certificate_for_another_key_that_is_moved_in_is_replaced() {
    let (rig, service) = running().await;
    replace(&rig, "out/cert.pem", &rig.vault.pair(30).cert);
    until_in_order(&rig, &service).await;
    assert_a_renewal_arrives(&rig).await;
}

#[tokio::test]
async fn a_name_that_is_removed_comes_back_with_no_issuance() {
    let (rig, service) = running().await;
    for name in ["out/cert.pem", "out/key.pem", "out/ca.pem"] {
        fs::remove_file(rig.path(name)).unwrap();
        until_in_order(&rig, &service).await;
    }
    assert_eq!((rig.vault.signed().len(), rig.process.attempts()), (1, 1));
    assert_a_renewal_arrives(&rig).await;
}

#[tokio::test]
async fn an_old_pair_that_is_written_through_the_links_is_renewed() {
    let (rig, service) = running().await;
    let old = rig.vault.pair(DUE);
    rig.write("out/cert.pem", &old.cert);
    rig.write("out/key.pem", &old.key);
    until("another is issued", async || rig.vault.signed().len() > 1).await;
    until_in_order(&rig, &service).await;
}

#[tokio::test]
async fn a_root_that_is_appended_through_the_link_reaches_the_process_and_stays() {
    let (rig, service) = running().await;
    let foreign = Authority::new("foreign").root_pem();
    let mut file = fs::OpenOptions::new().append(true).open(rig.path("out/ca.pem")).unwrap();
    std::io::Write::write_all(&mut file, foreign.as_bytes()).unwrap();
    until("the process reloads", async || rig.process.reloads().len() > 1).await;
    until_in_order(&rig, &service).await;
    assert_a_renewal_arrives(&rig).await;
    assert_trusts(&rig, &foreign);
}

#[tokio::test]
async fn a_directory_that_is_removed_is_made_again_and_is_still_ours_alone() {
    let (rig, service) = running().await;
    // It may be putting files back already.
    until("it is removed", async || fs::remove_dir_all(rig.path("out")).is_ok()).await;
    until_in_order(&rig, &service).await;
    let second = rig.once(&[]).await;
    assert!(second.code == 1 && second.stderr.contains("another `freshtls renew`"), "{second:?}");
}

#[tokio::test]
async fn a_provisioned_ca_file_keeps_its_roots() {
    let (rig, foreign) = with_foreign_root().await;
    assert_trusts(&rig, &foreign.root_pem());
    rig.once(&["--force"]).await.assert_code(0);
    assert_trusts(&rig, &foreign.root_pem());
}

#[tokio::test]
async fn foreign_roots_stay_when_the_key_is_missing() {
    let (rig, foreign) = with_foreign_root().await;
    fs::remove_file(rig.path("out/.freshtls/cert.pem/current/key.pem")).unwrap();
    assert_a_run_mends(&rig, &foreign).await;
}

#[tokio::test]
async fn foreign_roots_stay_when_the_certificate_is_cut() {
    let (rig, foreign) = with_foreign_root().await;
    rig.write("out/cert.pem", &rig.read("out/cert.pem")[..200]);
    assert_a_run_mends(&rig, &foreign).await;
}

#[tokio::test]
async fn foreign_roots_stay_when_the_ca_file_is_cut() {
    let (rig, foreign) = with_foreign_root().await;
    let whole = rig.read("out/ca.pem");
    for length in [0, 200, whole.len() - 200] {
        rig.write("out/ca.pem", &whole[..length]);
        assert_a_run_mends(&rig, &foreign).await;
    }
    assert_eq!(rig.vault.signed().len(), 1);
}

#[tokio::test]
async fn foreign_roots_stay_when_another_tools_files_are_not_whole() {
    let foreign = Authority::new("foreign");
    for damaged in ["key.pem", "cert.pem", "ca.pem"] {
        let rig = Rig::with_plain_files(30).await;
        rig.write("out/ca.pem", &(foreign.root_pem() + rig.vault.root_pem()));
        let name = format!("out/{damaged}");
        if damaged == "key.pem" {
            fs::remove_file(rig.path(&name)).unwrap();
        } else {
            let whole = rig.read(&name);
            rig.write(&name, &whole[..whole.len() - 200]);
        }
        assert_a_run_mends(&rig, &foreign).await;
    }
}

#[tokio::test]
async fn foreign_roots_stay_when_the_link_to_the_set_is_removed() {
    let (rig, foreign) = with_foreign_root().await;
    fs::remove_file(rig.path("out/.freshtls/cert.pem/current")).unwrap();
    assert_a_run_mends(&rig, &foreign).await;
}

#[tokio::test]
async fn a_copy_that_has_lost_its_links_is_taken_over_and_loses_nothing() {
    let (rig, foreign) = with_foreign_root().await;
    fs::rename(rig.path("out"), rig.path("backup")).unwrap();
    let mut copy = tokio::process::Command::new("cp");
    assert!(
        copy.arg("-rL")
            .args([rig.path("backup"), rig.path("out")])
            .status()
            .await
            .unwrap()
            .success()
    );
    rig.write("out/.freshtls/cert.pem/previous/notes", "mine");
    rig.write("out/.freshtls/cert.pem/sets/notes", "mine");
    rig.once(&["--force"]).await.assert_code(0);
    assert_a_run_mends(&rig, &foreign).await;
    let mut entries = fs::read_dir(rig.path("out/.freshtls/cert.pem")).unwrap();
    assert!(entries.any(|it| it.as_ref().unwrap().file_name() != "sets"
        && it.unwrap().path().join("notes").exists()));
}

#[tokio::test]
async fn a_renewal_keeps_the_owner_that_the_key_was_given_meanwhile() {
    let (rig, service) = running().await;
    // Only root can give a file away.
    let owner = if geteuid().is_root() { 1234 } else { geteuid().as_raw() };
    chown(rig.path("out/key.pem"), Some(owner), None).unwrap();
    let before = rig.on_disk();
    rig.write("out/cert.pem", "");
    until("it is issued anew", async || ![before.as_str(), ""].contains(&&*rig.on_disk())).await;
    until_in_order(&rig, &service).await;
    assert_eq!(rig.path("out/key.pem").metadata().unwrap().uid(), owner);
}

#[tokio::test]
async fn a_cut_ca_file_skips_no_trial() {
    let (rig, foreign) = with_foreign_root().await;
    let refusing_peer = StandIn::builder(Speaks::Http1, &foreign).start().await;
    let before = rig.on_disk();
    rig.write("out/ca.pem", &rig.read("out/ca.pem")[..200]);

    let ended = rig.once(&["--force", "--try-on", &refusing_peer.url()]).await;
    assert!(ended.code == 1 && ended.stderr.contains("refuses it"), "{ended:?}");
    assert!(refusing_peer.accepted_connections() > 0);
    assert_eq!([rig.on_disk(), rig.process.serves()], [before.clone(), before]);
    assert_trusts(&rig, &foreign.root_pem());
}

async fn running() -> (Rig, Service) {
    let rig = Rig::new().await;
    let service = Service::start(rig.renew(&[])).await;
    until("the process reloads", async || rig.process.reloads().len() == 1).await;
    service.until_healthy().await;
    (rig, service)
}

/// After a first run on a directory that had only a CA file, with a root that Vault does not know.
async fn with_foreign_root() -> (Rig, Authority) {
    let (rig, foreign) = (Rig::new().await, Authority::new("foreign"));
    rig.write("out/ca.pem", &foreign.root_pem());
    rig.once(&[]).await.assert_code(0);
    (rig, foreign)
}

/// As `install` and `mv` do it, which replace the link.
fn replace(rig: &Rig, name: &str, content: &str) {
    rig.write("replacement", content);
    fs::rename(rig.path("replacement"), rig.path(name)).unwrap();
}

async fn until_in_order(rig: &Rig, service: &Service) {
    until("the names lead to Vault's latest certificate, and the process serves it", async || {
        let latest = rig.vault.last_signed();
        rig.has_whole_set("out") && rig.on_disk() == latest && rig.process.serves() == latest
    })
    .await;
    service.until_healthy().await;
}

/// Beside the `renew` that runs.
async fn assert_a_renewal_arrives(rig: &Rig) {
    let before = rig.on_disk();
    rig.once(&["--force"]).await.assert_code(0);
    assert_ne!(rig.on_disk(), before);
    assert_eq!(rig.process.serves(), rig.on_disk());
}

async fn assert_a_run_mends(rig: &Rig, foreign: &Authority) {
    rig.once(&[]).await.assert_code(0);
    assert!(rig.has_whole_set("out"));
    assert_eq!(rig.process.serves(), rig.on_disk());
    assert_trusts(rig, &foreign.root_pem());
}

#[track_caller]
fn assert_trusts(rig: &Rig, foreign_root: &str) {
    let roots = rig.read("out/ca.pem");
    assert!(roots.contains(foreign_root), "the foreign root is gone");
    assert!(roots.contains(rig.vault.root_pem()), "Vault's root is not there");
}
