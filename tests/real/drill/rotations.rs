//! docs/rotating-a-ca.md, with `renew` on every host.

use std::fs;

use super::cluster::Cluster;
use super::host::Host;
use super::pages::adapt;

/// Vault's port 8200, two ports of each other server, and Consul's HTTPS port again by its name.
const LISTENERS: usize = 10;

impl Cluster {
    pub(super) async fn rotate_the_intermediate(&self) {
        let Self { pages, vault, .. } = self;
        self.nomads[0].run(&pages.block("cluster=")).await;
        let gate = "--chains-to int-2.pem";
        vault.run(&pages.block("-issuer_name=int-2")).await;
        self.pass(gate).await;
        vault.run(&pages.block("delete pki_int/issuer/int-1")).await;
    }

    /// Step 1 as far as Vault's restart.
    pub(super) async fn add_a_root(&self) {
        let Self { pages, vault, .. } = self;
        vault.run(&pages.block("rotation-test")).await;
        vault.run(&pages.block("issuer_name=root-2")).await;
        self.wait_until_only_vault_lags().await;
        vault
            .repeat_until(&pages.block("check /etc/vault.d"), |_, said| said.contains("Root 2"))
            .await;
        self.wait_until_asked_for_a_restart().await;
        // Or else the last step would prove nothing.
        let is_let_in_everywhere = |_, said: &str| said.matches(" NO ").count() == LISTENERS;
        self.nomads[0].repeat_until(&pages.block("--refuses"), is_let_in_everywhere).await;
    }

    /// Step 2 comes before Vault's restart. Each host must go on renewing from the old issuer.
    pub(super) async fn switch_too_early(&self) {
        self.vault.run(&self.pages.block("default=int-3")).await;
        let leaf = |host: &Host| fs::read_to_string(host.tls_file("cert.pem")).unwrap();
        let before = self.hosts().map(leaf);
        for (host, before) in self.hosts().into_iter().zip(before) {
            let issuer =
                format!("openssl x509 -noout -issuer -in /etc/{}.d/tls/cert.pem", host.server);
            host.repeat_until(&issuer, |_, _| leaf(host) != before).await;
            let (_, said) = host.attempt(&issuer).await;
            assert!(said.contains("Intermediate 2"), "{} has moved: {said}", host.name);
        }
    }

    pub(super) async fn finish_the_root(&self) {
        let Self { pages, vault, .. } = self;
        self.restart_vault().await;
        self.pass("--trusts").await;
        self.pass("--chains-to new-ca.pem").await;

        vault.run(&pages.block("delete pki_int/issuer/root-1")).await;
        let has_left = |is_ok, said: &str| is_ok && !said.contains("Root 1");
        vault.repeat_until(&pages.block("check /etc/vault.d"), has_left).await;
        self.wait_until_asked_for_a_restart().await;
        self.restart_vault().await;
        self.pass("--refuses").await;
    }

    pub(super) async fn wait_until_asked_for_a_restart(&self) {
        let health = adapt(&self.pages.block("curl --silent"), "127.0.0.1", self.vault.address);
        self.vault.repeat_until(&health, |_, said| said.contains("restart and unseal")).await;
    }

    pub(super) async fn restart_vault(&self) {
        let restart = self.pages.block_ending("restart vault\nvault operator unseal");
        self.vault.run(&restart).await;
    }

    /// Repeats the page's `check` with this flag until it exits with 0.
    async fn pass(&self, flag: &str) {
        let table = self.nomads[0].repeat(&self.pages.block(flag)).await;
        assert_eq!(rows(&table).len(), LISTENERS, "{table}");
    }

    async fn wait_until_only_vault_lags(&self) {
        let is_only_vault = |is_ok: bool, said: &str| {
            let mut rows = rows(said);
            let is_complete = rows.len() == LISTENERS;
            rows.retain(|row| row.contains("ca_not_trusted") || row.contains(" ? "));
            !is_ok && is_complete && rows.len() == 1 && rows[0].contains("vault.internal:8200")
        };
        self.nomads[0].repeat_until(&self.pages.block("--trusts"), is_only_vault).await;
    }
}

/// The lines of `check`'s table that each stand for a listener.
fn rows(output: &str) -> Vec<&str> {
    let is_row = |line: &&str| line.split(' ').next().is_some_and(|word| word.contains("://"));
    output.lines().filter(is_row).collect()
}
