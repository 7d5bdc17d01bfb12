//! A first boot: `--write-only`, `--dry-run` and what systemd is told.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use tokio::net::{TcpSocket, UnixDatagram};
use tokio::process::Command;
use tokio::time::timeout;

use super::rig::{DUE, FILE_NAMES, Rig, table};
use crate::support::{PATIENCE, Running, finish, until};

#[tokio::test]
async fn write_only_needs_no_process_and_leaves_the_signal_to_a_later_run() {
    let rig = Rig::new().await;
    rig.process.set_down(true);
    for _ in 0..2 {
        finish(&mut rig.renew(&["--write-only"])).await.assert_code(0);
        assert!(rig.has_whole_set("out"));
        assert_eq!(rig.vault.signed(), [rig.on_disk()]);
        assert_eq!(rig.process.attempts(), 0);
    }
    rig.process.set_down(false);
    rig.once(&[]).await.assert_code(0);
    assert_eq!(rig.process.reloads(), rig.vault.signed());
}

#[tokio::test]
async fn a_first_run_that_fails_leaves_no_dead_links() {
    for mode in ["--once", "--write-only"] {
        let rig = Rig::new().await;
        finish(without_vault(&mut rig.renew(&[mode]), &closed_port())).await.assert_code(1);
        assert_no_names(&rig);
    }
}

#[tokio::test]
async fn the_dead_links_of_an_earlier_release_are_removed() {
    for mode in ["--once", "--write-only"] {
        let rig = Rig::new().await;
        fs::create_dir_all(rig.path("out/.sets")).unwrap();
        rig.write("out/.lock", "");
        for name in FILE_NAMES {
            symlink(format!("current/{name}"), rig.path("out").join(name)).unwrap();
        }
        finish(without_vault(&mut rig.renew(&[mode]), &closed_port())).await.assert_code(1);
        assert_no_names(&rig);
    }
}

#[tokio::test]
async fn a_dry_run_before_the_first_does_not_even_make_the_directory() {
    let rig = Rig::new().await;
    let stdout = dry_run(&rig, &[]).await;
    assert!(stdout.contains("would get a certificate from pki/web"), "{stdout}");
    assert!(!rig.path("out").exists());
}

#[tokio::test]
async fn a_dry_run_leaves_another_tools_files_alone() {
    let rig = Rig::with_plain_files(DUE).await;
    let stdout = dry_run(&rig, &["--key-mode", "0640"]).await;
    assert!(stdout.contains("would take over") && stdout.contains("it is due"), "{stdout}");
}

#[tokio::test]
async fn a_forced_dry_run_issues_nothing() {
    let rig = Rig::after_first_run().await;
    let stdout = dry_run(&rig, &["--force"]).await;
    assert!(stdout.contains("would get a certificate"), "{stdout}");
}

#[tokio::test]
async fn a_dry_run_sends_vault_no_login_and_no_token() {
    let rig = Rig::after_first_run().await;
    rig.write("token", "hunter2\n");
    let token_file = rig.path("token");
    for flags in [&[][..], &["--vault-token-file", token_file.to_str().unwrap()]] {
        rig.vault.server.take_seen();
        dry_run(&rig, flags).await;
        let requests = rig.vault.server.take_seen();
        assert!(requests.iter().any(|seen| seen.target.contains("issuers")), "{requests:?}");
        for seen in requests {
            let has_token = seen.headers.contains_key("x-vault-token");
            assert!(!has_token && !seen.target.contains("login"), "{seen:?}");
        }
    }
}

#[tokio::test]
async fn a_dry_run_says_when_nothing_is_to_be_done() {
    let rig = Rig::after_first_run().await;
    let stdout = dry_run(&rig, &[]).await;
    assert!(stdout.contains("would do nothing") && stdout.contains("is due in"), "{stdout}");
}

#[tokio::test]
async fn a_dry_run_names_the_signal_that_is_owed() {
    let rig = Rig::new().await;
    finish(&mut rig.renew(&["--write-only"])).await.assert_code(0);
    let stdout = dry_run(&rig, &[]).await;
    assert!(stdout.contains("would signal"), "{stdout}");
}

