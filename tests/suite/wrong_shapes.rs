//! No typed call panics, whatever the shape of the reply. `FRESHTLS_SEED` picks other replies.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use freshtls::consul::{CheckDefinition, CheckStatus, ServiceDefinition};
use freshtls::testing::{Answer, Authority, Leaf, Speaks, StandIn};
use freshtls::{Consul, ErrorKind, Keyloader, Nomad, Options, Token, Vault};
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::server::Wire;
use crate::support::{NEVER, World, ms, serving, soon};

/// Makes a list of calls, each of which gets a client of its own.
macro_rules! calls {
    ($client:ident: $type:ty; $($call:expr,)*) => {
        [$((
            stringify!($call),
            (|$client| async move { let _ = $call; }.boxed_local()) as Call<$type>,
        ),)*]
    };
}

type Call<C> = fn(C) -> LocalBoxFuture<'static, ()>;

#[tokio::test]
async fn no_vault_call_panics() {
    let calls = calls! { vault: Vault;
        vault.health().await,
        vault.read::<Value>("a").await,
        vault.write::<()>("a", &1).await,
        vault.list("a").await,
        vault.delete("a").await,
        vault.kv("a").get::<Value>("b").await,
        vault.kv("a").get_version::<Value>("b", 1).await,
        vault.kv("a").put("b", &1).await,
        vault.kv("a").put_cas("b", &1, 1).await,
        vault.kv("a").list("b").await,
        vault.kv("a").delete("b").await,
        async { vault.lease::<Value>("a").await.ok()?.reload().await.ok() }.await,
        vault.lease_with::<Value>("a", &json!({})).await,
        vault.lease_token("a/creds/b", "token").await,
        vault.login("a").field("password", "b").start().await,
        vault.cert_login().start().await,
        vault.keep_token_renewed().await,
        vault.log_out().await,
        vault.pki("a", "b", "c").start().await,
    };
    let world = World::new(Wire::Http2).await;
    let connect = |url: String| {
        Vault::builder(&world.keys, url).token(token()).options(options()).build().unwrap()
    };
    run(&world, Speaks::Http2, &calls, vault_reply, |server| connect(server.url())).await;
}

#[tokio::test]
async fn no_consul_call_panics() {
    let calls = calls! { consul: Consul;
        consul.leader().await,
        consul.agent_self().await,
        consul.datacenters().await,
        consul.agent_services().await,
        consul.agent_checks().await,
        consul.register_service(&service()).await,
        consul.deregister_service("a").await,
        consul.register_check(&CheckDefinition::ttl("a", NEVER)).await,
        consul.deregister_check("a").await,
        consul.update_ttl("a", CheckStatus::Passing, "").await,
        consul.catalog_nodes().await,
        consul.catalog_services().await,
        consul.catalog_service("a").await,
        consul.service_health("a").await,
        consul.healthy_service("a").after(1, ms(1)).await,
        consul.connect_instances("a").await,
        consul.kv_get("a").await,
        consul.kv_list("a").watch().recv().await,
        consul.kv_keys("a").await,
        consul.kv_put("a", "").await,
        consul.kv_put_cas("a", "", 1).await,
        consul.kv_delete("a").await,
        consul.kv_delete_cas("a", 1).await,
        async {
            let registration = consul.keep_registered(service()).heartbeat().start().await?;
            registration.deregister().await
        }
        .await,
        async {
            let identity = consul.connect_identity("a").start().await?;
            identity.authorize(Authority::new("CA").issue(Leaf::server()).certificate()).await
        }
        .await,
        consul.service_identities("a").build().derive("b", "c").await,
        consul.service_identities("a").build().revoke("b", "c").unwrap().confirmed().await,
        async {
            let sweep = consul.service_identities("a").build().sweep();
            sweep.run(async || Ok::<_, std::io::Error>(["c"])).await
        }
        .await,
    };
    let world = World::new(Wire::Http2).await;
    let connect = |url: String| {
        Consul::builder(&world.keys, url).token(token()).options(options()).build().unwrap()
    };
    run(&world, Speaks::Http2, &calls, consul_reply, |server| connect(server.url())).await;
}

#[tokio::test]
async fn no_nomad_call_panics() {
    let calls = calls! { nomad: Nomad;
        nomad.ping().await,
        nomad.leader().await,
        nomad.peers().await,
        nomad.regions().await,
        nomad.members().await,
        nomad.nodes().await,
        nomad.jobs().page(1, Some("a")).await,
        nomad.jobs().watch().recv().await,
        nomad.job("a").after(1, ms(1)).await,
        nomad.services().await,
        nomad.service("a").await,
        nomad.variables().await,
        nomad.variable("a").await,
        nomad.put_variable("a", &BTreeMap::new()).await,
        nomad.put_variable_cas("a", &BTreeMap::new(), 1).await,
        nomad.delete_variable("a").await,
        nomad.delete_variable_cas("a", 1).await,
        nomad.call_json("Job.List", &()).await,
        nomad.query::<Vec<Value>>("Job.List", &(), "Jobs").unwrap().await,
    };
    let world = World::new(Wire::Http2).await;
    let connect = |keys: &Keyloader, address: String| {
        Nomad::builder(keys).address(address).options(options()).build().unwrap()
    };
    let client = |server: &StandIn| connect(&world.keys, server.address().to_string());
    run(&world, Speaks::NomadRpc, &calls, nomad_reply, client).await;
}

