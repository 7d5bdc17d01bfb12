//! Each way of failing has its own kind, whatever words the server uses.

use freshtls::{Consul, Error, ErrorKind, Fault, Keyloader, Nomad, Vault};
use serde_json::{Value, json};

use crate::support::*;

const UNKNOWN_TOKEN: &str = "00000000-0000-4000-8000-000000000009";

#[track_caller]
fn assert_fault(error: &Error, fault: Fault) {
    assert_eq!(error.finding().map(|finding| finding.fault()), Some(fault), "{error}");
}

/// `call` takes an identity, and the name to verify the server as.
async fn tls_faults_are_told_apart(
    pki: &Pki,
    server_name: &str,
    call: impl AsyncFn(&Keyloader, &str) -> Result<(), Error>,
) {
    let (ours, foreign) = (pki.keys("client.global.nomad").await, Pki::new());
    call(&ours, server_name).await.unwrap();

    let error = fails_with(ErrorKind::ServerUntrusted, call(&ours, "wrong.test").await);
    assert_fault(&error, Fault::NameMismatch);
    assert_says(&error, &[server_name, "wrong.test"]);

    let distrustful = foreign.keys("client.global.nomad").await;
    let error = fails_with(ErrorKind::ServerUntrusted, call(&distrustful, server_name).await);
    assert_fault(&error, Fault::UnknownIssuer);

    foreign.also_trust(&pki.roots());
    let stranger = foreign.keys("client.global.nomad").await;
    // The alert races with our first write, so once would prove little.
    for _ in 0..10 {
        let error = fails_with(ErrorKind::CertificateRefused, call(&stranger, server_name).await);
        assert_says(&error, &[stranger.current().leaf().unwrap().serial()]);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn consul_failures_are_told_apart() {
    let pki = Pki::new();
    let server = ConsulAgent::start(&pki).await;
    tls_faults_are_told_apart(&pki, "server.dc1.consul", async |keys, name| {
        server.client(keys).server_name(name).options(no_retries()).build()?.kv_put("a", "").await
    })
    .await;

    let secret = server.create_token(r#"key_prefix "" { policy = "read" }"#).await;
    let reader = server.admin.with_token(token(&secret));
    assert!(reader.kv_get("a").await.unwrap().is_some());
    fails_with(ErrorKind::TokenTooWeak, reader.kv_put("a", "").await);
    fails_with(ErrorKind::TokenDead, reader.with_token(token(UNKNOWN_TOKEN)).kv_get("a").await);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_consul_port_without_tls_is_named_as_such() {
    let (pki, port) = (Pki::new(), free_port());
    let extra = &format!("ports {{ http = {port} }}");
    let server = ConsulAgent::start_with(&pki, ConsulConfig { extra, ..Default::default() }).await;
    let keys = pki.keys("agent").await;
    let leader = async |url: String| {
        Consul::builder(&keys, url).options(no_retries()).build().unwrap().leader().await
    };
    leader(format!("http://127.0.0.1:{port}")).await.unwrap();
    assert_fault(&leader(format!("https://127.0.0.1:{port}")).await.unwrap_err(), Fault::Plaintext);
    assert_says(
        &leader(format!("http://127.0.0.1:{}", server.port)).await.unwrap_err(),
        &["HTTPS"],
    );
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vault_failures_are_told_apart() {
    let pki = Pki::new();
    let mut server = VaultServer::start(&pki).await;
    tls_faults_are_told_apart(&pki, "vault.test", async |keys, name| {
        let vault = server.client(keys).server_name(name).options(no_retries()).build()?;
        vault.delete("cubbyhole/a").await
    })
    .await;

    let created = server.post("auth/token/create", json!({"policies": ["default"]})).await;
    let secret = created["auth"]["client_token"].as_str().unwrap();
    let weak = server.admin.with_token(token(secret));
    let mounts = async |vault: &Vault| vault.read::<Value>("sys/mounts").await;
    fails_with(ErrorKind::TokenTooWeak, mounts(&weak).await);
    server.post("auth/token/revoke", json!({"token": secret})).await;
    assert!(!fails_with(ErrorKind::TokenDead, mounts(&weak).await).to_string().contains(secret));

    server.post("sys/seal", json!({})).await;
    fails_with(ErrorKind::Sealed, mounts(&server.admin).await);
    assert!(server.admin.health().await.unwrap().sealed);
    server.process.kill();
    until("the port is known to be closed", async || {
        mounts(&server.admin).await.unwrap_err().kind() == ErrorKind::Unreachable
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn failures_of_current_nomad_are_told_apart() {
    nomad_failures(Release::Current).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn failures_of_old_nomad_are_told_apart() {
    nomad_failures(Release::Old).await;
}

async fn nomad_failures(release: Release) {
    let pki = Pki::new();
    let server = NomadServer::start(&pki, release).await;
    let ping = async |keys: &Keyloader, name: &str| {
        server.client(keys).server_name(name).options(no_retries()).build()?.ping().await
    };
    tls_faults_are_told_apart(&pki, "server.global.nomad", ping).await;
    let cli = ping(&pki.keys("cli.global.nomad").await, "server.global.nomad").await;
    assert_fault(&fails_with(ErrorKind::CertificateRefused, cli), Fault::NomadName);

    let keys = pki.keys("client.global.nomad").await;
    let http_port = Nomad::builder(&keys).address(format!("127.0.0.1:{}", server.http_port));
    let error = http_port.options(no_retries()).build().unwrap().ping().await.unwrap_err();
    assert_says(&error, &["check that this port speaks this protocol"]);

    let weak = server.create_token(r#"node { policy = "read" }"#).await;
    assert_eq!(server.admin.with_token(token(&weak)).nodes().await.unwrap(), []);
    for (secret, kind) in [
        (&*weak, ErrorKind::TokenTooWeak),
        (UNKNOWN_TOKEN, ErrorKind::TokenDead),
        ("not-a-uuid", ErrorKind::TokenDead),
    ] {
        let nomad = server.admin.with_token(token(secret));
        fails_with(kind, nomad.jobs().await);
        fails_with(kind, soon("a refusal", nomad.events().topic("Job", "*").watch().recv()).await);
    }
}
