//! Leases and registrations, where no server of the real-server tests can show the behaviour.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use freshtls::consul::ServiceDefinition;
use freshtls::testing::{Answer, Authority, CertDir, Leaf, Seen, Speaks, StandIn, Writer};
use freshtls::{Consul, Keyloader, Token, Vault};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{Logs, ms, secs, soon, until};

struct Scene {
    server: StandIn,
    consul: Consul,
    vault: Vault,
    _dir: CertDir,
}

impl Scene {
    /// Where `answer` gives `None`, the server stays silent.
    async fn new(answer: impl Fn(&Seen) -> Option<Answer> + Send + Sync + 'static) -> Self {
        let ca = Authority::new("root");
        let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
        let keys = Keyloader::builder(dir.files()).start().await.unwrap();
        let server = StandIn::builder(Speaks::Http1, &ca).handler(move |seen| {
            let answer = answer(&seen);
            async move {
                match answer {
                    Some(answer) => answer,
                    None => std::future::pending().await,
                }
            }
        });
        let server = server.start().await;
        let token = Token::fixed("token").unwrap();
        let consul = Consul::builder(&keys, server.url()).token(token.clone()).build().unwrap();
        let vault = Vault::builder(&keys, server.url()).token(token).build().unwrap();
        Self { server, consul, vault, _dir: dir }
    }
}

/// The clock is Tokio's paused one, so the machine's speed plays no part.
#[tokio::test]
async fn leaving_a_silent_server_takes_five_seconds_at_most() {
    let is_silent = Arc::new(AtomicBool::new(false));
    let silence = is_silent.clone();
    let scene = Scene::new(move |seen| {
        let login = json!({"auth": {"client_token": "t", "lease_duration": 3, "renewable": true}});
        let reply = if seen.target.ends_with("/login") { login } else { json!({}) };
        (!silence.load(Relaxed)).then(|| Answer::json(reply))
    })
    .await;
    let services = ["web", "db"].map(ServiceDefinition::new).into();
    let registration = scene.consul.keep_all_registered(services).start().await.unwrap();
    let vault = scene.vault.with_token(scene.vault.cert_login().start().await.unwrap());
    is_silent.store(true, Relaxed);
    for call in ["renew-self", "agent/service/web"] {
        let is_seen = || scene.server.seen().iter().any(|seen| seen.target.ends_with(call));
        until("a call in the background hangs", is_seen).await;
    }

    tokio::time::pause();
    let began = Instant::now();
    let (removal, log_out) = tokio::join!(registration.deregister(), vault.log_out());
    assert!(began.elapsed() <= secs(5) + ms(10), "{:?}", began.elapsed());
    assert!(removal.unwrap_err().is_transient());
    assert!(log_out.unwrap_err().is_transient());
}

/// A stand-in, since the agent must answer while its servers hang, and only at certain paths.
#[tokio::test]
async fn a_service_leaves_its_agent_though_the_servers_are_silent() {
    let is_silent = Arc::new(AtomicBool::new(false));
    let silence = is_silent.clone();
    let scene = Scene::new(move |seen| {
        let answers = !silence.load(Relaxed) || seen.target.contains("service/deregister");
        answers.then(|| Answer::json(json!({})))
    })
    .await;
    let builder = scene.consul.keep_registered(ServiceDefinition::new("web"));
    let registration = builder.start().await.unwrap();
    is_silent.store(true, Relaxed);
    let error = registration.deregister().await.unwrap_err();
    assert!(error.to_string().contains("has left the agent"), "{error}");
}

/// A stand-in, since only Consul Enterprise has namespaces.
#[tokio::test]
async fn the_namespace_of_a_service_goes_on_each_call_about_it() {
    let is_listed = AtomicBool::new(true);
    let scene = Scene::new(move |seen| {
        if seen.target.contains("service/deregister") {
            is_listed.store(false, Relaxed);
        }
        let listed = json!([{"Node": "node", "ServiceID": "web"}]);
        Some(Answer::json(match seen.target.contains("catalog/service") {
            true if is_listed.load(Relaxed) => listed,
            true => json!([]),
            false if seen.target.contains("agent/self") => json!({"Config": {"NodeName": "node"}}),
            false => json!({}),
        }))
    })
    .await;
    let file = br#"service { name = "web", namespace = "team", check { ttl = "1s" } }"#;
    let services = ServiceDefinition::parse_all(file).unwrap();
    let builder = scene.consul.keep_all_registered(services).heartbeat();
    let registration = builder.start().await.unwrap();
    let is_seen = |call| scene.server.seen().iter().any(|seen| seen.target.contains(call));
    until("it has beaten and looked", || is_seen("check/update") && is_seen("service/web")).await;
    registration.deregister().await.unwrap();
    for seen in scene.server.seen() {
        assert!(seen.target.contains("ns=team") || seen.target.contains("/acl/"), "{seen:?}");
    }
}

/// A stand-in, since the real-server tests have no database.
#[tokio::test]
async fn static_database_credentials_follow_their_rotation_and_not_their_countdown() {
    let reads = AtomicU64::new(0);
    let scene = Scene::new(move |_| {
        let (password, ttl) = match reads.fetch_add(1, Relaxed) {
            0 => ("old", 1),
            1 => ("old", 0),
            _ => ("new", 3600),
        };
        let data = json!({"password": password, "ttl": ttl, "last_vault_rotation": password});
        Some(Answer::json(json!({"lease_id": "", "lease_duration": 0, "data": data})))
    })
    .await;
    let mut leased = scene.vault.lease::<Value>("database/static-creds/app").await.unwrap();
    assert_eq!(soon(leased.changed()).await.data["password"], "new");
    assert_eq!(leased.health().changes(), 1);
}

#[tokio::test]
async fn a_fault_whose_text_keeps_changing_is_logged_once() {
    let logs = Logs::capture();
    let (is_broken, calls) = (Arc::new(AtomicBool::new(false)), AtomicU64::new(0));
    let broken = is_broken.clone();
    let scene = Scene::new(move |_| {
        Some(match broken.load(Relaxed) {
            true => Answer::error(400, &format!("it is now {}", calls.fetch_add(1, Relaxed))),
            false => Answer::json(json!({})),
        })
    })
    .await;
    let builder = scene.consul.keep_registered(ServiceDefinition::new("web"));
    let registration = builder.start().await.unwrap();
    is_broken.store(true, Relaxed);
    until("three rounds have failed", || registration.health().failures() >= 3).await;
    assert_eq!(logs.count("ERROR"), 1, "{}", logs.text());
}
