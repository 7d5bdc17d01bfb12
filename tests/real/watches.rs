//! Streams of changes, across rotations and a restart.

use freshtls::{ErrorKind, Watch};
use futures_util::StreamExt;
use tokio::sync::mpsc;

use crate::support::*;

const RESTART_IN_ROUND: usize = 2;

/// Keeps `watch` polled while the test does other things. Errors are items, and are skipped.
fn in_background<T: Send + 'static>(mut watch: Watch<T>) -> mpsc::UnboundedReceiver<T> {
    let (sender, items) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            match watch.recv().await {
                Ok(item) => drop(sender.send(item)),
                Err(error) => println!("the watch reported: {error}"),
            }
        }
    });
    items
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_consul_watch_misses_nothing_across_rotations_and_a_restart() {
    let pki = Pki::new();
    let (mut server, identity) = (ConsulAgent::start(&pki).await, pki.identity("agent"));
    let keys = identity.keys().await;
    let mut seen = in_background(server.client(&keys).build().unwrap().kv_keys("app/").watch());
    let mut written = Vec::new();
    assert_eq!(soon("the first value", seen.recv()).await.unwrap().value, written);
    for round in 0..5 {
        pki.renew(&identity);
        keys.reload().await.unwrap();
        if round == RESTART_IN_ROUND {
            server.restart().await;
        }
        written.push(format!("app/{round}"));
        server.admin.kv_put(&written[round], "x").await.unwrap();
        assert_eq!(soon("the change", seen.recv()).await.unwrap().value, written);
    }
    until("old connections end", async || keys.status().draining_connections() == 0).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn current_nomad_streams_each_event_once_across_rotations_and_a_restart() {
    nomad_streams(Release::Current).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn old_nomad_streams_each_event_once_across_rotations_and_a_restart() {
    nomad_streams(Release::Old).await;
}

async fn nomad_streams(release: Release) {
    let pki = Pki::new();
    let mut server = NomadServer::start(&pki, release).await;
    let identity = pki.identity("client.global.nomad");
    let keys = identity.keys().await;
    let nomad = server.client(&keys).build().unwrap();
    let mut batches = in_background(nomad.events().topic("Job", "*").watch());
    let mut lists = in_background(nomad.jobs().watch());
    let (mut written, mut seen, mut index) = (Vec::new(), Vec::new(), 0);
    for round in 0..5 {
        for step in ["before", "after"] {
            written.push(format!("job-{round}-{step}"));
            server.register_job("default", written.last().unwrap()).await;
            if step == "before" {
                pki.renew(&identity);
                keys.reload().await.unwrap();
                if round == RESTART_IN_ROUND {
                    server.restart().await;
                }
            }
        }
        while seen.len() < written.len() {
            let batch = soon("an event", batches.recv()).await.unwrap();
            assert!(batch.index >= index, "{batch:?} came after index {index}");
            index = batch.index;
            let registered = batch.events.into_iter().filter(|event| event.kind == "JobRegistered");
            seen.extend(registered.map(|event| event.key));
        }
        assert_eq!(seen, written);
        while soon("the list", lists.recv()).await.unwrap().value.len() < written.len() {}
        until("the stream leaves the old certificate", async || {
            keys.status().draining_connections() == 0
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn nomad_streams_every_batch_of_an_index_also_across_rotations() {
    let pki = Pki::new();
    let server = NomadServer::start(&pki, Release::Current).await;
    let identity = pki.identity("client.global.nomad");
    let keys = identity.keys().await;
    let events = server.client(&keys).build().unwrap().events();
    let mut batches = in_background(events.topic("Job", "*").topic("Evaluation", "*").watch());
    for number in 0..5 {
        let id = format!("job-{number}");
        server.register_job("default", &id).await;
        // A registration and its pending evaluation share one index.
        let (mut jobs, mut evaluations) = (Vec::new(), Vec::new());
        while jobs.is_empty() || evaluations.is_empty() {
            for event in soon("an event", batches.recv()).await.unwrap().events {
                let evaluation = &event.payload["Evaluation"];
                if event.kind == "JobRegistered" && event.topic == "Job" {
                    jobs.push(event.key);
                } else if evaluation["Status"] == "pending" {
                    evaluations.push(evaluation["JobID"].as_str().unwrap().to_owned());
                }
            }
        }
        assert_eq!((jobs, evaluations), (vec![id.clone()], vec![id]));
        pki.renew(&identity);
        keys.reload().await.unwrap();
        until("the stream has moved", async || keys.status().draining_connections() == 0).await;
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_restored_snapshot_is_announced_and_the_stream_goes_on() {
    let pki = Pki::new();
    let server = NomadServer::start(&pki, Release::Current).await;
    server.register_job("default", "kept").await;
    let snapshot = server.send("GET", "operator/snapshot", Vec::new()).await;
    server.register_job("default", "undone").await;
    let mut events = server.admin.events().topic("Job", "*").watch();
    let mut wait_for = async |job: &str| {
        let mut errors = Vec::new();
        loop {
            match soon(job, events.next()).await.unwrap() {
                Ok(batch) if batch.events.iter().any(|event| event.key == job) => return errors,
                Ok(_) => {}
                Err(error) => errors.push(error),
            }
        }
    };
    assert!(wait_for("undone").await.is_empty());

    server.send("PUT", "operator/snapshot", snapshot).await;
    server.register_job("default", "later").await;
    let errors = wait_for("later").await;
    assert!(errors.iter().any(|error| error.kind() == ErrorKind::Unconfirmed), "{errors:?}");
}
