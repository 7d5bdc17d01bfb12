//! Secrets that are dead, or good for only a few uses.

use freshtls::ErrorKind;
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::rig::*;
use crate::credentials::new_secret_id;
use crate::support::*;

const LOGIN: &str = "auth/approle/login";
const SIGN: &str = "pki/sign/ec";
/// One more than Vault's lockout takes.
const TRIES: usize = 6;

async fn rig_with_dead_secret() -> Rig {
    let rig = Rig::new().await;
    rig.allow_approle(json!({})).await;
    rig.write("secret-id", "dead");
    rig
}

async fn assert_neighbour_can_log_in(rig: &Rig) {
    new_secret_id(&rig.vault, &rig.path("neighbour")).await;
    let vault = rig.vault.client(&rig.bootstrap.keys().await).build().unwrap();
    vault.approle_login(rig.path("role-id"), rig.path("neighbour")).start().await.unwrap();
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_dead_secret_is_sent_once_across_short_runs() {
    let rig = rig_with_dead_secret().await;
    let flags = format!("{WEB} {APPROLE}");
    for _ in 0..TRIES {
        rig.once(&flags, 1, &["invalid role or secret ID"]).await;
    }
    assert_eq!(rig.requests_to(LOGIN), 1);

    rig.write("secret-id", "also-dead");
    for _ in 0..2 {
        rig.once(&flags, 1, &["not sent again"]).await;
    }
    assert_eq!(rig.requests_to(LOGIN), 2);
    assert_neighbour_can_log_in(&rig).await;
    new_secret_id(&rig.vault, &rig.path("secret-id")).await;
    rig.once(&flags, 0, &["wrote serial"]).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_running_renew_sends_a_dead_secret_again_only_on_sighup() {
    let rig = rig_with_dead_secret().await;
    let daemon = Daemon::start(&mut rig.renew(&format!("{WEB} {APPROLE}")));
    let until_failures = async |count: u64| {
        let has_failed = |it: &Value| it["steps"]["issue"]["failed"].as_u64() >= Some(count);
        daemon.until_status("it has tried several times", has_failed).await;
    };
    until_failures(3).await;
    assert_eq!(rig.requests_to(LOGIN), 1);

    daemon.running.signal(Signal::HUP);
    until_failures(6).await;
    assert_eq!(rig.requests_to(LOGIN), 2);
    assert_neighbour_can_log_in(&rig).await;
    new_secret_id(&rig.vault, &rig.path("secret-id")).await;
    daemon.until_healthy().await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_client_and_its_clones_send_a_dead_secret_once() {
    let rig = rig_with_dead_secret().await;
    let vault = rig.vault.client(&rig.bootstrap.keys().await).build().unwrap();
    let log_in = || vault.clone().approle_login(rig.path("role-id"), rig.path("secret-id")).start();
    let mut outcomes = join_all((0..TRIES).map(|_| log_in())).await;
    outcomes.push(log_in().await);
    assert_eq!(rig.requests_to(LOGIN), 1);
    for outcome in outcomes {
        let error = fails_with(ErrorKind::Rejected, outcome);
        assert_says(&error, &["invalid role or secret ID", "not sent again"]);
    }
    assert_neighbour_can_log_in(&rig).await;
    new_secret_id(&rig.vault, &rig.path("secret-id")).await;
    log_in().await.unwrap();
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_routes_of_a_proxy_send_a_dead_secret_once_between_them() {
    let rig = rig_with_dead_secret().await;
    let mut routes = String::new();
    for number in 0..TRIES {
        let listen = format!("unix:{}", rig.path(&format!("{number}.sock")).display());
        routes += &format!(
            "[[route]]\nname = \"route-{number}\"\nlisten = {listen:?}\nto = [{:?}]\n{APPROLE_KEYS}\
             [route.vault_pki]\nrole = \"pki/ec\"\ncommon_name = \"{number}.test\"\n",
            rig.vault.url()
        );
    }
    // A proxy with no route that works would end.
    let (files, listen) = (&rig.bootstrap, format!("unix:{}", rig.path("plain.sock").display()));
    routes += &format!(
        "[[route]]\nlisten = {listen:?}\nto = [{:?}]\ncert = {:?}\nkey = {:?}\nca = {:?}\n",
        rig.vault.url(),
        files.cert(),
        files.key(),
        files.ca()
    );
    rig.write("routes.toml", &routes);
    let proxy = Running::start(&mut rig.command("proxy --config routes.toml"));
    proxy.logged("cannot log in", TRIES).await;
    proxy.logged("listens on", 1).await;
    assert_eq!(rig.requests_to(LOGIN), 1);

    proxy.signal(Signal::HUP);
    until("SIGHUP brings a login", async || rig.requests_to(LOGIN) > 1).await;
    assert_neighbour_can_log_in(&rig).await;
    assert_eq!(rig.requests_to(LOGIN), 3);
    new_secret_id(&rig.vault, &rig.path("secret-id")).await;
    proxy.logged("listens on", TRIES + 1).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn two_certificates_share_a_single_use_secret() {
    let rig = Rig::new().await;
    rig.allow_approle(json!({"secret_id_num_uses": 1})).await;
    rig.write_config(&["a", "b"], APPROLE_KEYS);
    rig.once("--config renew.toml", 0, &[]).await;
    assert_eq!((rig.requests_to(LOGIN), rig.requests_to(SIGN)), (1, 2));

    // A run with nothing to issue leaves the next secret for the run that has.
    new_secret_id(&rig.vault, &rig.path("secret-id")).await;
    rig.once("--config renew.toml", 0, &[]).await;
    rig.once("--config renew.toml --force", 0, &[]).await;
    assert_eq!((rig.requests_to(LOGIN), rig.requests_to(SIGN)), (2, 4));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_login_with_one_use_is_spent_on_signing_alone() {
    let rig = Rig::new().await;
    rig.allow_approle(json!({"token_num_uses": 1})).await;
    let mut daemon = Daemon::start(&mut rig.renew(&format!("{WEB} {APPROLE} --ttl 6s")));
    daemon.running.logged("wrote serial", 3).await;
    daemon.running.terminate().await;

    for entry in rig.requests() {
        if entry["auth"]["display_name"] == "approle" {
            assert_eq!(entry["request"]["path"], SIGN);
        }
    }
    assert!(rig.requests_to("pki/issuers/") > 3, "it has not polled between the renewals");
    // It may have been stopped between a login and its use.
    assert!(rig.requests_to(LOGIN) <= rig.requests_to(SIGN) + 1);
    assert!(!daemon.running.log().contains("ERROR"), "{}", daemon.running.log());
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn polls_leave_a_given_token_its_uses() {
    let rig = Rig::new().await;
    // Two signatures, and the one look that shows the limit.
    let token = rig.token_for(&[SIGN], json!({"num_uses": 3})).await;
    let mut command = rig.renew(WEB);
    command.arg("--once").env("VAULT_TOKEN", token);
    for _ in 0..4 {
        ends_with(&mut command, 0, &[]).await;
    }
    ends_with(command.arg("--force"), 0, &["wrote serial"]).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_wrapped_secret_is_named_as_wrapped() {
    let rig = Rig::new().await;
    rig.allow_approle(json!({})).await;
    let header = ("x-vault-wrap-ttl".parse().unwrap(), 600.into());
    let wrapping = rig.vault.admin.with_headers(hyper::HeaderMap::from_iter([header]));
    let reply = wrapping.write::<Value>("auth/approle/role/agent/secret-id", &json!({})).await;
    let wrapped = reply.unwrap().unwrap().wrapping.unwrap().token;
    let wrapped = secrecy::ExposeSecret::expose_secret(&wrapped);
    rig.write("secret-id", wrapped);
    let said = rig.once(&format!("{WEB} {APPROLE}"), 1, &["wrapped", "vault unwrap"]).await;
    assert!(!said.contains(wrapped));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_good_secret_is_not_held_back_after_a_mistake_in_the_address() {
    let rig = Rig::new().await;
    rig.allow_approle(json!({})).await;
    let flags = format!("{WEB} {APPROLE} --once");
    let mut mistaken = rig.renew(&flags);
    mistaken.env("VAULT_ADDR", rig.vault.url().replace("https", "http"));
    ends_with(&mut mistaken, 1, &["HTTP request to an HTTPS server"]).await;
    ends_with(&mut rig.renew(&flags), 0, &["wrote serial"]).await;
}
