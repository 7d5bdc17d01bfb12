//! A certificate that must go before it is due.

use rustix::process::Signal;
use serde_json::json;

use super::rig::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_revoked_certificate_is_replaced() {
    let rig = Rig::new().await;
    let revoke = async || {
        let leaf = rig.leaf("out").await;
        rig.vault.post("pki/revoke", json!({"serial_number": leaf.serial()})).await;
        leaf
    };
    rig.once(WEB, 0, &[]).await;
    let revoked = revoke().await;
    rig.once(WEB, 0, &["Vault has revoked"]).await;
    assert_ne!(rig.leaf("out").await, revoked);

    let daemon = Daemon::start(&mut rig.renew(WEB));
    daemon.until_healthy().await;
    let revoked = revoke().await;
    daemon.running.signal(Signal::HUP);
    assert!(!rig.is_revoked(&rig.leaf_after(&revoked, &daemon).await).await);
    daemon.until_healthy().await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_forced_run_works_beside_a_running_one() {
    let rig = Rig::new().await;
    let daemon = Daemon::start(&mut rig.renew(WEB));
    daemon.until_healthy().await;
    let first = rig.leaf("out").await;
    rig.once(&format!("{WEB} --force"), 0, &["wrote serial"]).await;
    let second = rig.leaf("out").await;
    assert_ne!(second, first);

    daemon
        .until_status("it has seen the new one", |it| it.to_string().contains(second.serial()))
        .await;
    daemon.until_healthy().await;
    assert_eq!(rig.requests_to("pki/sign/ec"), 2);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_running_one_takes_over_a_forced_run_whose_secret_is_spent() {
    let rig = Rig::new().await;
    rig.allow_approle(json!({"secret_id_num_uses": 1})).await;
    let flags = format!("{WEB} {APPROLE}");
    let daemon = Daemon::start(&mut rig.renew(&flags));
    daemon.until_healthy().await;
    let first = rig.leaf("out").await;
    // As where the secret ID is on a read-only mount.
    std::fs::remove_file(rig.path("secret-id.token")).unwrap();
    rig.once(&format!("{flags} --force"), 1, &["goes on trying to replace it"]).await;

    rig.leaf_after(&first, &daemon).await;
    daemon.until_healthy().await;
    assert_eq!((rig.requests_to("auth/approle/login"), rig.requests_to("pki/sign/ec")), (2, 2));
}
