//! Several certificates in a config, which SIGHUP has it read again.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use super::rig::{Rig, Service, table};
use super::vault::serial_of;
use crate::support::{finish, until};

#[tokio::test]
async fn a_table_that_is_added_is_issued_and_the_others_are_left_alone() {
    let rig = Rig::new().await;
    let service = start(&rig, &table("a", "out = 'out'")).await;
    let kept = rig.on_disk();

    reload(&rig, &service, &(table("a", "out = 'out'") + &table("b", "out = 'b'")));
    until("both are in the status", async || names(&service).await == ["a", "b"]).await;
    service.until_healthy().await;
    assert_eq!(rig.on_disk(), kept);
    assert_eq!(rig.vault.signed(), [kept, serial_of(&rig.read("b/cert.pem")).unwrap()]);
}

#[tokio::test]
async fn a_table_that_is_removed_keeps_its_files_and_frees_its_directory() {
    let rig = Rig::new().await;
    let service = start(&rig, &(table("a", "out = 'out'") + &table("b", "out = 'b'"))).await;
    let kept = rig.on_disk();

    reload(&rig, &service, &table("b", "out = 'b'"));
    until("one is in the status", async || names(&service).await == ["b"]).await;
    until("another run gets the directory", async || {
        finish(&mut rig.writing(&["--once"])).await.code == 0
    })
    .await;
    assert_eq!(rig.on_disk(), kept);
}

#[tokio::test]
async fn a_table_that_is_renamed_keeps_its_directory_and_its_certificate() {
    let rig = Rig::new().await;
    let service = start(&rig, &table("a", "out = 'out'")).await;
    reload(&rig, &service, &table("b", "out = 'out'"));
    until("it has the new name", async || names(&service).await == ["b"]).await;
    service.until_healthy().await;
    assert_eq!(service.status().await["certificates"][0]["steps"]["write"]["failed"], 0);
    assert_eq!(rig.vault.signed().len(), 1);
}

#[tokio::test]
async fn sighup_ends_the_wait_for_a_turn_that_the_config_no_longer_has() {
    let rig = Rig::new().await;
    let exec = "out = 'out'\nexec = '/bin/touch told'";
    // Half a round from now.
    let turn = (freshtls::Timestamp::now().unix() / 10 + 50) % 100 + 1;
    rig.write("renew.toml", &table("a", &format!("{exec}\nturn = '{turn}/100'")));
    let mut service = Service::start(rig.bare(&["--config", "renew.toml"])).await;
    service.running.logged_line("the signal waits until").await;
    assert!(!rig.path("told").exists());
    reload(&rig, &service, &table("a", exec));
    until("it has signalled", async || rig.path("told").exists()).await;
}

#[tokio::test]
async fn a_table_that_is_changed_gets_its_new_names_mode_and_command() {
    let rig = Rig::new().await;
    let service = start(&rig, &table("a", "out = 'out'")).await;

    let lines =
        format!("out = 'out'\nkey_mode = '0640'\nexec = {:?}", rig.process.reload_command());
    reload(&rig, &service, &table("a", &lines).replace("\"127.0.0.1\"", "'127.0.0.1', 'new.test'"));
    until("the process reloads", async || !rig.process.reloads().is_empty()).await;
    service.until_healthy().await;
    assert_eq!(rig.process.reloads(), rig.vault.signed()[1..]);
    assert_eq!(fs::metadata(rig.path("out/key.pem")).unwrap().mode() & 0o777, 0o640);
    let status = service.status().await;
    assert!(status["certificates"][0]["certificate"].to_string().contains("new.test"), "{status}");
}

#[tokio::test]
async fn a_table_may_get_another_directory_or_another_name() {
    let rig = Rig::new().await;
    let service = start(&rig, &table("a", "out = 'out'")).await;

    reload(&rig, &service, &table("a", "out = 'moved'"));
    until("the new directory has files", async || rig.has_whole_set("moved")).await;
    reload(&rig, &service, &table("renamed", "out = 'moved'"));
    until("it has the new name", async || names(&service).await == ["renamed"]).await;
    service.until_healthy().await;
    assert_eq!(rig.vault.signed().len(), 2);
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_shows_until_it_is_mended() {
    let rig = Rig::new().await;
    let service = start(&rig, &table("a", "out = 'out'")).await;

    let good = table("b", "out = 'b'");
    reload(&rig, &service, &(good.clone() + &table("c", "outt = 'c'")));
    until("the mistake shows", async || {
        service.status().await["file_error"].as_str().is_some_and(|it| it.contains("line 12"))
    })
    .await;
    // The earlier table is still looked after.
    fs::remove_file(rig.path("out/cert.pem")).unwrap();
    until("the link is back", async || rig.has_whole_set("out")).await;
    service.until_healthy().await;
    assert_eq!(names(&service).await, ["a"]);
    assert!(!rig.path("b").exists());

    reload(&rig, &service, &good);
    until("the mended file is in use", async || names(&service).await == ["b"]).await;
    assert!(service.status().await["file_error"].is_null());
}

#[tokio::test]
async fn a_file_that_is_empty_or_gone_changes_nothing() {
    for content in [Some(""), None] {
        let rig = Rig::new().await;
        let service = start(&rig, &table("a", "out = 'out'")).await;
        match content {
            Some(content) => rig.write("renew.toml", content),
            None => fs::remove_file(rig.path("renew.toml")).unwrap(),
        }
        service.running.signal(Signal::HUP);
        until("the fault shows", async || service.status().await["file_error"].is_string()).await;
        assert_eq!(names(&service).await, ["a"]);
    }
}

#[tokio::test]
async fn a_directory_that_cannot_be_written_holds_up_no_other() {
    let rig = Rig::new().await;
    rig.write("blocked", "a file is in the directory's way");
    rig.write("renew.toml", &(table("a", "out = 'blocked'") + &table("b", "out = 'out'")));
    let ended = finish(&mut rig.bare(&["--config", "renew.toml", "--once"])).await;
    assert!(ended.code == 1 && ended.stderr.contains("blocked"), "{ended:?}");
    assert_eq!(rig.vault.signed(), [rig.on_disk()]);
}

async fn start(rig: &Rig, config: &str) -> Service {
    rig.write("renew.toml", config);
    let service = Service::start(rig.bare(&["--config", "renew.toml"])).await;
    service.until_healthy().await;
    service
}

fn reload(rig: &Rig, service: &Service, config: &str) {
    rig.write("renew.toml", config);
    service.running.signal(Signal::HUP);
}

async fn names(service: &Service) -> Vec<String> {
    let mut names = Vec::new();
    for certificate in service.status().await["certificates"].as_array().unwrap() {
        names.push(certificate["name"].as_str().unwrap().into());
    }
    names
}
