//! Vault's typed calls, and a standby's redirect.

use std::time::Duration;

use freshtls::ErrorKind;
use freshtls::http::Method;
use freshtls::vault::VaultBuilder;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vault_paths_can_be_written_read_listed_and_deleted() {
    let server = VaultServer::start(&Pki::new()).await;
    let vault = &server.admin;
    let health = vault.in_namespace("team").health().await.unwrap();
    assert!(health.initialized && !health.sealed && !health.standby && !health.version.is_empty());

    server.post("sys/mounts/plain", json!({"type": "kv"})).await;
    let odd = ["100%", "a b+c", "q?x=1&y#z", "ünï;✓"];
    for name in odd {
        let (path, data) = (format!("plain/odd/{name}"), json!({"name": name, "ttl": "90s"}));
        assert!(vault.write::<Value>(&path, &data).await.unwrap().is_none());
        let secret = vault.read::<Value>(&path).await.unwrap().unwrap();
        assert_eq!((secret.data, secret.lease_duration), (data, Duration::from_secs(90)));
    }
    assert_eq!(vault.list("plain/odd").await.unwrap(), odd);
    assert_eq!(vault.in_namespace("root").list("plain").await.unwrap(), ["odd/"]);
    assert_eq!(vault.list("plain/absent").await.unwrap(), [""; 0]);
    vault.delete("plain/odd/100%").await.unwrap();
    assert!(vault.read::<Value>("plain/odd/100%").await.unwrap().is_none());
    fails_with(ErrorKind::NotFound, vault.read::<Value>("unmounted/key").await);
    let random = vault.write::<Value>("sys/tools/random/4", &json!({"format": "hex"})).await;
    assert_eq!(random.unwrap().unwrap().data["random_bytes"].as_str().unwrap().len(), 8);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vault_kv_keeps_versions_and_checks_before_it_sets() {
    let server = VaultServer::start(&Pki::new()).await;
    server.mount_kv("secret").await;
    let (kv, path) = (server.admin.kv("secret"), "app/db login?");
    let [one, two] = [json!({"n": 1}), json!({"n": 2})];

    assert!(kv.get::<Value>(path).await.unwrap().is_none());
    assert_eq!(kv.put(path, &one).await.unwrap(), 1);
    assert_eq!(kv.put_cas(path, &two, 0).await.unwrap(), None);
    assert_eq!(kv.put_cas(path, &two, 1).await.unwrap(), Some(2));
    let latest = kv.get::<Value>(path).await.unwrap().unwrap();
    assert_eq!((latest.data, latest.version), (two, 2));
    assert_eq!(kv.list("").await.unwrap(), ["app/"]);
    assert_eq!(kv.list("app/").await.unwrap(), ["db login?"]);
    kv.delete(path).await.unwrap();
    assert!(kv.get::<Value>(path).await.unwrap().is_none());
    assert_eq!(kv.get_version::<Value>(path, 1).await.unwrap().unwrap().data, one);

    // The commonest mistake with this engine: leaving out `data/`.
    let error = fails_with(ErrorKind::NotFound, server.admin.read::<Value>("secret/app").await);
    assert_says(&error, &["Invalid path for a versioned K/V"]);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_standby_redirect_is_followed_only_to_listed_or_allowed_origins() {
    let pki = Pki::new();
    let (active, standby) = VaultServer::start_pair(&pki).await;
    let keys = pki.keys("agent").await;
    assert!(standby.admin.health().await.unwrap().standby);
    let write = async |client: VaultBuilder, key: &str| {
        let request = client.build().unwrap().request(Method::POST, &format!("cubbyhole/{key}"));
        // Without this header, a standby forwards the call itself.
        request.header("x-vault-no-request-forwarding", "1").json(&json!({"a": 1})).send().await
    };

    write(standby.client(&keys).address(active.url()), "listed").await.unwrap();
    write(standby.client(&keys).allow_redirect(active.url()), "allowed").await.unwrap();
    let error = fails_with(
        ErrorKind::RedirectRefused,
        write(standby.client(&keys).options(no_retries()), "no").await,
    );
    assert_says(&error, &[&active.port.to_string()]);
    assert!(!error.may_have_been_processed());
    assert_eq!(active.admin.list("cubbyhole").await.unwrap(), ["allowed", "listed"]);
}
