//! The callers: reads, long polls and numbered writes, some slow, paused or cancelled.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use freshtls::http::Method;
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::cluster::{Epochs, Exposure};
use crate::local_client::{LocalClient, Outcome};
use crate::oracle::{Excuse, Tag, clock_ms};
use crate::run::Bug;
use crate::world::{CLIENTS, Client, Lane};

/// Makes one call after another until `stop`.
pub(crate) async fn call(lane: Arc<Lane>, caller: usize, mut rng: Rng, stop: CancellationToken) {
    let client = CLIENTS[caller % CLIENTS.len()];
    let (cluster, tally) = (&lane.clusters[client as usize], &lane.oracle.tally);
    let mut local = LocalClient::new(&lane, client);
    while !stop.is_cancelled() {
        let epochs = cluster.epochs();
        let hold_ms = if rng.u8(..50) == 0 { rng.u64(1..120) } else { 0 };
        let tag = new_tag(&lane, rng.u8(..3) == 0, hold_ms);
        // The same write follows, so an upload that passed for complete would be applied twice.
        if client == Client::Proxy && tag.write && rng.u8(..20) == 0 {
            local.abandon_upload(tag).await;
            tally.count("uploads abandoned");
        }
        // Only during a fault, since on a busy machine any call may miss a short limit.
        let hurried = rng.bool() && cluster.faulty_since(epochs);
        let mut sending = pin!(send(&lane, client, tag, hurried, &mut local));
        let outcome = match rng.u8(..40) {
            0 => tokio::time::timeout(Duration::from_millis(rng.u64(..10)), sending).await.ok(),
            // Only one caller of each client pauses, since it waits for the other.
            1 if caller < CLIENTS.len() => match poll_briefly(sending.as_mut(), &mut rng).await {
                Poll::Ready(outcome) => Some(outcome),
                Poll::Pending => {
                    tally.count("calls paused");
                    let other = &lane.progress[caller + CLIENTS.len()];
                    let goal = other.load(SeqCst) + 3;
                    let moved = || other.load(SeqCst) >= goal || stop.is_cancelled();
                    lane.until("calls beside a paused one", moved).await;
                    Some(sending.await)
                }
            },
            _ => Some(sending.await),
        };
        let exposure = match client {
            Client::Consul | Client::Vault if hurried => Exposure::Hurried,
            Client::Tunnel => Exposure::Tunnel,
            _ if tag.write => Exposure::Write,
            _ => Exposure::Read,
        };
        match outcome {
            Some(outcome) => judge(&lane, client, tag, outcome, epochs, exposure),
            None => tally.count("calls cancelled"),
        }
        tally.count("calls");
        tally.count(CALLS_BY_CLIENT[client as usize]);
        if tag.write {
            tally.count("calls that write");
        }
        if cluster.touched_since(epochs, exposure) {
            tally.count("calls that a fault may fail");
        }
        if tag.id.is_multiple_of(32) {
            lane.forget_records();
        }
        lane.progress[caller].fetch_add(1, SeqCst);
        // A call that fails at once must not starve the other tasks.
        tokio::task::coop::consume_budget().await;
    }
}

/// Keeps a blocking query open until `stop`. Each lasts for several rotations.
pub(crate) async fn poll(lane: Arc<Lane>, client: Client, mut rng: Rng, stop: CancellationToken) {
    loop {
        let epochs = lane.clusters[client as usize].epochs();
        let tag = new_tag(&lane, false, rng.u64(100..4000));
        let Some(outcome) = stop.run_until_cancelled(send_poll(&lane, client, tag)).await else {
            return;
        };
        if outcome.is_err() {
            sleep(Duration::from_millis(10)).await;
        }
        judge(&lane, client, tag, outcome, epochs, Exposure::Read);
        lane.oracle.tally.count("long polls");
    }
}

fn new_tag(lane: &Lane, write: bool, hold_ms: u64) -> Tag {
    let certificate = lane.oracle.version(lane.keys.current().leaf().unwrap().serial());
    Tag {
        id: lane.last_id.fetch_add(1, SeqCst) + 1,
        write,
        certificate: certificate.expect("only good certificates are loaded"),
        token: lane.token_version.load(SeqCst),
        overdue: lane.oracle.overdue(),
        answer_at: clock_ms() + hold_ms,
    }
}

fn judge(lane: &Lane, client: Client, tag: Tag, outcome: Outcome, began: Epochs, call: Exposure) {
    let cluster = &lane.clusters[client as usize];
    let excuse = if cluster.touched_since(began, call) {
        Excuse::Touched
    } else if cluster.faulty_since(began) {
        Excuse::Untouched
    } else {
        Excuse::NoFault
    };
    lane.oracle.judge_outcome(client, tag, outcome.map_err(|error| error.to_string()), excuse);
}

/// Takes `call` a few steps along its way.
async fn poll_briefly<F: Future>(mut call: Pin<&mut F>, rng: &mut Rng) -> Poll<F::Output> {
    for _ in 0..rng.u8(1..4) {
        let step = std::future::poll_fn(|cx| Poll::Ready(call.as_mut().poll(cx))).await;
        if step.is_ready() {
            return step;
        }
        tokio::task::yield_now().await;
    }
    Poll::Pending
}

async fn send(
    lane: &Lane,
    client: Client,
    tag: Tag,
    hurried: bool,
    local: &mut LocalClient,
) -> Outcome {
    let method = |write| if tag.write { write } else { Method::GET };
    let mut request = match client {
        Client::Proxy | Client::Tunnel => return local.send(tag).await,
        Client::Nomad => {
            let method = if tag.write { "Job.Dispatch" } else { "Job.GetJob" };
            return Ok(lane.nomad.call(method, &json!({"Tag": tag.to_string()})).await?);
        }
        Client::Consul => lane.consul.request(method(Method::PUT), &format!("event/fire/{tag}")),
        Client::Vault => lane.vault.request(method(Method::POST), &format!("secret/{tag}")),
    };
    if tag.write {
        request = request.body("{}");
    }
    if hurried {
        request = request.timeout(Duration::from_millis(60));
    }
    if lane.bug == Some(Bug::RepeatsWrites) {
        request = request.repeatable();
    }
    Ok(request.send().await?.json()?)
}

async fn send_poll(lane: &Lane, client: Client, tag: Tag) -> Outcome {
    if client == Client::Nomad {
        let wait = Duration::from_secs(60).as_nanos() as u64;
        let arguments = json!({"Tag": tag.to_string(), "MinQueryIndex": 1, "MaxQueryTime": wait});
        return Ok(lane.nomad.call("Job.GetJob", &arguments).await?);
    }
    let path = format!("kv/{tag}?index=1&wait=60s");
    Ok(lane.consul.request(Method::GET, &path).send().await?.json()?)
}

const CALLS_BY_CLIENT: [&str; CLIENTS.len()] =
    ["calls to Nomad", "calls to Consul", "calls to Vault", "calls by proxy", "calls by tunnel"];