#[tokio::test]
async fn systemd_is_told_once_valid_files_are_in_place_though_the_process_is_down() {
    let rig = Rig::new().await;
    rig.process.set_down(true);
    let systemd = UnixDatagram::bind(rig.path("notify")).unwrap();
    let _running = Running::start(rig.renew(&[]).env("NOTIFY_SOCKET", rig.path("notify")));
    let told = until_ready(&systemd).await;
    assert!(rig.has_whole_set("out") && told.contains("with valid files"), "{told}");
}

#[tokio::test]
async fn systemd_is_not_told_while_one_certificate_has_no_files() {
    let rig = Rig::new().await;
    rig.write("blocked", "a file is in the directory's way");
    rig.write("renew.toml", &(table("a", "out = 'out'") + &table("b", "out = 'blocked'")));
    let systemd = UnixDatagram::bind(rig.path("notify")).unwrap();
    let mut command = rig.bare(&["--config", "renew.toml"]);
    let _running = Running::start(command.env("NOTIFY_SOCKET", rig.path("notify")));
    until("the other has its files", async || rig.has_whole_set("out")).await;
    fs::remove_file(rig.path("blocked")).unwrap();
    let told = until_ready(&systemd).await;
    assert!(rig.has_whole_set("blocked") && told.contains("with valid files"), "{told}");
}

#[tokio::test]
async fn systemd_does_not_wait_for_a_vault_on_this_host_that_is_down() {
    let (rig, port) = (Rig::new().await, closed_port());
    let systemd = UnixDatagram::bind(rig.path("notify")).unwrap();
    let mut command = rig.renew(&[]);
    command.env("NOTIFY_SOCKET", rig.path("notify"));
    let _running = Running::start(without_vault(&mut command, &port));
    // The wait for a Vault elsewhere is longer than our patience.
    let told = until_ready(&systemd).await;
    assert!(told.contains("without valid files"), "{told}");
}

/// Returns what it has printed, and checks that it has had no effect.
async fn dry_run(rig: &Rig, flags: &[&str]) -> String {
    let before = tree(&rig.path(""));
    rig.vault.server.take_seen();
    let ended = finish(rig.renew(flags).arg("--dry-run")).await;
    ended.assert_code(0);
    assert_eq!(tree(&rig.path("")), before);
    for request in rig.vault.server.seen() {
        assert_eq!(request.method, "GET", "{}", request.target);
    }
    ended.stdout
}

/// Each entry with its inode, and the time of its last change of any kind.
fn tree(directory: &Path) -> BTreeMap<PathBuf, (u64, i64, i64)> {
    let mut entries = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let metadata = path.symlink_metadata().unwrap();
        if metadata.is_dir() {
            entries.extend(tree(&path));
        }
        entries.insert(path, (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
    }
    entries
}

/// It refuses connections, and no other test can get it.
fn closed_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket
}

fn without_vault<'a>(command: &'a mut Command, port: &TcpSocket) -> &'a mut Command {
    command.env("VAULT_ADDR", format!("https://{}", port.local_addr().unwrap()))
}

#[track_caller]
fn assert_no_names(rig: &Rig) {
    for name in FILE_NAMES {
        assert!(rig.path("out").join(name).symlink_metadata().is_err(), "{name} is there");
    }
}

/// All that systemd is told, up to `READY=1`.
async fn until_ready(systemd: &UnixDatagram) -> String {
    let mut told = String::new();
    while !told.contains("READY=1") {
        let mut message = [0; 1024];
        let length = timeout(PATIENCE, systemd.recv(&mut message)).await.unwrap().unwrap();
        told += &String::from_utf8_lossy(&message[..length]);
    }
    told
}

#[tokio::test]
async fn a_dry_run_finds_the_files_and_the_program_that_are_not_there() {
    let rig = Rig::new().await;
    rig.write("out", "a file");
    let flags = ["--dry-run", "--exec", "no-such-program", "--vault-token-file", "no-such-token"];
    let ended = finish(&mut rig.writing(&flags)).await;
    ended.assert_code(1);
    fs::remove_file(rig.path("out")).unwrap();
    let ended = finish(&mut rig.writing(&flags)).await;
    ended.assert_code(1);
    assert!(
        ended.stdout.contains("no-such-program") && ended.stdout.contains("no-such-token"),
        "{ended:?}"
    );
}
