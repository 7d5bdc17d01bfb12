//! "First boot from nothing" in docs/running-a-cluster.md.

use super::SHORT_LIFETIME;
use super::cluster::Cluster;
use super::host::Host;
use super::pages::adapt;

impl Cluster {
    pub(super) async fn first_boot(&self) {
        let Self { pages, vault, .. } = self;
        let socket = pages.block("listener \"unix\"");
        self.configure_vault(&format!("{socket}{}", pages.block("tls_disable = true")));
        vault.run(&pages.block("operator init")).await;
        vault.run(&pages.block("secrets enable")).await;
        let lifetime = format!("ttl={}s", self.lifetime.as_secs());
        vault.run(&adapt(&pages.block("auth enable"), "ttl=72h", &lifetime)).await;

        self.give_login(vault).await;
        vault.write("/etc/freshtls/renew.env", &self.environment(vault));
        self.write_first_files(vault, pages.block("pki_int/vault")).await;
        self.configure_vault(&format!("{socket}{}", pages.block("0.0.0.0:8202")));
        vault.run(&pages.block("unseal\nsystemctl enable")).await;

        for host in &self.hosts()[1..] {
            let as_its_own = |text: String| text.replace("nomad", host.server);
            self.give_login(host).await;
            host.run(&as_its_own(pages.block("-m 644 ca.pem"))).await;
            host.write("/etc/freshtls/renew.env", &self.environment(host));
            self.write_first_files(host, self.renew_config(host)).await;
            self.configure_server(host);
            host.run(&as_its_own(pages.block("freshtls-renew nomad"))).await;
        }
        self.wait_until_healthy().await;
        self.assert_a_login_gives_only_its_hosts_names().await;
    }

    async fn assert_a_login_gives_only_its_hosts_names(&self) {
        let host = &self.nomads[0];
        let log_in = |from: &str| {
            format!(
                r#"curl -sS --interface {from} --cacert /etc/nomad.d/tls/ca.pem https://vault.internal:8202/v1/auth/approle/login \
                -d '{{"role_id": "'$(cat /etc/freshtls/role-id)'", "secret_id": "'$(cat /etc/freshtls/secret-id)'"}}'"#
            )
        };
        let elsewhere = host.run(&log_in("127.0.0.99")).await;
        assert!(elsewhere.contains("unauthorized by CIDR"), "{elsewhere}");
        let reply: serde_json::Value =
            serde_json::from_str(&host.run(&log_in("127.0.0.1")).await).unwrap();
        let token = reply["auth"]["client_token"].as_str().unwrap();
        for (name, is_signed) in [
            ("DNS:nomad-1.internal", true),
            ("DNS:nomad-2.internal", false),
            ("DNS:vault.internal", false),
            ("DNS:localhost", false),
            ("IP:127.0.0.1", false),
        ] {
            let script = format!(
                "openssl req -config /dev/null -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /dev/null \
                 -subj /CN=server.global.nomad -addext subjectAltName={name} | VAULT_ADDR=https://vault.internal:8202 \
                 VAULT_CACERT=/etc/nomad.d/tls/ca.pem VAULT_TOKEN={token} vault write pki_int/sign/nomad csr=-"
            );
            let (is_ok, said) = host.attempt(&script).await;
            assert!(is_ok == is_signed && (is_ok || said.contains("allowed")), "{name}: {said}");
        }
    }

    pub(super) async fn give_login(&self, host: &Host) {
        // On one loopback interface, every host calls from this address.
        let address = if host.server == "vault" { "" } else { "127.0.0.1/32" };
        let own = format!("host={}.internal role={} address={address}", host.name, host.server);
        let example = "host=nomad-1.internal role=nomad address=10.0.0.11/32";
        self.vault.run(&adapt(&self.pages.block("-field=role_id"), example, &own)).await;
        host.run(&self.pages.block("rm role-id")).await;
    }

    /// Its renew.env in the recommended layout.
    pub(super) fn environment(&self, host: &Host) -> String {
        if host.server == "vault" {
            return self.pages.block_ending("VAULT_ADDR=unix:///opt/vault/vault.sock");
        }
        adapt(&self.pages.block("VAULT_CACERT="), "nomad", host.server)
    }

    fn renew_config(&self, host: &Host) -> String {
        let config = self.pages.block("pki_int/nomad");
        if let Some(number) = host.name.strip_prefix("nomad-") {
            return adapt(&adapt(&config, "nomad-1", host.name), "1/3", &format!("{number}/3"));
        }
        let config = adapt(&config, "server.global.nomad", "server.dc1.consul");
        let config = adapt(&config, r#"4646", "nomad://nomad-1.internal:4647"#, "8501");
        adapt(&config, r#"turn = "1/3""#, r#"owner = "consul""#).replace("nomad", "consul")
    }

    async fn write_first_files(&self, host: &Host, mut config: String) {
        if self.lifetime <= SHORT_LIFETIME {
            // Three turns, or a slow restart of Vault, must fit into what is left of a lifetime.
            config += "verify_timeout = \"3s\"\nrenew_at = \"55%\"\n";
        }
        host.write("/etc/freshtls/renew.toml", &config);
        println!("{}", host.run(&self.pages.block("--write-only")).await);
    }
}
