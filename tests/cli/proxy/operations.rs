//! Configuration files, monitoring, starting and stopping.

use std::fs;
use std::time::Duration;

use freshtls::testing::{Leaf, Speaks};
use rustix::process::Signal;
use serde_json::Value;
use tokio::net::UnixDatagram;

use super::rig::{Rig, TCP, dead_end, until_listening};
use super::wire::{Wire, get, soon};
use crate::support::{Running, finish, freshtls, plain_get, until};

#[tokio::test]
async fn each_route_of_a_file_has_its_own_identity() {
    let (a, b) = (Rig::new(), Rig::new());
    let servers = (a.server(Speaks::Http1).await, b.server(Speaks::Http2).await);
    let route = |name, rig: &Rig, to| {
        format!(
            "[[route]]\nname = {name:?}\nlisten = {:?}\nto = {to}\n{}",
            rig.socket(),
            rig.toml()
        )
    };
    let text = route("a", &a, format!("{:?}", servers.0.url()))
        + &route("b", &b, format!("[{:?}]", servers.1.url()));
    fs::write(a.path("routes.toml"), text).unwrap();
    let mut running = Running::start(&mut freshtls(&["proxy", "--config", &a.path("routes.toml")]));
    until_listening(&mut running, 2).await;
    let (mut to_a, mut to_b) = (Wire::connect(&a.socket()).await, Wire::connect(&b.socket()).await);
    let next = b.rotate();
    until("b has rotated", async || to_b.get("/").await.body.contains(&next)).await;
    to_a.get("/").await.is(200, a.first.serial());
}

#[tokio::test]
async fn a_mistake_in_the_file_names_its_line() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    let (path, to) = (rig.path("routes.toml"), format!("to = \"https://{dead}\""));
    let listen = format!("listen = {:?}", rig.socket());
    for (other, mistake) in [
        (format!("{listen}\n{to}"), "lisen = 1"),
        (format!("{listen}\n{to}"), "timeout = \"soon\""),
        (format!("{listen}\n{to}"), "socket_mode = \"0999\""),
        (format!("{listen}\n{to}"), "max_connections = \"many\""),
        (format!("{listen}\n{to}"), "server_name = \"unclosed"),
        (format!("{listen}\n"), "to = \"ftp://127.0.0.1:1\""),
        (format!("{to}\n"), "listen = \"nonsense\""),
    ] {
        fs::write(&path, format!("[[route]]\nname = \"a\"\n{}{other}\n{mistake}\n", rig.toml()))
            .unwrap();
        let ended = finish(&mut freshtls(&["proxy", "--config", &path])).await;
        let named = ended.stderr.contains("routes.toml:8") || ended.stderr.contains("line 8");
        assert!(ended.code == 2 && named, "{mistake}: {ended:?}");
    }
}

#[tokio::test]
async fn routes_printed_from_nomads_configuration_serve_consul_and_vault() {
    let rig = Rig::new();
    let (consul, vault) = (rig.server(Speaks::Http2).await, rig.server(Speaks::Http2).await);
    let (cert, key, ca) = (rig.dir.cert(), rig.dir.key(), rig.dir.ca());
    let files = format!("cert_file = {cert:?}\nkey_file = {key:?}\nca_file = {ca:?}");
    let hcl = format!(
        "consul {{\naddress = \"{}\"\nssl = true\ntoken = \"hunter2\"\n{files}\n}}\n\
         vault {{\nenabled = true\naddress = {:?}\n{files}\n}}\n",
        consul.address(),
        vault.url()
    );
    let (nomad, routes, run) = (rig.path("nomad.hcl"), rig.path("routes.toml"), rig.path("run"));
    fs::write(&nomad, hcl).unwrap();
    let arguments = ["proxy", "--nomad-config", &nomad, "--socket-dir", &run, "--print-config"];
    let printed = finish(&mut freshtls(&arguments)).await;
    assert!(printed.stdout.contains(&format!("unix://{run}/consul.sock")), "{printed:?}");
    assert!(!printed.stdout.contains("hunter2"));
    assert_eq!(printed.stdout.matches("fall_back = \"12h\"").count(), 2);
    fs::write(&routes, printed.stdout).unwrap();
    let mut running = Running::start(&mut freshtls(&["proxy", "--config", &routes]));
    until_listening(&mut running, 2).await;
    for (name, server) in [("consul", consul), ("vault", vault)] {
        Wire::connect(&format!("unix:{run}/{name}.sock")).await.get("/").await.is(200, "");
        assert_eq!(server.seen().len(), 1);
    }
}

