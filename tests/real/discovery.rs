//! Finding Nomad servers through Consul, and moving on from a dead one.

use freshtls::{Consul, ErrorKind, Nomad};

use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn killing_the_leader_of_current_nomad_fails_no_read() {
    leader_dies(Release::Current).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn killing_the_leader_of_old_nomad_fails_no_read() {
    leader_dies(Release::Old).await;
}

async fn leader_dies(release: Release) {
    let pki = Pki::new();
    let (consul, registrar) = (ConsulAgent::start(&pki).await, pki.identity("registrar"));
    let config = NomadConfig { release, ..NomadConfig::registered_in(&consul, &registrar) };
    let mut servers = NomadServer::start_cluster(&pki, &config, 3).await;
    until("all three have registered", async || {
        consul.admin.catalog_service("nomad").tag("rpc").await.unwrap().len() == 3
    })
    .await;
    servers[0].register_job("default", "web").await;

    let keys = pki.keys("client.global.nomad").await;
    let rules = r#"service "nomad" { policy = "read" } node_prefix "" { policy = "read" }"#;
    let catalog = consul.client(&keys).token(token(&consul.create_token(rules).await));
    let joining = Nomad::builder(&keys).discover(&catalog.build().unwrap()).build().unwrap();
    until("all three vote", async || joining.peers().await.unwrap().len() == 3).await;
    fails_with(ErrorKind::TokenTooWeak, joining.members().await);

    // Discovery picks at random, so a second client is made to begin at the leader.
    let leader = joining.leader().await.unwrap();
    servers.sort_by_key(|server| server.address() != leader);
    let listed = servers[0].client(&keys).address(servers[1].address()).build().unwrap();
    let found = joining.with_token(token(NomadServer::ROOT_TOKEN));
    let read =
        |nomad: Nomad| async move { nomad.job("web").await.map(|job| assert!(job.is_some())) };
    let mut loads = [Load::start("found", &found, read), Load::start("listed", &listed, read)];
    for load in &mut loads {
        load.keeps_going().await;
    }
    servers[0].process.kill();
    for load in loads {
        load.finish().await;
    }
    assert_ne!(joining.leader().await.unwrap(), leader);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn discovery_that_finds_nothing_explains_itself_or_falls_back() {
    let pki = Pki::new();
    let (consul, registrar) = (ConsulAgent::start(&pki).await, pki.identity("registrar"));
    let server =
        NomadServer::start_with(&pki, &NomadConfig::registered_in(&consul, &registrar)).await;
    let keys = pki.keys("client.global.nomad").await;
    let through = |consul: &Consul| Nomad::builder(&keys).discover(consul).options(no_retries());
    let found = through(&consul.admin).build().unwrap();
    eventually("Nomad has registered", async || found.ping().await).await;

    let anonymous = Consul::builder(&keys, consul.url()).build().unwrap();
    let error = fails_with(ErrorKind::NoServers, through(&anonymous).build().unwrap().ping().await);
    assert_says(&error, &["service \"nomad\"", "tag \"rpc\"", "lists none", "service:read"]);

    let dead = anonymous.with_token(token("00000000-0000-4000-8000-000000000009"));
    let error = fails_with(ErrorKind::NoServers, through(&dead).build().unwrap().ping().await);
    assert_says(&error, &["ACL not found"]);

    let fallback = through(&anonymous).address(server.address()).build().unwrap();
    assert_eq!(fallback.leader().await.unwrap(), server.address());
}
