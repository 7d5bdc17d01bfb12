//! A program's own hyper client, and our HTTP client on endpoints that Nomad's RPC lacks.

use std::path::Path;
use std::process::Stdio;

use freshtls::http::{Client, Request};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::support::*;

/// `tests/on_ring`, which scripts/real-server-tests has built.
fn program_on_ring(files: [&Path; 3]) -> Command {
    let mut command =
        Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/target/on-ring/debug/on-ring"));
    command.args(files).env_clear().kill_on_drop(true);
    command
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn hyper_on_ring_calls_consul_and_vault_through_rotations_with_no_stale_request() {
    let pki = Pki::new();
    let (consul, vault) = tokio::join!(ConsulAgent::start(&pki), VaultServer::start(&pki));
    vault.post("sys/auth/cert", json!({"type": "cert"})).await;
    vault.post("auth/cert/certs/agent", json!({"certificate": pki.roots()})).await;
    let identity = pki.identity("agent-0");
    let mut program = program_on_ring([&identity.cert(), &identity.key(), &identity.ca()]);
    let mut program = program.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut requests = program.stdin.take().unwrap();
    let mut replies = BufReader::new(program.stdout.take().unwrap()).lines();
    let mut call = async |request: &str| {
        requests.write_all(format!("{request}\n").as_bytes()).await.unwrap();
        soon("a reply", replies.next_line()).await.unwrap().unwrap()
    };
    let leader = format!("GET {}/v1/status/leader", consul.url());
    let login = format!("POST {}/v1/auth/cert/login", vault.url());
    call(&leader).await;
    for round in 1..=10 {
        let name = format!("agent-{round}");
        pki.reissue(&identity, &name);
        for _ in 0..20 {
            let reply: Value = serde_json::from_str(&call(&login).await).unwrap();
            assert_eq!(reply["auth"]["metadata"]["common_name"], name);
            assert_eq!(call(&leader).await, format!("\"127.0.0.1:{}\"", consul.rpc_port));
        }
    }

    // Consul does not say which certificate it saw, but it refuses a stranger's.
    Pki::named("stranger").reissue(&identity, "stranger");
    assert!(call(&leader).await.starts_with("failed"));
}

#[tokio::test]
#[ignore = "needs the program that scripts/real-server-tests builds"]
async fn without_its_feature_an_encrypted_key_names_that_feature() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("certs-test");
    for key in ["p256-aes256.key", "p256-encrypted.der"] {
        let [cert, key, ca] = ["p256.crt", key, "ca.crt"].map(|name| fixtures.join(name));
        let ended = program_on_ring([&cert, &key, &ca]).output().await.unwrap();
        let said = String::from_utf8(ended.stderr).unwrap();
        assert!(!ended.status.success() && said.contains("`encrypted-keys`"), "{said}");
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn nomad_takes_hcl_and_short_jobs_only_over_http() {
    let pki = Pki::new();
    let server = NomadServer::start(&pki, Release::Current).await;
    let (keys, token) = (pki.keys("cli.global.nomad").await, token(NomadServer::ROOT_TOKEN));
    let http = Client::builder(&keys, format!("https://127.0.0.1:{}", server.http_port));
    let http = http.build().unwrap();
    let post = async |path: &str, body: Value| -> Value {
        let secret = token.current();
        let secret = secrecy::ExposeSecret::expose_secret(&secret);
        let request = Request::post(path).header("x-nomad-token", secret);
        let reply = http.send(request.body(body.to_string()).unwrap()).await.unwrap();
        assert_eq!(reply.status(), 200, "{path}");
        serde_json::from_slice(&reply.into_body().bytes(1 << 20).await.unwrap()).unwrap()
    };
    let hcl = "job \"web\" {\ngroup \"g\" {\ntask \"t\" {\ndriver = \"exec\"\n}\n}\n}";
    let short = post("/v1/jobs/parse", json!({"JobHCL": hcl})).await;
    server.admin.call_json("Job.Register", &json!({"Job": short})).await.unwrap_err();
    post("/v1/jobs", json!({"Job": short})).await;

    let stored = server.admin.call_json("Job.GetJob", &json!({"JobID": "web"})).await.unwrap();
    server.admin.call_json("Job.Register", &json!({"Job": stored["Job"]})).await.unwrap();
}
