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
        for host in self.hosts() {
            let line = format!("openssl x509 -checkend 0 -in /etc/{}.d/tls/cert.pem", host.server);
            host.repeat_until(&line, |_, said| said.contains("will expire")).await;
        }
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
}