#[tokio::test]
async fn no_frame_of_nomads_event_stream_panics() {
    let world = World::new(Wire::Rpc).await;
    let config = serving(&world.ca, Leaf::server(), &[&world.ca]);
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let mut rng = Rng::with_seed(seed());
    // A stand-in does not stream. This server sends two frames, and keeps each connection open.
    tokio::spawn(async move {
        let mut connections = Vec::new();
        loop {
            let (mut tcp, _) = listener.accept().await.unwrap();
            tcp.read_u8().await.unwrap();
            let Ok(mut tls) = acceptor.accept(tcp).await else { continue };
            if tls.read_u8().await.is_ok_and(|mode| mode == STREAMING) {
                let values = [json!({"Error": ""}), frame(&mut rng, true), frame(&mut rng, false)];
                let bytes = values.map(|value| rmp_serde::to_vec(&value).unwrap()).concat();
                tls.write_all(&bytes).await.unwrap();
            }
            connections.push(tls);
        }
    });
    let nomad = Nomad::builder(&world.keys).address(address).options(options()).build().unwrap();
    let mut refused = 0;
    for _ in 0..RUNS * ROUNDS {
        let mut events = nomad.events().watch();
        soon(events.recv()).await.unwrap();
        // A frame with no events yields nothing.
        if let Ok(Err(error)) = tokio::time::timeout(QUIET, events.recv()).await {
            refused += usize::from(error.kind() == ErrorKind::InvalidReply);
        }
    }
    assert!(refused > 0, "no frame was of the wrong shape");
}

fn frame(rng: &mut Rng, is_good: bool) -> Value {
    let event = json!({"Topic": "Job", "Type": "a", "Key": "a", "Payload": {}});
    let mut batch = json!({"Index": 1, "Events": [event]});
    if !is_good {
        damage(rng, &mut batch);
    }
    let mut frame = json!({"Error": null, "Event": {"Data": batch.to_string()}});
    if !is_good && rng.bool() {
        damage(rng, &mut frame);
    }
    frame
}

/// Each run of a call has its own server and generator, so that the runs do not affect each other.
async fn run<C>(
    world: &World,
    speaks: Speaks,
    calls: &[(&str, Call<C>)],
    good_reply: fn(&str, &Authority) -> Value,
    connect: impl Fn(&StandIn) -> C,
) {
    count_panics();
    let seed = seed();
    let mut seeds = Rng::with_seed(seed);
    let ca = Arc::new(Authority::new("Issuer"));
    let connect = &connect;
    let runs = calls.iter().flat_map(|call| [call; RUNS]).map(|(name, call)| {
        let rng = Mutex::new(seeds.fork());
        let ca = ca.clone();
        let server = StandIn::builder(speaks, &world.ca).handler(move |seen| {
            let reply = good_reply(&seen.target, &ca);
            std::future::ready(answer(&mut rng.lock().unwrap(), reply))
        });
        async move {
            let server = server.start().await;
            for _ in 0..ROUNDS {
                let asked = server.seen().len();
                // Some calls try again for long, so each is left once its server has been quiet.
                let mut call = call(connect(&server));
                let mut answered = asked;
                while tokio::time::timeout(QUIET, &mut call).await.is_err() {
                    let now = server.seen().len();
                    if now > asked && (now == answered || now > asked + 12) {
                        break;
                    }
                    answered = now;
                }
            }
            assert!(server.seen().len() >= ROUNDS, "{name} has not reached the server");
        }
    });
    let all = stream::iter(runs).buffer_unordered(12).count();
    tokio::time::timeout(Duration::from_secs(300), all).await.unwrap();
    assert_eq!(PANICS.get(), 0, "a background task has panicked, with seed {seed}");
}

thread_local! {
    /// A test's tasks all run on its thread.
    static PANICS: Cell<usize> = const { Cell::new(0) };
}

fn count_panics() {
    static HOOK: std::sync::Once = std::sync::Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.set(PANICS.get() + 1);
            report(panic);
        }));
    });
}

/// Some replies stay good, so that a call of several steps gets to its later ones.
fn answer(rng: &mut Rng, mut reply: Value) -> Answer {
    match rng.u8(..10) {
        0..3 => {}
        3 => return Answer::error(rng.choice([400, 403, 404]).unwrap(), &odd(rng).to_string()),
        _ => (0..rng.u8(1..4)).for_each(|_| damage(rng, &mut reply)),
    }
    let index = rng.choice(["0", "7", "-1", "18446744073709551615"]).unwrap();
    Answer::json(reply).header("x-consul-index", index)
}

/// Replaces `value`, or something at any depth within it.
fn damage(rng: &mut Rng, value: &mut Value) {
    let parts: Vec<_> = match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    match rng.choice(parts).filter(|_| rng.u8(..8) > 0) {
        Some(part) => damage(rng, part),
        None => *value = odd(rng),
    }
}

