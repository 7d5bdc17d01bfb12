//! Calls leave a node that cannot serve, and stay with one that has answered.

use std::net::IpAddr;

use freshtls::consul::{CheckDefinition, ServiceDefinition};
use freshtls::http::Method;
use freshtls::{Consul, ErrorKind, Options, Vault};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn calls_leave_a_sealed_node_behind_a_name() {
    if !in_namespace("networks::failover::calls_leave_a_sealed_node_behind_a_name").await {
        return;
    }
    let (pki, hosts) = (Pki::new(), Hosts::new().await);
    let (sealed, well) = (VaultServer::start(&pki).await, VaultServer::start(&pki).await);
    sealed.post("sys/seal", json!({})).await;
    let nodes: [IpAddr; 2] = [[127, 0, 0, 2].into(), [127, 0, 0, 3].into()];
    relay((nodes[0], 9000).into(), sealed.port).await;
    relay((nodes[1], 9000).into(), well.port).await;
    let (keys, url) = (pki.keys("agent").await, "https://vault.test:9000");
    let client = || Vault::builder(&keys, url).token(token(&well.root_token)).options(no_retries());
    let route = async || serve(Route::new("vault", &keys, "127.0.0.1:0", url)).await;
    let write = async |vault: &Vault| vault.write::<Value>("cubbyhole/a", &json!({"a": 1})).await;
    // Without a token, a node that serves says 403.
    let status = async |route, method| ask(route, method, "/v1/sys/mounts").await.0;

    hosts.set("vault.test", &nodes[..1]);
    let (vault, reads, writes) = (client().build().unwrap(), route().await, route().await);
    fails_with(ErrorKind::Sealed, write(&vault).await);
    assert_eq!([status(reads, "GET").await, status(writes, "POST").await], [503; 2]);
    hosts.set("vault.test", &nodes[1..]);
    eventually("the client has moved", async || write(&vault).await).await;
    until("reads have moved", async || status(reads, "GET").await == 403).await;
    until("writes have moved", async || status(writes, "POST").await == 403).await;

    // With both listed, not even the first call fails.
    hosts.set("vault.test", &nodes);
    let (vault, reads) = (client().build().unwrap(), route().await);
    assert!(vault.health().await.unwrap().sealed);
    assert_eq!(ask(reads, "GET", "/v1/sys/health").await.0, 503);
    write(&vault).await.unwrap();
    assert_eq!(status(reads, "GET").await, 403);
    assert!(!vault.health().await.unwrap().sealed);
    assert_eq!(ask(reads, "GET", "/v1/sys/health").await.0, 200);

    // When every node of the name is sealed, the next address has its turn.
    let also_sealed: IpAddr = [127, 0, 0, 4].into();
    relay((also_sealed, 9000).into(), sealed.port).await;
    hosts.set("vault.test", &[nodes[0], also_sealed]);
    let route = Route::new("vault", &keys, "127.0.0.1:0", url).upstream(well.url());
    assert_eq!(status(serve(route).await, "GET").await, 403);
}

async fn relay(from: SocketAddr, port: u16) {
    let listener = TcpListener::bind(from).await.unwrap();
    tokio::spawn(async move {
        loop {
            let mut near = listener.accept().await.unwrap().0;
            let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_write_to_a_standby_outlasts_the_death_of_the_active_node() {
    let pki = Pki::new();
    let consul = ConsulAgent::start(&pki).await;
    let (mut active, standby) = VaultServer::start_redirecting_pair(&pki, &consul).await;
    let client = standby.client(&pki.keys("agent").await);
    let write = async |options| {
        let vault = client.clone().options(options).build().unwrap();
        vault.write::<Value>("cubbyhole/a", &json!({"a": 1})).await
    };
    active.process.kill();
    let error = fails_with(ErrorKind::RedirectRefused, write(no_retries()).await);
    assert!(error.is_transient() && !error.may_have_been_processed());

    // Consul would free the lock by itself, but only after most of a minute.
    let elect = async {
        let lock: Value = consul.admin.get("kv/vault/core/lock").await.unwrap();
        let release = consul.admin.request(Method::PUT, "kv/vault/core/lock");
        release
            .query("release", lock[0]["Session"].as_str().unwrap())
            .query("flags", &lock[0]["Flags"])
            .send()
            .await
            .unwrap();
    };
    let patient = Options::new().retry_window(Duration::from_secs(40));
    tokio::join!(write(patient), elect).0.unwrap();
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_health_that_an_agent_reports_is_its_answer() {
    let pki = Pki::new();
    let config = || ConsulConfig { acl: Acl::Off, ..ConsulConfig::default() };
    let first = ConsulAgent::start_with(&pki, config()).await;
    let second = ConsulAgent::start_with(&pki, config()).await;
    let register = async |agent: &ConsulAgent, status| {
        let check = CheckDefinition::ttl(status, Duration::from_secs(600)).field("Status", status);
        let service = ServiceDefinition::new(status).check(check.clone());
        agent.admin.register_service(&service).await.unwrap();
        let passing = ServiceDefinition::new(status).check(check.field("Status", "passing"));
        second.admin.register_service(&passing).await.unwrap();
    };
    let keys = pki.keys("agent").await;
    let route = Route::new("consul", &keys, "127.0.0.1:0", first.url());
    let route = serve(route.upstream(second.url())).await;
    let client = Consul::builder(&keys, first.url()).address(second.url()).build().unwrap();
    for (status, code) in [("critical", 503), ("warning", 429)] {
        register(&first, status).await;
        let path = format!("agent/health/service/name/{status}?format=text");
        assert_eq!(ask(route, "GET", &format!("/v1/{path}")).await, (code, status.into()));
        let error =
            fails_with(ErrorKind::Rejected, client.request(Method::GET, &path).send().await);
        assert_eq!((error.status(), error.server_message()), (Some(code), Some(status)));
    }
    assert!(ask(route, "GET", "/v1/agent/self").await.1.contains(&first.node));
    assert!(client.get::<Value>("agent/self").await.unwrap().to_string().contains(&first.node));
}
