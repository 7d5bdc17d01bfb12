//! A directory on a disk that is full, or becomes so.

use super::rig::*;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn one_full_disk_holds_up_no_other_directory() {
    if !in_namespace("renew::full_disk::one_full_disk_holds_up_no_other_directory").await {
        return;
    }
    let rig = Rig::new().await;
    let full = rig.path("b").display().to_string();
    // With no inode left, not even the lock can be made.
    shell(&format!("mkdir {full} && mount -t tmpfs -o size=64k,nr_inodes=1 small {full}")).await;
    rig.write_config(&["a", "b", "c"], "");
    rig.once("--config renew.toml", 1, &["free some space"]).await;
    let before = [rig.leaf("a").await, rig.leaf("c").await];

    shell(&format!("mount -o remount,nr_inodes=100 {full} && ! cat /dev/zero > {full}/filler"))
        .await;
    rig.once("--config renew.toml --force", 1, &["free some space"]).await;
    assert_ne!(rig.leaf("a").await, before[0]);
    assert_ne!(rig.leaf("c").await, before[1]);
    assert!(!rig.path("b/cert.pem").exists());

    let running = Running::start(&mut rig.renew("--config renew.toml"));
    running.logged("free some space", 1).await;
    shell(&format!("rm {full}/filler")).await;
    assert_eq!(rig.leaf("b").await.dns_names(), ["b.test"]);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_harmful_set_is_taken_back_on_a_disk_that_has_filled_up() {
    let name = "renew::full_disk::a_harmful_set_is_taken_back_on_a_disk_that_has_filled_up";
    if !in_namespace(name).await {
        return;
    }
    let mut rig = Rig::new().await;
    rig.restart_vault_with_all_roots().await;
    let [out, copy, pid] =
        [rig.vault.identity.dir(), rig.path("copy"), rig.vault.process.pid_file()]
            .map(|path| path.display().to_string());
    shell(&format!(
        "cp -r {out} {copy} && mount -t tmpfs -o size=256k small {out} && cp {copy}/* {out}"
    ))
    .await;
    let flags = format!(
        "--vault-pki pki/ec --common-name vault.test --out {out} --verify {} --verify-timeout 2s",
        rig.vault.url()
    );
    rig.once(&format!("{flags} --alt-name 127.0.0.1 --pid-file {pid} --force"), 0, &[]).await;
    let good = rig.leaf(&out).await;

    // Without its address among the names, no client can verify Vault.
    rig.write("reload", &format!("cat /dev/zero >> {out}/filler\nkill -HUP $(cat {pid})\n"));
    let mut command = rig.renew(&flags);
    command.args(["--once", "--exec", "/bin/sh reload"]);
    ends_with(&mut command, 1, &[&format!("put serial {} back", good.serial())]).await;
    assert_eq!(rig.leaf(&out).await, good);
    rig.until_vault_verifies_under(&rig.bootstrap.ca()).await;
}
