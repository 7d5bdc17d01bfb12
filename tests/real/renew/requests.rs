//! How the settings reach Vault, and what is said when a part of that fails.

use std::future::pending;

use freshtls::testing::{Leaf, Speaks, StandIn};
use serde_json::json;

use super::rig::*;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_cut_ca_file_is_reported_and_stops_no_issuance() {
    let rig = Rig::new().await;
    let whole = Pki::named("further").roots();
    rig.write("further.pem", &whole[..whole.len() / 2]);
    let flags = format!("{WEB} --ca further.pem");
    rig.once(&flags, 0, &["wrote serial", "further.pem"]).await;
    assert_eq!(rig.roots("out").await, ["CN=first"]);

    rig.write("further.pem", &whole);
    rig.once(&flags, 0, &[]).await;
    rig.write("further.pem", &whole[..whole.len() / 2]);
    rig.once(&format!("{flags} --force"), 0, &["wrote serial", "further.pem"]).await;
    assert_eq!(rig.roots("out").await, ["CN=first", "CN=further"]);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_role_with_its_own_issuer_needs_no_default_one() {
    let rig = Rig::new().await;
    rig.set_role(json!({"issuer_ref": "first"})).await;
    rig.switch_to_new_root("second").await;
    rig.vault.admin.delete("pki/issuer/second").await.unwrap();

    // This token cannot read the role, so nothing tells which issuer signs.
    let mut limited = rig.renew(WEB);
    limited.arg("--once").env("VAULT_TOKEN", rig.token_for(&["pki/sign/ec"], json!({})).await);
    ends_with(&mut limited, 0, &["wrote serial", "pki/issuer/default/json"]).await;
    assert_eq!(rig.leaf("out").await.issuer(), "CN=first");
    ends_with(&mut limited, 0, &[]).await;
    let said = rig.once(WEB, 0, &[]).await;
    assert!(!said.contains("ERROR"), "{said}");
    assert_eq!(rig.requests_to("pki/sign/ec"), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_role_and_names_may_be_written_as_a_template_has_them() {
    let rig = Rig::new().await;
    let flags =
        "--vault-pki pki/issue/ec --common-name web.test --out out --alt-name a.test,b.test";
    rig.once(flags, 0, &[]).await;
    assert_eq!(rig.leaf("out").await.dns_names(), ["a.test", "b.test", "web.test"]);
    rig.once(flags, 0, &[]).await;
    assert_eq!(rig.requests_to("pki/sign/ec"), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_mistyped_mount_and_a_missing_right_are_named() {
    let rig = Rig::new().await;
    let mistyped = "--vault-pki pik/ec --common-name web.test --out out --once";
    ends_with(&mut rig.renew(mistyped), 1, &["pik/sign/ec", "mount's name"]).await;

    let token = rig.token_for(&["pki/issue/ec"], json!({})).await;
    let mut command = rig.renew(mistyped);
    ends_with(command.env("VAULT_TOKEN", &token), 1, &["pik/sign/ec", "mount's name"]).await;
    let mut command = rig.renew(WEB);
    let phrases = ["`update` on pki/sign/ec", "pki/issue/ec is not enough"];
    ends_with(command.arg("--once").env("VAULT_TOKEN", &token), 1, &phrases).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_dead_address_of_vault_is_passed_over() {
    let rig = Rig::new().await;
    let dead = format!("https://127.0.0.1:{}", free_port());
    let flags = format!("{WEB} --vault-address {dead} --vault-address {}", rig.vault.url());
    let mut command = rig.renew(&flags);
    let said =
        ends_with(command.arg("--once").env_remove("VAULT_ADDR"), 0, &["wrote serial"]).await;
    assert!(!said.contains("ERROR"), "{said}");
    assert_eq!(rig.requests_to("pki/sign/ec"), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn polls_get_past_an_address_that_takes_requests_and_hangs() {
    let rig = Rig::new().await;
    rig.once(WEB, 0, &["wrote serial"]).await;
    let hanging = StandIn::builder(Speaks::Http2, &rig.pki.issuer).handler(|_| pending());
    let hanging = hanging.start().await;
    hanging.reconfigure(&rig.pki.issuer.issue(Leaf::server()), &rig.pki.roots());
    let flags =
        format!("{WEB} --vault-address {} --vault-address {}", hanging.url(), rig.vault.url());
    let before = rig.requests().len();
    let daemon = Daemon::start(rig.renew(&flags).env_remove("VAULT_ADDR"));
    daemon.running.logged("has not answered a poll", 1).await;
    daemon.running.signal(rustix::process::Signal::HUP);
    until("a poll reaches Vault", async || rig.requests().len() > before).await;
    assert_eq!(hanging.seen().len(), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_redirect_of_a_standby_is_followed_only_where_that_is_allowed() {
    let pki = Pki::new();
    let consul = ConsulAgent::start(&pki).await;
    let (active, standby) = VaultServer::start_redirecting_pair(&pki, &consul).await;
    let rig = Rig::around(active, pki).await;
    let flags = format!("{WEB} --vault-address {}", standby.url());
    rig.once(&flags, 1, &["allow_redirect"]).await;
    assert_eq!(rig.requests_to("pki/sign/ec"), 0);

    rig.once(&format!("{flags} --allow-redirect {}", rig.vault.url()), 0, &["wrote serial"]).await;
    assert_eq!(rig.requests_to("pki/sign/ec"), 1);
}
