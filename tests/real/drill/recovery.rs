//! The recovery and the stolen key in docs/running-a-cluster.md.

use std::fs;

use super::cluster::Cluster;
use super::pages::adapt;

impl Cluster {
    pub(super) async fn replace_a_stolen_key(&self) {
        let (pages, victim) = (&self.pages, &self.nomads[1]);
        victim.run("cp /etc/freshtls/secret-id /etc/nomad.d/tls/cert.pem .").await;
        let stolen = fs::read(victim.tls_file("key.pem")).unwrap();
        self.vault.run(&pages.block("secret-id/destroy")).await;
        self.give_login(victim).await;
        println!("{}", victim.run(&pages.block("--once --force")).await);
        assert_ne!(fs::read(victim.tls_file("key.pem")).unwrap(), stolen);
    }

    /// Vault stays sealed until every leaf has expired. Then its host boots.
    pub(super) async fn let_everything_expire(&self) {
        // Consul's host leaves the recommended layout, so that it is locked out.
        let tls = "/etc/consul.d/tls";
        let environment = adapt(&self.environment(&self.consul), "8202", "8200")
            + &format!("VAULT_CLIENT_CERT={tls}/cert.pem\nVAULT_CLIENT_KEY={tls}/key.pem\n");
        self.consul.write("/etc/freshtls/renew.env", &environment);
        self.consul.run("systemctl restart freshtls-renew").await;

        self.vault.run("systemctl restart vault").await;
        self.wait_until_all_leaves_have_expired().await;
        self.vault.run("systemctl stop freshtls-renew vault").await;
        self.vault.run("systemctl start freshtls-renew vault").await;
    }

    /// The hosts in the recommended layout need only the unseal.
    pub(super) async fn recover(&self) {
        self.vault.run(&self.pages.block("vault.sock\nvault operator unseal")).await;
        self.wait_until_healthy_on(&self.vault).await;
        for host in &self.nomads {
            self.wait_until_healthy_on(host).await;
        }
    }

    pub(super) async fn recover_without_the_layout(&self) {
        let (is_healthy, said) = self.consul.attempt(&self.health_command(&self.consul)).await;
        assert!(!is_healthy, "Vault has accepted an expired certificate: {said}");
        println!("{said}");
        self.consul.write("/etc/freshtls/renew.env", &self.environment(&self.consul));
        self.consul.run(&self.pages.block("restart freshtls-renew")).await;
        self.wait_until_healthy().await;
    }

    /// The mount's only intermediate becomes one that ends in a moment.
    pub(super) async fn let_the_intermediate_expire(&self) {
        let short = adapt(&self.new_intermediate(), "43800h", "10s").replace("int-4", "int-short");
        self.vault.run(&format!("{short}\nvault delete pki_int/issuer/int-3")).await;
        self.wait_until_all_leaves_have_expired().await;
        let health = self.health_command(&self.vault);
        self.vault
            .repeat_until(&health, |_, said| said.contains("give the mount a new issuer"))
            .await;
    }

    pub(super) async fn replace_the_intermediate(&self) {
        self.vault.run(&self.new_intermediate()).await;
        self.wait_until_healthy().await;
    }

    /// The cluster moves at one stroke to a root that ends soon, and trusts no other.
    pub(super) async fn let_the_root_expire(&self) {
        let Self { pages, vault, .. } = self;
        let short = adapt(&pages.block("issuer_name=root-3"), "87600h", "30s");
        let short =
            adapt(&short, "43800h", "28s").replace("-3", "-short").replace("int-5", "int-last");
        let old = "for old in int-4 int-short root-2; do vault delete pki_int/issuer/$old; done";
        vault.run(&format!("{}\n{old}", adapt(&short, "Root 3", "Short"))).await;
        for host in self.hosts() {
            host.run(&format!("cp root-short.pem /etc/{}.d/tls/ca.pem", host.server)).await;
        }
        self.restart_vault().await;
        let line = "openssl x509 -checkend 0 -in root-short.pem";
        vault.repeat_until(line, |_, said| said.contains("will expire")).await;
        self.wait_until_all_leaves_have_expired().await;
    }

    pub(super) async fn replace_the_root(&self) {
        self.vault.run(&self.pages.block("issuer_name=root-3")).await;
        self.wait_until_asked_for_a_restart().await;
        self.restart_vault().await;
        for host in &self.hosts()[1..] {
            host.run(&adapt(&self.pages.block("cp root-3.pem"), "nomad", host.server)).await;
        }
        self.wait_until_healthy().await;
    }

    /// The page has the root of the first boot, which has been rotated since.
    fn new_intermediate(&self) -> String {
        adapt(&self.pages.block("default=int-4"), "root-1", "root-2")
    }

    async fn wait_until_all_leaves_have_expired(&self) {
        for host in self.hosts() {
            let line = format!("openssl x509 -checkend 0 -in /etc/{}.d/tls/cert.pem", host.server);
            host.repeat_until(&line, |_, said| said.contains("will expire")).await;
        }
    }
}
