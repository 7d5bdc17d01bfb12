//! Vault's PKI engine as the source of an identity.

use std::time::Duration;

use freshtls::Keyloader;
use freshtls::http::Method;
use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::Command;

use super::*;
use crate::host_faults::get;

fn serial(keys: &Keyloader) -> String {
    keys.current().leaf().unwrap().serial().into()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_key_is_of_the_type_that_the_role_demands() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    mount_pki(&vault, &pki).await;
    for (role, kind, bits) in [("p384", "ec", 384), ("ed", "ed25519", 0)] {
        let settings =
            json!({"allow_any_name": true, "ttl": "10m", "key_type": kind, "key_bits": bits});
        vault.post(&format!("pki/roles/{role}"), settings).await;
    }
    let consul = ConsulAgent::start(&pki).await;
    for (role, key_type) in [("rsa", "RSA"), ("ec", "256"), ("p384", "384"), ("ed", "25519")] {
        let builder = vault.admin.pki("pki", role, "web.test").also_trust(vault.identity.ca());
        let keys = builder.alt_name("alias.test").alt_name("127.0.0.1").start().await.unwrap();
        let leaf = keys.current().leaf().unwrap().clone();
        assert!(leaf.key_type().contains(key_type), "{role}: {}", leaf.key_type());
        assert_eq!(leaf.dns_names(), ["alias.test", "web.test"]);
        assert_eq!(leaf.ip_addresses(), [std::net::Ipv4Addr::LOCALHOST]);
        assert!(!consul.client(&keys).build().unwrap().leader().await.unwrap().is_empty());
    }
    let unknown = vault.admin.pki("pki", "absent", "web.test").start().await;
    assert_says(&unknown.unwrap_err(), &["unknown role"]);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_root_stays_until_its_issuer_is_deleted_and_an_outage_keeps_the_certificate() {
    let pki = Pki::new();
    let mut vault = VaultServer::start(&pki).await;
    mount_pki(&vault, &pki).await;
    let builder = vault.admin.pki("pki", "ec", "web.test");
    let keys = builder.clone().start().await.unwrap();
    let signed_by = |name| keys.current().leaf().unwrap().issuer().contains(name);
    let trusts = |name| keys.current().roots().any(|root| root.subject().contains(name));

    add_issuer(&vault, "second").await;
    keys.reload().await.unwrap();
    assert!(signed_by("first") && trusts("second"));
    vault.post("pki/config/issuers", json!({"default": "second"})).await;
    keys.reload().await.unwrap();
    assert!(signed_by("second") && trusts("first") && trusts("second"));
    vault.admin.delete("pki/issuer/first").await.unwrap();
    keys.reload().await.unwrap();
    assert!(signed_by("second") && !trusts("first") && trusts("second"));

    let keys = builder.ttl(Duration::from_secs(5)).start().await.unwrap();
    vault.process.kill();
    until("a renewal fails", async || keys.status().health().failures() > 0).await;
    let kept = serial(&keys);
    until("it has expired", async || keys.current().not_after().remaining().is_none()).await;
    assert_eq!(serial(&keys), kept);
    vault.restart().await;
    until("it is renewed", async || serial(&keys) != kept).await;
    assert_eq!(keys.status().health().last_error(), None);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn call_and_proxy_take_their_identity_from_vault() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    allow_login(&vault, &pki.roots(), 600, 600).await;
    mount_pki(&vault, &pki).await;
    let (consul, bootstrap) = (ConsulAgent::start(&pki).await, pki.identity("bootstrap"));
    let (url, ca, dir) = (consul.url(), bootstrap.ca(), bootstrap.path());
    let command = |arguments: &[&str]| {
        let mut command = freshtls(arguments);
        command.env("VAULT_ADDR", vault.url()).env("VAULT_CACERT", &ca);
        command.env("VAULT_CLIENT_CERT", bootstrap.cert()).env("VAULT_CLIENT_KEY", bootstrap.key());
        command
    };
    let flags = ["--vault-pki", "pki/ec", "--common-name", "web", "--ca", ca.to_str().unwrap()];

    // With no token, the bootstrap certificate logs in.
    let mut call = command(&["call", "consul", "/v1/status/leader", "--address", &url]);
    let output = soon("the call", call.args(flags).output()).await.unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("127.0.0.1:"), "{output:?}");

    vault.admin.delete("sys/auth/cert").await.unwrap();
    fs::write(dir.join("token"), &vault.root_token).unwrap();
    let listen = |name: &str| format!("unix:{}", dir.join(name).display());
    let mut by_flags = command(&["proxy", "--listen", &listen("flags.sock"), "--to", &url]);
    by_flags.args(flags).args(["--ttl", "6s", "--vault-token-file"]).arg(dir.join("token"));
    let routes = format!(
        r#"[[route]]
        listen = {:?}
        to = [{url:?}]
        ca = {ca:?}
        [route.vault_pki]
        role = "pki/rsa"
        common_name = "web"
        alt_name = ["alias.test"]
        ttl = "5m"
        vault_token_file = "token"
        "#,
        listen("toml.sock")
    );
    fs::write(dir.join("routes.toml"), routes).unwrap();
    let mut by_file = command(&["proxy", "--config", dir.join("routes.toml").to_str().unwrap()]);
    for (command, socket) in [(&mut by_flags, "flags.sock"), (&mut by_file, "toml.sock")] {
        let mut proxy = Running::start(command);
        proxy.logged("listens on", 1).await;
        let mut stream = UnixStream::connect(dir.join(socket)).await.unwrap();
        let request =
            "GET /v1/status/leader HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        soon("the response", stream.read_to_string(&mut response)).await.unwrap();
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
        let issued = async || vault.admin.list("pki/certs").await.unwrap().len();
        let before = issued().await;
        proxy.signal(Signal::HUP);
        until("SIGHUP brings a new certificate", async || issued().await > before).await;
        assert_eq!(proxy.terminate().await, Some(0));
        assert!(!proxy.log().contains(&vault.root_token));
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_ca_file_that_stays_cut_stops_no_renewal() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    mount_pki(&vault, &pki).await;
    let (extra, dir) = (Authority::new("extra"), tempfile::tempdir().unwrap());
    let ca = dir.path().join("ca.pem");
    CertDir::replace(&ca, extra.root_pem());
    let builder = vault.admin.pki("pki", "ec", "web.test").ttl(Duration::from_secs(6));
    let keys = builder.also_trust(&ca).start().await.unwrap();
    assert_eq!(keys.current().number(), 1);

    CertDir::replace(&ca, &extra.root_pem()[..200]);
    until("the fault shows", async || keys.status().health().last_error().is_some()).await;
    let before = serial(&keys);
    until("it is renewed", async || serial(&keys) != before).await;
    assert!(keys.status().health().last_error().unwrap().contains("ca.pem"));
    assert!(keys.current().roots().any(|root| root.subject().contains("extra")));
    CertDir::replace(&ca, extra.root_pem());
    until("it has recovered", async || keys.status().health().last_error().is_none()).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vaults_root_stays_when_the_ca_file_drops_it() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    mount_pki(&vault, &pki).await;
    let (extra, dir) = (Authority::new("extra"), tempfile::tempdir().unwrap());
    let ca = dir.path().join("ca.pem");
    let root = vault.admin.request(Method::GET, "pki/ca/pem").send().await.unwrap();
    CertDir::replace(&ca, root.bytes());
    let keys = vault.admin.pki("pki", "ec", "web.test").also_trust(&ca).start().await.unwrap();
    let trusts = |name| keys.current().roots().any(|root| root.subject().contains(name));
    CertDir::replace(&ca, extra.root_pem());
    until("the file is followed", async || trusts("extra")).await;
    assert!(trusts("first"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn an_identity_from_vault_follows_a_revocation_list() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    mount_pki(&vault, &pki).await;
    let (ca, dir) = (Authority::new("servers"), tempfile::tempdir().unwrap());
    let (served, server) =
        (ca.issue(Leaf::server()), StandIn::builder(Speaks::Http1, &ca).start().await);
    let root = vault.admin.request(Method::GET, "pki/ca/pem").send().await.unwrap();
    server.reconfigure(&served, std::str::from_utf8(root.bytes()).unwrap());
    let [ca_file, list, socket] = ["ca.pem", "crl.pem", "s.sock"].map(|name| dir.path().join(name));
    let due = served.certificate().not_after();
    CertDir::replace(&ca_file, ca.root_pem());
    CertDir::replace(&list, ca.crl(&[], due));

    let mut command = proxy_from_vault(&vault, &socket, &server.url());
    let proxy = Running::start(command.arg("--ca").arg(&ca_file).arg("--crl").arg(&list));
    proxy.logged("listens", 1).await;
    assert!(get(&socket).await.starts_with("HTTP/1.1 200") && server.seen().len() == 1);
    CertDir::replace(&list, ca.crl(&[&served], due));
    until("it is refused", async || get(&socket).await.contains("is on a revocation list")).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn issuers_beyond_the_limit_are_not_left_out_in_silence() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    mount_pki(&vault, &pki).await;
    let more: String = (0..32).map(|it| Authority::new(&format!("root {it}")).root_pem()).collect();
    vault.post("pki/issuers/import/cert", json!({"pem_bundle": more})).await;
    let socket = vault.identity.path().join("s.sock");
    let proxy = Running::start(&mut proxy_from_vault(&vault, &socket, &vault.url()));
    proxy.logged("listens", 1).await;
    proxy.logged("has over 32 issuers", 1).await;
}

fn proxy_from_vault(vault: &VaultServer, socket: &Path, to: &str) -> Command {
    let mut command = freshtls(&["proxy", "--vault-pki", "pki/ec", "--common-name", "web.test"]);
    command.args(["--to", to, "--listen", &format!("unix:{}", socket.display())]);
    command.env("VAULT_ADDR", vault.url()).env("VAULT_TOKEN", &vault.root_token);
    command.env("VAULT_CACERT", vault.identity.ca());
    command.env("VAULT_CLIENT_CERT", vault.identity.cert());
    command.env("VAULT_CLIENT_KEY", vault.identity.key());
    command
}
