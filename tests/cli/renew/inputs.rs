//! What users of other tools write in flags, the config and pid files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;

use rustix::process::{Signal, getegid, geteuid};

use super::rig::{Rig, table};
use crate::support::{PATIENCE, finish, freshtls};

#[tokio::test]
async fn a_mistake_in_the_file_names_its_line() {
    let dir = tempfile::tempdir().unwrap();
    let head = "[[certificate]]\nvault_pki = \"pki/web\"\ncommon_name = \"a\"\n";
    for (rest, says) in [
        ("outt = \"a\"", "line 4: unknown key"),
        ("ttl = \"soon\"", "line 4"),
        ("key_type = \"dsa\"", "line 4"),
        ("", "line 1: name the directory"),
    ] {
        fs::write(dir.path().join("renew.toml"), format!("{head}{rest}")).unwrap();
        let ended = finish(freshtls(&["renew", "--config", "renew.toml"]).current_dir(&dir)).await;
        assert!(ended.code == 2 && ended.stderr.contains(says), "{rest}: {ended:?}");
    }
}

#[tokio::test]
async fn a_command_that_needs_a_shell_is_a_usage_error_that_shows_the_way() {
    let rig = Rig::new().await;
    for line in ["a; b", "a && b", "a | b", "a >log", "kill -HUP $PID", "kill -HUP $(cat pid)"] {
        rig.write("renew.toml", &table("a", &format!("out = 'out'\nexec = '{line}'")));
        for mut command in [rig.writing(&["--exec", line]), rig.bare(&["--config", "renew.toml"])] {
            let ended = finish(command.arg("--once")).await;
            assert!(ended.code == 2 && ended.stderr.contains("sh -c"), "{line}: {ended:?}");
        }
    }
    assert!(rig.vault.server.seen().is_empty() && !rig.path("out").exists());

    let line = "/bin/sh -c 'echo a > said; echo b >> said'";
    finish(&mut rig.writing(&["--once", "--exec", line])).await.assert_code(0);
    assert_eq!(rig.read("said"), "a\nb\n");
}

#[tokio::test]
async fn a_directory_that_is_empty_or_needs_expanding_is_refused() {
    let rig = Rig::new().await;
    for out in ["", "~/tls", "$HOME/tls"] {
        rig.write("renew.toml", &table("a", &format!("out = '{out}'")));
        let flags = ["--vault-pki", "pki/web", "--common-name", "localhost", "--out", out];
        for mut command in [rig.bare(&flags), rig.bare(&["--config", "renew.toml"])] {
            let ended = finish(command.arg("--once")).await;
            assert!(ended.code == 2 && ended.stderr.contains("--out"), "{out:?}: {ended:?}");
        }
    }
    assert!(rig.vault.signed().is_empty());
}

#[tokio::test]
async fn a_share_that_makes_no_sense_is_a_usage_error() {
    let rig = Rig::new().await;
    for share in ["50", "0.5", "0%", "100%", "-5%", "NaN%", "half", ""] {
        rig.write("renew.toml", &table("a", &format!("out = 'out'\nrenew_at = '{share}'")));
        let flag = format!("--renew-at={share}");
        for mut command in [rig.writing(&[&flag]), rig.bare(&["--config", "renew.toml"])] {
            let ended = finish(command.arg("--once")).await;
            assert!(ended.code == 2 && ended.stderr.contains("1% to 90%"), "{share}: {ended:?}");
        }
    }
}

#[tokio::test]
async fn a_command_may_be_a_list_of_words() {
    let rig = with_lines("exec = ['/bin/cp', 'out/cert.pem', 'a copy; $KEPT']").await;
    assert_eq!(rig.read("a copy; $KEPT"), rig.read("out/cert.pem"));
}

#[tokio::test]
async fn a_mode_may_be_an_octal_number() {
    let rig = with_lines("key_mode = 0o640").await;
    assert_eq!(fs::metadata(rig.path("out/key.pem")).unwrap().mode() & 0o777, 0o640);
}

#[tokio::test]
async fn a_lifetime_may_be_a_number_of_seconds() {
    let rig = with_lines("ttl = 3600").await;
    let seen = rig.vault.server.seen();
    let request = seen.iter().find(|request| request.target == "/v1/pki/sign/web").unwrap();
    let body: serde_json::Value = serde_json::from_slice(&request.body).unwrap();
    assert_eq!(body["ttl"], "3600s");
}

#[tokio::test]
async fn an_owner_may_come_with_its_group() {
    let name = nix::unistd::User::from_uid(geteuid().as_raw().into()).unwrap();
    let user = name.map_or(geteuid().as_raw().to_string(), |user| user.name);
    // Only root may give a file to a group that it is not in.
    let group = if geteuid().is_root() { 4242 } else { getegid().as_raw() };
    let rig = with_lines(&format!("owner = '{user}:{group}'")).await;
    let key = fs::metadata(rig.path("out/key.pem")).unwrap();
    assert_eq!((key.uid(), key.gid()), (geteuid().as_raw(), group));
}

#[tokio::test]
async fn names_with_commas_are_several_names() {
    let rig = Rig::new().await;
    finish(&mut rig.writing(&["--once", "--alt-name", "a.test,b.test"])).await.assert_code(0);
    // A name with a comma in it would never match, and so be issued again.
    let flags = ["--once", "--alt-name", "a.test", "--alt-name", "b.test"];
    finish(&mut rig.writing(&flags)).await.assert_code(0);
    assert_eq!(rig.vault.signed().len(), 1);
}

#[tokio::test]
async fn a_pid_file_may_have_further_lines() {
    let rig = Rig::new().await;
    let mut sleeper =
        tokio::process::Command::new("sleep").arg("60").kill_on_drop(true).spawn().unwrap();
    // As PostgreSQL writes it.
    rig.write("server.pid", &format!("{}\n/var/lib/data\n5432\n", sleeper.id().unwrap()));
    finish(&mut rig.writing(&["--once", "--pid-file", "server.pid"])).await.assert_code(0);
    let ended = tokio::time::timeout(PATIENCE, sleeper.wait()).await.unwrap().unwrap();
    assert_eq!(ended.signal(), Some(Signal::HUP.as_raw()));
}

/// After a good run with these lines in its config.
async fn with_lines(lines: &str) -> Rig {
    let rig = Rig::new().await;
    rig.write("renew.toml", &table("a", &format!("out = 'out'\n{lines}")));
    finish(&mut rig.bare(&["--config", "renew.toml", "--once"])).await.assert_code(0);
    assert!(rig.has_whole_set("out"));
    rig
}
