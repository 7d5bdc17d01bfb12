//! Calls that could harm the others on an HTTP/2 connection to a Go server.

use freshtls::Keyloader;
use freshtls::http::{Client, Request, StatusCode};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

struct Proxy {
    _running: Running,
    _identity: Identity,
    address: String,
}

impl Proxy {
    async fn start(pki: &Pki, to: &str) -> Self {
        let identity = pki.identity("proxy");
        let address = format!("127.0.0.1:{}", free_port());
        let mut command = with_files(&["proxy", "--listen", &address, "--to", to], &identity);
        let running = Running::start(&mut command);
        running.logged("listens on", 1).await;
        Self { _running: running, _identity: identity, address }
    }

    fn client(&self) -> Client {
        let url = format!("http://{}", self.address);
        Client::builder(&Keyloader::without_tls(), url).options(no_retries()).build().unwrap()
    }

    async fn send_raw(&self, target: &str, header: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).await.unwrap();
        let head = format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        stream
    }
}

/// Stands behind one of Vault's secrets engines, and answers only if the test does.
struct Backend(TcpListener);

impl Backend {
    async fn start() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    fn url(&self) -> String {
        format!("http://{}", self.0.local_addr().unwrap())
    }

    async fn next_call(&self) -> TcpStream {
        soon("Vault's call to its backend", self.0.accept()).await.unwrap().0
    }
}

/// A Vault whose handlers of `nomad/creds/app` wait for the backend, even when their caller leaves.
async fn vault_with_silent_backend(pki: &Pki) -> (VaultServer, Backend) {
    let vault = VaultServer::start(pki).await;
    let backend = Backend::start().await;
    vault.post("sys/mounts/nomad", json!({"type": "nomad"})).await;
    vault.post("nomad/config/access", json!({"address": backend.url(), "token": "any"})).await;
    vault.post("nomad/role/app", json!({"policies": "any"})).await;
    (vault, backend)
}

async fn status(client: Client, request: Request<String>) -> Result<StatusCode, freshtls::Error> {
    Ok(soon("a reply", client.send(request)).await?.status())
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vault_answers_a_client_that_has_given_up_on_300_calls() {
    let pki = Pki::new();
    let (server, backend) = vault_with_silent_backend(&pki).await;
    let vault = server.client(&pki.keys("agent").await).build().unwrap();
    let mut waiting = Vec::new();
    for _ in 0..300 {
        let call = vault.request(freshtls::http::Method::GET, "nomad/creds/app").send();
        tokio::select! {
            outcome = call => panic!("{outcome:?}"),
            handler = backend.next_call() => waiting.push(handler),
        }
    }
    soon("Vault's health", vault.health()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vault_answers_a_route_on_which_300_clients_have_given_up() {
    let pki = Pki::new();
    let (server, backend) = vault_with_silent_backend(&pki).await;
    let proxy = Proxy::start(&pki, &server.url()).await;
    let token = format!("X-Vault-Token: {}", server.root_token);
    let mut waiting = Vec::new();
    for _ in 0..5 {
        let mut clients = Vec::new();
        for _ in 0..60 {
            let mut client = proxy.send_raw("/v1/nomad/creds/app", &token).await;
            waiting.push(backend.next_call().await);
            client.shutdown().await.unwrap();
            clients.push(client);
        }
        for mut client in clients {
            let mut reply = String::new();
            soon("the proxy's close", client.read_to_string(&mut reply)).await.unwrap();
            assert_eq!(reply, "");
        }
    }
    let health = Request::get("/v1/sys/health").body(String::new()).unwrap();
    assert_eq!(status(proxy.client(), health).await.unwrap(), 200);
}

async fn large_headers_leave_a_write_alone(vault: &VaultServer, client: Client) {
    // Without a token, the engine asks its backend for one while the write waits.
    let backend = Backend::start().await;
    vault.post("sys/mounts/consul", json!({"type": "consul"})).await;
    let write = Request::post("/v1/consul/config/access")
        .header("x-vault-token", &vault.root_token)
        .body(json!({"address": backend.url()}).to_string());
    let write = tokio::spawn(status(client.clone(), write.unwrap()));
    let mut handler = backend.next_call().await;

    let mut statuses = Vec::new();
    for value in ["é".repeat(1700), "\\".repeat(4000), "x".repeat(40_000)] {
        let request =
            Request::get("/v1/sys/health").header("x-note", value.as_bytes()).body(String::new());
        let outcome = status(client.clone(), request.unwrap()).await;
        statuses.push(outcome.map(u16::from).map_err(|error| error.to_string()));
    }

    let token = r#"{"SecretID": "any"}"#;
    let reply = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{token}", token.len());
    handler.write_all(reply.as_bytes()).await.unwrap();
    assert_eq!(write.await.unwrap().unwrap(), 204);
    assert_eq!(statuses, [Ok(200), Ok(200), Ok(431)]);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_large_header_gets_vaults_own_answer_and_fails_no_other_call() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    let client = Client::builder(&pki.keys("agent").await, vault.url()).build().unwrap();
    large_headers_leave_a_write_alone(&vault, client).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_large_header_gets_vaults_own_answer_and_fails_no_other_client_of_a_route() {
    let pki = Pki::new();
    let vault = VaultServer::start(&pki).await;
    let proxy = Proxy::start(&pki, &vault.url()).await;
    large_headers_leave_a_write_alone(&vault, proxy.client()).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn blocking_queries_with_bodies_hold_up_no_write_to_consul() {
    let pki = Pki::new();
    let config = ConsulConfig { acl: Acl::Off, ..ConsulConfig::default() };
    let consul = ConsulAgent::start_with(&pki, config).await;
    consul.admin.kv_put("watched", "old").await.unwrap();
    let index = consul.admin.kv_get("watched").indexed().await.unwrap().index;
    let proxy = Proxy::start(&pki, &consul.url()).await;
    let client = proxy.client();

    // Consul reads none of these bodies. Either the first or all the others fill a window.
    let mut queries = Vec::new();
    for length in [2 << 20].into_iter().chain([60_000; 20]) {
        let target = format!("/v1/kv/watched?index={index}&wait=300s");
        let query = Request::get(target).body("x".repeat(length)).unwrap();
        let sender = client.clone();
        queries.push(tokio::spawn(async move { sender.send(query).await }));
        for _ in 0..3 {
            let write = Request::put("/v1/kv/other").body("1".into()).unwrap();
            assert_eq!(status(client.clone(), write).await.unwrap(), 200);
        }
    }
    assert!(queries.iter().all(|query| !query.is_finished()));
    consul.admin.kv_put("watched", "new").await.unwrap();
    for query in queries.drain(1..) {
        assert_eq!(soon("its answer", query).await.unwrap().unwrap().status(), 200);
    }
}
