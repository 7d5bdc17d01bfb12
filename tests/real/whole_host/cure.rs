//! The parts of the cure that go beyond the two addresses.

use serde_json::json;

use super::host::*;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_transit_keyring_with_an_address_of_its_own_still_opens_after_the_cure() {
    if !in_namespace(
        "whole_host::cure::a_transit_keyring_with_an_address_of_its_own_still_opens_after_the_cure",
    )
    .await
    {
        return;
    }
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    vault.post("sys/mounts/transit", json!({"type": "transit"})).await;
    vault.post("transit/keys/nomad", json!({})).await;
    let (mut host, client) = (Host::new(&pki), private(&pki, "client"));
    let configure = |host: &Host, vault_block: &str, added: &str| {
        let (url, token) = (vault.url(), &vault.root_token);
        let config = format!(
            "vault {{\nenabled = true\n{vault_block}\n}}\nkeyring \"transit\" {{\nactive = true\n\
             address = \"{url}/\"\ntoken = {token:?}\nkey_name = \"nomad\"\nmount_path = \"transit\"\n\
             tls_ca_cert = {:?}\n{added}\n}}",
            client.ca()
        );
        host.write("nomad.d/vault.hcl", &config);
    };
    let [ca, cert, key] =
        [client.ca(), client.cert(), client.key()].map(|it| it.display().to_string());
    let variable = async |more: &[&str]| {
        let url = "https://127.0.0.1:4646/v1/var/app";
        curl(&[&["--cacert", &ca, "--cert", &cert, "--key", &key, url], more].concat()).await
    };
    configure(&host, &format!("address = {:?}\n{}", vault.url(), client.hcl()), "");
    host.start_nomad(&[], &[]).await;
    let put = ["--request", "PUT", "--data", r#"{"Items": {"word": "kept"}}"#];
    eventually("the variable is written", async || variable(&put).await).await;

    let (_proxy, printed) = host.start_proxy().await;
    configure(
        &host,
        &printed_block(&printed, "vault"),
        &printed_block(&printed, "keyring \"transit\""),
    );
    host.start_nomad(&[], &[]).await;
    assert!(
        eventually("the variable is read", async || variable(&[]).await).await.contains("kept")
    );
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_grpc_port_that_has_tls_gets_a_route() {
    if !in_namespace("whole_host::cure::a_grpc_port_that_has_tls_gets_a_route").await {
        return;
    }
    let pki = Pki::new();
    let extra = "connect { enabled = true }\nports { grpc = 8600 }";
    let consul = ConsulAgent::start_with(&pki, ConsulConfig { extra, ..Default::default() }).await;
    let client = pki.identity("client");
    let config = NomadConfig { is_client: true, ..NomadConfig::registered_in(&consul, &client) };
    let nomad = NomadServer::start_with(&pki, &config).await;
    let host = Host::new(&pki);
    std::fs::remove_dir_all(host.path("nomad.d")).unwrap();
    std::os::unix::fs::symlink(nomad.process.dir(), host.path("nomad.d")).unwrap();

    let (_proxy, printed) = host.start_proxy().await;
    let block = printed_block(&printed, "consul");
    let (_, socket) =
        block.split_once("grpc_address = \"unix://").unwrap_or_else(|| panic!("{printed}"));
    let call = "http://localhost/envoy.service.discovery.v2.AggregatedDiscoveryService/Nothing";
    let grpc =
        ["--http2-prior-knowledge", "--include", "--header", "content-type: application/grpc"];
    let target = ["--unix-socket", socket.trim_end_matches('"'), "--data", "", call];
    assert!(curl(&[&grpc[..], &target].concat()).await.unwrap().contains("grpc-status"));
}
