//! Each route waits alone, and says why. Retries may log without end, so each wait is `soon`.

use std::fs;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use freshtls::testing::{Answer, CertDir, Speaks, StandIn};
use rustix::process::Signal;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::Semaphore;

use super::rig::{Rig, TCP, with_socket};
use super::route_file::{route, save, socket, start};
use super::wire::{Wire, post, soon};
use crate::support::{Running, freshtls, plain_get, until};

fn late(rig: &Rig, name: &str, to: &str) -> String {
    route(rig, name, to).replace("key.pem", "late.pem")
}

fn deliver_key(rig: &Rig) {
    CertDir::replace(rig.dir.key().with_file_name("late.pem"), rig.first.key_pem());
}

/// `login` has the keys that say how it logs in.
fn issued(rig: &Rig, login: &str) -> String {
    format!(
        "[[route]]\nname = \"issued\"\nlisten = {:?}\nto = \"https://127.0.0.1:1\"\n{login}\
         [route.vault_pki]\nrole = \"pki/web\"\ncommon_name = \"web\"\n",
        socket(rig, "issued")
    )
}

/// A proxy whose start would wait for longer than any test.
fn patient(rig: &Rig, routes: &str) -> Command {
    save(rig, routes);
    freshtls(&["proxy", "--config", &rig.path("routes.toml"), "--wait-for-files", "10m"])
}

#[tokio::test]
async fn of_two_waiting_routes_the_one_whose_port_is_free_starts() {
    let (rig, taken) = (Rig::new(), TcpListener::bind(TCP).await.unwrap());
    let server = rig.server(Speaks::Http2).await;
    let (to, address) = (server.url(), taken.local_addr().unwrap().to_string());
    let blocked = late(&rig, "blocked", &to).replace(&socket(&rig, "blocked"), &address);
    let routes = route(&rig, "a", &to) + &blocked + &late(&rig, "free", &to);
    let (mut running, admin) = start(&rig, &routes).await;
    deliver_key(&rig);
    soon(running.logged_line("route free listens")).await;
    Wire::connect(&socket(&rig, "free")).await.get("/").await.is(200, rig.first.serial());
    until("the port is named as the cause", async || {
        plain_get(&admin, "/health").await.contains("choose a free port")
    })
    .await;
    assert!(plain_get(&admin, "/metrics").await.contains("proxy_last_reload_successful 1"));

    drop(taken);
    soon(running.logged_line("route blocked listens")).await;
    Wire::connect(&address).await.get("/").await.is(200, rig.first.serial());
    Wire::connect(&admin).await.get("/health").await.is(200, "ok");
}

#[tokio::test]
async fn a_silent_vault_delays_neither_a_sound_route_nor_sighup() {
    let (rig, vault) = (Rig::new(), TcpListener::bind(TCP).await.unwrap());
    let server = rig.server(Speaks::Http2).await;
    let routes = issued(&rig, "") + &route(&rig, "a", &server.url());
    let mut command = patient(&rig, &routes);
    command.env("VAULT_ADDR", format!("https://{}", vault.local_addr().unwrap()));
    let mut running =
        Running::start(command.env("VAULT_CACERT", rig.dir.ca()).env("VAULT_TOKEN", "token"));
    let admin = soon(running.logged("metrics are at http://")).await;
    let _unanswered = soon(vault.accept()).await.unwrap();
    soon(running.logged_line("route a listens")).await;

    save(&rig, &(routes + &route(&rig, "b", &server.url())));
    running.signal(Signal::HUP);
    soon(running.logged_line("route b listens")).await;
    for name in ["a", "b"] {
        Wire::connect(&socket(&rig, name)).await.get("/").await.is(200, rig.first.serial());
    }
    Wire::connect(&admin).await.get("/health").await.is(503, "its first attempt has not ended");
}

