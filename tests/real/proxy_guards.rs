//! What the proxy lets through to real servers, and what its unit lets it read.

use std::fs;

use freshtls::testing::{Leaf, Speaks, StandIn};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::host_faults::{get, identity};
use crate::support::*;

/// The proxy, and its address.
async fn start(identity: &Identity, to: &str, more: &[&str]) -> (Running, String) {
    let address = format!("127.0.0.1:{}", free_port());
    let mut command = with_files(&["proxy", "--listen", &address, "--to", to], identity);
    let proxy = Running::start(command.args(more));
    proxy.logged("listens on", 1).await;
    (proxy, address)
}

/// The first bytes of the reply to a browser's handshake for a shell in an allocation.
async fn open_exec(address: &str) -> String {
    let request = format!(
        "GET /v1/client/allocation/11111111-2222-4333-8444-555555555555/exec\
         ?task=a&tty=true&ws_handshake=true&command=%5B%22sh%22%5D HTTP/1.1\r\n\
         Host: {address}\r\nOrigin: http://{address}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
    );
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut start = [0; 12];
    soon("a reply", stream.read_exact(&mut start)).await.unwrap();
    String::from_utf8_lossy(&start).into()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_browsers_exec_websocket_passes_nomads_origin_check() {
    let pki = Pki::new();
    let (server, identity) =
        (NomadServer::start(&pki, Release::Current).await, pki.identity("cli"));
    // Nomad upgrades before it looks for the allocation.
    let to = format!("https://127.0.0.1:{}", server.http_port);
    let (_proxy, address) = start(&identity, &to, &[]).await;
    assert_eq!(open_exec(&address).await, "HTTP/1.1 101");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_rule_that_forbids_the_query_keeps_consul_from_listing_keys() {
    let pki = Pki::new();
    let (consul, identity) = (ConsulAgent::start(&pki).await, pki.identity("agent"));
    for key in ["kv/app", "kv/app-secret"] {
        consul.put(key, json!(1)).await;
    }
    let token = format!("X-Consul-Token: {}", ConsulAgent::ROOT_TOKEN);
    for (rule, lists) in
        [("GET /v1/kv/app?*", true), ("GET /v1/kv/app", false), ("GET /v1/kv/app?", false)]
    {
        let (_proxy, address) = start(&identity, &consul.url(), &["--allow-request", rule]).await;
        let ask = async |query| {
            curl(&["--header", &token, &format!("http://{address}/v1/kv/app{query}")]).await
        };
        assert!(!ask("").await.unwrap().contains("app-secret"));
        for query in ["?keys", "?recurse"] {
            match ask(query).await {
                Ok(body) => assert!(lists && body.contains("app-secret"), "{rule}: {body}"),
                Err(error) => assert!(!lists && error.contains("403"), "{rule}: {error}"),
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn as_root_with_the_units_capabilities_a_key_that_is_given_away_stays_readable() {
    assert!(rustix::process::geteuid().is_root(), "only root can give a file away");
    let unit = include_str!("../../deploy/freshtls-proxy.service");
    let listed = unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    let mut set = "--bounding-set=-all".to_owned();
    for name in listed.split_whitespace() {
        set += &format!(",+{}", name.trim_start_matches("CAP_").to_lowercase());
    }
    let ((ca, dir), run) = (identity(), tempfile::tempdir().unwrap());
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let socket = run.path().join("proxy.sock");
    let listen = format!("unix:{}", socket.display());
    let plain = with_files(&["proxy", "--listen", &listen, "--to", &server.url()], &dir);
    let mut command = Command::new("setpriv");
    command.args([&set, "--inh-caps=-all", "--no-new-privs"]).kill_on_drop(true);
    let proxy =
        Running::start(command.arg(plain.as_std().get_program()).args(plain.as_std().get_args()));
    proxy.logged("listens on", 1).await;
    let status = fs::read_to_string(format!("/proc/{}/status", proxy.child.id().unwrap())).unwrap();
    assert!(status.contains("CapEff:\t0000000000000004"), "it may do more than read: {status}");

    // The directory is closed first, so the new key is never within reach of a plain root.
    let give_away = format!("chmod -R go= {0:?} && chown -R 1234:1234 {0:?}", dir.path());
    shell(&give_away).await;
    let next = ca.issue(Leaf::client());
    dir.rotate(&next);
    shell(&give_away).await;
    until("the server sees the new certificate", async || {
        get(&socket).await.contains(next.serial())
    })
    .await;
}