fn odd(rng: &mut Rng) -> Value {
    match rng.u8(..12) {
        0 => Value::Null,
        1 => json!(true),
        2 => json!(rng.choice([0, 1, u32::MAX.into(), i64::MAX as u64, u64::MAX])),
        3 => json!(rng.choice([-1, i64::MIN])),
        4 => json!(1e300),
        5 => json!(""),
        6 => json!("é\n/..:"),
        7 => json!("9999-12-31T23:59:59-23:59"),
        8 => json!([]),
        9 => json!({}),
        10 => json!([odd(rng), odd(rng)]),
        _ => json!({"data": odd(rng)}),
    }
}

fn vault_reply(target: &str, ca: &Authority) -> Value {
    let pem = ca.root_pem();
    let says = |part| target.contains(part);
    let data = if says("/mounts/") {
        json!({"type": "kv", "options": {"version": "2"}})
    } else if says("lookup-self") {
        json!({"ttl": 60, "creation_ttl": 60, "period": 60, "renewable": true, "num_uses": 0})
    } else if says("list=") {
        json!({"keys": ["a"], "key_info": {"a": {"key_id": "a"}}})
    } else if says("/sign/") || says("/issuer/") || says("/cert/") {
        json!({"certificate": pem, "issuing_ca": pem, "ca_chain": [pem], "revocation_time": 0})
    } else {
        json!({"data": {"a": 1}, "metadata": {"version": 1}, "version": 1, "token": "a"})
    };
    json!({
        "data": data, "lease_id": "a", "lease_duration": 60, "renewable": true, "warnings": [],
        "auth": {"client_token": "a", "lease_duration": 60, "renewable": true, "num_uses": 0},
        "wrap_info": null, "sealed": false,
    })
}

fn consul_reply(target: &str, ca: &Authority) -> Value {
    let node = json!({"Node": "a", "Address": "127.0.0.1", "Meta": {"a": "b"}});
    let check = json!({"Node": "a", "CheckID": "a", "Status": "passing", "ServiceID": "a"});
    let service = json!({"ID": "a", "Service": "a", "Tags": ["a"], "Port": 1, "Meta": {}});
    let token = json!({
        "AccessorID": "a", "SecretID": "a", "Description": "a",
        "CreateTime": "2020-01-01T00:00:00Z", "ServiceIdentities": [{"ServiceName": "b"}],
    });
    let says = |part| target.contains(part);
    if says("/ca/roots") {
        json!({"TrustDomain": "a.consul", "Roots": [{"RootCert": ca.root_pem(), "Active": true}]})
    } else if says("/ca/leaf") {
        let leaf = ca.issue(Leaf::server().name("spiffe://a.consul/ns/default/dc/dc1/svc/a"));
        json!({"CertPEM": leaf.chain_pem(), "PrivateKeyPEM": leaf.key_pem(), "SerialNumber": "1"})
    } else if says("/authorize") {
        json!({"Authorized": true, "Reason": "a"})
    } else if says("/acl/tokens") {
        json!([token])
    } else if says("/acl/") {
        token
    } else if says("/agent/self") {
        json!({"Config": {"NodeName": "a", "Datacenter": "dc1", "Server": true}})
    } else if says("/agent/checks") {
        json!({"a": check})
    } else if says("/agent/services") {
        json!({"a": service})
    } else if says("/agent/") {
        service
    } else if says("/health/") {
        json!([{"Node": node, "Service": service, "Checks": [check]}])
    } else if says("/catalog/services") {
        json!({"a": ["b"]})
    } else if says("/catalog/") {
        json!([node])
    } else {
        json!([{"Key": "a", "Value": "YQ==", "ModifyIndex": 1, "Flags": 0}])
    }
}

fn nomad_reply(method: &str, _: &Authority) -> Value {
    let item = json!({
        "ID": "a", "Status": "a", "Tags": null, "Port": 1, "Addr": "1234", "SubmitTime": 1,
        "Items": {"a": "b"}, "ModifyIndex": 1, "Services": [{"ServiceName": "a", "Tags": ["a"]}],
    });
    let (field, value) = match method {
        "Status.Leader" => return json!("a"),
        "Status.Peers" | "Region.List" => return json!(["a"]),
        "Status.Members" => ("Members", json!([item])),
        "Job.GetJob" | "Variables.Read" => ("Data", item),
        "Variables.Apply" => ("Output", item),
        _ => ("Jobs", json!([item])),
    };
    json!({field: value, "Index": 1, "NextToken": "b", "Result": "ok"})
}

fn service() -> ServiceDefinition {
    ServiceDefinition::new("a").check(CheckDefinition::ttl("a", NEVER))
}

fn seed() -> u64 {
    std::env::var("FRESHTLS_SEED").map_or(1, |seed| seed.parse().unwrap())
}

fn token() -> Token {
    Token::fixed("secret".to_owned()).unwrap()
}

fn options() -> Options {
    Options::new().retry_window(Duration::ZERO)
}

const STREAMING: u8 = 5;
const RUNS: usize = 10;
const ROUNDS: usize = 6;
const QUIET: Duration = ms(100);
