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