#[tokio::test]
async fn metrics_health_and_status_tell_what_is_loaded_and_served() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let flags = ["--name", "web", "--metrics", TCP];
    let mut running = Running::start(&mut rig.command(&rig.socket(), &server.url(), &flags));
    let admin = running.logged("metrics are at http://").await;
    assert!(plain_get(&admin, "/health").await.starts_with("HTTP/1.1 200"));
    let mut client = Wire::connect(&rig.socket()).await;
    client.get("/").await.is(200, "");
    client.get("/").await.is(200, "");
    let page = plain_get(&admin, "/metrics").await;
    let value = |parts: &[&str]| {
        let mut samples = page.lines().filter(|line| !line.starts_with('#'));
        samples.find(|line| parts.iter().all(|part| line.contains(part)))?.rsplit(' ').next()
    };
    let requests = ["freshtls_proxy_requests_total", "route=\"web\"", "class=\"2xx\""];
    assert_eq!((value(&requests), value(&["freshtls_proxy_connections{"])), (Some("2"), Some("1")));
    let status = Wire::connect(&admin).await.get("/status").await;
    status.is(200, rig.first.serial());
    assert!(serde_json::from_str::<Value>(&status.body).unwrap().is_object());

    rig.dir.rotate(&rig.ca.issue(Leaf::client().lifetime(Duration::from_secs(4))));
    until("an expired certificate is unhealthy", async || {
        plain_get(&admin, "/health").await.starts_with("HTTP/1.1 503")
    })
    .await;
}

#[tokio::test]
async fn json_logs_are_an_object_a_line() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    let mut command = rig.command(TCP, &format!("https://{dead}"), &["--log-format", "json"]);
    let mut running = Running::start(&mut command);
    loop {
        let line: Value = serde_json::from_str(&running.logged_line("").await).unwrap();
        assert!(line["level"].is_string() && line["timestamp"].is_string(), "{line}");
        if line["message"].as_str().unwrap().contains("listens on") {
            break;
        }
    }
}

#[tokio::test]
async fn sigterm_finishes_requests_closes_idle_connections_and_removes_the_socket() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(&rig.socket(), &upstream.url("https"), &["--drain-timeout", "10m"]).await;
    let (mut idle, mut busy) = (proxy.connect().await, proxy.connect().await);
    idle.send(get("/")).await;
    let mut earlier = upstream.accept().await;
    earlier.head().await;
    earlier.send("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n").await;
    idle.message().await.is(204, "");
    busy.send(get("/")).await;
    let mut server = upstream.accept().await;
    server.head().await;
    proxy.running.signal(Signal::TERM);
    assert_eq!(idle.rest().await, "");
    until("the socket is gone", async || !fs::exists(rig.path("proxy.sock")).unwrap()).await;
    // Many round trips, since one can slip through a proxy that is already on its way out.
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n").await;
    assert_eq!(busy.head().await.status(), 200);
    for _ in 0..1000 {
        server.send("a").await;
        assert_eq!(busy.exactly(1).await, "a");
    }
    assert_eq!(proxy.running.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_second_signal_ends_a_drain_at_once() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let mut proxy = rig.proxy(TCP, &upstream.url("https"), &["--drain-timeout", "10m"]).await;
    let mut client = proxy.connect().await;
    client.send(get("/never")).await;
    let mut server = upstream.accept().await;
    server.head().await;
    proxy.running.signal(Signal::INT);
    proxy.running.logged_line("draining").await;
    proxy.running.signal(Signal::TERM);
    assert_eq!(proxy.running.exit_code().await, Some(0));
    assert_eq!(client.rest().await, "");
}

#[tokio::test]
async fn a_drain_ends_at_its_timeout() {
    for scheme in ["https", "tls"] {
        let rig = Rig::new();
        let upstream = rig.scripted(&[]).await;
        let proxy = rig.proxy(TCP, &upstream.url(scheme), &["--drain-timeout", "200ms"]).await;
        let mut client = proxy.connect().await;
        client.send(get("/never")).await;
        let mut server = upstream.accept().await;
        server.head().await;
        proxy.running.signal(Signal::TERM);
        assert_eq!(proxy.running.exit_code().await, Some(0));
    }
}

#[tokio::test]
async fn systemd_is_told_once_the_socket_serves() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let systemd = UnixDatagram::bind(rig.path("notify")).unwrap();
    let mut command = rig.command(&rig.socket(), &server.url(), &[]);
    let _running = Running::start(command.env("NOTIFY_SOCKET", rig.path("notify")));
    let mut message = [0; 256];
    soon(systemd.recv(&mut message)).await.unwrap();
    assert!(message.starts_with(b"READY=1"));
    Wire::connect(&rig.socket()).await.get("/").await.is(200, rig.first.serial());
}
