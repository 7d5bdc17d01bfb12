//! A CA rotation in the wrong order: the client's leaf comes before the servers trust its CA.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use freshtls::http::{Client, Method, Request};
use freshtls::testing::{Authority, CertDir, Leaf};
use freshtls::{Error, ErrorKind, Keyloader, Options, Timestamp};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::credentials::allow_login;
use crate::support::*;

const NAME: &str = "client.global.nomad";

fn falling_back() -> Options {
    Options::new().fall_back(Duration::from_secs(3600))
}

/// Returns the new serial.
async fn renew(identity: &Identity, keys: &Keyloader, ca: &Authority, name: &str) -> String {
    let next = ca.issue(Leaf::new(name));
    identity.rotate(&next);
    keys.reload().await.unwrap();
    next.serial().into()
}

/// How many servers refuse the current certificate, and how many get an earlier one.
async fn until_counts(keys: &Keyloader, wanted: usize) {
    eventually(&format!("{wanted} servers refuse it, and get the old one"), async || {
        let status = keys.status();
        let counts = (status.refusals().len(), status.in_use().count() - 1);
        (counts == (wanted, wanted)).then_some(()).ok_or(counts)
    })
    .await;
}

/// A client, with the number of its writes that have been answered.
#[derive(Clone)]
struct Counted<C>(C, Arc<AtomicU64>);

impl<C> Counted<C> {
    fn new(client: C) -> Self {
        Self(client, Arc::default())
    }

    fn count<T>(&self, outcome: Result<T, Error>) -> Result<u64, Error> {
        outcome.map(|_| self.1.fetch_add(1, SeqCst))
    }

