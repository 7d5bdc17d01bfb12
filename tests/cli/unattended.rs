//! What every command that keeps running needs.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use freshtls::testing::{Answer, Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use rustix::process::Signal;
use tokio::process::Command;

use crate::support::{Running, after, freshtls, plain_get, until, with_files};

#[cfg(target_os = "linux")]
#[tokio::test]
async fn each_takes_all_the_descriptors_that_it_may() {
    let (server, dir) = server_and_files().await;
    let (url, service) = (server.url(), dir.path().join("service.json"));
    CertDir::replace(&service, r#"{"service": {"name": "web"}}"#);
    for arguments in [
        &["call", "consul", "/v1/x", "--address", &url, "--every", "1s"][..],
        &["register", service.to_str().unwrap(), "--address", &url],
        &["proxy", "--listen", "127.0.0.1:0", "--to", &url],
    ] {
        let command = with_files(arguments, &dir);
        let mut running = Running::start(&mut after("ulimit -Sn 100; ulimit -Hn 500", &command));
        running.logged_line("loaded a certificate").await;
        let limits = format!("/proc/{}/limits", running.child.id().unwrap());
        let limits = std::fs::read_to_string(limits).unwrap();
        let soft = limits.split_once("open files").unwrap().1.split_whitespace().next();
        assert_eq!(soft, Some("500"), "{arguments:?}");
    }
}

#[tokio::test]
async fn a_repeating_call_goes_on_and_counts_the_replies_that_nobody_reads() {
    let (server, dir) = server_and_files().await;
    let arguments = ["call", "consul", "/v1/x", "--address", &server.url(), "--every", "1ms"];
    let (mut running, _reader) = with_full_stdout(&mut with_files(&arguments, &dir));
    running.logged_line("stdout").await;
    let seen = server.seen().len();
    until("it calls again", async || server.seen().len() > seen).await;
    running.signal(Signal::TERM);
    assert_eq!(running.exit_code().await, Some(0));
}

#[tokio::test]
async fn an_exporter_goes_on_when_its_output_is_full_and_when_it_is_closed() {
    let (server, dir) = server_and_files().await;
    let url = server.url();
    let arguments = ["check", "--connect", &url, "--every", "20ms", "--metrics", "127.0.0.1:0"];
    let (mut running, reader) = with_full_stdout(&mut with_files(&arguments, &dir));
    let admin = running.logged("metrics are at http://").await;
    until("it has probed again", async || server.seen().len() > 10).await;
    drop(reader);
    // A new verdict, and so a new line.
    let key = std::fs::read(dir.key()).unwrap();
    for (content, is_malformed) in [(&b"cut"[..], true), (&key, false), (b"cut", true)] {
        CertDir::replace(dir.key(), content);
        until("the metrics follow", async || {
            let page = plain_get(&admin, "/metrics").await;
            page.contains("freshtls_check_status{identity=\"default\"} 2") == is_malformed
        })
        .await;
    }
}

#[tokio::test]
async fn a_repeating_call_with_no_metrics_ends_when_its_reader_has_had_enough() {
    let (server, dir) = server_and_files().await;
    let arguments = ["call", "consul", "/v1/x", "--address", &server.url(), "--every", "1ms"];
    let (running, reader) = with_full_stdout(&mut with_files(&arguments, &dir));
    drop(reader);
    assert_eq!(running.exit_code().await, Some(1));
}

async fn server_and_files() -> (StandIn, CertDir) {
    let ca = Authority::new("ca");
    let answer = async |_| Answer::error(200, "{}");
    let server = StandIn::builder(Speaks::Http1, &ca).handler(answer).start().await;
    (server, CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem()))
}

/// Also the end that nobody reads.
fn with_full_stdout(command: &mut Command) -> (Running, UnixStream) {
    let (mut writer, reader) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write(&[0; 4096]).is_ok() {}
    writer.set_nonblocking(false).unwrap();
    (Running::writing_to(Stdio::from(std::os::fd::OwnedFd::from(writer)), command), reader)
}

#[tokio::test]
async fn the_files_metrics_address_wins_over_the_flag_that_the_units_have() {
    let ca = Authority::new("ca");
    let leaf = ca.issue(Leaf::client());
    let dir = CertDir::new(Writer::Rename, &leaf, &ca.root_pem());
    let files = format!("cert = {:?}\nkey = {:?}\nca = {:?}\n", dir.cert(), dir.key(), dir.ca());
    for (command, table) in [
        ("proxy", "[[route]]\nlisten = \"127.0.0.1:0\"\nto = \"https://127.0.0.1:1\""),
        ("renew", "[[certificate]]\nexec = \"true\""),
    ] {
        let file = dir.path().join(format!("{command}.toml"));
        std::fs::write(&file, format!("metrics = \"[::1]:0\"\n{table}\n{files}")).unwrap();
        let arguments = [command, "--config", file.to_str().unwrap(), "--metrics", "127.0.0.1:0"];
        let mut running = Running::start(&mut freshtls(&arguments));
        let address = running.logged("metrics are at http://").await;
        assert!(address.starts_with("[::1]:"), "{command}: {address}");
    }
}
