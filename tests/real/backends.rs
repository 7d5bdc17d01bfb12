//! A Vault that is up, and cannot reach what it depends on.

use freshtls::ErrorKind;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_secrets_engine_whose_server_is_down_fails_transiently() {
    let server = VaultServer::start(&Pki::new()).await;
    let closed = format!("127.0.0.1:{}", free_port());
    let access = json!({"address": format!("http://{closed}"), "token": "any"});
    let database = json!({
        "plugin_name": "postgresql-database-plugin",
        "connection_url": format!("postgresql://user@{closed}/app"),
        "verify_connection": false,
        "allowed_roles": "*",
    });
    let engines = [
        ("consul", "access", access.clone(), "roles", json!({"consul_policies": ["any"]})),
        ("nomad", "access", access, "role", json!({"policies": ["any"]})),
        ("database", "db", database, "roles", json!({"db_name": "db", "creation_statements": "-"})),
    ];
    for (engine, name, config, roles, role) in engines {
        server.post(&format!("sys/mounts/{engine}"), json!({"type": engine})).await;
        server.post(&format!("{engine}/config/{name}"), config).await;
        server.post(&format!("{engine}/{roles}/app"), role).await;
        let outcome = server.admin.read::<Value>(&format!("{engine}/creds/app")).await;
        let error = fails_with(ErrorKind::Unavailable, outcome);
        // Vault did run the request, so a write is still not sent again.
        assert!(error.is_transient() && error.may_have_been_processed(), "{error}");
        let error = server.admin.read::<Value>(&format!("{engine}/creds/other")).await.unwrap_err();
        assert!(!error.is_transient(), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_vault_whose_storage_is_down_fails_transiently() {
    let pki = Pki::new();
    let mut consul = ConsulAgent::start(&pki).await;
    let (active, _standby) = VaultServer::start_redirecting_pair(&pki, &consul).await;
    active.post("sys/mounts/kv", json!({"type": "kv"})).await;
    consul.process.kill();
    let read = active.admin.read::<Value>("kv/uncached").await.unwrap_err();
    assert!(read.is_transient(), "{read}");
    let write = active.admin.write::<Value>("kv/a", &json!({"a": 1})).await.unwrap_err();
    assert!(write.is_transient(), "{write}");
}
