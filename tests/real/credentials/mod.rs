//! Credentials that renew themselves, and what their tests share.

mod agent;
mod chain;
mod connect;
mod identities;
mod leases;
mod login;
mod methods;
mod pki;
mod registration;
mod renew_cluster;
mod renew_faults;
mod revocation;
mod service_files;
mod service_forms;

use std::fs;
use std::path::{Path, PathBuf};

use freshtls::http::Method;
use freshtls::{Consul, ErrorKind, Token};
use rustix::process::Signal;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::support::*;

const WEB_RULES: &str =
    r#"service_prefix "" { policy = "write" } node_prefix "" { policy = "read" }"#;

fn secret_of(token: &Token) -> String {
    token.current().expose_secret().into()
}

/// What Consul's servers know of a token, or `None` if it is dead.
async fn look_up(agent: &ConsulAgent, secret: &str) -> Option<Value> {
    match agent.admin.with_token(token(secret)).get("acl/token/self").await {
        Err(error) if error.kind() == ErrorKind::TokenDead => None,
        found => Some(found.unwrap()),
    }
}

async fn delete_token(agent: &ConsulAgent, secret: &str) {
    let found = look_up(agent, secret).await.unwrap();
    let path = format!("acl/token/{}", found["AccessorID"].as_str().unwrap());
    agent.admin.request(Method::DELETE, &path).send().await.unwrap();
}

/// The descriptions of all service-identity tokens.
async fn identity_tokens(agent: &ConsulAgent) -> Vec<String> {
    let all: Vec<Value> = agent.admin.get("acl/tokens").await.unwrap();
    let identities = all.iter().filter(|token| token["ServiceIdentities"].is_array());
    identities.map(|token| token["Description"].as_str().unwrap().into()).collect()
}

/// The status of a service's own check in the catalog, or `None` if it is not listed.
async fn catalog_status(consul: &Consul, service: &str) -> Option<String> {
    let checks: Vec<Value> = consul.get(&format!("health/checks/{service}")).await.unwrap();
    checks.first().map(|check| check["Status"].as_str().unwrap().into())
}

async fn until_status(consul: &Consul, service: &str, status: &str) {
    until(&format!("the catalog calls {service} {status}"), async || {
        catalog_status(consul, service).await.as_deref() == Some(status)
    })
    .await;
}

/// Mounts `pki` with the default role `rsa` and the role `ec`. Servers that start later trust it.
pub(crate) async fn mount_pki(vault: &VaultServer, pki: &Pki) -> String {
    vault.post("sys/mounts/pki", json!({"type": "pki"})).await;
    let root = add_issuer(vault, "first").await;
    vault.post("pki/roles/rsa", json!({"allow_any_name": true, "ttl": "10m"})).await;
    let role = json!({"allow_any_name": true, "ttl": "10m", "key_type": "ec"});
    vault.post("pki/roles/ec", role).await;
    pki.also_trust(&root);
    root
}

pub(crate) async fn add_issuer(vault: &VaultServer, name: &str) -> String {
    let root = json!({
        "common_name": name, "issuer_name": name, "key_type": "ec", "ttl": "24h", "not_before_duration": "3h",
    });
    let made = vault.post("pki/root/generate/internal", root).await;
    made["data"]["certificate"].as_str().unwrap().into()
}

/// Lets the certificates of `ca` log in, with the right to sign and to lease.
pub(crate) async fn allow_login(vault: &VaultServer, ca: &str, ttl: u32, max_ttl: u32) {
    let policy = r#"path "pki/sign/*" { capabilities = ["update"] }
        path "consul/creds/*" { capabilities = ["read"] }
        path "nomad/creds/*" { capabilities = ["read"] }
        path "secret/data/agent/*" { capabilities = ["read"] }"#;
    vault.post("sys/policies/acl/agent", json!({"policy": policy})).await;
    vault.post("sys/auth/cert", json!({"type": "cert"})).await;
    let role = json!({
        "certificate": ca, "token_policies": "agent", "token_ttl": ttl, "token_max_ttl": max_ttl,
    });
    vault.post("auth/cert/certs/agent", role).await;
}

/// Lets AppRole log in with the rights of [`allow_login`], and returns the files of its two IDs.
pub(crate) async fn allow_approle(vault: &VaultServer, dir: &Path, role: Value) -> [PathBuf; 2] {
    allow_login(vault, &fs::read_to_string(vault.identity.ca()).unwrap(), 600, 600).await;
    vault.post("sys/auth/approle", json!({"type": "approle"})).await;
    vault.post("auth/approle/role/agent", json!({"token_policies": "agent"})).await;
    vault.post("auth/approle/role/agent", role).await;
    vault.post("auth/approle/role/agent/role-id", json!({"role_id": "the-role-id"})).await;
    fs::write(dir.join("role-id"), "\u{feff}the-role-id\r\n").unwrap();
    new_secret_id(vault, &dir.join("secret-id")).await;
    ["role-id", "secret-id"].map(|name| dir.join(name))
}

pub(crate) async fn new_secret_id(vault: &VaultServer, file: &Path) {
    let made = vault.post("auth/approle/role/agent/secret-id", json!({})).await;
    fs::write(file, made["data"]["secret_id"].as_str().unwrap()).unwrap();
}

async fn is_live(vault: &VaultServer, secret: &str) -> bool {
    let client = vault.admin.with_token(token(secret));
    client.request(Method::GET, "auth/token/lookup-self").send().await.is_ok()
}

async fn is_leased(vault: &VaultServer, id: &str) -> bool {
    vault.admin.write::<Value>("sys/leases/lookup", &json!({"lease_id": id})).await.is_ok()
}

/// Has Vault lease Consul tokens at `consul/creds/web`.
async fn mount_consul(vault: &VaultServer, consul: &ConsulAgent, ttl: u32, max_ttl: u32) {
    let pem = |path| fs::read_to_string(path).unwrap();
    let rules = format!(r#"{WEB_RULES} key_prefix "agent/" {{ policy = "read" }}"#);
    consul.put("acl/policy", json!({"Name": "web", "Rules": rules})).await;
    vault.post("sys/mounts/consul", json!({"type": "consul"})).await;
    let access = json!({
        "address": format!("127.0.0.1:{}", consul.port), "scheme": "https",
        "token": ConsulAgent::ROOT_TOKEN, "ca_cert": pem(vault.identity.ca()),
        "client_cert": pem(vault.identity.cert()), "client_key": pem(vault.identity.key()),
    });
    vault.post("consul/config/access", access).await;
    let role = json!({"consul_policies": ["web"], "ttl": ttl, "max_ttl": max_ttl});
    vault.post("consul/roles/web", role).await;
}

/// Has Vault lease Nomad's management tokens at `nomad/creds/agent`.
async fn mount_nomad(vault: &VaultServer, nomad: &NomadServer) {
    let pem = |path| fs::read_to_string(path).unwrap();
    vault.post("sys/mounts/nomad", json!({"type": "nomad"})).await;
    let access = json!({
        "address": format!("https://127.0.0.1:{}", nomad.http_port),
        "token": NomadServer::ROOT_TOKEN, "ca_cert": pem(vault.identity.ca()),
        "client_cert": pem(vault.identity.cert()), "client_key": pem(vault.identity.key()),
    });
    vault.post("nomad/config/access", access).await;
    vault.post("nomad/role/agent", json!({"type": "management"})).await;
}
