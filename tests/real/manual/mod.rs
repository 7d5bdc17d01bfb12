//! Each command of the manual runs as it is written, and prints what its page shows.

mod host;
mod page;

use std::fs;

use freshtls::Timestamp;
use freshtls::testing::{Authority, Leaf};
use host::Host;
use page::Page;
use serde_json::json;

use crate::credentials::allow_approle;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_reference_pages() {
    if !in_namespace("manual::the_reference_pages").await {
        return;
    }
    let mut host = Host::start().await;
    host.vault.mount_kv("secret").await;
    host.vault.post("sys/auth/jwt-nomad", json!({"type": "jwt"})).await;
    host.nomad.register_job("default", "web").await;
    host.write("secret.json", r#"{"data": {"colour": "red"}}"#);
    host.write("web.hcl", "service {\nname = \"web\"\ncheck { ttl = \"10s\" }\n}");
    host.write("token", ConsulAgent::ROOT_TOKEN);
    host.write("agent-token", ConsulAgent::ROOT_TOKEN);
    host.write("vault-token", &host.vault.root_token);
    host.write("crl.pem", &Authority::new("other").crl(&[], Timestamp::now()));
    fs::copy(host.vault.identity.cert(), host.ours.dir().join("vault.pem")).unwrap();
    let next = host.pki.identity("client.global.nomad");
    std::os::unix::fs::symlink(next.dir(), host.ours.dir().join("next")).unwrap();

    host.issue_to_nomad().await;

    for page in
        ["clients", "credentials", "files", "metrics", "proxy", "reloading", "security", "settings"]
    {
        host.follow(page, async |_, _| {}).await;
    }
    // Nobody tells Nomad.
    host.pki.renew(&host.nomad.identity);
    host.follow("check", async |_, _| {}).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn curing_nomad() {
    if !in_namespace("manual::curing_nomad").await {
        return;
    }
    let mut host = Host::start().await;
    let step_4 = async |host: &mut Host, command: &str| {
        if command != "systemctl restart nomad" {
            return;
        }
        let config = fs::read_to_string("/etc/nomad.d/config.hcl").unwrap();
        let cured = config
            .replace(&host.agent.hcl(), "")
            .replace("\"127.0.0.1:8501\"\nssl = true", "\"unix:///run/freshtls/consul.sock\"")
            .replace("https://vault.internal:8200", "unix:///run/freshtls/vault.sock");
        assert_eq!(cured.matches("unix:///run/freshtls/").count(), 2);
        fs::write("/etc/nomad.d/config.hcl", cured).unwrap();
        // So that the page's last step sees a registration that came through the proxy.
        host.nomad.process.kill();
        for id in host.consul.admin.agent_services().await.unwrap().keys() {
            host.consul.admin.deregister_service(id).await.unwrap();
        }
        host.nomad.restart().await;
    };
    host.follow("cure-nomad", step_4).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn moving_to_renew() {
    if !in_namespace("manual::moving_to_renew").await {
        return;
    }
    let (mut host, page) = (Host::start().await, Page::read("renew"));
    host.issue_to_nomad().await;
    fs::create_dir("/etc/freshtls").unwrap();
    allow_approle(&host.vault, "/etc/freshtls".as_ref(), json!({})).await;
    host.vault.post("sys/policies/acl/agent", json!({"policy": page.block("hcl")})).await;
    fs::write("/etc/freshtls/renew.toml", page.block("toml")).unwrap();
    fs::write("/etc/freshtls/renew.env", "VAULT_ADDR=https://vault.internal:8200\n").unwrap();
    let as_the_writer = async |host: &mut Host, command: &str| {
        if command.contains("--pid-file") {
            host.stop_daemons().await;
        }
    };
    host.follow("renew", as_the_writer).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn rotating_a_ca() {
    if !in_namespace("manual::rotating_a_ca").await {
        return;
    }
    let (mut host, new) = (Host::start().await, Authority::new("Root 2"));
    host.write("new-ca.pem", &new.root_pem());
    let old = [host.ours.cert(), host.ours.key()].map(|path| fs::read_to_string(path).unwrap());
    host.write("old.pem", &old.concat());
    let steps = async |host: &mut Host, command: &str| {
        let Host { nomad, consul, vault, agent, pki, .. } = host;
        let issue = |name: &str| new.issue(Leaf::new(name).name("127.0.0.1"));
        let mut roots = pki.roots() + &new.root_pem();
        // The page shows one server that lags at each of the first two steps.
        if command.contains("--chains-to") {
            consul.identity.rotate(&issue("server.dc1.consul"));
            vault.identity.rotate(&issue("vault.internal"));
            agent.rotate(&issue("agent"));
        } else if command.contains("--refuses") {
            nomad.identity.rotate(&issue("server.global.nomad"));
            roots = new.root_pem();
        }
        for identity in [&nomad.identity, &consul.identity, &vault.identity, agent] {
            identity.set_ca(&roots);
        }
        if command.contains("--chains-to") || command.contains("--refuses") {
            vault.admin = vault.client(&agent.keys().await).build().unwrap();
            vault.restart().await;
        }
        consul.process.sighup();
        if command.contains("--refuses") {
            // Its own Consul and Vault clients take the new files only in this way.
            nomad.process.restart();
        } else {
            nomad.process.sighup();
        }
    };
    // This is a root's rotation with no `renew` and a CA outside Vault. The drill runs the rest.
    let mut examples = Page::read("rotating-a-ca").examples();
    examples.retain(|it| it.command.contains("cluster") && !it.command.contains("int-2.pem"));
    assert_eq!(examples.len(), 4);
    host.follow_examples(examples, steps).await;
}
