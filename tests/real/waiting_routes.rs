//! A route whose identity comes from Vault costs Vault little while it waits.

use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::json;

use crate::renew::rig::{APPROLE_KEYS, Rig};
use crate::support::*;

const LOGIN: &str = "auth/approle/login";

async fn with_single_use_secret_id() -> Rig {
    let rig = Rig::new().await;
    rig.allow_approle(json!({"secret_id_num_uses": 1})).await;
    rig
}

fn from_files(rig: &Rig, name: &str) -> String {
    let (cert, key, ca) = (rig.bootstrap.cert(), rig.bootstrap.key(), rig.bootstrap.ca());
    head(rig, name, "127.0.0.1:0") + &format!("cert = {cert:?}\nkey = {key:?}\nca = {ca:?}\n")
}

fn from_vault(rig: &Rig, name: &str, listen: &str, role: &str) -> String {
    let pki = format!("[route.vault_pki]\nrole = \"pki/{role}\"\ncommon_name = \"{name}.test\"\n");
    head(rig, name, listen) + APPROLE_KEYS + &pki
}

fn head(rig: &Rig, name: &str, listen: &str) -> String {
    format!("[[route]]\nname = {name:?}\nlisten = {listen:?}\nto = {:?}\n", rig.vault.url())
}

fn start(rig: &Rig, routes: &str) -> Running {
    rig.write("routes.toml", &(from_files(rig, "sound") + routes));
    Running::start(rig.command("proxy --config routes.toml").env_remove("VAULT_TOKEN"))
}

async fn add_role(rig: &Rig, name: &str) {
    let role = json!({"allow_any_name": true, "ttl": "10m", "key_type": "ec"});
    rig.vault.post(&format!("pki/roles/{name}"), role).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn routes_that_wait_for_their_role_log_in_once() {
    let rig = with_single_use_secret_id().await;
    let routes = ["a", "b"].map(|name| from_vault(&rig, name, "127.0.0.1:0", "late")).concat();
    let proxy = start(&rig, &routes);
    until("they have asked again", async || rig.requests_to("pki/sign/late") >= 4).await;
    add_role(&rig, "late").await;
    proxy.logged("listens on", 3).await;
    assert_eq!(rig.requests_to(LOGIN), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_route_that_waits_for_its_port_gets_one_certificate() {
    let rig = Rig::new().await;
    rig.allow_approle(json!({})).await;
    let taken = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    // A port that is taken at the first attempt would end the start.
    let routes = from_vault(&rig, "a", &taken.local_addr().unwrap().to_string(), "late");
    let proxy = start(&rig, &routes);
    proxy.logged("route a is waiting", 1).await;
    add_role(&rig, "late").await;
    proxy.logged("choose a free port", 1).await;
    drop(taken);
    proxy.logged("route a listens", 1).await;
    let listed = rig.vault.admin.list("pki/certs").await.unwrap();
    assert_eq!((listed.len(), rig.requests_to(LOGIN)), (2, 1), "the root and one leaf");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_reload_that_is_refused_keeps_its_login_for_the_next() {
    let rig = with_single_use_secret_id().await;
    let proxy = start(&rig, "");
    proxy.logged("route sound listens", 1).await;
    for (role, logged) in [("misspelled", "the running routes stay"), ("ec", "route a listens")] {
        let added = from_vault(&rig, "a", "127.0.0.1:0", role);
        rig.write("routes.toml", &(from_files(&rig, "sound") + &added));
        proxy.signal(Signal::HUP);
        proxy.logged(logged, 1).await;
    }
    assert_eq!(rig.requests_to(LOGIN), 1);
}
