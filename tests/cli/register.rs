use std::fs;

use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use rustix::process::Signal;

use crate::support::{Running, until, with_files};

#[tokio::test]
async fn both_token_files_are_waited_for() {
    let ca = Authority::new("ca");
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    fs::write(dir.path().join("web.json"), r#"{"Name": "web"}"#).unwrap();
    let mut command = with_files(&["register", "web.json", "--address", &server.url()], &dir);
    command.args(["--token-file", "first", "--fallback-token-file", "fallback"]);
    let mut running =
        Running::start(command.args(["--wait-for-files", "1m"]).current_dir(dir.path()));
    for file in ["first", "fallback"] {
        assert!(running.logged_line("waiting for").await.contains(file));
        fs::write(dir.path().join(file), file).unwrap();
    }
    let registers = |seen: &freshtls::testing::Seen| seen.target.contains("/service/register");
    until("the service is registered", async || server.seen().iter().any(registers)).await;
}

#[tokio::test]
async fn sigterm_ends_a_first_registration_that_hangs() {
    let ca = Authority::new("ca");
    let silent = StandIn::builder(Speaks::Http1, &ca).handler(|_| std::future::pending());
    let server = silent.start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    fs::write(dir.path().join("web.json"), r#"{"Name": "web"}"#).unwrap();
    let mut command = with_files(&["register", "web.json", "--address", &server.url()], &dir);
    let mut running = Running::start(command.current_dir(dir.path()));
    until("it has asked", async || !server.seen().is_empty()).await;
    running.signal(Signal::TERM);
    running.logged_line("may stay registered").await;
    assert_eq!(running.exit_code().await, Some(1));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_service_file_in_shared_memory_is_followed_too() {
    let ca = Authority::new("ca");
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let file = memory.path().join("web.json");
    let has_port = async |port: &str| {
        server.seen().iter().any(|seen| String::from_utf8_lossy(&seen.body).contains(port))
    };
    CertDir::replace(&file, r#"{"Name": "web", "Port": 8081}"#);
    let flags = ["register", file.to_str().unwrap(), "--address", &server.url()];
    let _running = Running::start(&mut with_files(&flags, &dir));
    until("the service is registered", async || has_port("8081").await).await;
    CertDir::replace(&file, r#"{"Name": "web", "Port": 8082}"#);
    until("the change is registered", async || has_port("8082").await).await;
}
