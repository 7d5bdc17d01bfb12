//! Files that another program writes, and the signals that cannot be sent.

use std::fs;

use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};

use crate::support::{Running, finish, until, with_files};

#[tokio::test]
async fn another_writers_files_are_signalled_only_when_whole_and_then_verified() {
    let ca = Authority::new("ca");
    let (first, next) = (ca.issue(Leaf::server()), ca.issue(Leaf::server()));
    let (dir, server) = (
        CertDir::new(Writer::Rename, &first, &ca.root_pem()),
        StandIn::builder(Speaks::Http1, &ca).start().await,
    );
    server.reconfigure(&first, &ca.root_pem());
    let flags = [
        "renew",
        "--verify",
        &server.url(),
        "--verify-timeout",
        "30s",
        "--exec",
        "/bin/cp live/key.pem 'seen key;.pem'",
    ];
    let mut running = Running::start(with_files(&flags, &dir).current_dir(dir.path()));
    running.logged_line(&format!("serves serial {}", first.serial())).await;

    CertDir::replace(dir.cert(), next.chain_pem());
    running.logged_line("does not match").await;
    assert!(!dir.path().join("seen key;.pem").exists());
    CertDir::replace(dir.key(), next.key_pem());
    running.logged_line("ran \"/bin/cp\"").await;
    assert_eq!(fs::read_to_string(dir.path().join("seen key;.pem")).unwrap(), next.key_pem());
    server.reconfigure(&next, &ca.root_pem());
    running.logged_line(&format!("serves serial {}", next.serial())).await;
}

#[tokio::test]
async fn a_server_whose_pid_file_seems_older_after_a_step_of_the_clock_is_signalled() {
    let ca = Authority::new("ca");
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::server()), &ca.root_pem());
    let pid_file = dir.path().join("pid");
    let mut server = tokio::process::Command::new("sh");
    server
        .args(["-c", "trap 'exit 7' HUP; echo $$ > new; mv new pid; while sleep 0.1; do :; done"]);
    let mut server = server.current_dir(dir.path()).kill_on_drop(true).spawn().unwrap();
    until("it is ready", async || pid_file.exists()).await;
    let written = std::time::SystemTime::now() - std::time::Duration::from_secs(8);
    fs::File::open(&pid_file).unwrap().set_modified(written).unwrap();
    let mut renew = with_files(&["renew", "--once", "--pid-file", "pid"], &dir);
    finish(renew.current_dir(dir.path())).await.assert_code(0);
    assert_eq!(server.wait().await.unwrap().code(), Some(7));
}

#[tokio::test]
async fn a_signal_that_cannot_be_sent_says_why() {
    let ca = Authority::new("ca");
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::server()), &ca.root_pem());
    let mut sleeper =
        tokio::process::Command::new("sleep").arg("60").kill_on_drop(true).spawn().unwrap();
    for (name, content) in
        [("group.pid", "-1".into()), ("reused.pid", sleeper.id().unwrap().to_string())]
    {
        fs::write(dir.path().join(name), content).unwrap();
        fs::File::open(dir.path().join(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    for (flag, value, code, says) in [
        ("--pid-file", "group.pid", 1, "holds no process ID"),
        ("--pid-file", "reused.pid", 1, "younger than the file"),
        ("--exec", "/bin/false", 1, "exit status: 1"),
        ("--exec", "/bin/sleep 60", 1, "was killed after"),
        ("--exec", "/no/such", 1, "cannot be started"),
        ("--exec", "/bin/true && /bin/true", 2, "no shell"),
        ("--turn", "4/3", 2, "write it as 2/3"),
        ("--out", "here", 2, "only a certificate from Vault"),
    ] {
        let mut command =
            with_files(&["renew", "--once", "--exec-timeout", "1s", flag, value], &dir);
        let ended = finish(command.current_dir(dir.path())).await;
        assert!(ended.code == code && ended.stderr.contains(says), "{value}: {ended:?}");
    }
    assert_eq!(sleeper.try_wait().unwrap(), None);
}
