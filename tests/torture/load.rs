//! The callers: reads and numbered writes, some slow and some cancelled.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use freshtls::http::Method;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::oracle::Tag;
use crate::run::Bug;
use crate::world::{CLIENTS, Client, Lane};

type Outcome = Result<String, Box<dyn Error + Send + Sync>>;
type Local = Option<BufReader<TcpStream>>;

/// Makes one call after another until `stop`.
pub(crate) async fn call(lane: Arc<Lane>, caller: usize, mut rng: Rng, stop: CancellationToken) {
    let client = CLIENTS[caller % CLIENTS.len()];
    let (cluster, tally) = (&lane.clusters[client as usize], &lane.oracle.tally);
    let mut local = None;
    while !stop.is_cancelled() {
        let epoch = cluster.epoch();
        let certificate = lane.oracle.version(lane.keys.current().leaf().unwrap().serial());
        let tag = Tag {
            id: lane.last_id.fetch_add(1, SeqCst) + 1,
            write: rng.u8(..3) == 0,
            certificate: certificate.expect("only good certificates are loaded"),
            token: lane.token_version.load(SeqCst),
            hold_ms: if rng.u8(..50) == 0 { rng.u64(1..120) } else { 0 },
        };
        let (cancel, patience) = (rng.u8(..40) == 0, Duration::from_millis(rng.u64(..10)));
        // Only during a fault, since on a busy machine any call may miss a short limit.
        let hurried = rng.bool() && cluster.faulty_since(epoch);
        let outcome = tokio::select! {
            biased;
            outcome = send(&lane, client, tag, hurried, &mut local) => Some(outcome),
            () = async { tokio::time::sleep(patience).await }, if cancel => None,
        };
        let during_fault = cluster.faulty_since(epoch);
        match outcome.map(|outcome| outcome.map_err(|error| error.to_string())) {
            Some(outcome) => lane.oracle.judge_outcome(client, tag, outcome, during_fault),
            None => tally.count("calls cancelled"),
        }
        tally.count("calls");
        tally.count(
            ["calls to Nomad", "calls to Consul", "calls to Vault", "calls by proxy"]
                [client as usize],
        );
        if tag.write {
            tally.count("calls that write");
        }
        if during_fault {
            tally.count("calls during a fault");
        }
        if tag.id.is_multiple_of(32) {
            lane.audit();
        }
        lane.progress[caller].fetch_add(1, SeqCst);
        // A call that fails at once must not starve the other tasks.
        tokio::task::coop::consume_budget().await;
    }
}

async fn send(lane: &Lane, client: Client, tag: Tag, hurried: bool, local: &mut Local) -> Outcome {
    let method = |write| if tag.write { write } else { Method::GET };
    let mut request = match client {
        Client::Proxy => return by_proxy(lane, tag, local).await,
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

/// A raw client that never retries, so it hides nothing that the proxy drops.
async fn by_proxy(lane: &Lane, tag: Tag, kept: &mut Local) -> Outcome {
    // Taken, so that a cancelled call closes it.
    let mut stream = match kept.take() {
        Some(stream) => stream,
        None => BufReader::new(TcpStream::connect(lane.proxy.routes().remove(0).listen).await?),
    };
    let (method, rest) =
        if tag.write { ("PUT", "content-length: 2\r\n\r\n{}") } else { ("GET", "\r\n") };
    let headers = format!("host: localhost\r\nx-consul-token: token-{}\r\n", tag.token);
    stream.write_all(format!("{method} /{tag} HTTP/1.1\r\n{headers}{rest}").as_bytes()).await?;
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head).await? == 0 {
            return Err("the proxy closed the connection".into());
        }
    }
    head.make_ascii_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.ok_or_else(|| format!("no length in {head}"))?.parse()?];
    stream.read_exact(&mut body).await?;
    *kept = (!head.contains("connection: close")).then_some(stream);
    if !head.starts_with("http/1.1 200") {
        return Err(format!("{head}{}", String::from_utf8_lossy(&body)).into());
    }
    Ok(serde_json::from_slice(&body)?)
}
