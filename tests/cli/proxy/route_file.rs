//! The route file is read again on SIGHUP, and a route may wait for its files.

use std::fs;
use std::os::unix::fs::MetadataExt;

use freshtls::testing::{CertDir, Speaks};
use rustix::process::{Signal, getegid, geteuid};

use super::rig::{Rig, TCP};
use super::wire::{Wire, get};
use crate::support::{Running, finish, freshtls, plain_get, until};

pub(super) fn socket(rig: &Rig, name: &str) -> String {
    format!("unix:{}", rig.path(&format!("{name}.sock")))
}

pub(super) fn route(rig: &Rig, name: &str, to: &str) -> String {
    let listen = socket(rig, name);
    format!("[[route]]\nname = {name:?}\nlisten = {listen:?}\nto = {to:?}\n{}", rig.toml())
}

/// The proxy, and the address of its admin port, which the file asks for.
pub(super) async fn start(rig: &Rig, routes: &str) -> (Running, String) {
    save(rig, routes);
    let mut running =
        Running::start(&mut freshtls(&["proxy", "--config", &rig.path("routes.toml")]));
    let admin = running.logged("metrics are at http://").await;
    (running, admin)
}

pub(super) fn save(rig: &Rig, routes: &str) {
    CertDir::replace(rig.path("routes.toml"), format!("metrics = {TCP:?}\n{routes}"));
}

#[tokio::test]
async fn sighup_adds_changes_and_removes_routes_and_the_others_notice_nothing() {
    let rig = Rig::new();
    let (quiet, old, new) =
        (rig.scripted(&[]).await, rig.server(Speaks::Http2).await, rig.server(Speaks::Http2).await);
    let same = route(&rig, "same", &quiet.url("https"));
    let before =
        same.clone() + &route(&rig, "changed", &old.url()) + &route(&rig, "gone", &old.url());
    let (mut running, _) = start(&rig, &before).await;
    let mut waiting = Wire::connect(&socket(&rig, "same")).await;
    waiting.send(get("/?index=7&wait=5m")).await;
    let mut upstream = quiet.accept().await;
    upstream.head().await;

    // The unchanged route is on other lines now.
    save(&rig, &(route(&rig, "changed", &new.url()) + &route(&rig, "added", &new.url()) + &same));
    running.signal(Signal::HUP);
    running.logged_line("route gone is removed").await;
    for name in ["changed", "added"] {
        Wire::connect(&socket(&rig, name)).await.get("/").await.is(200, rig.first.serial());
    }
    assert_eq!((old.seen().len(), new.seen().len()), (0, 2));
    until("the socket is gone", async || !fs::exists(rig.path("gone.sock")).unwrap()).await;

    // Both of its connections are the ones from before.
    upstream.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    waiting.message().await.is(204, "");
    waiting.send(get("/again")).await;
    assert_eq!(upstream.head().await.first_line, "GET /again HTTP/1.1");
}

#[tokio::test]
async fn a_route_that_changes_refuses_no_client() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    let routes = |round| route(&rig, "a", &server.url()) + &format!("timeout = \"{round}m\"\n");
    let (mut running, _) = start(&rig, &routes(1)).await;
    let reloads = async {
        for round in 2..20 {
            save(&rig, &routes(round));
            running.signal(Signal::HUP);
            running.logged_line("route a listens").await;
        }
    };
    let clients = async {
        loop {
            Wire::connect(&socket(&rig, "a")).await.get("/").await.is(200, "");
        }
    };
    tokio::select! { () = reloads => {}, _ = clients => {} }
    assert!(!server.seen().is_empty());
}

