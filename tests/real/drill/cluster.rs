//! The five hosts, and the settings of their servers that the pages leave to the reader.

use std::path::Path;
use std::time::Duration;

use super::host::Host;
use super::pages::{Pages, adapt};
use crate::support::{assert_isolated, shell};

const HOSTS: [(&str, &str); 5] = [
    ("vault", "127.0.0.10"),
    ("nomad-1", "127.0.0.11"),
    ("nomad-2", "127.0.0.12"),
    ("nomad-3", "127.0.0.13"),
    ("consul-1", "127.0.0.20"),
];

pub(super) struct Cluster {
    pub(super) pages: Pages,
    pub(super) vault: Host,
    pub(super) nomads: [Host; 3],
    pub(super) consul: Host,
    /// Of each leaf.
    pub(super) lifetime: Duration,
}

impl Cluster {
    /// Hosts on which nothing runs yet. Call this only in a namespace.
    pub(super) async fn new(lifetime: Duration) -> Self {
        assert_isolated();
        // The servers write until the namespace ends, so only a mount that ends with it is tidy.
        shell("mount -t tmpfs none /dev/shm").await;
        let dir = Path::new("/dev/shm");
        let mut names = String::from("127.0.0.1 localhost\n");
        for (name, address) in HOSTS {
            names += &format!("{address} {name}.internal\n");
        }
        shell("mount -t tmpfs none /etc").await;
        std::fs::write("/etc/hosts", names).unwrap();
        let patience = lifetime * 2 + Duration::from_secs(30);
        let [vault, first, second, third, consul] =
            HOSTS.map(|(name, address)| Host::new(dir, name, address, patience));
        let nomads = [first, second, third];
        Self { pages: Pages::read(), vault, nomads, consul, lifetime }
    }

    pub(super) fn hosts(&self) -> [&Host; 5] {
        let [first, second, third] = &self.nomads;
        [&self.vault, &self.consul, first, second, third]
    }

    /// Waits until `renew` on each host has found that its server uses valid files.
    pub(super) async fn wait_until_healthy(&self) {
        for host in self.hosts() {
            self.wait_until_healthy_on(host).await;
        }
    }

    pub(super) async fn wait_until_healthy_on(&self, host: &Host) {
        host.repeat(&self.health_command(host)).await;
    }

    pub(super) fn health_command(&self, host: &Host) -> String {
        adapt(&self.pages.block("--fail-with-body"), "127.0.0.1", host.address)
    }

    /// How often a Nomad server has become the leader.
    pub(super) fn elections(&self) -> usize {
        let count = |host: &Host| host.log("nomad").matches("entering leader state").count();
        self.nomads.iter().map(count).sum()
    }

    pub(super) fn configure_vault(&self, listeners: &str) {
        let address = self.vault.address;
        let config = format!(
            r#"disable_mlock = true
            api_addr = "https://vault.internal:8200"
            cluster_addr = "https://vault.internal:8201"
            storage "raft" {{
                path = "/opt/vault/data"
                performance_multiplier = 1
            }}
            {}"#,
            listeners.replace("0.0.0.0", address)
        );
        self.vault.write("/etc/vault.d/vault.hcl", &config);
    }

    pub(super) fn configure_server(&self, host: &Host) {
        let Host { name, address, server, .. } = host;
        let tls = format!("/etc/{server}.d/tls");
        let files = format!(
            "cert_file = \"{tls}/cert.pem\"\nkey_file = \"{tls}/key.pem\"\nca_file = \"{tls}/ca.pem\""
        );
        let peers = self.nomads.each_ref().map(|peer| peer.address);
        let own = if *server == "nomad" {
            format!(
                r#"name = "{name}"
                advertise {{ http = "{address}", rpc = "{address}", serf = "{address}" }}
                server {{
                    enabled = true, bootstrap_expect = 3, num_schedulers = 1
                    server_join {{ retry_join = {peers:?}, retry_interval = "1s" }}
                }}
                tls {{
                    http = true, rpc = true
                    verify_server_hostname = true, verify_https_client = true
                    {files}
                }}
                consul {{
                    address = "consul-1.internal:8501", ssl = true
                    auto_advertise = false, server_auto_join = false, client_auto_join = false
                    {files}
                }}"#
            )
        } else {
            format!(
                r#"node_name = "{name}"
                server = true
                bootstrap_expect = 1
                client_addr = "{address}"
                disable_host_node_id = true
                performance {{ raft_multiplier = 1 }}
                ports {{ http = -1, dns = -1, serf_wan = -1, https = 8501 }}
                verify_incoming = true
                verify_outgoing = true
                {files}"#
            )
        };
        let common = format!(
            "bind_addr = \"{address}\"\ndata_dir = \"/opt/{server}/data\"\ndisable_update_check = true"
        );
        host.write(&format!("/etc/{server}.d/{server}.hcl"), &format!("{common}\n{own}\n"));
    }
}
