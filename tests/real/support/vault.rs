//! A Vault server that requires client certificates.

use std::path::Path;

use freshtls::http::Method;
use freshtls::vault::VaultBuilder;
use freshtls::{Keyloader, Vault};
use serde_json::{Value, json};

use super::{
    ConsulAgent, Identity, Pki, Process, Release, eventually, no_retries, token, until, usual_port,
};

pub(crate) struct VaultServer {
    pub(crate) process: Process,
    pub(crate) port: u16,
    /// Has the root token, and a certificate that no test rotates.
    pub(crate) admin: Vault,
    pub(crate) root_token: String,
    pub(crate) identity: Identity,
    unseal_key: String,
}

impl VaultServer {
    /// A lone server, unsealed, whose data outlives a restart.
    pub(crate) async fn start(pki: &Pki) -> Self {
        Self::launch(pki, "file", |dir| format!("path = {dir:?}")).await.initialize().await
    }

    /// An active server and its standby.
    pub(crate) async fn start_pair(pki: &Pki) -> (Self, Self) {
        let raft = |dir: &Path| format!("path = {dir:?}\nperformance_multiplier = 1");
        let (active, mut standby) = tokio::join!(
            async { Self::launch(pki, "raft", raft).await.initialize().await },
            Self::launch(pki, "raft", raft)
        );
        let pem = |path| std::fs::read_to_string(path).unwrap();
        let join = json!({
            "leader_api_addr": active.url(),
            "leader_ca_cert": pem(standby.identity.ca()),
            "leader_client_cert": pem(standby.identity.cert()),
            "leader_client_key": pem(standby.identity.key()),
        });
        standby.post("sys/storage/raft/join", join).await;
        standby.adopt(&active.unseal_key, &active.root_token);
        standby.unseal().await;
        (active, standby)
    }

    /// An active server, and a standby that cannot forward to it and so redirects.
    pub(crate) async fn start_redirecting_pair(pki: &Pki, consul: &ConsulAgent) -> (Self, Self) {
        let (port, token, files) = (consul.port, ConsulAgent::ROOT_TOKEN, &consul.identity);
        let (cert, key, ca) = (files.cert(), files.key(), files.ca());
        let storage = |_: &Path| {
            format!(
                r#"address = "127.0.0.1:{port}"
                scheme = "https"
                token = "{token}"
                tls_cert_file = {cert:?}
                tls_key_file = {key:?}
                tls_ca_file = {ca:?}
                disable_registration = "true""#
            )
        };
        let active = Self::launch(pki, "consul", storage).await.initialize().await;
        let mut standby = Self::launch(pki, "consul", storage).await;
        standby.adopt(&active.unseal_key, &active.root_token);
        standby.post("sys/unseal", json!({"key": standby.unseal_key})).await;
        until("the standby knows the active server", async || {
            let leader = standby.admin.request(Method::GET, "sys/leader").send().await.unwrap();
            leader.json::<Value>().unwrap()["leader_address"] == active.url()
        })
        .await;
        (active, standby)
    }

    pub(crate) fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// A client with the root token.
    pub(crate) fn client(&self, keys: &Keyloader) -> VaultBuilder {
        Vault::builder(keys, self.url()).token(token(&self.root_token))
    }

    pub(crate) async fn restart(&mut self) {
        self.process.restart();
        self.listening().await;
        self.unseal().await;
    }

    pub(crate) async fn unseal(&self) {
        self.post("sys/unseal", json!({"key": self.unseal_key})).await;
        eventually("Vault serves", async || {
            self.admin.request(Method::GET, "sys/mounts").send().await
        })
        .await;
    }

    /// Mounts the KV version 2 engine.
    pub(crate) async fn mount_kv(&self, mount: &str) {
        self.post(&format!("sys/mounts/{mount}"), json!({"type": "kv-v2"})).await;
        until("the mount has upgraded itself", async || {
            self.admin.kv(mount).list("").await.is_ok()
        })
        .await;
    }

    /// The whole reply, or null if it is empty.
    pub(crate) async fn post(&self, path: &str, body: Value) -> Value {
        let reply = self.admin.request(Method::POST, path).json(&body).send().await.unwrap();
        serde_json::from_slice(reply.bytes()).unwrap_or_default()
    }

    pub(crate) async fn launch(
        pki: &Pki,
        storage: &str,
        storage_settings: impl FnOnce(&Path) -> String,
    ) -> Self {
        let (port, cluster_port, identity) =
            (usual_port(8200), usual_port(8201), pki.identity("vault.test"));
        let (cert, key, ca) = (identity.cert(), identity.key(), identity.ca());
        // Raft needs the cluster port. Without it, a standby cannot forward.
        let clustering = if storage == "raft" {
            format!("cluster_addr = \"https://127.0.0.1:{cluster_port}\"")
        } else {
            "disable_clustering = true".into()
        };
        let arguments = ["server", "-config=config.hcl"];
        let process = Process::start(Release::Current, "vault", &arguments, |dir| {
            let storage_settings = storage_settings(dir);
            format!(
                r#"disable_mlock = true
                api_addr = "https://127.0.0.1:{port}"
                {clustering}
                storage "{storage}" {{
                    {storage_settings}
                }}
                listener "tcp" {{
                    address = "127.0.0.1:{port}"
                    cluster_address = "127.0.0.1:{cluster_port}"
                    tls_cert_file = {cert:?}
                    tls_key_file = {key:?}
                    tls_client_ca_file = {ca:?}
                    tls_require_and_verify_client_cert = true
                }}
                "#
            )
        });
        let admin = Vault::builder(&identity.keys().await, format!("https://127.0.0.1:{port}"));
        let admin = admin.options(no_retries()).build().unwrap();
        let (root_token, unseal_key) = Default::default();
        let mut server = Self { process, port, admin, root_token, identity, unseal_key };
        server.listening().await;
        server
    }

    pub(crate) async fn initialize(mut self) -> Self {
        let made = self.post("sys/init", json!({"secret_shares": 1, "secret_threshold": 1})).await;
        self.adopt(made["keys"][0].as_str().unwrap(), made["root_token"].as_str().unwrap());
        self.unseal().await;
        self
    }

    fn adopt(&mut self, unseal_key: &str, root_token: &str) {
        self.admin = self.admin.with_token(token(root_token));
        (self.unseal_key, self.root_token) = (unseal_key.into(), root_token.into());
    }

    async fn listening(&mut self) {
        eventually("Vault listens", async || {
            self.process.assert_running();
            self.admin.health().await
        })
        .await;
    }
}
