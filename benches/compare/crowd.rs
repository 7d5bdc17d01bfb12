//! Many callers on one client of an HTTP/1.1 server, with and without a rotation every second.

use std::time::{Duration, Instant};

use freshtls::Keyloader;
use freshtls::http::Client;
use freshtls::testing::{CertDir, Leaf, Writer};
use tokio::task::JoinSet;

use crate::measure::quantile;
use crate::rig::Rig;

pub(crate) async fn run(rig: &Rig) {
    let mut rounds = Vec::new();
    for _ in 0..5 {
        let (few, few_rotating) = (load(rig, 50, false).await, load(rig, 50, true).await);
        let (many, many_rotating) = (load(rig, 1000, false).await, load(rig, 1000, true).await);
        rounds.push([
            many.calls / few.calls,
            many_rotating.calls / many.calls,
            few_rotating.p99 / few.p99,
        ]);
    }
    println!("\nMany callers of an HTTP/1.1 server");
    let titles = [
        "throughput of 1,000 against 50",
        "throughput of 1,000, rotating against not",
        "p99 of 50, rotating against not",
    ];
    for (index, title) in titles.into_iter().enumerate() {
        let [low, middle, high] = [0.0, 0.5, 1.0]
            .map(|part| quantile(rounds.iter().map(|round| round[index]).collect(), part));
        println!("  {title:<44} {middle:.2}  (from {low:.2} to {high:.2})");
    }
}

struct Outcome {
    calls: f64,
    p99: f64,
}

/// Two seconds on a new client, after one to warm up.
async fn load(rig: &Rig, callers: usize, rotates: bool) -> Outcome {
    let dir = CertDir::new(Writer::Rename, &rig.issued, &rig.ca.root_pem());
    let keys = Keyloader::builder(dir.files()).start().await.unwrap();
    let (client, mut tasks) = (Client::builder(&keys, rig.url()).build().unwrap(), JoinSet::new());
    let renewals: Vec<_> =
        (0..2).filter(|_| rotates).map(|_| rig.ca.issue(Leaf::client())).collect();
    let start = Instant::now() + Duration::from_secs(1);
    for _ in 0..callers {
        let client = client.clone();
        tasks.spawn(async move {
            let mut latencies = Vec::new();
            while start.elapsed() < Duration::from_secs(2) {
                let sent = Instant::now();
                client.get("/").await.unwrap().into_body().bytes(100).await.unwrap();
                latencies.extend((sent > start).then(|| sent.elapsed().as_secs_f64()));
            }
            latencies
        });
    }
    // On a thread, since the writer is another process and holds up no caller.
    let writer = std::thread::spawn(move || {
        for (second, next) in (0..).zip(renewals) {
            std::thread::sleep((start + Duration::from_secs(second)) - Instant::now());
            dir.rotate(&next);
        }
        dir
    });
    let latencies = tasks.join_all().await.concat();
    writer.join().unwrap();
    assert_eq!(keys.current().number(), if rotates { 3 } else { 1 });
    Outcome { calls: latencies.len() as f64, p99: quantile(latencies, 0.99) }
}
