//! The well-behaved clients, each of whose calls must be answered.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use freshtls::testing::Issued;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::http1::Http1Client;
use super::http2::Http2Client;
use super::request::{Failure, Reply, Request, WAYS, Way};
use super::site::Site;
use crate::oracle::Violation;

pub(super) enum Client {
    Http1(Http1Client),
    Http2(Http2Client),
}

impl Client {
    /// Over HTTP/2 it uses the connection of `shared`.
    pub(super) fn new(way: Way, shared: &Http2Client) -> Self {
        match way {
            Way::Outbound | Way::InboundHttp1 => Self::Http1(Http1Client::new(way)),
            Way::InboundHttp2 => Self::Http2(shared.clone()),
        }
    }

    pub(super) async fn send(
        &mut self,
        site: &Site,
        credentials: &Arc<Issued>,
        request: &Request,
    ) -> Result<Reply, Failure> {
        match self {
            Self::Http1(client) => client.send(site, credentials, request).await,
            Self::Http2(client) => client.send(site, credentials, request).await,
        }
    }

    pub(super) async fn stall(&mut self, site: &Site, request: &Request) -> Result<(), Failure> {
        match self {
            Self::Http1(client) => client.stall(site, request).await,
            Self::Http2(client) => client.stall(site, request).await,
        }
    }
}

/// Clients that call until they are stopped.
pub(super) struct Callers {
    site: Arc<Site>,
    /// The one connection of those that speak HTTP/2.
    pub(super) http2: Http2Client,
    progress: Vec<Arc<Progress>>,
    stop: CancellationToken,
    tasks: JoinSet<()>,
}

#[derive(Default)]
struct Progress {
    ended: AtomicU64,
    blocked: AtomicU64,
}

impl Callers {
    /// `each` clients for each way, which rest for `pause_ms` between two calls.
    pub(super) fn start(
        site: &Arc<Site>,
        each: usize,
        pause_ms: Range<u64>,
        rng: &mut Rng,
    ) -> Self {
        let mut callers = Self {
            site: site.clone(),
            http2: Http2Client::default(),
            progress: Vec::new(),
            stop: CancellationToken::new(),
            tasks: JoinSet::new(),
        };
        for way in WAYS.repeat(each) {
            let caller = Caller {
                site: site.clone(),
                way,
                client: Client::new(way, &callers.http2),
                progress: Arc::default(),
                rng: rng.fork(),
            };
            callers.progress.push(caller.progress.clone());
            callers.tasks.spawn(caller.run(pause_ms.clone(), callers.stop.clone()));
        }
        callers
    }

    /// Waits until each has ended `calls` more calls. The first may have begun before now.
    pub(super) async fn advance(&self, calls: u64) {
        let goals: Vec<_> = self.progress.iter().map(|it| it.ended.load(SeqCst) + calls).collect();
        let blocked = || self.progress.iter().map(|it| it.blocked.load(SeqCst)).sum::<u64>();
        let blocked_before = blocked();
        let moved = || self.progress.iter().zip(&goals).all(|(it, n)| it.ended.load(SeqCst) >= *n);
        // A blocked call is on record, and the next would only wait as long again.
        self.site.until("every caller", || moved() || blocked() > blocked_before).await;
    }

    /// Waits until each has made a whole read and a whole write that began after now.
    pub(super) async fn turn_over(&self) {
        self.advance(3).await;
    }

    /// Each ends its call first.
    pub(super) async fn stop(self) {
        self.stop.cancel();
        self.tasks.join_all().await;
        self.http2.close().await;
    }
}

struct Caller {
    site: Arc<Site>,
    way: Way,
    client: Client,
    progress: Arc<Progress>,
    rng: Rng,
}

impl Caller {
    async fn run(mut self, pause_ms: Range<u64>, stop: CancellationToken) {
        while !stop.is_cancelled() {
            self.call().await;
            self.progress.ended.fetch_add(1, SeqCst);
            match self.rng.u64(pause_ms.clone()) {
                // A call that fails at once must not starve the other tasks.
                0 => tokio::task::coop::consume_budget().await,
                ms => drop(stop.run_until_cancelled(sleep(Duration::from_millis(ms))).await),
            }
        }
    }

    async fn call(&mut self) {
        let site = &self.site;
        let write = self.progress.ended.load(SeqCst).is_multiple_of(2);
        let hold_ms = if self.rng.u8(..30) == 0 { self.rng.u64(1..60) } else { 0 };
        let tag = site.new_tag(self.way, write, hold_ms);
        let request = Request::tagged(tag);
        let credentials = site.credentials();
        let began = Instant::now();
        let sending = self.client.send(site, &credentials, &request);
        let harm = |what: String| site.report(Violation::Harmed, self.way, &what);
        match timeout(site.call_bound(), sending).await {
            Ok(Ok(reply)) if reply.status == 200 && reply.body == tag.to_string() => {
                let took = began.elapsed().as_millis() as u64;
                site.oracle.tally.keep_highest("ms for an answer, at most", took);
            }
            Ok(Ok(reply)) => harm(format!("{tag} got {} {}", reply.status, reply.body.trim())),
            Ok(Err(error)) => harm(format!("{tag} failed: {error}")),
            Err(_) => {
                site.report(Violation::Blocked, self.way, &format!("{tag} got no answer"));
                self.progress.blocked.fetch_add(1, SeqCst);
            }
        }
        site.count("calls");
        site.count(match self.way {
            Way::Outbound => "calls outbound",
            Way::InboundHttp1 => "calls inbound over HTTP/1.1",
            Way::InboundHttp2 => "calls inbound over HTTP/2",
        });
    }
}
