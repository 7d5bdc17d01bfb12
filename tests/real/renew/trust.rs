//! How far up the chain of an intermediate the trust goes.

use serde_json::json;

use super::rig::*;
use crate::support::*;

const FLAGS: &str = "--vault-pki int/ec --common-name web.test --out out";

/// The mount `int` is for intermediates under the root `first`.
async fn rig_with_mount() -> Rig {
    let rig = Rig::new().await;
    rig.vault.post("sys/mounts/int", json!({"type": "pki"})).await;
    let role = json!({"allow_any_name": true, "ttl": "10m", "key_type": "ec"});
    rig.vault.post("int/roles/ec", role).await;
    rig
}

#[derive(PartialEq)]
enum Root {
    /// It comes with the signed bundle, and becomes an issuer that has no key.
    Imported,
    Offline,
}

/// Makes a new intermediate the default, and returns its certificate alone.
async fn switch_to_new_intermediate(rig: &Rig, name: &str, root: Root) -> String {
    let request = json!({"common_name": name, "key_type": "ec"});
    let made = rig.vault.post("int/intermediate/generate/internal", request).await;
    let request = json!({"csr": made["data"]["csr"], "common_name": name, "ttl": "12h"});
    let signed = rig.vault.post("pki/root/sign-intermediate", request).await;
    let certificate = signed["data"]["certificate"].as_str().unwrap();
    let mut bundle = format!("{certificate}\n");
    if root == Root::Imported {
        bundle += &rig.first_root;
    }
    let set = rig.vault.post("int/intermediate/set-signed", json!({"certificate": bundle})).await;
    let default = &set["data"]["imported_issuers"][0];
    rig.vault.post("int/config/issuers", json!({"default": default})).await;
    certificate.into()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_ca_file_that_ends_at_the_intermediate_widens_only_when_asked() {
    let rig = rig_with_mount().await;
    rig.write("out/ca.pem", &switch_to_new_intermediate(&rig, "one", Root::Imported).await);
    assert_eq!(rig.vault.admin.list("int/issuers").await.unwrap().len(), 2);
    // Other hosts get a fifth of this lifetime to learn of a new CA.
    rig.once(&format!("{FLAGS} --ttl 20s"), 0, &[]).await;
    assert_eq!(rig.roots("out").await, ["CN=one"]);

    switch_to_new_intermediate(&rig, "two", Root::Imported).await;
    let mut daemon = Daemon::start(&mut rig.renew(FLAGS));
    until("it has moved", async || rig.leaf("out").await.issuer() == "CN=two").await;
    daemon.until_healthy().await;
    daemon.running.terminate().await;
    rig.once(&format!("{FLAGS} --force"), 0, &[]).await;
    assert_eq!(rig.roots("out").await, ["CN=one", "CN=two"]);

    rig.once(&format!("{FLAGS} --trust root"), 0, &[]).await;
    assert!(rig.roots("out").await.contains(&"CN=first".into()));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn an_identity_that_is_given_the_intermediate_trusts_nothing_else_under_the_root() {
    let mut rig = rig_with_mount().await;
    rig.write("intermediate.pem", &switch_to_new_intermediate(&rig, "one", Root::Imported).await);
    rig.restart_vault_with_all_roots().await;
    rig.serve_from("first").await;
    let call = format!(
        "call vault sys/health --address {} --vault-pki int/ec --common-name web.test",
        rig.vault.url()
    );
    let narrow = format!("{call} --ca intermediate.pem");
    ends_with(&mut rig.command(&narrow), 1, &["CN=first"]).await;
    ends_with(&mut rig.command(&format!("{narrow} --trust root")), 0, &[]).await;
    ends_with(&mut rig.command(&call), 0, &[]).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_new_intermediate_under_a_trusted_offline_root_is_used_at_once() {
    let rig = rig_with_mount().await;
    rig.write("out/ca.pem", &rig.first_root);
    for name in ["one", "two"] {
        switch_to_new_intermediate(&rig, name, Root::Offline).await;
        rig.once(FLAGS, 0, &["wrote serial"]).await;
        assert_eq!(rig.leaf("out").await.issuer(), format!("CN={name}"));
        assert_eq!(rig.roots("out").await, ["CN=first"]);
    }
}

/// `vault pki issue` takes these steps.
#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn an_intermediate_that_comes_just_before_its_root_does_not_take_its_place() {
    assert_eq!(roots_after_a_late_import(1).await, ["CN=first", "CN=second"]);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_root_that_comes_long_after_its_intermediate_is_still_added() {
    assert_eq!(roots_after_a_late_import(3600).await, ["CN=first", "CN=second", "CN=two"]);
}

/// The intermediate seems `age` seconds old when a run first sees it.
async fn roots_after_a_late_import(age: u32) -> Vec<String> {
    let rig = rig_with_mount().await;
    switch_to_new_intermediate(&rig, "one", Root::Imported).await;
    rig.once(FLAGS, 0, &[]).await;

    let root = rig.switch_to_new_root("second").await;
    let request = json!({"common_name": "two", "key_type": "ec"});
    let made = rig.vault.post("int/intermediate/generate/internal", request).await;
    let csr = &made["data"]["csr"];
    let request =
        json!({"csr": csr, "common_name": "two", "ttl": "1h", "not_before_duration": age});
    let signed = rig.vault.post("pki/root/sign-intermediate", request).await;
    let certificate = &signed["data"]["certificate"];
    rig.vault.post("int/intermediate/set-signed", json!({"certificate": certificate})).await;
    rig.once(FLAGS, 0, &[]).await;
    rig.vault.post("int/issuers/import/cert", json!({"pem_bundle": root})).await;
    rig.once(FLAGS, 0, &[]).await;
    rig.roots("out").await
}
