//! Getting certificates from Vault, in good times and bad.

use std::fs;
use std::os::unix::fs::MetadataExt;

use freshtls::Timestamp;
use freshtls::testing::Leaf;
use rustix::process::Signal;
use serde_json::Value;

use super::process::write_files;
use super::rig::{DUE, Rig, Service};
use crate::support::{finish, freshtls, until};

#[tokio::test]
async fn a_first_run_issues_and_has_the_process_serve_it_and_a_second_does_nothing() {
    let rig = Rig::new().await;
    for _ in 0..2 {
        rig.once(&[]).await.assert_code(0);
        assert_eq!(rig.vault.signed(), [rig.on_disk()]);
        assert_eq!(rig.process.reloads(), [rig.on_disk()]);
    }
    assert!(rig.has_whole_set("out") && rig.process.has_answered(&rig.on_disk()));
    assert_eq!(rig.read("out/ca.pem"), rig.vault.root_pem());
    assert_eq!(fs::metadata(rig.path("out/key.pem")).unwrap().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_running_renew_replaces_the_certificate_when_it_is_due() {
    let rig = Rig::new().await;
    rig.vault.behaviour().next_lifetime = Some(7);
    let service = Service::start(rig.renew(&[])).await;
    until("the process has reloaded twice", async || rig.process.reloads().len() >= 2).await;
    service.until_healthy().await;
    assert_eq!(rig.process.reloads(), rig.vault.signed());
    assert_eq!(rig.vault.signed().len(), 2);
    assert_eq!(rig.process.serves(), rig.on_disk());
}

#[tokio::test]
async fn another_tools_certificate_is_kept_until_it_is_due() {
    let young = Rig::with_plain_files(30).await;
    young.once(&[]).await.assert_code(0);
    assert!(young.has_whole_set("out"));
    assert_eq!(young.on_disk(), young.first_serial());
    assert_eq!((young.vault.signed().len(), young.process.attempts()), (0, 0));

    let old = Rig::with_plain_files(DUE).await;
    old.once(&[]).await.assert_code(0);
    assert_eq!(old.vault.signed(), [old.on_disk()]);
    assert_eq!(old.process.reloads(), [old.on_disk()]);
}

#[tokio::test]
async fn renew_at_sets_when_the_certificate_is_due() {
    // The jitter takes up to a seventh off, and each time is rounded to a second.
    for (flags, seconds_left) in [(&["--renew-at", "50%"][..], 1798..2060), (&[], 1078..1443)] {
        let rig = Rig::new().await;
        let service = Service::start(rig.writing(flags)).await;
        service.until_healthy().await;
        let status = service.status().await;
        let certificate = &status["certificates"][0];
        let left = seconds(&certificate["ends"]) - seconds(&certificate["due"]);
        assert!(seconds_left.contains(&left), "{flags:?}: {status}");
    }
}

#[tokio::test]
async fn renew_at_renews_a_certificate_that_is_past_that_share() {
    let rig = Rig::with_plain_files(1900).await;
    rig.once(&[]).await.assert_code(0);
    assert_eq!(rig.process.serves(), rig.first_serial());
    rig.once(&["--renew-at", "50%"]).await.assert_code(0);
    assert_eq!(rig.vault.signed(), [rig.process.serves()]);
}

/// Only a stand-in can show this, as no Vault before 1.11 is among the real servers of the tests.
#[tokio::test]
async fn a_vault_that_will_not_list_its_issuers_still_issues() {
    let rig = Rig::new().await;
    rig.vault.behaviour().is_old = true;
    let ended = rig.once(&[]).await;
    ended.assert_code(0);
    assert!(ended.stderr.contains("pki/issuers"), "{ended:?}");
    assert_eq!(rig.vault.signed(), [rig.process.serves()]);
    assert_eq!(rig.read("out/ca.pem"), rig.vault.root_pem());

    let service = Service::start(rig.renew(&[])).await;
    until("only the poll fails", async || service.failing_steps().await == ["compare"]).await;
    assert_eq!(service.health().await, 200);
    assert_eq!(rig.vault.signed().len(), 1);
}

#[tokio::test]
async fn a_cut_file_of_further_cas_does_not_stop_an_issuance() {
    let rig = Rig::new().await;
    rig.write("further.pem", &rig.vault.listener_ca.root_pem()[..200]);
    let ended = rig.once(&["--ca", "further.pem"]).await;
    assert!(ended.stderr.contains("further.pem"), "{ended:?}");
    assert_eq!(rig.vault.signed(), [rig.process.serves()], "{ended:?}");
}

#[tokio::test]
async fn no_error_stays_in_the_status_once_a_vault_that_was_sealed_at_the_start_is_back() {
    let rig = Rig::new().await;
    rig.vault.behaviour().is_sealed = true;
    let service = Service::start(rig.renew(&[])).await;
    until("the seal shows", async || service.status().await.to_string().contains("sealed")).await;
    assert_eq!(service.health().await, 503);

    rig.vault.behaviour().is_sealed = false;
    service.until_healthy().await;
    until("no step fails", async || service.failing_steps().await.is_empty()).await;
    assert_eq!(rig.vault.signed(), [rig.process.serves()]);
}

#[tokio::test]
async fn a_sealed_vault_leaves_good_files_healthy_and_no_error_afterwards() {
    let rig = Rig::new().await;
    let service = Service::start(rig.renew(&[])).await;
    service.until_healthy().await;

    // SIGHUP stands in for the minute between two polls.
    rig.vault.behaviour().is_sealed = true;
    service.running.signal(Signal::HUP);
    until("the seal shows", async || service.status().await.to_string().contains("sealed")).await;
    assert_eq!(service.health().await, 200);

    rig.vault.behaviour().is_sealed = false;
    service.running.signal(Signal::HUP);
    until("no step fails", async || service.failing_steps().await.is_empty()).await;
    assert_eq!(rig.vault.signed(), [rig.process.serves()]);
}

#[tokio::test]
async fn a_renewal_that_depends_on_its_own_output_is_warned_of() {
    const WARNING: &str = "the certificate that is being renewed";
    let rig = Rig::new().await;
    write_files(&rig.path("out"), &rig.first, rig.vault.root_pem());
    let ca = &rig.vault.listener_ca;
    rig.vault
        .server
        .reconfigure(&ca.issue(Leaf::server()), &(ca.root_pem() + rig.vault.root_pem()));
    let ended = rig.once(&[]).await;
    assert!(ended.code == 0 && !ended.stderr.contains(WARNING), "{ended:?}");

    let mut command = rig.renew(&["--once", "--force"]);
    command.env("VAULT_CLIENT_CERT", rig.path("out/cert.pem"));
    command.env("VAULT_CLIENT_KEY", rig.path("out/key.pem"));
    let ended = finish(&mut command).await;
    assert!(ended.code == 0 && ended.stderr.contains(WARNING), "{ended:?}");
    assert_eq!(rig.vault.signed(), [rig.process.serves()]);
}

#[tokio::test]
async fn a_lifetime_that_was_shortened_is_taken_at_the_next_renewal() {
    let rig = Rig::with_plain_files(DUE).await;
    rig.vault.behaviour().next_lifetime = Some(300);
    rig.once(&[]).await.assert_code(0);
    assert_eq!(rig.vault.signed(), [rig.process.serves()]);
}

#[tokio::test]
async fn a_clock_that_is_behind_vaults_costs_a_wait_and_no_certificate() {
    let rig = Rig::with_plain_files(DUE).await;
    rig.vault.behaviour().clock_lead = 33;
    let ended = rig.once(&[]).await;
    assert!(ended.code == 0 && ended.stderr.contains("clock is behind"), "{ended:?}");
    assert_eq!(rig.vault.signed(), [rig.process.serves()]);

    let pki = ["--vault-pki", "pki/web", "--common-name", "localhost"];
    let mut call =
        freshtls(&[&["call", "consul", "/v1/x", "--address", &rig.process.url][..], &pki].concat());
    call.envs(rig.bare(&[]).as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
    finish(&mut call).await.assert_code(0);
    assert!(rig.process.has_answered(&rig.vault.last_signed()));
}

#[tokio::test]
async fn a_certificate_whose_reply_is_lost_counts_towards_the_bound() {
    let rig = Rig::new().await;
    rig.vault.behaviour().loses_replies = true;
    for _ in 0..12 {
        rig.once(&[]).await.assert_code(1);
    }
    assert_eq!(rig.vault.signed().len(), 10);
}

fn seconds(time: &Value) -> i64 {
    Timestamp::from(humantime::parse_rfc3339(time.as_str().unwrap()).unwrap()).unix()
}
