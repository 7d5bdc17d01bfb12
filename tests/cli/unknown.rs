//! `freshtls check` says what it saw, and `?` for the rest.

use std::fs;
use std::sync::Arc;

use freshtls::testing::{Answer, Authority, CertDir, Leaf, Seen, Speaks, StandIn, Writer};
use freshtls::tls::{Acceptor, Peers};
use freshtls::{Keyloader, Timestamp};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::Barrier;

use crate::support::{Running, finish, freshtls, plain_get, until, with_files};

fn files(ca: &Authority, leaf: Leaf) -> CertDir {
    let dir = CertDir::new(Writer::Rename, &ca.issue(leaf), &ca.root_pem());
    fs::set_permissions(dir.key(), std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    dir
}

/// The exit status, the first server's answers, and all findings as text.
async fn check(command: &mut Command) -> (i32, Value, String) {
    let ended = finish(command.arg("--json")).await;
    let report: Value = serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}"));
    let identity = &report["identities"][0];
    (ended.code, identity["servers"][0]["answers"].clone(), identity["findings"].to_string())
}

#[tokio::test]
async fn a_tls_server_lets_us_in_only_by_data_or_by_closing_in_good_order() {
    let ca = Authority::new("ca");
    let (ours, theirs) = (files(&ca, Leaf::client()), files(&ca, Leaf::server()));
    let keys = Keyloader::builder(theirs.files()).start().await.unwrap();
    for (way, lets_us_in) in [
        ("greets", json!(true)),
        ("closes", json!(true)),
        ("drops", Value::Null),
        ("resets", Value::Null),
        ("waits", Value::Null),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("tls://{}", listener.local_addr().unwrap());
        let acceptor = Acceptor::new(&keys, Peers::any());
        tokio::spawn(async move {
            let mut tls = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            let _ = tls.read(&mut [0]).await;
            match way {
                "greets" => tls.write_all(b"hello").await.unwrap(),
                "closes" => tls.shutdown().await.unwrap(),
                "resets" => socket2::SockRef::from(tls.get_ref())
                    .set_linger(Some(std::time::Duration::ZERO))
                    .unwrap(),
                "waits" => std::future::pending().await,
                _ => {}
            }
        });
        let (code, answers, findings) =
            check(&mut with_files(&["check", "--connect", &url], &ours)).await;
        assert_eq!(answers["lets_us_in"], lets_us_in, "{way}");
        let wanted = if lets_us_in.is_null() { (1, true) } else { (0, false) };
        assert_eq!((code, findings.contains("unconfirmed")), wanted, "{way}: {findings}");
    }
}

#[tokio::test]
async fn a_403_counts_as_an_acceptance_where_tls_itself_refuses_strangers() {
    let ca = Authority::new("ca");
    let forbidden = async |_| Answer::error(403, "Forbidden");
    let server = StandIn::builder(Speaks::Http1, &ca).handler(forbidden).start().await;
    let ours = files(&ca, Leaf::client());
    let (code, answers, _) =
        check(&mut with_files(&["check", "--connect", &server.url()], &ours)).await;
    assert_eq!((code, &answers["lets_us_in"]), (0, &json!(true)));
}

#[tokio::test]
async fn the_earliest_end_on_a_servers_path_counts_in_the_table_and_the_exporter() {
    let ca = Authority::new("root");
    let end = Timestamp::from_unix(Timestamp::now().unix() + 3600);
    let issuer = ca.expiring_intermediate("short", end);
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let year = std::time::Duration::from_secs(365 * 86_400);
    server.reconfigure(&issuer.issue(Leaf::server().lifetime(year)), &ca.root_pem());
    let ours = files(&ca, Leaf::client().lifetime(year));
    let arguments = ["check", "--connect", &server.url(), "--warn-expiry", "2h"];
    let ended = finish(&mut with_files(&arguments, &ours)).await;
    let row = ended.stdout.lines().find(|line| line.starts_with("https://")).unwrap();
    assert!(ended.code == 1 && (row.contains("in 59m") || row.contains("in 1h")), "{ended:?}");
    assert!(ended.stdout.starts_with("WARNING: the intermediate of"), "{ended:?}");

    let mut exporter = with_files(&arguments, &ours);
    let mut running = Running::start(exporter.args(["--every", "1s", "--metrics", "127.0.0.1:0"]));
    let admin = running.logged("metrics are at http://").await;
    let series = format!("server=\"{}\"}} {}", server.url(), end.unix());
    until("it is exported", async || plain_get(&admin, "/metrics").await.contains(&series)).await;
}

