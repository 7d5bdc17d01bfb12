//! Nomad's event stream, when the server's buffer has moved on without it.

use freshtls::nomad::EventBatch;
use freshtls::{Error, ErrorKind, Nomad, Watch};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn current_nomad_says_when_events_may_be_missing() {
    overflows(Release::Current).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn old_nomad_says_when_events_may_be_missing() {
    overflows(Release::Old).await;
}

async fn overflows(release: Release) {
    let pki = Pki::new();
    // A scheduler that lags would push the last jobs out of the buffer with events of its own.
    let extra = "server { event_buffer_size = 20, num_schedulers = 0 }".into();
    let config = NomadConfig { release, extra, ..NomadConfig::default() };
    let server = NomadServer::start_with(&pki, &config).await;
    let (address, link) = relay(server.address()).await;
    let identity = pki.identity("client.global.nomad");
    let keys = identity.keys().await;
    let nomad = Nomad::builder(&keys).address(address).token(token(NomadServer::ROOT_TOKEN));
    let nomad = nomad.build().unwrap();
    let flood = async |prefix: &str| {
        for number in 0..25 {
            server.register_job("default", &format!("{prefix}-{number}")).await;
        }
    };
    let cut = async || {
        link.send_replace(false);
        until("the relay has closed its connections", async || link.receiver_count() == 1).await;
    };

    let mut all = nomad.events().topic("Job", "*").watch();
    server.register_job("default", "first").await;
    assert_eq!(gaps_before(&mut all, "first").await, 0);
    cut().await;
    server.register_job("default", "buffered").await;
    link.send_replace(true);
    assert_eq!(gaps_before(&mut all, "buffered").await, 0, "the buffer held the whole outage");

    cut().await;
    flood("lost").await;
    link.send_replace(true);
    assert_says(&next_gap(&mut all).await, &["events may be missing", "event_buffer_size"]);
    assert_eq!(gaps_before(&mut all, "lost-24").await, 0);
    drop(all);

    // A subscription that starts at an index says whether the server still has what followed it.
    let listed = nomad.call_json("Job.List", &()).await.unwrap();
    let index_of = |id: &str| {
        let job = listed["Jobs"].as_array().unwrap().iter().find(|job| job["ID"] == id);
        job.unwrap()["JobModifyIndex"].as_u64().unwrap()
    };
    let from = |index| nomad.events().topic("Job", "*").starting_at(index).watch();
    let mut too_old = from(index_of("buffered"));
    next_gap(&mut too_old).await;
    assert_eq!(gaps_before(&mut too_old, "lost-24").await, 0);
    for start in [index_of("lost-23"), index_of("lost-23") + 1] {
        assert_eq!(gaps_before(&mut from(start), "lost-24").await, 0);
    }
    drop(too_old);

    // The server has dropped this job's only event, so no later batch gives the gap away.
    let few = nomad.events().topic("Job", "seen").topic("Job", "unseen").topic("Job", "last");
    let mut few = few.watch();
    server.register_job("default", "seen").await;
    assert_eq!(gaps_before(&mut few, "seen").await, 0);
    cut().await;
    server.register_job("default", "unseen").await;
    flood("other").await;
    link.send_replace(true);
    next_gap(&mut few).await;

    // A rotation is no outage, though the server has long dropped our latest event.
    pki.renew(&identity);
    keys.reload().await.unwrap();
    let write = async {
        until("the stream has moved", async || keys.status().draining_connections() == 0).await;
        server.register_job("default", "last").await;
    };
    assert_eq!(tokio::join!(gaps_before(&mut few, "last"), write).0, 0);
}

/// How often the watch reports a gap until it yields an event of `job`.
async fn gaps_before(events: &mut Watch<EventBatch>, job: &str) -> usize {
    let mut gaps = 0;
    loop {
        match soon(job, events.recv()).await {
            Ok(batch) if batch.events.iter().any(|event| event.key == job) => return gaps,
            Ok(_) => {}
            Err(error) => gaps += usize::from(error.kind() == ErrorKind::Unconfirmed),
        }
    }
}

/// The report must come before any event from beyond the gap.
async fn next_gap(events: &mut Watch<EventBatch>) -> Error {
    loop {
        match soon("the report of a gap", events.recv()).await {
            Err(error) if error.kind() == ErrorKind::Unconfirmed => return error,
            Err(_) => {}
            Ok(batch) => {
                assert!(batch.events.iter().all(|it| !it.key.starts_with("lost")), "{batch:?}")
            }
        }
    }
}

/// Passes connections on to `server` while the link is true. Each holds a receiver of the link.
async fn relay(server: String) -> (String, watch::Sender<bool>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (link, state) = watch::channel(true);
    tokio::spawn(async move {
        let mut connections = JoinSet::new();
        loop {
            let (mut near, _) = listener.accept().await.unwrap();
            let mut far = TcpStream::connect(&server).await.unwrap();
            let mut state = state.clone();
            connections.spawn(async move {
                tokio::select! {
                    _ = state.wait_for(|is_up| !is_up) => {}
                    _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                }
            });
        }
    });
    (address, link)
}