#[tokio::test]
async fn a_reload_does_not_cut_short_the_login_of_a_route_that_it_changes() {
    let (rig, answers) = (Rig::new(), Arc::new(Semaphore::new(0)));
    let allowed = answers.clone();
    let vault = StandIn::builder(Speaks::Http2, &rig.ca).handler(move |_| {
        let allowed = allowed.clone();
        async move {
            drop(allowed.acquire().await);
            Answer::json(
                json!({"auth": {"client_token": "t", "lease_duration": 600, "renewable": true}}),
            )
        }
    });
    let vault = vault.start().await;
    fs::write(rig.path("id"), "id").unwrap();
    let login =
        "vault_login = \"approle\"\nvault_role_id_file = \"id\"\nvault_secret_id_file = \"id\"\n";
    let mut command = patient(&rig, &(issued(&rig, login) + &route(&rig, "a", &vault.url())));
    command.env("VAULT_ADDR", vault.url()).env("VAULT_CACERT", rig.dir.ca());
    command.env("VAULT_CLIENT_CERT", rig.dir.cert()).env("VAULT_CLIENT_KEY", rig.dir.key());
    let mut running = Running::start(&mut command);
    let calls = |path| vault.seen().iter().filter(|seen| seen.target.contains(path)).count();
    until("it logs in", async || calls("login") == 1).await;

    soon(running.logged_line("route a listens")).await;
    let changed = issued(&rig, &format!("{login}timeout = \"1m\"\n"));
    save(&rig, &(changed + &route(&rig, "b", &vault.url())));
    running.signal(Signal::HUP);
    soon(running.logged_line("route a is removed")).await;
    answers.add_permits(1);
    until("it asks for a certificate", async || calls("sign") > 0).await;
    assert_eq!(calls("login"), 1);
}

#[tokio::test]
async fn an_inherited_socket_answers_with_the_cause_until_the_files_come() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    let inherited = UnixListener::bind(rig.path("a.sock")).unwrap().into();
    let command = patient(&rig, &late(&rig, "a", &server.url()));
    let mut running = Running::start(&mut with_socket(&command, &inherited));
    Wire::connect(&socket(&rig, "a")).await.get("/").await.is(503, "late.pem");
    Wire::connect(&socket(&rig, "a")).await.ask(&post("/", "body")).await.is(503, "late.pem");

    deliver_key(&rig);
    soon(running.logged_line("route a listens")).await;
    Wire::connect(&socket(&rig, "a")).await.get("/").await.is(200, rig.first.serial());
    assert_eq!(server.seen().len(), 1);
}

#[tokio::test]
async fn a_web_page_does_not_learn_why_a_route_waits() {
    let (rig, inherited) = (Rig::new(), std::net::TcpListener::bind(TCP).unwrap());
    let address = inherited.local_addr().unwrap().to_string();
    let routes = late(&rig, "a", "https://127.0.0.1:1").replace(&socket(&rig, "a"), &address);
    let _running = Running::start(&mut with_socket(&patient(&rig, &routes), &inherited.into()));
    Wire::connect(&address).await.get("/").await.is(503, "late.pem");
    let rebound = "GET / HTTP/1.1\r\nHost: site.example\r\n\r\n";
    Wire::connect(&address).await.ask(rebound).await.is(403, "`allow_host`");
}

#[tokio::test]
async fn a_reload_warns_of_an_inherited_socket_that_it_leaves_unserved() {
    let (rig, to) = (Rig::new(), "https://127.0.0.1:1");
    let inherited = UnixListener::bind(rig.path("a.sock")).unwrap().into();
    let command = patient(&rig, &route(&rig, "a", to));
    let mut running = Running::start(&mut with_socket(&command, &inherited));
    soon(running.logged_line("route a listens")).await;

    save(&rig, &route(&rig, "b", to));
    running.signal(Signal::HUP);
    soon(running.logged_line("the inherited socket that route a had")).await;
}

#[tokio::test]
async fn metrics_are_served_while_the_only_route_waits() {
    let rig = Rig::new();
    let mut running = Running::start(&mut patient(&rig, &late(&rig, "a", "https://127.0.0.1:1")));
    let admin = soon(running.logged("metrics are at http://")).await;
    soon(running.logged_line("route a is waiting")).await;
    Wire::connect(&admin).await.get("/metrics").await.is(200, "route=\"a\"} 0");
    Wire::connect(&admin).await.get("/health").await.is(503, "late.pem");
}

#[tokio::test]
async fn sighup_can_mend_the_route_that_a_start_waits_for() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    let systemd = tokio::net::UnixDatagram::bind(rig.path("notify")).unwrap();
    let mut command = patient(&rig, &late(&rig, "a", &server.url()));
    let mut running = Running::start(command.env("NOTIFY_SOCKET", rig.path("notify")));
    soon(running.logged_line("route a is waiting")).await;

    save(&rig, &route(&rig, "a", &server.url()));
    running.signal(Signal::HUP);
    let mut message = [0; 256];
    soon(systemd.recv(&mut message)).await.unwrap();
    assert!(message.starts_with(b"READY=1"));
    Wire::connect(&socket(&rig, "a")).await.get("/").await.is(200, rig.first.serial());
}
