//! A Vault server that requires client certificates.

use freshtls::http::Method;
use freshtls::vault::VaultBuilder;
use freshtls::{Keyloader, Vault};
use serde_json::{Value, json};

use super::{Identity, Pki, Process, Release, eventually, no_retries, token, until, usual_port};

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
        Self::launch(pki, "file", "").await.initialize().await
    }

    /// An active server and its standby.
    pub(crate) async fn start_pair(pki: &Pki) -> (Self, Self) {
        let raft = "performance_multiplier = 1";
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

    async fn launch(pki: &Pki, storage: &str, storage_settings: &str) -> Self {
        let (port, cluster_port, identity) =
            (usual_port(8200), usual_port(8201), pki.identity("vault.test"));
        let (cert, key, ca) = (identity.cert(), identity.key(), identity.ca());
        let arguments = ["server", "-config=config.hcl"];
        let process = Process::start(Release::Current, "vault", &arguments, |dir| {
            format!(
                r#"disable_mlock = true
                api_addr = "https://127.0.0.1:{port}"
                cluster_addr = "https://127.0.0.1:{cluster_port}"
                storage "{storage}" {{
                    path = {dir:?}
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

    async fn initialize(mut self) -> Self {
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