    fn writes(&self) -> usize {
        self.1.load(SeqCst) as usize
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn no_write_fails_or_is_doubled_while_one_server_after_another_gets_the_new_ca() {
    let (pki, new_ca) = (Pki::new(), Authority::new("new CA"));
    let (mut consul, mut vault, mut nomad) = tokio::join!(
        ConsulAgent::start(&pki),
        VaultServer::start(&pki),
        NomadServer::start(&pki, Release::Current)
    );
    vault.mount_kv("secret").await;
    let identity = pki.identity(NAME);
    let keys = identity.keys().await;
    let to_consul = Counted::new(consul.client(&keys).options(falling_back()).build().unwrap());
    let to_vault = Counted::new(vault.client(&keys).options(falling_back()).build().unwrap());
    let to_rpc = Counted::new(nomad.client(&keys).options(falling_back()).build().unwrap());
    let to_http = Client::builder(&keys, format!("https://127.0.0.1:{}", nomad.http_port));
    let to_http = Counted::new(to_http.options(falling_back()).build().unwrap());
    // Each write makes one more of something that the server can count.
    let start_consul = || {
        Load::start("Consul", &to_consul, async |to| {
            let session = json!({"Checks": []});
            to.count(to.0.request(Method::PUT, "session/create").json(&session).send().await)
        })
    };
    let start_vault = || {
        Load::start("Vault", &to_vault, async |to| {
            to.count(to.0.kv("secret").put("n", &json!({"a": 1})).await)
        })
    };
    let start_rpc = || {
        Load::start("Nomad RPC", &to_rpc, async |to| {
            let tokens =
                json!({"Tokens": [{"Name": "rpc", "Type": "client", "Policies": ["none"]}]});
            to.count(to.0.call_json("ACL.UpsertTokens", &tokens).await)
        })
    };
    let start_http = || {
        Load::start("Nomad HTTP", &to_http, async |to| {
            let token = json!({"Name": "http", "Type": "client", "Policies": ["none"]}).to_string();
            let request =
                Request::post("/v1/acl/token").header("x-nomad-token", NomadServer::ROOT_TOKEN);
            let response = to.0.send(request.body(token).unwrap()).await?;
            assert_eq!(response.status(), 200);
            to.count(response.into_body().bytes(1 << 16).await)
        })
    };
    let mut loads = [start_consul(), start_vault(), start_rpc(), start_http()];
    for load in &mut loads {
        load.keeps_going().await;
    }

    let next = renew(&identity, &keys, &new_ca, NAME).await;
    until_counts(&keys, 4).await;
    for load in &mut loads {
        load.keeps_going().await;
    }
    let both = pki.roots() + &new_ca.root_pem();
    consul.identity.set_ca(&both);
    consul.process.sighup();
    until_counts(&keys, 3).await;

    // Nomad's reload cuts its connections and Vault needs a restart, whatever the client does.
    let [mut consul_load, vault_load, rpc_load, http_load] = loads;
    consul_load.keeps_going().await;
    tokio::join!(rpc_load.finish(), http_load.finish());
    nomad.identity.set_ca(&both);
    nomad.process.sighup();
    until_counts(&keys, 1).await;
    let (rpc_load, http_load) = (start_rpc(), start_http());
    vault_load.finish().await;
    vault.identity.set_ca(&both);
    vault.restart().await;
    until_counts(&keys, 0).await;
    for load in [consul_load, start_vault(), rpc_load, http_load] {
        load.finish().await;
    }

    let sessions: Vec<Value> = consul.admin.get("session/list").await.unwrap();
    assert_eq!(sessions.len(), to_consul.writes());
    let stored = vault.admin.kv("secret").get::<Value>("n").await.unwrap().unwrap();
    assert_eq!(stored.version as usize, to_vault.writes());
    let tokens: Vec<Value> =
        serde_json::from_slice(&nomad.send("GET", "acl/tokens", Vec::new()).await).unwrap();
    let named = |name: &str| tokens.iter().filter(|token| token["Name"] == name).count();
    assert_eq!((named("rpc"), named("http")), (to_rpc.writes(), to_http.writes()));

    // Vault tells which certificate it sees.
    allow_login(&vault, &new_ca.root_pem(), 600, 600).await;
    assert_eq!(login_serial(&to_vault.0).await, decimal(&next));
    until("no connection has the old one", async || keys.status().draining_connections() == 0)
        .await;
}

async fn login_serial(vault: &freshtls::Vault) -> String {
    let reply = vault.request(Method::POST, "auth/cert/login").send().await.unwrap();
    reply.json::<Value>().unwrap()["auth"]["metadata"]["serial_number"].as_str().unwrap().into()
}

fn decimal(serial: &str) -> String {
    u128::from_str_radix(&serial.replace(':', ""), 16).unwrap().to_string()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_name_that_nomad_refuses_falls_back_and_the_event_stream_goes_on() {
    for release in [Release::Current, Release::Old] {
        let pki = Pki::new();
        let (server, identity) = (NomadServer::start(&pki, release).await, pki.identity(NAME));
        let keys = identity.keys().await;
        let nomad = server.client(&keys).options(falling_back()).build().unwrap();
        let mut events = nomad.events().topic("Job", "*").watch();
        pki.reissue(&identity, "cli.global.nomad");
        keys.reload().await.unwrap();
        server.register_job("default", "job").await;
        assert_eq!(soon("the event", events.recv()).await.unwrap().events[0].key, "job");
        nomad.leader().await.unwrap();
        until_counts(&keys, 1).await;
        assert_says(keys.status().refusals()[0].error(), &["`cli.` certificate"]);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vaults_certificate_login_stays_alive_through_a_fall_back_and_its_end() {
    let (pki, new_ca) = (Pki::new(), Authority::new("new CA"));
    let (mut server, identity) = (VaultServer::start(&pki).await, pki.identity(NAME));
    allow_login(&server, &pki.roots(), 8, 600).await;
    let role = json!({"certificate": new_ca.root_pem(), "token_policies": "agent", "token_ttl": 8});
    server.post("auth/cert/certs/new", role).await;
    let keys = identity.keys().await;
    let old = keys.current().leaf().unwrap().serial().to_owned();
    let vault = server.client(&keys).options(falling_back()).build().unwrap();
    let login = vault.cert_login().start().await.unwrap();
    let vault = vault.with_token(login.clone());
    let whose = async || {
        let reply = vault.request(Method::GET, "auth/token/lookup-self").send().await.unwrap();
        reply.json::<Value>().unwrap()["data"]["meta"]["serial_number"].as_str().unwrap().to_owned()
    };

    let (first, next) = (login.current(), renew(&identity, &keys, &new_ca, NAME).await);
    until("it logs in again, and renews that", async || {
        assert_eq!(whose().await, decimal(&old));
        login.current().expose_secret() != first.expose_secret() && login.health().changes() >= 3
    })
    .await;
    assert_eq!(login.health().failures(), 0);

    server.identity.set_ca(&(pki.roots() + &new_ca.root_pem()));
    server.restart().await;
    until("the token is the new certificate's", async || whose().await == decimal(&next)).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn there_is_no_fall_back_unasked_beyond_its_time_to_a_dead_certificate_or_after_a_denial() {
    let (pki, old_ca, new_ca) = (Pki::new(), Authority::new("old CA"), Authority::new("new CA"));
    pki.also_trust(&old_ca.root_pem());
    let (consul, vault, nomad) = tokio::join!(
        ConsulAgent::start(&pki),
        VaultServer::start(&pki),
        NomadServer::start(&pki, Release::Current)
    );
    let in_seconds = |seconds| Timestamp::from_unix(Timestamp::now().unix() + seconds);
    for case in ["unasked", "duration", "expired", "revoked", "denied"] {
        let lifetime = if case == "expired" { 8 } else { 3600 };
        let (old, identity) = (
            old_ca.issue(Leaf::new(NAME).valid(in_seconds(-60), in_seconds(lifetime))),
            pki.identity(NAME),
        );
        let crl = identity.path().join("crl.pem");
        identity.rotate(&old);
        CertDir::replace(&crl, old_ca.crl(&[], in_seconds(3600)));
        let keys = Keyloader::builder(identity.files().crl(&crl)).start().await.unwrap();
        let options = match case {
            "unasked" => Options::new(),
            "duration" => Options::new().fall_back(Duration::from_secs(6)),
            _ => falling_back(),
        };
        let secret = |root: &str| {
            token(if case == "denied" { "00000000-0000-4000-8000-000000000000" } else { root })
        };
        let to_consul = consul
            .client(&keys)
            .token(secret(ConsulAgent::ROOT_TOKEN))
            .options(options.clone())
            .build()
            .unwrap();
        let to_vault = vault
            .client(&keys)
            .token(secret(&vault.root_token))
            .options(options.clone())
            .build()
            .unwrap();
        let to_nomad = nomad
            .client(&keys)
            .token(secret(NomadServer::ROOT_TOKEN))
            .options(options)
            .build()
            .unwrap();
        let write_to_each = async || {
            let tokens = json!({"Tokens": [{"Type": "client", "Policies": ["none"]}]});
            let outcomes = [
                to_consul.kv_put("key", "value").await,
                to_vault.write::<Value>("cubbyhole/key", &json!({"a": 1})).await.map(drop),
                to_nomad.call_json("ACL.UpsertTokens", &tokens).await.map(drop),
            ];
            outcomes.map(|outcome| outcome.err().map(|error| error.kind()))
        };

        renew(&identity, &keys, if case == "denied" { &old_ca } else { &new_ca }, NAME).await;
        if case == "denied" {
            assert_eq!(write_to_each().await, [Some(ErrorKind::TokenDead); 3]);
            until_counts(&keys, 0).await;
            continue;
        }
        if case != "unasked" {
            assert_eq!(write_to_each().await, [None; 3], "{case}");
        }
        if case == "revoked" {
            CertDir::replace(&crl, old_ca.crl(&[&old], in_seconds(3600)));
            keys.reload().await.unwrap();
        }
        until("no fall-back is in use", async || keys.status().in_use().count() == 1).await;
        assert_eq!(write_to_each().await, [Some(ErrorKind::CertificateRefused); 3], "{case}");
    }
}
