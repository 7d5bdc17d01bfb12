//! Trouble with the log, the descriptors or one upstream stops nothing else.

use std::fs;

use freshtls::testing::{Authority, CertDir, Leaf, Speaks};
use rustix::process::Signal;

use super::rig::{Proxy, Rig, TCP};
use super::wire::{Wire, get, post};
use crate::support::{Running, after, finish, freshtls, plain_get, until};

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_log_that_nobody_reads_stops_no_reload_request_or_exit() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    let mut running = Running::start(&mut rig.command(
        &rig.socket(),
        &server.url(),
        &["--metrics", TCP, "--log-level", "debug"],
    ));
    let admin = running.logged("metrics are at http://").await;
    // Each call to a dead upstream logs a line, and we read no more of them.
    let address = server.address();
    drop(server);
    let mut crowd = Vec::new();
    for _ in 0..200 {
        crowd.push(Wire::connect(&rig.socket()).await);
    }
    until("lines are dropped", async || {
        for client in &mut crowd {
            client.send(get("/")).await;
        }
        for client in &mut crowd {
            client.message().await.is(502, "");
        }
        !plain_get(&admin, "/metrics").await.contains("freshtls_log_lines_dropped_total 0")
    })
    .await;

    let builder = freshtls::testing::StandIn::builder(Speaks::Http2, &rig.ca);
    let (_server, next) = (builder.bind(address).start().await, rig.rotate());
    until("it has rotated", async || crowd[0].get("/").await.body.contains(&next)).await;
    assert!(plain_get(&admin, "/health").await.starts_with("HTTP/1.1 200"));
    running.signal(Signal::TERM);
    assert_eq!(running.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_crowd_beyond_the_descriptors_stops_no_reload_no_other_route_and_no_admin_port() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let route = |name: &str| {
        let listen = format!("unix:{}", rig.path(name));
        format!(
            "[[route]]\nname = {name:?}\nlisten = {listen:?}\nto = {:?}\n{}",
            server.url(),
            rig.toml()
        )
    };
    fs::write(rig.path("routes.toml"), route("crowded") + &route("quiet")).unwrap();
    let command = freshtls(&["proxy", "--config", &rig.path("routes.toml"), "--metrics", TCP]);
    let mut running = Running::start(&mut after("ulimit -n 256", &command));
    let admin = running.logged("metrics are at http://").await;
    let connect = async |name| Wire::connect(&format!("unix:{}", rig.path(name))).await;
    let mut crowd = Vec::new();
    for _ in 0..300 {
        crowd.push(connect("crowded").await);
        crowd.last_mut().unwrap().send(get("/")).await;
    }
    running.logged_line("all that the limit on open files allows").await;

    let (next, mut other) = (rig.rotate(), connect("quiet").await);
    until("it has rotated", async || other.get("/").await.body.contains(&next)).await;
    assert!(plain_get(&admin, "/health").await.starts_with("HTTP/1.1 200"));
    // Idle clients make room, so each of the crowd has its turn.
    for client in &mut crowd {
        client.message().await.is(200, "");
    }
}

#[tokio::test]
async fn tunnels_move_on_from_an_upstream_that_refuses_our_certificate() {
    let rig = Rig::new();
    let (refusing, willing) = (rig.server(Speaks::Http1).await, rig.server(Speaks::Http1).await);
    refusing.reconfigure(&rig.ca.issue(Leaf::server()), &Authority::new("other").root_pem());
    let [first, second] = [&refusing, &willing].map(|it| format!("tls://{}", it.address()));
    let mut proxy = rig.proxy(TCP, &first, &["--to", &second]).await;
    // Under TLS 1.3 the refusal comes only after the tunnel has begun.
    assert!(proxy.connect().await.breaks().await);
    proxy.running.logged_line("refused").await;
    for _ in 0..14 {
        proxy.connect().await.get("/").await.is(200, rig.first.serial());
    }
    assert_eq!(willing.seen().len(), 14);
}

#[tokio::test]
async fn a_route_can_offer_http1_only() {
    let rig = Rig::new();
    let upstream = rig.scripted(&["h2", "http/1.1"]).await;
    for (flags, agreed) in [(&[][..], "h2"), (&["--http1-only"], "http/1.1")] {
        let proxy = rig.proxy(TCP, &upstream.url("https"), flags).await;
        let mut client = proxy.connect().await;
        client.send(get("/")).await;
        assert_eq!(upstream.accept_with_alpn().await.1.unwrap(), agreed.as_bytes());
    }
}

#[tokio::test]
async fn a_ca_in_vault_cacert_bytes_is_kept_by_a_route_and_by_its_printed_file() {
    let rig = Rig::new();
    let vault = rig.server(Speaks::Http2).await;
    let (cert, key, url) = (rig.dir.cert(), rig.dir.key(), vault.url());
    let hcl = format!(
        "vault {{\nenabled = true\naddress = {url:?}\ncert_file = {cert:?}\nkey_file = {key:?}\n}}"
    );
    CertDir::replace(rig.path("nomad.hcl"), hcl);
    let from_nomad = || {
        let (config, run) = (rig.path("nomad.hcl"), rig.path("run"));
        let mut command = freshtls(&["proxy", "--nomad-config", &config, "--socket-dir", &run]);
        command.env("VAULT_CACERT_BYTES", rig.ca.root_pem());
        command
    };
    let variables = rig.path("nomad.env");
    CertDir::replace(&variables, format!("VAULT_CACERT_BYTES=\"{}\"", rig.ca.root_pem()));
    let printed = finish(from_nomad().args(["--print-config", "--nomad-env", &variables])).await;
    CertDir::replace(rig.path("routes.toml"), printed.stdout);
    for mut command in [from_nomad(), freshtls(&["proxy", "--config", &rig.path("routes.toml")])] {
        let mut proxy = Proxy::start(&mut command).await;
        proxy.connect().await.get("/").await.is(200, rig.first.serial());
        proxy.running.child.kill().await.unwrap();
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_idle_client_holds_no_buffer_after_a_read_a_write_or_a_declined_upgrade() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let (proxy, mut clients) = (rig.proxy(&rig.socket(), &server.url(), &[]).await, Vec::new());
    let mut add = async |count: u64, request: &str| {
        let before = proxy.memory("RssAnon:");
        for _ in 0..count {
            clients.push(proxy.connect().await);
            clients.last_mut().unwrap().ask(request).await.is(200, "");
        }
        proxy.memory("RssAnon:").saturating_sub(before) * 1024 / count
    };
    add(50, &post("/", "to warm up")).await;
    let declined = get("/").replace("Host:", "Connection: upgrade\r\nUpgrade: h2c\r\nHost:");
    add(5, &declined).await;
    for request in [get("/"), post("/", "{}"), declined] {
        let bytes_each = add(150, &request).await;
        // hyper's read buffer alone would touch a page.
        assert!(bytes_each < 4096, "{bytes_each} bytes after {request}");
    }
}
