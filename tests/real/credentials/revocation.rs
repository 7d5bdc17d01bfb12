//! Revoking service-identity tokens, and sweeping up orphans.

use std::time::{Duration, Instant};

use freshtls::consul::{ServiceIdentities, Sweep};

use super::*;

async fn derive(identities: &ServiceIdentities, task: &str) -> String {
    identities.derive("web", task).await.unwrap().unwrap().secret.expose_secret().into()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_revocation_is_retried_through_an_outage_and_while_our_own_token_is_dead() {
    let pki = Pki::new();
    let mut consul = ConsulAgent::start(&pki).await;
    let manager = consul.create_token(r#"acl = "write""#).await;
    let (own, sender) = Token::pushed("own", manager.clone()).unwrap();
    let identities = consul.admin.with_token(own).service_identities("prod").build();
    let (a, b) = (derive(&identities, "a").await, derive(&identities, "b").await);

    consul.process.kill();
    let revocation = identities.revoke("web", "a").unwrap();
    until("it has failed twice", async || identities.health().failures() >= 2).await;
    assert_eq!((revocation.is_confirmed(), identities.pending_revocations()), (false, 1));
    consul.restart().await;
    soon("the revocation", revocation.confirmed()).await;
    assert_eq!(look_up(&consul, &a).await, None);

    delete_token(&consul, &manager).await;
    let revocation = identities.revoke("web", "b").unwrap();
    until("our dead token shows", async || {
        identities.health().last_error().is_some_and(|error| error.contains("ACL not found"))
    })
    .await;
    assert!(!revocation.is_confirmed() && look_up(&consul, &b).await.is_some());
    sender.set(ConsulAgent::ROOT_TOKEN, None).unwrap();
    soon("the revocation", revocation.confirmed()).await;
    assert_eq!((look_up(&consul, &b).await, identities.pending_revocations()), (None, 0));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn revocations_keep_to_their_rate() {
    let pki = Pki::new();
    let consul = ConsulAgent::start(&pki).await;
    let identities = consul.admin.service_identities("prod").revocations_per_second(5).build();
    let tasks: Vec<_> = (0..11).map(|task| task.to_string()).collect();
    for task in &tasks {
        derive(&identities, task).await;
    }

    let start = Instant::now();
    let all: Vec<_> = tasks.iter().map(|task| identities.revoke("web", task).unwrap()).collect();
    for revocation in all {
        soon("the revocation", revocation.confirmed()).await;
    }
    // A lower bound, which a slow machine cannot break.
    assert!(start.elapsed() >= Duration::from_secs(2), "{:?}", start.elapsed());
    assert_eq!(identity_tokens(&consul).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_sweep_takes_only_our_own_old_orphans() {
    let pki = Pki::new();
    let consul = ConsulAgent::start(&pki).await;
    let manager = |cluster| consul.admin.service_identities(cluster).build();
    let orphan = derive(&manager("prod"), "crashed").await;
    let description = identity_tokens(&consul).await.remove(0);
    let copy = json!({"Description": description, "ServiceIdentities": [{"ServiceName": "web"}]});
    let spared = [
        consul.put("acl/token", copy).await["SecretID"].as_str().unwrap().into(),
        consul.create_token(WEB_RULES).await,
        derive(&manager("staging"), "crashed").await,
        derive(&manager("prod"), "live").await,
    ];
    let identities = manager("prod");
    let at_once = || identities.sweep().grace(Duration::ZERO);
    let run = async |sweep: Sweep| -> Vec<_> {
        let orphans = sweep.run(async || Ok::<_, String>(["live"])).await.unwrap();
        orphans.into_iter().map(|orphan| (orphan.task, orphan.revoked)).collect()
    };

    assert_eq!(run(identities.sweep()).await, []);
    assert_eq!(run(at_once().dry_run()).await, [("crashed".into(), false)]);
    let unknown = at_once().run(async || Err::<Vec<String>, _>("Nomad is down")).await;
    assert_says(&fails_with(ErrorKind::Unconfirmed, unknown), &["nothing", "Nomad is down"]);
    assert_eq!(identities.pending_revocations(), 0);
    assert!(look_up(&consul, &orphan).await.is_some());

    let after_grace = || identities.sweep().grace(Duration::from_secs(1));
    until("the grace is over", async || !run(after_grace().dry_run()).await.is_empty()).await;
    assert_eq!(run(after_grace()).await, [("crashed".into(), true)]);
    assert_eq!(run(at_once()).await, []);
    assert_eq!(look_up(&consul, &orphan).await, None);
    for secret in spared {
        assert!(look_up(&consul, &secret).await.is_some());
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_dead_first_address_stops_neither_a_derivation_nor_a_revocation() {
    let pki = Pki::new();
    let (consul, keys) = (ConsulAgent::start(&pki).await, pki.keys("agent").await);
    let identities = || {
        let client = Consul::builder(&keys, format!("https://127.0.0.1:{}", free_port()));
        let client = client.address(consul.url()).token(token(ConsulAgent::ROOT_TOKEN));
        client.build().unwrap().service_identities("prod").build()
    };
    let secret = derive(&identities(), "a").await;
    assert!(look_up(&consul, &secret).await.is_some());
    soon("the revocation", identities().revoke("web", "a").unwrap().confirmed()).await;
    assert_eq!(look_up(&consul, &secret).await, None);
}