#[tokio::test]
async fn a_ca_is_trusted_through_a_root_above_it_and_not_through_one_below_it() {
    let root = Authority::new("root");
    let (team, next) = (root.intermediate("team"), root.intermediate("next"));
    let twin = Authority::new("root").intermediate("under a twin");
    let stranger = Authority::new("other").intermediate("stranger");
    let server = StandIn::builder(Speaks::Http1, &root).start().await;
    let ours = files(&team, Leaf::client());
    for (server_trusts, asked, answer) in [
        (&root, &next, json!(true)),
        (&root, &team, json!(true)),
        (&root, &stranger, json!(false)),
        (&root, &twin, Value::Null),
        (&team, &team, json!(true)),
        (&team, &next, json!(false)),
        (&team, &root, json!(false)),
    ] {
        server.reconfigure(&root.issue(Leaf::server()), server_trusts.pem());
        let file = ours.path().join("asked.pem");
        CertDir::replace(&file, asked.pem());
        let mut command = with_files(&["check", "--connect", &server.url()], &ours);
        let (code, answers, findings) = check(command.arg("--trusts").arg(file)).await;
        assert_eq!((&answers["trusts"], code == 2), (&answer, answer != true), "{findings}");
    }
}

#[tokio::test]
async fn a_leaf_that_any_server_refuses_does_not_show_that_its_ca_is_gone() {
    let ca = Authority::new("ca");
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let (ours, old) = (files(&ca, Leaf::client()), files(&ca, Leaf::client().server_only()));
    let mut command = with_files(&["check", "--connect", &server.url()], &ours);
    command.arg("--refuses").arg(old.cert()).arg("--refuses-key").arg(old.key());
    let (code, answers, findings) = check(&mut command).await;
    assert_eq!((code, &answers["refuses"]), (2, &Value::Null), "{findings}");
    assert!(findings.contains("under any CA"), "{findings}");
}

/// Only a newer Consul than the tests have marks a filtered reply, so this one is a stand-in.
#[tokio::test]
async fn a_discovery_that_acls_have_filtered_is_no_ground_for_a_rotation() {
    let ca = Authority::new("ca");
    let answer = async |seen: Seen| match seen.target.as_str() {
        "/v1/agent/members" => Answer::error(200, r#"[{"Addr": "127.0.0.1", "Tags": {}}]"#),
        "/v1/catalog/service/nomad-client" => {
            Answer::error(200, "[]").header("x-consul-results-filtered-by-acls", "true")
        }
        _ => Answer::error(200, "[]"),
    };
    let consul = StandIn::builder(Speaks::Http1, &ca).handler(answer).start().await;
    let ours = files(&ca, Leaf::client());
    let command = || {
        let mut command = with_files(&["check", "--discover", "--no-vault"], &ours);
        command.env("CONSUL_HTTP_ADDR", consul.url());
        command
    };
    let (code, _, findings) = check(command().arg("--trusts").arg(ours.ca())).await;
    assert!(code == 1 && findings.contains("the service nomad-client"), "{findings}");
    let (code, _, findings) = check(&mut command()).await;
    assert!(code == 0 && findings.contains("0 of Nomad, 1 of Consul and 0 of Vault"), "{findings}");
}

#[tokio::test]
async fn the_upstreams_of_all_routes_are_examined_at_once() {
    let ca = Authority::new("ca");
    let ours = files(&ca, Leaf::client());
    let all_have_come = Arc::new(Barrier::new(10));
    let (mut routes, mut servers) = (String::new(), Vec::new());
    for index in 0..10 {
        let all_have_come = all_have_come.clone();
        let answer = move |_| {
            let all_have_come = all_have_come.clone();
            async move {
                all_have_come.wait().await;
                Answer::error(200, "")
            }
        };
        let server = StandIn::builder(Speaks::Http1, &ca).handler(answer).start().await;
        let (to, cert, key, roots) = (server.url(), ours.cert(), ours.key(), ours.ca());
        routes += &format!(
            "[[route]]\nname = \"r{index}\"\nlisten = \"unix:/run/r{index}\"\nto = {to:?}\n\
             cert = {cert:?}\nkey = {key:?}\nca = {roots:?}\n"
        );
        servers.push(server);
    }
    let file = ours.path().join("routes.toml");
    fs::write(&file, routes).unwrap();
    let mut command = freshtls(&["check", "--probe", "--timeout", "30s", "--config"]);
    finish(command.arg(file)).await.assert_code(0);
}
