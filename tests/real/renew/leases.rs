//! A role with `generate_lease=true`, whose certificates Vault revokes when their token ends.

use serde_json::json;

use super::rig::*;
use crate::support::*;

/// Certificates last ten minutes, and tokens much less.
async fn rig_with_leases(token_max_ttl: &str) -> Rig {
    let rig = Rig::new().await;
    rig.set_role(json!({"generate_lease": true})).await;
    rig.allow_approle(json!({"token_ttl": "15s", "token_max_ttl": token_max_ttl})).await;
    rig
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn renew_replaces_a_leased_certificate_before_its_token_ends() {
    let rig = rig_with_leases("15s").await;
    let daemon = Daemon::start(&mut rig.renew(&format!("{WEB} {APPROLE}")));
    let first = rig.leaf("out").await;
    let second = rig.leaf_after(&first, &daemon).await;
    assert!(!rig.is_revoked(&first).await, "{}", daemon.running.log());

    until("the first has died with its token", async || rig.is_revoked(&first).await).await;
    assert!(!rig.is_revoked(&second).await, "{}", daemon.running.log());
    let log = daemon.running.log();
    assert!(log.contains("generate_lease=true") && !log.contains("ERROR"), "{log}");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_leased_certificate_that_is_due_before_its_token_is_renewed_without_an_error() {
    // A token at its maximum TTL gives way to a new login, and any other is extended.
    for (token_max_ttl, logs_in_again) in [("15s", true), ("1h", false)] {
        let rig = rig_with_leases(token_max_ttl).await;
        let daemon = Daemon::start(&mut rig.renew(&format!("{WEB} {APPROLE} --renew-at 30%")));
        daemon.running.logged("wrote serial", 2).await;
        assert!(!daemon.running.log().contains("ERROR"), "{}", daemon.running.log());
        assert_eq!(rig.requests_to("auth/approle/login") > 1, logs_in_again);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_keyloader_replaces_a_leased_certificate_before_its_token_ends() {
    let rig = rig_with_leases("15s").await;
    let login = rig.vault.admin.approle_login(rig.path("role-id"), rig.path("secret-id"));
    let vault = rig.vault.admin.with_token(login.start().await.unwrap());
    let keys = vault.pki("pki", "ec", "web.test").start().await.unwrap();
    let leaf = || keys.current().leaf().unwrap().clone();
    let first = leaf();
    until("the first has died with its token", async || rig.is_revoked(&first).await).await;
    assert!(!rig.is_revoked(&leaf()).await);

    let call = format!("call vault sys/health --vault-pki pki/ec --common-name web.test {APPROLE}");
    let said = soon("the call", rig.command(&call).output()).await.unwrap().stderr;
    assert!(String::from_utf8(said).unwrap().contains("generate_lease=true"));
}
