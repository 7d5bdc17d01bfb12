//! The certificate that is renewed is also the one that Vault is called with.

use rustix::process::Signal;
use serde_json::json;
use tokio::process::Command;

use super::rig::*;
use crate::credentials::allow_login;

/// Vault accepts the issuer `first`, from which `out` has a certificate.
async fn rig_with_certificate(flags: &str) -> Rig {
    let mut rig = Rig::new().await;
    rig.restart_vault_with_all_roots().await;
    rig.once(&format!("{WEB} {flags}"), 0, &[]).await;
    rig
}

fn renew_as_itself(rig: &Rig, flags: &str) -> Command {
    let mut command = rig.renew(&format!("{WEB} {flags}"));
    command.env("VAULT_CLIENT_CERT", "out/cert.pem").env("VAULT_CLIENT_KEY", "out/key.pem");
    command
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_old_issuer_goes_on_renewing_until_vault_accepts_the_new_one() {
    let mut rig = rig_with_certificate("--ttl 24s").await;
    let first = rig.leaf("out").await;
    rig.switch_to_new_root("second").await;
    // Vault's restart must fit into the life of the next one.
    let daemon = Daemon::start(&mut renew_as_itself(&rig, "--ttl 40s"));
    daemon.until_error("try", "refuses it").await;
    assert!(!daemon.is_healthy().await);

    let stopgap = rig.leaf_after(&first, &daemon).await;
    assert_eq!(stopgap.issuer(), "CN=first");
    daemon.until_error("try", "Vault needs a restart").await;

    rig.restart_vault_with_all_roots().await;
    daemon.running.signal(Signal::HUP);
    assert_eq!(rig.leaf_after(&stopgap, &daemon).await.issuer(), "CN=second");
    daemon.until_healthy().await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_right_to_sign_with_the_old_issuer_is_named_when_it_is_missing() {
    let rig = rig_with_certificate("").await;
    let first = rig.leaf("out").await;
    let token = rig.token_for(&["pki/sign/ec"], json!({})).await;
    rig.switch_to_new_root("second").await;
    let mut command = renew_as_itself(&rig, "--once --force");
    command.env("VAULT_TOKEN", token);
    ends_with(&mut command, 1, &["refuses it", "`update` on pki/issuer/+/sign/ec"]).await;
    assert_eq!(rig.leaf("out").await, first);

    rig.allow_only("limited", &["pki/sign/ec", "pki/issuer/+/sign/ec"]).await;
    ends_with(&mut command, 1, &["refuses it", "from the earlier issuer"]).await;
    let stopgap = rig.leaf("out").await;
    assert!(stopgap != first && stopgap.issuer() == "CN=first");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_new_issuer_is_held_back_until_it_can_log_in() {
    let mut rig = rig_with_certificate("").await;
    allow_login(&rig.vault, &rig.first_root, 600, 600).await;
    let second_root = rig.switch_to_new_root("second").await;
    rig.restart_vault_with_all_roots().await;
    let first = rig.leaf("out").await;
    // A named peer spares the wait for other hosts to learn of the root.
    let flags = format!("--try-on {} --ca {}", rig.vault.url(), rig.bootstrap.ca().display());
    let mut command = renew_as_itself(&rig, &flags);
    command.arg("--once").env_remove("VAULT_TOKEN");
    ends_with(&mut command, 1, &["refuses it", "log in with the cert method"]).await;
    assert_eq!(rig.leaf("out").await, first);

    let role = json!({"certificate": second_root, "token_policies": "agent"});
    rig.vault.post("auth/cert/certs/second", role).await;
    ends_with(&mut command, 0, &[]).await;
    assert_eq!(rig.leaf("out").await.issuer(), "CN=second");
    ends_with(command.arg("--force"), 0, &["wrote serial"]).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_certificate_that_is_not_for_clients_is_kept_out() {
    let rig = rig_with_certificate("").await;
    let first = rig.leaf("out").await;
    rig.set_role(json!({"client_flag": false})).await;
    let mut command = renew_as_itself(&rig, "--once --force");
    ends_with(&mut command, 1, &["refuses it", "client_flag=true"]).await;
    assert_eq!(rig.leaf("out").await, first);

    rig.set_role(json!({})).await;
    ends_with(&mut command, 0, &[]).await;
    assert_ne!(rig.leaf("out").await, first);
}
