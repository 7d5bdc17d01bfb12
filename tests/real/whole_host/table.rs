//! Nomad's settings for Consul from files, flags and the environment, each uncured and cured.

use std::os::unix::fs::symlink;
use std::time::Duration;

use freshtls::Timestamp;
use freshtls::testing::Leaf;

use super::host::*;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn settings_from_files() {
    if !in_namespace("whole_host::table::settings_from_files").await {
        return;
    }
    // Its paths are relative, and the second of two addresses counts.
    let block =
        format!("address = \"127.0.0.1:1\"\naddress = \"127.0.0.1:8501\"\nssl = true\n{FILES}");
    follow_the_cure(&block, "", &[]).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn settings_from_flags() {
    if !in_namespace("whole_host::table::settings_from_flags").await {
        return;
    }
    let flags = "-consul-address 127.0.0.1:8501 -consul-ssl -consul-ca-file=certs/ca.pem \
        -consul-cert-file certs/cert.pem -consul-key-file certs/key.pem";
    let printed = follow_the_cure("", flags, &[]).await;
    assert!(printed.contains("Remove -consul-ssl from Nomad's command line"), "{printed}");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn settings_from_the_environment() {
    if !in_namespace("whole_host::table::settings_from_the_environment").await {
        return;
    }
    let variables = [("CONSUL_HTTP_SSL", "true"), ("CONSUL_HTTP_ADDR", "127.0.0.1:8501")];
    let printed = follow_the_cure(FILES, "", &variables).await;
    assert!(printed.contains("Remove CONSUL_HTTP_SSL from Nomad's environment"), "{printed}");
}

/// Returns what the cure has printed.
async fn follow_the_cure(block: &str, flags: &str, variables: &[(&str, &str)]) -> String {
    let pki = Pki::new();
    let consul =
        ConsulAgent::start_with(&pki, ConsulConfig { acl: Acl::Off, ..Default::default() }).await;
    hide_key(&consul.identity);
    let mut host = Host::new(&pki);
    let client = private(&pki, "client");
    symlink(client.dir(), host.path("certs")).unwrap();
    host.write("nomad.d/consul.hcl", &format!("consul {{\n{block}\n}}"));
    let flags: Vec<_> = flags.split_whitespace().map(String::from).collect();
    host.start_nomad(&flags, variables).await;
    until("Nomad has called Consul", async || {
        consul.admin.agent_services().await.is_ok_and(|services| !services.is_empty())
    })
    .await;
    assert_verdict(0, "OK: no fault found. Examined: Nomad (process").await;

    let past =
        |seconds| Timestamp::from(std::time::SystemTime::now() - Duration::from_secs(seconds));
    client.rotate(&pki.issuer.issue(Leaf::new("client").valid(past(120), past(60))));
    assert_verdict(2, "expired").await;
    renew(&pki, &client);
    assert_verdict(1, "likely still uses the old one").await;

    let (_proxy, printed) = host.start_proxy().await;
    let cured = format!("consul {{\n{}\n}}", printed_block(&printed, "consul"));
    host.write("nomad.d/consul.hcl", &cured);
    for _ in ["edited", "reloaded"] {
        let ended = run(&mut freshtls(&["check"])).await;
        assert!(ended.code > 0 && ended.said.contains("restart Nomad"), "{}", ended.said);
        host.reload_nomad().await;
    }

    host.start_nomad(&[], &[]).await;
    renew(&pki, &client);
    assert_verdict(0, "proxy (process").await;
    // With a config that is newer than the process, only its requests are proof.
    host.write("nomad.d/consul.hcl", &cured);
    until_verdict(&mut freshtls(&["check"]), 0, "OK").await;
    printed
}

const FILES: &str =
    "ca_file = \"certs/ca.pem\"\ncert_file = \"certs/cert.pem\"\nkey_file = \"certs/key.pem\"";