#[tokio::test]
async fn a_bad_file_changes_no_route_and_shows() {
    let rig = Rig::new();
    let (server, other) = (rig.server(Speaks::Http2).await, rig.server(Speaks::Http2).await);
    let (good, changed) = (route(&rig, "a", &server.url()), route(&rig, "a", &other.url()));
    let (mut running, admin) = start(&rig, &good).await;
    let second = route(&rig, "b", &other.url());
    for (text, why) in [
        (String::new(), "route"),
        (changed.clone() + "lisen = 1\n", "lisen"),
        (changed.clone() + &second.replace("b.sock", "a.sock"), "listens there"),
        (changed.clone() + &second.replace("key.pem", "lost.pem"), "lost.pem"),
        (changed.clone() + &second + "allow_request = \"/x\"\n", "is not a request"),
        (changed.clone() + &changed, "name"),
    ] {
        save(&rig, &text);
        running.signal(Signal::HUP);
        let line = running.logged_line("the running routes stay").await;
        assert!(line.contains(why), "{why}: {line}");
        Wire::connect(&socket(&rig, "a")).await.get("/").await.is(200, "");
        assert!(plain_get(&admin, "/status").await.contains(why));
        assert!(plain_get(&admin, "/metrics").await.contains("proxy_last_reload_successful 0"));
    }
    assert!(other.seen().is_empty() && !fs::exists(rig.path("b.sock")).unwrap());
    save(&rig, &good);
    running.signal(Signal::HUP);
    running.logged_line("in use again").await;
    assert!(plain_get(&admin, "/metrics").await.contains("proxy_last_reload_successful 1"));
}

#[tokio::test]
async fn a_socket_has_the_access_of_the_routes_in_use_and_no_other() {
    let rig = Rig::new();
    let private = route(&rig, "a", "https://127.0.0.1:1");
    let me = (geteuid().as_raw(), getegid().as_raw());
    // Only root can give a file away.
    let (owner, group) = if geteuid().is_root() { (1234, 5678) } else { me };
    let shared = format!(
        "{private}socket_mode = \"0660\"\nsocket_owner = {owner}\nsocket_group = {group}\n"
    );
    let bad = route(&rig, "b", "https://127.0.0.1:1") + "allow_request = \"/x\"\n";
    let (mut running, _) = start(&rig, &private).await;
    for (text, logged, access) in [
        (shared.clone() + &bad, "the running routes stay", (0o600, me)),
        (shared, "route a listens", (0o660, (owner, group))),
        (private, "route a listens", (0o600, me)),
    ] {
        save(&rig, &text);
        running.signal(Signal::HUP);
        running.logged_line(logged).await;
        let file = fs::metadata(rig.path("a.sock")).unwrap();
        assert_eq!((file.mode() & 0o777, (file.uid(), file.gid())), access, "{text}");
    }
}

#[tokio::test]
async fn a_route_whose_file_is_missing_waits_while_the_others_serve() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    let late = route(&rig, "late", &server.url()).replace("key.pem", "late.pem");
    let (mut running, admin) = start(&rig, &(route(&rig, "a", &server.url()) + &late)).await;
    Wire::connect(&socket(&rig, "a")).await.get("/").await.is(200, "");
    Wire::connect(&admin).await.get("/health").await.is(503, "route late is waiting");
    assert!(plain_get(&admin, "/metrics").await.contains("route=\"late\"} 0"));

    CertDir::replace(rig.dir.key().with_file_name("late.pem"), rig.first.key_pem());
    running.logged_line("route late listens").await;
    Wire::connect(&socket(&rig, "late")).await.get("/").await.is(200, rig.first.serial());
    Wire::connect(&admin).await.get("/health").await.is(200, "ok");
}

#[tokio::test]
async fn print_config_prints_a_route_file_and_starts_nothing() {
    let rig = Rig::new();
    save(&rig, &route(&rig, "a", "https://127.0.0.1:1"));
    let arguments = ["proxy", "--config", &rig.path("routes.toml"), "--print-config"];
    let ended = finish(&mut freshtls(&arguments)).await;
    assert!(ended.code == 0 && ended.stdout.contains("a.sock"), "{ended:?}");
    assert!(ended.stdout.contains("metrics = ") && !fs::exists(rig.path("a.sock")).unwrap());
}
