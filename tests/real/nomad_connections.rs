//! What can go wrong on a shared RPC connection.

use std::time::Duration;

use freshtls::{ErrorKind, HandshakeResult, Nomad, Options};
use serde_json::json;
use tokio::time::timeout;

use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_new_certificate_on_current_nomad_fails_no_call() {
    server_reloads(Release::Current).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_new_certificate_on_old_nomad_fails_no_call() {
    server_reloads(Release::Old).await;
}

async fn server_reloads(release: Release) {
    let pki = Pki::new();
    let mut server = NomadServer::start(&pki, release).await;
    let keys = pki.keys("client.global.nomad").await;
    let [reader, writer] = [(); 2].map(|()| server.client(&keys).build().unwrap());
    let mut load = Load::start("Nomad", &reader, |nomad| async move { nomad.jobs().await });
    let namespace = json!({"Namespaces": [{"Name": "team"}]});
    writer.ping().await.unwrap();
    for _ in 0..3 {
        load.keeps_going().await;
        let before = keys.status().handshakes(HandshakeResult::Ok);
        pki.renew(&server.identity);
        server.process.sighup();
        until("the reload has ended our connection", async || {
            keys.status().handshakes(HandshakeResult::Ok) > before
        })
        .await;
        // The writer's idle connection is doomed too, but still looks healthy.
        writer.call_json("Namespace.UpsertNamespaces", &namespace).await.unwrap();
    }
    load.finish().await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn dropped_nomad_calls_harm_no_other_call() {
    let pki = Pki::new();
    let server = NomadServer::start(&pki, Release::Current).await;
    let keys = pki.keys("client.global.nomad").await;
    let nomad = server.client(&keys).options(no_retries()).build().unwrap();
    let index = nomad.jobs().indexed().await.unwrap().index;
    let block = move |nomad: &Nomad| nomad.jobs().after(index, Duration::from_secs(60));
    let bystander = tokio::spawn(block(&nomad));
    let load = Load::start("Nomad", &nomad, |nomad| async move { nomad.leader().await });

    // More than a connection has streams, dropped before, during and after their sending.
    for round in 0..600 {
        let outcome = timeout(Duration::from_millis(round % 3), block(&nomad)).await;
        assert!(outcome.is_err(), "index {index} did not block: {outcome:?}");
    }
    server.register_job("default", "web").await;
    assert_eq!(soon("the blocked call", bystander).await.unwrap().unwrap().value[0].id, "web");
    load.finish().await;
    assert_eq!(keys.status().handshakes(HandshakeResult::Ok), 1, "the connection was replaced");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn nomad_sees_the_new_certificate_in_the_first_call_after_a_reload() {
    let pki = Pki::new();
    let server = NomadServer::start(&pki, Release::Current).await;
    let identity = pki.identity("client.global.nomad");
    let keys = identity.keys().await;
    // Nomad names the certificate only to callers that have no token.
    let nomad = Nomad::builder(&keys).address(server.address()).build().unwrap();
    for name in ["server.a.nomad", "server.b.nomad", "client.global.nomad"] {
        pki.reissue(&identity, name);
        keys.reload().await.unwrap();
        assert_eq!(nomad.call_json("ACL.WhoAmI", &()).await.unwrap()["Identity"]["TLSName"], name);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn ordinary_use_leaves_no_errors_in_the_log_of_nomad() {
    let pki = Pki::new();
    let server = NomadServer::start(&pki, Release::Current).await;
    let identity = pki.identity("client.global.nomad");
    let keys = identity.keys().await;
    let options = Options::new().keepalive(Duration::from_millis(500));
    let nomad = server.client(&keys).options(options).build().unwrap();

    // Streams end after an error, when too many are idle, after a probe, and at a rotation.
    fails_with(ErrorKind::Rejected, nomad.jobs().filter("(").await);
    let index = nomad.jobs().indexed().await.unwrap().index;
    let waits = (0..50).map(|_| nomad.jobs().after(index, Duration::from_millis(1600)));
    futures_util::future::try_join_all(waits).await.unwrap();
    nomad.ping().await.unwrap();
    pki.renew(&identity);
    keys.reload().await.unwrap();
    nomad.ping().await.unwrap();
    until("the old connection ends", async || keys.status().draining_connections() == 0).await;
    // One more round trip gives the server time to notice.
    nomad.jobs().await.unwrap();
    assert!(!server.process.log().contains("[ERROR] nomad.rpc"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_restarting_nomad_does_not_make_a_good_token_look_bad() {
    let pki = Pki::new();
    let mut server = NomadServer::start(&pki, Release::Current).await;
    server.register_job("default", "web").await;
    let options = Options::new().retry_window(Duration::from_secs(30));
    let nomad = server.client(&pki.keys("client.global.nomad").await).options(options);
    let nomad = nomad.build().unwrap();

    server.process.restart();
    let mut events = nomad.events().topic("Job", "*").watch();
    let (jobs, batch) = tokio::join!(nomad.jobs().indexed(), soon("an event", events.recv()));
    assert_eq!(jobs.unwrap().value[0].id, "web");
    assert_eq!(batch.unwrap().events[0].key, "web");
}
