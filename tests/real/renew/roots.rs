//! A root that Vault's mount has dropped, while Vault's listener has not.

use rustix::process::Signal;
use serde_json::json;

use super::rig::*;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_deleted_root_stays_while_vault_serves_a_chain_under_it() {
    let mut rig = Rig::new().await;
    rig.switch_to_new_root("second").await;
    rig.restart_vault_with_all_roots().await;
    rig.serve_from("first").await;
    rig.once(WEB, 0, &[]).await;
    rig.vault.admin.delete("pki/issuer/first").await.unwrap();

    let renew = |flags: &str| {
        let mut command = rig.renew(&format!("{WEB} {flags}"));
        command.env("VAULT_CACERT", "out/ca.pem");
        command
    };
    // The second run can reach Vault only if the first has left it the root.
    for _ in 0..2 {
        ends_with(&mut renew("--once --force"), 0, &["wrote serial"]).await;
        assert_eq!(rig.roots("out").await, ["CN=first", "CN=second"]);
    }
    let daemon = Daemon::start(&mut renew(""));
    let needed_by = format!("127.0.0.1:{} serves a chain that needs it", rig.vault.port);
    daemon
        .until_status("it says who needs the root", |status| {
            let kept = status["kept_roots"].to_string();
            kept.contains("CN=first") && kept.contains("Vault at") && kept.contains(&needed_by)
        })
        .await;
    assert!(daemon.is_healthy().await);

    rig.serve_from("second").await;
    daemon.running.signal(Signal::HUP);
    until("the root has left", async || rig.roots("out").await == ["CN=second"]).await;
    daemon.until_status("no root is kept", |status| status["kept_roots"] == json!([])).await;
    daemon.until_healthy().await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_removed_root_is_reported_until_vault_accepts_it_no_longer() {
    let mut rig = Rig::new().await;
    rig.switch_to_new_root("second").await;
    rig.restart_vault_with_all_roots().await;
    let out = rig.vault.identity.dir();
    let flags = format!(
        "--vault-pki pki/ec --common-name vault.test --alt-name 127.0.0.1 --out {} \
         --pid-file {} --verify {} --verify-timeout 2s",
        out.display(),
        rig.vault.process.pid_file().display(),
        rig.vault.url()
    );
    let forced = format!("{flags} --force");
    rig.once(&forced, 0, &["each listener serves"]).await;
    rig.vault.admin.delete("pki/issuer/first").await.unwrap();

    let complaint = "still accepts the CA CN=first";
    rig.once(&flags, 1, &[complaint]).await;
    assert!(!rig.roots(&out).await.contains(&"CN=first".into()));
    // After this renewal, no set on disk has that root.
    let before = rig.leaf(&out).await;
    rig.once(&forced, 1, &[complaint]).await;
    assert_ne!(rig.leaf(&out).await, before);
    let daemon = Daemon::start(&mut rig.renew(&flags));
    daemon.until_error("verify", complaint).await;
    assert!(!daemon.is_healthy().await);

    rig.vault.restart().await;
    rig.vault.process.pid_file();
    daemon.running.signal(Signal::HUP);
    daemon.until_healthy().await;
}
