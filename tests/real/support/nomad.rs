//! A Nomad server with ACLs on and no anonymous policy, which requires client certificates.
//!
//! A client agent probes cloud metadata addresses, so it runs only in a namespace, and without the
//! fingerprinters that do so. `-dev` is never used.

use bytes::Bytes;
use freshtls::http::Client;
use freshtls::nomad::NomadBuilder;
use freshtls::{Keyloader, Nomad};
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};

use super::{
    ConsulAgent, Identity, Pki, Process, Release, eventually, free_port, no_retries, token,
    usual_port,
};

#[derive(Clone, Default)]
pub(crate) struct NomadConfig {
    pub(crate) release: Release,
    /// The inside of the `consul` block. Default: a port of ours where nothing listens.
    pub(crate) consul: Option<String>,
    /// More HCL.
    pub(crate) extra: String,
    /// It also runs tasks.
    pub(crate) is_client: bool,
}

const FINGERPRINTERS: &str = "\"fingerprint.allowlist\" = \
    \"arch,bridge,cgroup,cni,consul,cpu,host,memory,network,nomad,plugins_cni,signal,storage,vault\"";
const DRIVERS: &str = r#""driver.allowlist" = "raw_exec""#;

impl NomadConfig {
    /// A server that also runs tasks.
    pub(crate) fn client() -> Self {
        Self { is_client: true, ..Self::default() }
    }

    fn client_blocks(&self) -> String {
        if !self.is_client {
            return String::new();
        }
        super::namespace::assert_isolated();
        format!(
            r#"client {{
                enabled = true, network_interface = "lo", cpu_total_compute = 4000
                options {{
                    {FINGERPRINTERS}
                    {DRIVERS}
                }}
            }}
            plugin "raw_exec" {{ config {{ enabled = true }} }}"#
        )
    }

    /// Registers the server in `consul`, calling it as `identity`.
    pub(crate) fn registered_in(consul: &ConsulAgent, identity: &Identity) -> Self {
        let (port, root, files) = (consul.port, ConsulAgent::ROOT_TOKEN, identity.hcl());
        let block =
            format!("address = \"127.0.0.1:{port}\"\nssl = true\ntoken = \"{root}\"\n{files}");
        Self { consul: Some(block), ..Self::default() }
    }
}

pub(crate) struct NomadServer {
    pub(crate) process: Process,
    /// The RPC port.
    pub(crate) port: u16,
    pub(crate) http_port: u16,
    /// Has the management token, and a certificate that no test rotates.
    pub(crate) admin: Nomad,
    pub(crate) identity: Identity,
    http: Client,
}

impl NomadServer {
    pub(crate) const ROOT_TOKEN: &str = "aaaaaaaa-bbbb-4ccc-8ddd-eeeeeeeeeeee";

    pub(crate) async fn start(pki: &Pki, release: Release) -> Self {
        Self::start_with(pki, &NomadConfig { release, ..NomadConfig::default() }).await
    }

    pub(crate) async fn start_with(pki: &Pki, config: &NomadConfig) -> Self {
        Self::start_cluster(pki, config, 1).await.remove(0)
    }

    pub(crate) async fn start_cluster(pki: &Pki, config: &NomadConfig, size: usize) -> Vec<Self> {
        let gossip_ports: Vec<_> = (0..size).map(|_| free_port()).collect();
        let mut servers = Vec::new();
        for &gossip_port in &gossip_ports {
            servers.push(Self::launch(pki, config, gossip_port, &gossip_ports).await);
        }
        for server in &mut servers {
            server.has_leader().await;
        }
        let secret = json!({"BootstrapSecret": Self::ROOT_TOKEN});
        eventually("Nomad's ACLs are set up", async || {
            servers[0].admin.call_json("ACL.Bootstrap", &secret).await
        })
        .await;
        for server in &mut servers {
            server.admin = server.admin.with_token(token(Self::ROOT_TOKEN));
            server.ready().await;
        }
        servers
    }

    pub(crate) fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// A client with the management token.
    pub(crate) fn client(&self, keys: &Keyloader) -> NomadBuilder {
        Nomad::builder(keys).address(self.address()).token(token(Self::ROOT_TOKEN))
    }

    pub(crate) async fn restart(&mut self) {
        self.process.restart();
        self.has_leader().await;
        self.ready().await;
    }

