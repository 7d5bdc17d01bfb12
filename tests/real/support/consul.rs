//! A Consul agent that requires client certificates.

use freshtls::consul::ConsulBuilder;
use freshtls::http::Method;
use freshtls::{Consul, Keyloader};
use serde_json::{Value, json};

use super::{Identity, Pki, Process, Release, eventually, no_retries, token, usual_port};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Acl {
    Off,
    Allow,
    #[default]
    Deny,
}

#[derive(Default)]
pub(crate) struct ConsulConfig<'a> {
    pub(crate) acl: Acl,
    /// Makes it a client agent of this server.
    pub(crate) client_of: Option<&'a ConsulAgent>,
    /// More HCL.
    pub(crate) extra: &'a str,
}

pub(crate) struct ConsulAgent {
    pub(crate) process: Process,
    /// The HTTPS port.
    pub(crate) port: u16,
    pub(crate) rpc_port: u16,
    pub(crate) node: String,
    /// Has the management token, and a certificate that no test rotates.
    pub(crate) admin: Consul,
    pub(crate) identity: Identity,
    gossip_port: u16,
}

impl ConsulAgent {
    pub(crate) const ROOT_TOKEN: &str = "11111111-2222-4333-8444-555555555555";

    /// A lone server whose ACLs deny by default.
    pub(crate) async fn start(pki: &Pki) -> Self {
        Self::start_with(pki, ConsulConfig::default()).await
    }

    pub(crate) async fn start_with(pki: &Pki, config: ConsulConfig<'_>) -> Self {
        let [port, rpc_port, gossip_port] = [8501, 8300, 8301].map(usual_port);
        let (identity, node) = (pki.identity("server.dc1.consul"), format!("consul-{port}"));
        let role = match config.client_of {
            Some(server) => format!(r#"retry_join = ["127.0.0.1:{}"]"#, server.gossip_port),
            None => "server = true\nbootstrap_expect = 1".into(),
        };
        let (enabled, root) = (config.acl != Acl::Off, Self::ROOT_TOKEN);
        let policy = if config.acl == Acl::Deny { "deny" } else { "allow" };
        let files = identity.hcl();
        // Consul merges separate sources, but panics at a block that is repeated within one.
        let arguments = ["agent", "-config-file=config.hcl", "-hcl", config.extra];
        let process = Process::start(Release::Current, "consul", &arguments, |dir| {
            format!(
                r#"{role}
                node_name = "{node}"
                data_dir = "{dir}/data"
                bind_addr = "127.0.0.1"
                client_addr = "127.0.0.1"
                disable_host_node_id = true
                disable_update_check = true
                performance {{ raft_multiplier = 1 }}
                ports {{
                    http = -1, dns = -1, serf_wan = -1
                    https = {port}, server = {rpc_port}, serf_lan = {gossip_port}
                }}
                {files}
                verify_incoming = true
                verify_outgoing = true
                acl {{
                    enabled = {enabled}, default_policy = "{policy}"
                    tokens {{ master = "{root}", agent = "{root}" }}
                }}
                "#,
                dir = dir.display()
            )
        });
        let admin = Consul::builder(&identity.keys().await, format!("https://127.0.0.1:{port}"));
        let admin = admin.token(token(root)).options(no_retries()).build().unwrap();
        let mut agent = Self { process, port, rpc_port, node, admin, identity, gossip_port };
        agent.ready().await;
        agent
    }

    pub(crate) fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// A client with the management token.
    pub(crate) fn client(&self, keys: &Keyloader) -> ConsulBuilder {
        Consul::builder(keys, self.url()).token(token(Self::ROOT_TOKEN))
    }

    pub(crate) async fn restart(&mut self) {
        self.process.restart();
        self.ready().await;
    }

    /// The secret of a new token with these rules.
    pub(crate) async fn create_token(&self, rules: &str) -> String {
        let name = format!("policy-{}", fastrand::u64(..));
        self.put("acl/policy", json!({"Name": name, "Rules": rules})).await;
        let created = self.put("acl/token", json!({"Policies": [{"Name": name}]})).await;
        created["SecretID"].as_str().unwrap().into()
    }

    pub(crate) async fn put(&self, path: &str, body: Value) -> Value {
        self.admin.request(Method::PUT, path).json(&body).send().await.unwrap().json().unwrap()
    }

    async fn ready(&mut self) {
        eventually("Consul lists its own node", async || {
            self.process.assert_running();
            // Until ACLs have left their legacy mode, which comes later, tokens cannot be made.
            match self.admin.get::<Value>("acl/policies").await {
                Err(error) if error.status() != Some(401) => return Err(error.to_string()),
                _ => {}
            }
            let nodes = self.admin.catalog_nodes().await.map_err(|error| error.to_string())?;
            nodes.iter().any(|node| node.name == self.node).then_some(()).ok_or("not yet".into())
        })
        .await;
    }
}
