//! `freshtls check` beyond one identity: plain files, route files, fleets, and as an exporter.

use std::fs;
use std::process::Stdio;

use freshtls::Timestamp;
use freshtls::testing::{Authority, CertDir, Issued, Leaf, Speaks, StandIn, Writer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::support::{Running, finish, freshtls, plain_get, until, with_files};

fn files(issued: &Issued, ca_pem: &str) -> CertDir {
    CertDir::new(Writer::Rename, issued, ca_pem)
}

fn save(dir: &CertDir, name: &str, text: &str) -> String {
    fs::write(dir.path().join(name), text).unwrap();
    dir.path().join(name).display().to_string()
}

fn expired(name: &str) -> Leaf {
    Leaf::new(name).valid(Timestamp::from_unix(1000), Timestamp::from_unix(2000))
}

/// Whether it is critical, after asserting that it says each of `phrases`.
async fn is_critical(command: &mut Command, phrases: &[&str]) -> bool {
    let ended = finish(command).await;
    assert!(
        ended.code < 3 && phrases.iter().all(|it| ended.stdout.contains(it)),
        "{phrases:?}\n{}{}",
        ended.stdout,
        ended.stderr
    );
    assert!(!ended.stdout.contains('\x1b'));
    ended.code == 2
}

#[tokio::test]
async fn a_certificate_is_described_without_its_key_from_a_file_or_a_pipe() {
    let ca = Authority::new("Root").intermediate("Issuer");
    let issued = ca.issue(Leaf::client());
    let dir = files(&issued, &ca.root_pem());
    let (cert, old) = (
        save(&dir, "a.pem", &issued.chain_pem()),
        save(&dir, "b.pem", ca.issue(expired("old")).leaf_pem()),
    );
    assert!(
        !is_critical(
            &mut freshtls(&["check", &cert]),
            &["OK: ", issued.serial(), "chain   CN=Issuer"]
        )
        .await
    );
    assert!(
        is_critical(
            &mut freshtls(&["check", &cert, &old]),
            &["[expired]", "b.pem", issued.serial()]
        )
        .await
    );
    assert!(!is_critical(freshtls(&["check", &cert, "--ca"]).arg(dir.ca()), &[]).await);
    let other = save(&dir, "other.pem", &Authority::new("Other").root_pem());
    assert!(
        is_critical(&mut freshtls(&["check", &cert, "--ca", &other]), &["[unknown_issuer]"]).await
    );

    let mut command = freshtls(&["check", "-"]);
    let mut child = command
        .env("CLICOLOR_FORCE", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let from_openssl = format!("CONNECTED(00000003)\n---\n{}---\nDONE\n", issued.leaf_pem());
    child.stdin.take().unwrap().write_all(from_openssl.as_bytes()).await.unwrap();
    let said = String::from_utf8(child.wait_with_output().await.unwrap().stdout).unwrap();
    assert!(said.starts_with("\x1b[") && said.contains(issued.serial()), "{said}");
}

#[tokio::test]
async fn a_route_file_is_checked_and_a_cured_nomads_sockets_are_followed() {
    let ca = Authority::new("ca");
    let (dir, server) = (
        files(&ca.issue(Leaf::new("agent")), &ca.root_pem()),
        StandIn::builder(Speaks::Http2, &ca).start().await,
    );
    let socket = dir.path().join("freshtls.sock").display().to_string();
    let (cert, key, roots, to) = (dir.cert(), dir.key(), dir.ca(), server.url());
    let route = format!(
        "[[route]]\nname = \"c\"\nlisten = \"unix:{socket}\"\nto = {to:?}\ncert = {cert:?}\nkey = {key:?}\nca = {roots:?}\n"
    );
    let (routes, nomad) = (
        save(&dir, "routes.toml", &route),
        save(&dir, "nomad.hcl", &format!("consul {{ address = \"unix://{socket}\" }}")),
    );
    assert!(
        !is_critical(
            &mut freshtls(&["check", "--config", &routes]),
            &["identity route c", "CN=agent"]
        )
        .await
    );
    for (line, says) in [
        ("lisen = 1", "line 8"),
        ("allow_request = \"/\"", "is not a request"),
        ("allow_peer = \"any\"", "peers to allow"),
    ] {
        let bad = save(&dir, "bad.toml", &(route.clone() + line));
        assert!(
            is_critical(&mut freshtls(&["check", "--config", &bad]), &["[setting]", says]).await
        );
    }
    let cured = || freshtls(&["check", "--nomad-config", &nomad]);
    is_critical(&mut cured(), &["WARNING: no route file"]).await;
    assert!(
        is_critical(cured().args(["--config", &routes, "--probe"]), &["check that the proxy runs"])
            .await
    );
    server.take_seen();

    // The route file is found through the running proxy.
    let mut proxy = Running::start(&mut freshtls(&["proxy", "--config", &routes]));
    proxy.logged_line("listens on").await;
    assert!(!is_critical(cured().arg("--probe"), &["identity consul", &to]).await);
    assert_eq!(server.seen().len(), 2, "one through the socket, and one directly");
    dir.rotate(&ca.issue(expired("agent")));
    assert!(is_critical(&mut cured(), &["[expired]"]).await);
}

#[tokio::test]
async fn localhost_is_the_same_server_as_its_address() {
    let ca = Authority::new("ca");
    let server = StandIn::builder(Speaks::Http2, &ca).start().await;
    let for_consul = ca.issue(Leaf::new("agent"));
    let (own, consul) =
        (files(&ca.issue(Leaf::client()), &ca.root_pem()), files(&for_consul, &ca.root_pem()));
    let block = |dir: &CertDir| {
        format!(
            "ca_file = {:?}\ncert_file = {:?}\nkey_file = {:?}",
            dir.ca(),
            dir.cert(),
            dir.key()
        )
    };
    let hcl = format!(
        "tls {{\n{}\n}}\nconsul {{\nssl = true\naddress = \"{}\"\n{}\n}}",
        block(&own),
        server.address(),
        block(&consul)
    );
    let url = server.url().replace("127.0.0.1", "localhost");
    assert!(
        !is_critical(
            &mut freshtls(&[
                "check",
                "--nomad-config",
                &save(&own, "a.hcl", &hcl),
                "--connect",
                &url
            ]),
            &[]
        )
        .await
    );
    assert_eq!(server.last_serial().as_deref(), Some(for_consul.serial()));
}

#[tokio::test]
async fn a_new_ca_with_the_old_name_is_not_trusted_on_a_hint() {
    let (old, new) = (Authority::new("ca"), Authority::new("ca"));
    let server = StandIn::builder(Speaks::Http1, &old).start().await;
    let (ours, candidate) =
        (files(&old.issue(Leaf::client()), &old.root_pem()), new.issue(Leaf::client()));
    let (roots, leaf) = (
        save(&ours, "new.pem", &new.root_pem()),
        save(&ours, "leaf.pem", &(candidate.chain_pem() + candidate.key_pem())),
    );
    let ask = || with_files(&["check", "--connect", &server.url(), "--trusts", &roots], &ours);
    assert!(is_critical(&mut ask(), &["[unconfirmed]", "two CAs have that name"]).await);
    assert!(
        is_critical(ask().args(["--accepts", &leaf]), &["[ca_not_trusted]", "[refused]"]).await
    );
    server.reconfigure(&old.issue(Leaf::server()), &(old.root_pem() + &new.root_pem()));
    assert!(!is_critical(ask().args(["--accepts", &leaf]), &[]).await);

    let lapsed = old.issue(expired("old"));
    let lapsed = save(&ours, "lapsed.pem", &(lapsed.chain_pem() + lapsed.key_pem()));
    assert!(
        is_critical(ask().args(["--refuses", &lapsed]), &["any server refuses this one"]).await
    );
}

#[tokio::test]
async fn a_thousand_servers_get_a_row_each_and_silent_ones_hold_up_no_other() {
    let hard = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard }).unwrap();
    let ca = Authority::new("ca");
    let ours = files(&ca.issue(Leaf::client()), &ca.root_pem());
    let (mut command, mut servers, mut silent) =
        (with_files(&["check", "--timeout", "5s"], &ours), vec![], vec![]);
    for index in 0..1000 {
        let address = if index % 20 == 0 {
            silent.push(std::net::TcpListener::bind("127.0.0.1:0").unwrap());
            silent.last().unwrap().local_addr().unwrap()
        } else {
            servers.push(StandIn::builder(Speaks::Http2, &ca).start().await);
            servers.last().unwrap().address()
        };
        command.arg(format!("--connect=https://{address}"));
    }
    let ended = finish(command.arg("--trusts").arg(ours.ca())).await;
    let rows = |word: &str| {
        ended
            .stdout
            .lines()
            .filter(|line| line.starts_with("https://") && line.contains(word))
            .count()
    };
    assert_eq!((ended.code, rows("yes"), rows("unreachable")), (2, 950, 50), "{}", ended.stdout);
    assert!(ended.stdout.contains("45 more findings"));
    assert!(servers.iter().all(|server| server.seen().len() == 1));
}

