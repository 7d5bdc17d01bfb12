//! The main job: Vault's PKI and a real `vault agent` rotate the certificate of three clients.

use std::time::Duration;

use freshtls::http::Method;
use freshtls::{Certificate, Credentials, ErrorKind, Files, Keyloader, Timestamp, Vault};
use serde_json::{Value, json};

use crate::support::*;

const NAME: &str = "client.global.nomad";
const LIFETIME_SECONDS: u32 = 8;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn certificates_from_vault_agent_outlive_expiry_and_restarts_where_load_once_fails() {
    let pki = Pki::new();
    let mut vault_server = vault_with_pki(&pki).await;
    let (mut consul_server, mut nomad_server) =
        tokio::join!(ConsulAgent::start(&pki), NomadServer::start(&pki, Release::Current));
    let agent_identity = pki.identity("vault-agent");
    let agent = vault_agent(&vault_server, &agent_identity);
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| agent.dir().join(name));
    let keys = Keyloader::builder(Files::new(&cert, &key, agent_identity.ca()));
    let keys = keys.wait_for_files(Duration::from_secs(45)).start().await.unwrap();

    // A program that loads its files once is one whose identity is never pushed again.
    let read = |path| std::fs::read(path).unwrap();
    let loaded = Credentials::new().certificate(read(&cert), read(&key));
    let loaded = loaded.ca(read(&agent_identity.ca()));
    let (once, _) = Keyloader::pushed("once", loaded).await.unwrap();
    let old_consul = consul_server.client(&once).options(no_retries()).build().unwrap();
    let old_vault = vault_server.client(&once).options(no_retries()).build().unwrap();
    let old_nomad = nomad_server.client(&once).options(no_retries()).build().unwrap();
    let load_once_works = async || {
        [
            old_consul.leader().await.is_ok(),
            old_vault.health().await.is_ok(),
            old_nomad.leader().await.is_ok(),
        ]
    };
    assert_eq!(load_once_works().await, [true; 3]);

    let consul = consul_server.client(&keys).options(no_retries()).build().unwrap();
    let vault = vault_server.client(&keys).options(no_retries()).build().unwrap();
    let nomad = nomad_server.client(&keys).options(no_retries()).build().unwrap();
    let loads = [
        Load::start("Consul", &consul, |consul| async move { consul.kv_put("key", "value").await }),
        Load::start(
            "Vault",
            &vault,
            |vault| async move { vault.read::<Value>("sys/mounts").await },
        ),
        Load::start("Nomad", &nomad, |nomad| async move { nomad.jobs().await }),
    ];
    let first = keys.current();
    let three_lifetimes = first.not_after().unix() + 2 * i64::from(LIFETIME_SECONDS);
    let mut changes = keys.subscribe();
    while Timestamp::now().unix() <= three_lifetimes {
        let generation = soon("a rotation", changes.changed()).await;
        assert_eq!(serial_seen_by(&vault).await, decimal_serial(generation.leaf().unwrap()));
    }
    println!("{} rotations", keys.current().number() - first.number());
    for load in loads {
        load.finish().await;
    }

    tokio::join!(consul_server.restart(), nomad_server.restart());
    // Vault comes last, and just after a rotation, since nothing is issued while it is down.
    soon("a rotation", keys.subscribe().changed()).await;
    consul.kv_get("key").await.unwrap().unwrap();
    nomad.jobs().await.unwrap();
    vault_server.restart().await;
    let generation = soon("a rotation", keys.subscribe().changed()).await;
    assert_eq!(serial_seen_by(&vault).await, decimal_serial(generation.leaf().unwrap()));

    // The first round may only find the old connections dead.
    for _ in 0..2 {
        assert_eq!(load_once_works().await, [false; 3]);
    }
    // The alert can lose a race with the connection's reset.
    eventually("the servers' alerts arrive", async || {
        let failures = [old_consul.leader().await.err(), old_vault.health().await.err()];
        let kinds = failures.map(|failure| failure.map(|error| error.kind()));
        (kinds == [Some(ErrorKind::CertificateRefused); 2])
            .then_some(())
            .ok_or(format!("{kinds:?}"))
    })
    .await;
    assert!(nomad_server.process.log().contains("certificate has expired"));
}

/// A Vault that issues certificates, which it and all later servers of `pki` trust.
async fn vault_with_pki(pki: &Pki) -> VaultServer {
    let mut vault = VaultServer::start(pki).await;
    vault.post("sys/mounts/pki", json!({"type": "pki"})).await;
    let root = json!({"common_name": "Vault root", "key_type": "ec", "ttl": "24h"});
    let root = vault.post("pki/root/generate/internal", root).await;
    pki.also_trust(root["data"]["certificate"].as_str().unwrap());
    vault.post("pki/roles/agent", json!({"allow_any_name": true, "key_type": "ec"})).await;

    let policy = json!({"policy": r#"path "pki/issue/agent" { capabilities = ["update"] }"#});
    vault.post("sys/policies/acl/issue", policy).await;
    vault.post("sys/auth/cert", json!({"type": "cert"})).await;
    let ours = pki.roots().replace(root["data"]["certificate"].as_str().unwrap(), "");
    vault.post("auth/cert/certs/agent", json!({"certificate": ours, "policies": "issue"})).await;
    vault.post("auth/cert/certs/issued", json!({"certificate": root["data"]["certificate"]})).await;

    // Vault reads its client CA file only at start.
    vault.identity.set_ca(&pki.roots());
    vault.restart().await;
    vault
}

fn vault_agent(vault: &VaultServer, identity: &Identity) -> Process {
    let (url, cert, key, ca) = (vault.url(), identity.cert(), identity.key(), identity.ca());
    let issue =
        format!(r#"secret "pki/issue/agent" "common_name={NAME}" "ttl={LIFETIME_SECONDS}s""#);
    let template =
        |field: &str| format!("{{{{ with {issue} }}}}{{{{ .Data.{field} }}}}{{{{ end }}}}");
    let (cert_template, key_template) = (template("certificate"), template("private_key"));
    Process::start(Release::Current, "vault", &["agent", "-config=config.hcl"], |dir| {
        // By default it renews at about 90%, which would leave under a second of margin here.
        format!(
            r#"vault {{ address = "{url}", ca_cert = {ca:?}, client_cert = {cert:?}, client_key = {key:?} }}
            auto_auth {{
                method "cert" {{ config = {{ name = "agent" }} }}
            }}
            template_config {{ lease_renewal_threshold = 0.4 }}
            template {{ destination = "{dir}/cert.pem", contents = {cert_template:?} }}
            template {{ destination = "{dir}/key.pem", contents = {key_template:?} }}
            "#,
            dir = dir.display()
        )
    })
}

/// Vault's certificate login reports the serial of the connection's certificate, in decimal.
async fn serial_seen_by(vault: &Vault) -> String {
    let login = vault.request(Method::POST, "auth/cert/login").json(&json!({"name": "issued"}));
    let reply: Value = login.send().await.unwrap().json().unwrap();
    reply["auth"]["metadata"]["serial_number"].as_str().unwrap().into()
}

fn decimal_serial(certificate: &Certificate) -> String {
    x509_parser::parse_x509_certificate(certificate.der()).unwrap().1.serial.to_string()
}
