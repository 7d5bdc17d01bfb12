//! Each credential rests on the one before: PKI, login, lease, registration.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use freshtls::consul::{CheckDefinition, ServiceDefinition};
use tracing::{Dispatch, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use tempfile::NamedTempFile;

use super::*;

/// Of all three. Its last third must hold an unsealing on a busy machine.
const LIFETIME: u32 = 18;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn no_consul_call_fails_through_several_lifetimes_and_a_sealed_vault() {
    // With a single subscriber, tracing lets a thread that has none disable a call site.
    let _second = Dispatch::new(tracing_subscriber::registry());
    let log = NamedTempFile::new().unwrap();
    let layer = tracing_subscriber::fmt::layer().with_writer(Arc::new(log.reopen().unwrap()));
    let ours = Targets::new().with_target("freshtls", Level::TRACE);
    let _logging =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(ours).with(layer));

    let pki = Pki::new();
    let mut server = VaultServer::start(&pki).await;
    let root = mount_pki(&server, &pki).await;
    server.identity.set_ca(&pki.roots());
    let ((), agent) = tokio::join!(server.restart(), ConsulAgent::start(&pki));
    allow_login(&server, &root, LIFETIME, 2 * LIFETIME).await;
    mount_consul(&server, &agent, LIFETIME, 2 * LIFETIME).await;

    let lifetime = Duration::from_secs(LIFETIME.into());
    let builder = server.admin.pki("pki", "ec", "web.test").also_trust(server.identity.ca());
    let keys = builder.ttl(lifetime).start().await.unwrap();
    let vault = server.client(&keys).options(no_retries()).build().unwrap();
    let login = vault.cert_login().start().await.unwrap();
    let lease =
        vault.with_token(login.clone()).lease_token("consul/creds/web", "token").await.unwrap();
    let consul = agent.client(&keys).token(lease.clone()).options(no_retries()).build().unwrap();
    let check = CheckDefinition::ttl("web", Duration::from_secs(600)).field("Status", "passing");
    let builder = consul.keep_registered(ServiceDefinition::new("web").check(check));
    let registration = builder.start().await.unwrap();
    let load = Load::start("Consul", &consul, |consul| async move {
        consul.get::<Value>("acl/token/self").await
    });

    let (start, mut secrets) = (Instant::now(), HashSet::from([server.root_token.clone()]));
    let mut next_turn = async || {
        let (old, moves) = (secret_of(&lease), registration.health().changes());
        secrets.extend([secret_of(&login), old.clone()]);
        until("the registration moves to a new lease", async || {
            secret_of(&lease) != old && registration.health().changes() > moves
        })
        .await;
        secrets.extend([secret_of(&login), secret_of(&lease)]);
    };
    next_turn().await;
    server.post("sys/seal", json!({})).await;
    until("a renewal meets the seal", async || {
        let all = [keys.status().health().clone(), login.health(), lease.health()];
        all.iter().any(|health| health.last_error().is_some_and(|error| error.contains("sealed")))
    })
    .await;
    server.unseal().await;
    while start.elapsed() < 3 * lifetime {
        next_turn().await;
    }
    load.finish().await;

    agent.put("agent/check/update/web", json!({"Status": "critical"})).await;
    until_status(&agent.admin, "web", "critical").await;
    assert_eq!(registration.health().failures(), 0);
    let moves = registration.health().changes();
    println!("{} certificates, {moves} moves of the registration", keys.current().number());
    registration.deregister().await.unwrap();

    let log = fs::read_to_string(log.path()).unwrap();
    assert!(log.contains("sealed") && log.contains("has recovered"), "{log}");
    for secret in secrets.iter().map(String::as_str).chain(["hvs.", "PRIVATE KEY"]) {
        assert!(!log.contains(secret), "a secret is in the log");
    }
}