#[tokio::test]
async fn up_to_128_servers_are_examined_at_a_time() {
    let ca = Authority::new("ca");
    let ours = files(&ca.issue(Leaf::client()), &ca.root_pem());
    let mut command = with_files(&["check", "--timeout", "10m"], &ours);
    let mut listeners = Vec::new();
    for _ in 0..140 {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        command.arg(format!("--connect=https://{}", listener.local_addr().unwrap()));
        listeners.push(listener);
    }
    let _running = Running::start(&mut command);
    // A server that is dialled stops listening, and says nothing until its connection is dropped.
    let mut held = Vec::new();
    for waiting in [12, 11] {
        until("another server is dialled", async || {
            listeners.retain(|listener| listener.accept().map(|it| held.push(it.0)).is_err());
            listeners.len() <= waiting
        })
        .await;
        listeners.retain(|listener| listener.accept().is_err());
        assert_eq!(listeners.len(), waiting);
        held.pop();
    }
}

#[tokio::test]
async fn as_an_exporter_it_follows_the_files_and_the_server() {
    let ca = Authority::new("ca");
    let (first, next) = (ca.issue(Leaf::server()), ca.issue(Leaf::server()));
    let (dir, server) =
        (files(&first, &ca.root_pem()), StandIn::builder(Speaks::Http1, &ca).start().await);
    server.reconfigure(&first, &ca.root_pem());
    let mut command = with_files(
        &["check", "--connect", &server.url(), "--every", "100ms", "--metrics", "127.0.0.1:0"],
        &dir,
    );
    let mut running = Running::start(command.arg("--serves").arg(dir.cert()));
    let admin = running.logged("metrics are at http://").await;
    let shows = async |line: &str| {
        until(line, async || plain_get(&admin, "/metrics").await.contains(line)).await
    };
    let expiry = first.certificate().not_after().unix();
    shows(&format!("freshtls_peer_cert_not_after_timestamp_seconds{{identity=\"default\",server=\"{}\"}} {expiry}", server.url())).await;
    dir.rotate(&next);
    shows("fault=\"stale\"} 1").await;
    server.reconfigure(&next, &ca.root_pem());
    shows("question=\"serves\"} 1").await;
}