    /// Writes through the HTTP API, which fills in the defaults that RPC leaves to its caller.
    pub(crate) async fn put(&self, path: &str, body: Value) -> Value {
        let reply = self.send("PUT", path, body.to_string().into()).await;
        serde_json::from_slice(&reply).unwrap_or_default()
    }

    pub(crate) async fn send(&self, method: &str, path: &str, body: Vec<u8>) -> Vec<u8> {
        let request = hyper::Request::builder().method(method).uri(format!("/v1/{path}"));
        let request = request.header("x-nomad-token", Self::ROOT_TOKEN);
        let request = request.body(Full::new(Bytes::from(body))).unwrap();
        let (head, body) = self.http.send(request).await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        assert!(head.status.is_success(), "{path}: {} {body:?}", head.status);
        body.into()
    }

    /// Registers a job that stays pending, since no node is in its datacenter.
    pub(crate) async fn register_job(&self, namespace: &str, id: &str) {
        let task = json!({"Name": "task", "Driver": "exec", "Config": {"command": "true"}});
        let job = json!({
            "ID": id, "Name": id, "Namespace": namespace, "Type": "batch",
            "Datacenters": ["nowhere"], "TaskGroups": [{"Name": "group", "Tasks": [task]}],
        });
        self.put("jobs", json!({"Job": job})).await;
    }

    /// The secret of a new token with these rules.
    pub(crate) async fn create_token(&self, rules: &str) -> String {
        let name = format!("policy-{}", fastrand::u64(..));
        self.put(&format!("acl/policy/{name}"), json!({"Name": name, "Rules": rules})).await;
        let created = self.put("acl/token", json!({"Type": "client", "Policies": [name]})).await;
        created["SecretID"].as_str().unwrap().into()
    }

    async fn launch(pki: &Pki, config: &NomadConfig, gossip_port: u16, cluster: &[u16]) -> Self {
        let (port, http_port) = (usual_port(4647), usual_port(4646));
        let identity = pki.identity("server.global.nomad");
        let nowhere = || format!("address = \"127.0.0.1:{}\"\nauto_advertise = false", free_port());
        let consul = config.consul.clone().unwrap_or_else(nowhere);
        let peers: Vec<_> = cluster.iter().map(|port| format!("127.0.0.1:{port}")).collect();
        let (size, files, extra) = (cluster.len(), identity.hcl(), &config.extra);
        let client = config.client_blocks();
        let arguments = ["agent", "-config=config.hcl"];
        let process = Process::start(config.release, "nomad", &arguments, |dir| {
            let text = format!(
                r#"name = "nomad-{port}"
                data_dir = "{dir}/data"
                bind_addr = "127.0.0.1"
                disable_update_check = true
                ports {{ http = {http_port}, rpc = {port}, serf = {gossip_port} }}
                advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
                server {{
                    enabled = true, bootstrap_expect = {size}, num_schedulers = 1
                    server_join {{ retry_join = {peers:?}, retry_interval = "1s" }}
                }}
                acl {{ enabled = true }}
                tls {{
                    http = true, rpc = true
                    verify_server_hostname = true, verify_https_client = true
                    {files}
                }}
                consul {{
                    server_auto_join = false
                    client_auto_join = false
                    {consul}
                }}
                {client}
                {extra}
                "#,
                dir = dir.display()
            );
            let is_guarded = text.contains(FINGERPRINTERS) && text.contains(DRIVERS);
            assert_eq!(text.lines().any(|line| line.trim().starts_with("client {")), is_guarded);
            text
        });
        let keys = pki.keys("client.global.nomad").await;
        let admin = Nomad::builder(&keys).address(format!("127.0.0.1:{port}"));
        let admin = admin.options(no_retries()).build().unwrap();
        let http = Client::builder(&keys, format!("https://127.0.0.1:{http_port}")).build();
        Self { process, port, http_port, admin, identity, http: http.unwrap() }
    }

    async fn has_leader(&mut self) {
        eventually("Nomad has a leader", async || {
            self.process.assert_running();
            self.admin.leader().await
        })
        .await;
    }

    async fn ready(&self) {
        eventually("Nomad knows its token", async || self.admin.members().await).await;
        eventually("Nomad serves reads", async || self.admin.jobs().await).await;
    }
}
