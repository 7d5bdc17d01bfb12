//! The directories and the config of earlier releases keep working.
//!
//! The layout here is the one that they wrote. It must not follow later changes of the format.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use aws_lc_rs::digest::{SHA256, digest};
use freshtls::Timestamp;
use x509_parser::pem::parse_x509_pem;

use super::process::write_files;
use super::rig::{FILE_NAMES, Rig, Service};
use super::vault::{Pair, serial_of};
use crate::support::{Ended, finish};

#[tokio::test]
async fn an_earlier_releases_directory_needs_no_issuance_and_no_signal() {
    for verifies in [true, false] {
        let rig = Rig::new().await;
        write_directory(&rig, &rig.first, CURRENT);
        write_config(&rig, verifies);
        once(&rig, &[]).await.assert_code(0);
        let service = Service::start(rig.bare(&["--config", "renew.toml"])).await;
        service.until_healthy().await;
        assert_untouched(&rig);
    }
}

#[tokio::test]
async fn an_earlier_releases_directory_is_renewed_in_place() {
    let rig = Rig::new().await;
    write_directory(&rig, &rig.first, CURRENT);
    write_config(&rig, true);
    once(&rig, &["--force"]).await.assert_code(0);
    assert_eq!(rig.vault.signed(), [rig.on_disk()]);
    assert_eq!(rig.process.reloads(), [rig.on_disk()]);
    assert_eq!(rig.read("out/.freshtls/cert.pem/previous/cert.pem"), rig.first.cert);
}

#[tokio::test]
async fn a_dangling_signalled_link_costs_no_signal_if_the_process_serves_the_files() {
    let rig = Rig::new().await;
    write_directory(&rig, &rig.first, REMOVED);
    write_config(&rig, true);
    once(&rig, &[]).await.assert_code(0);
    assert_untouched(&rig);
    assert_eq!(rig.read("out/.freshtls/cert.pem/confirmed/cert.pem"), rig.first.cert);
}

/// That release removed the set of the last signal once two more were written and not signalled.
#[tokio::test]
async fn a_dangling_signalled_link_gets_the_process_the_one_signal_that_it_is_owed() {
    for verifies in [true, false] {
        let rig = Rig::new().await;
        let unsignalled = rig.vault.pair(30);
        write_directory(&rig, &unsignalled, REMOVED);
        write_config(&rig, verifies);
        for _ in 0..2 {
            once(&rig, &[]).await.assert_code(0);
            assert_eq!(rig.process.reloads(), [serial_of(&unsignalled.cert).unwrap()]);
        }
        assert!(rig.vault.signed().is_empty());
    }
}

#[tokio::test]
async fn the_signal_of_a_rollback_that_version_2_still_owed_is_sent() {
    let rig = Rig::new().await;
    write_directory(&rig, &rig.first, CURRENT);
    write_config(&rig, true);
    let to = set_id(&rig);
    let memory = format!(
        r#"{{"watch":null,"rollback":{{"to":"{to}","was_tried":false}},"pauses":[],"removed_roots":[],
        "issuances":[[],[]],"replace":null,"revoked":null,"unsignalled":null,"refused_logins":[],"limited_token":null}}"#
    );
    rig.write("out/.memory.json", &memory);
    rig.write("out/.busy", "");
    once(&rig, &[]).await.assert_code(0);
    assert_eq!((rig.vault.signed().len(), rig.process.reloads()), (0, vec![rig.first_serial()]));
    assert_eq!(rig.names_in("out"), [".freshtls", "ca.pem", "cert.pem", "key.pem"]);
}

#[tokio::test]
async fn a_directory_that_an_earlier_release_still_runs_in_is_not_moved() {
    let rig = Rig::new().await;
    write_directory(&rig, &rig.first, CURRENT);
    write_config(&rig, true);
    let lock = fs::File::open(rig.path("out/.lock")).unwrap();
    lock.lock().unwrap();
    let ended = once(&rig, &["--force"]).await;
    assert!(ended.code == 1 && ended.stderr.contains("an earlier version"), "{ended:?}");
    assert_eq!(rig.path("out/cert.pem").read_link().unwrap().to_str(), Some("current/cert.pem"));
}

/// The SHA-256 of those of the three files.
fn set_id(rig: &Rig) -> String {
    let mut sums = Vec::new();
    for name in FILE_NAMES {
        sums.extend(digest(&SHA256, rig.read(&format!("out/{name}")).as_bytes()).as_ref());
    }
    sha256(&sums)
}

fn sha256(bytes: &[u8]) -> String {
    let mut hex = String::new();
    for byte in digest(&SHA256, bytes).as_ref() {
        hex += &format!("{byte:02x}");
    }
    hex
}

fn write_directory(rig: &Rig, current: &Pair, signalled: &str) {
    let out = rig.path("out");
    let (_, root) = parse_x509_pem(rig.vault.root_pem().as_bytes()).unwrap();
    let fingerprint = sha256(&root.contents);
    for (set, pair, age) in [(PREVIOUS, &rig.vault.pair(2400), 2400), (CURRENT, current, 0)] {
        write_files(&out.join(set), pair, rig.vault.root_pem());
        fs::set_permissions(out.join(set).join("key.pem"), Permissions::from_mode(0o600)).unwrap();
        let issued_at = Timestamp::now().unix() - age;
        let changed_at = Timestamp::now().unix() - 2400;
        let metadata = format!(
            r#"{{"issued_at":{issued_at},"expected_issuer":"{fingerprint}","own_roots":["{fingerprint}"],"roots_changed_at":{changed_at}}}"#
        );
        fs::write(out.join(set).join("renew.json"), metadata).unwrap();
    }
    fs::write(out.join(".lock"), "").unwrap();
    for (link, set) in [("current", CURRENT), ("previous", PREVIOUS), (".signalled", signalled)] {
        symlink(set, out.join(link)).unwrap();
    }
    for name in FILE_NAMES {
        symlink(format!("current/{name}"), out.join(name)).unwrap();
    }
}

fn write_config(rig: &Rig, verifies: bool) {
    let mut config = format!(
        r#"[[certificate]]
vault_pki = "pki/web"
common_name = "localhost"
alt_name = ["localhost", "127.0.0.1"]
ttl = "1h"
vault_login = "cert"
out = "out"
key_type = "p256"
key_mode = "0600"
exec = "{}"
exec_timeout = "30s"
"#,
        rig.process.reload_command()
    );
    if verifies {
        config += &format!("verify = [\"{}\"]\nverify_timeout = \"10s\"\n", rig.process.url);
    }
    rig.write("renew.toml", &config);
}

async fn once(rig: &Rig, flags: &[&str]) -> Ended {
    finish(rig.bare(&["--config", "renew.toml", "--once"]).args(flags)).await
}

#[track_caller]
fn assert_untouched(rig: &Rig) {
    assert_eq!((rig.vault.signed().len(), rig.process.attempts()), (0, 0));
    assert_eq!(rig.names_in("out"), [".freshtls", "ca.pem", "cert.pem", "key.pem"]);
    assert!(rig.read("out/.freshtls/cert.pem/current/renew.json").contains("own_roots"));
    assert_eq!(rig.on_disk(), rig.first_serial());
}

const CURRENT: &str = ".sets/Qm3xTz";
const PREVIOUS: &str = ".sets/a8KdP1";
const REMOVED: &str = ".sets/Zr0wLe";
