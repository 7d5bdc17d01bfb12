//! Logs under systemd, where stderr is a socket that `JOURNAL_STREAM` names.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, Command};

use crate::support::{PATIENCE, finish, freshtls, with_files};

#[tokio::test]
async fn a_line_has_the_priority_of_its_level_and_no_time() {
    let dir = files();
    let mut journal = Journal::of(with_files(&PROXY, &dir));
    let line = journal.line_with("listens on").await;
    assert!(line.starts_with("<6>INFO "), "{line}");

    CertDir::replace(dir.cert(), "no certificate");
    let line = journal.line_with("cannot load").await;
    assert!(line.starts_with("<3>ERROR "), "{line}");

    let mut waiting = with_files(&PROXY, &dir);
    waiting.args(["--wait-for-files", "60s"]);
    let line = Journal::of(waiting).line_with("WARN").await;
    assert!(line.starts_with("<4>WARN "), "{line}");
}

#[tokio::test]
async fn the_final_error_has_the_priority_err() {
    for arguments in [
        &["proxy", "--config", "/missing/routes.toml"][..],
        &["call", "consul", "/v1/x", "--cert", "/missing/cert.pem", "--key", "/missing/key.pem"],
    ] {
        let line = Journal::of(freshtls(arguments)).line_with("/missing/").await;
        assert!(line.starts_with("<3>ERROR "), "{line}");
    }
}

#[tokio::test]
async fn each_line_of_a_usage_error_has_the_priority_err() {
    let mut journal = Journal::of(freshtls(&["proxy", "--no-such-flag"]));
    for marker in ["--no-such-flag", "Usage:"] {
        let line = journal.line_with(marker).await;
        assert!(line.starts_with("<3>"), "{line}");
    }
}

#[tokio::test]
async fn json_has_the_priority_in_front_and_keeps_its_fields() {
    let arguments = ["proxy", "--config", "/missing/routes.toml", "--log-format", "json"];
    let line = Journal::of(freshtls(&arguments)).line_with("/missing/").await;
    let event: Value = serde_json::from_str(line.strip_prefix("<3>").expect(&line)).unwrap();
    assert_eq!(event["level"], "ERROR");
    assert!(event["timestamp"].is_string(), "{line}");
}

#[tokio::test]
async fn an_inherited_variable_changes_nothing_when_stderr_goes_elsewhere() {
    let (other, _reader) = UnixStream::pair().unwrap();
    let mut command = freshtls(&["proxy", "--config", "/missing/routes.toml"]);
    let ended = finish(command.env("JOURNAL_STREAM", device_and_inode(&other))).await;
    let (time, _) = ended.stderr.split_once(" ERROR ").expect(&ended.stderr);
    assert!(humantime::parse_rfc3339(time).is_ok(), "{}", ended.stderr);
}

/// A command whose stderr is set up as systemd does it.
struct Journal {
    lines: Lines<BufReader<tokio::net::UnixStream>>,
    _child: Child,
}

impl Journal {
    fn of(mut command: Command) -> Self {
        let (stderr, reader) = UnixStream::pair().unwrap();
        command.env("JOURNAL_STREAM", device_and_inode(&stderr)).stderr(OwnedFd::from(stderr));
        reader.set_nonblocking(true).unwrap();
        let reader = tokio::net::UnixStream::from_std(reader).unwrap();
        Self { lines: BufReader::new(reader).lines(), _child: command.spawn().unwrap() }
    }

    async fn line_with(&mut self, marker: &str) -> String {
        let mut earlier = Vec::new();
        while let Ok(Ok(Some(line))) = tokio::time::timeout(PATIENCE, self.lines.next_line()).await
        {
            if line.contains(marker) {
                return line;
            }
            earlier.push(line);
        }
        panic!("{marker:?} was never logged: {earlier:#?}");
    }
}

fn device_and_inode(stream: &UnixStream) -> String {
    let status = rustix::fs::fstat(stream).unwrap();
    format!("{}:{}", status.st_dev, status.st_ino)
}

fn files() -> CertDir {
    let ca = Authority::new("Root");
    CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem())
}

/// No request is made, so nothing needs to listen upstream.
const PROXY: [&str; 5] = ["proxy", "--listen", "127.0.0.1:0", "--to", "https://127.0.0.1:1"];
