//! Badly behaved clients. Each keeps it up until the well-behaved ones have made further calls.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::task::JoinSet;
use tokio::time::timeout;

use super::callers::{Callers, Client};
use super::http2::Http2Client;
use super::request::{Request, Way};
use super::site::Site;
use crate::oracle::Violation;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mischief {
    StalledUploads,
    StalledReaders,
    Vanishing,
    LargeHeads,
}

/// Its stalled requests vanish when it is dropped.
pub(super) struct Neighbour<'a> {
    site: &'a Arc<Site>,
    callers: &'a Callers,
    way: Way,
    stalled: JoinSet<()>,
}

impl<'a> Neighbour<'a> {
    pub(super) fn new(site: &'a Arc<Site>, callers: &'a Callers, way: Way) -> Self {
        Self { site, callers, way, stalled: JoinSet::new() }
    }

    pub(super) async fn commit(&mut self, mischief: Mischief) {
        match mischief {
            Mischief::StalledUploads => self.stall_uploads().await,
            Mischief::StalledReaders => self.stall_readers().await,
            Mischief::Vanishing => self.vanish().await,
            Mischief::LargeHeads => self.send_large_heads().await,
        }
        self.callers.turn_over().await;
    }

    /// Uploads that the server does not read, and uploads that their client does not finish.
    async fn stall_uploads(&mut self) {
        let held = self.held_request();
        let length = 2 << 20;
        let blocking_query = format!("{}?index=1&wait=60s", held.path);
        let requests = vec![
            Request { length, sent: length, ..held.clone() },
            Request { length, sent: length, path: blocking_query, ..held.clone() },
            Request { length, sent: 100 << 10, ..held },
        ];
        self.stall(requests, &Http2Client::default(), "uploads stalled").await;
        self.callers.turn_over().await;
    }

    /// Short lines fill a connection with frames, and large chunks fill it with bytes.
    async fn stall_readers(&mut self) {
        let site = self.site;
        let stream = |size, count| Request::get(format!("/stream/{}/{size}/{count}", site.step()));
        // Only on the outbound route do they share a connection with the callers.
        let readers = if self.way == Way::Outbound { 40 } else { 4 };
        let mut requests = vec![stream(100, site.plan.lines); readers];
        requests.extend([stream(16 << 10, 2000), stream(16 << 10, 2000)]);
        self.stall(requests, &Http2Client::default(), "readers stalled").await;
        // Until every buffer on the way is full.
        loop {
            let sent = site.servers.chunks_sent.load(SeqCst);
            self.callers.turn_over().await;
            if site.servers.chunks_sent.load(SeqCst) == sent {
                return;
            }
        }
    }

    /// Clients give up on a silent server, whose handlers run on.
    async fn vanish(&mut self) {
        let (waves, size) = match self.way {
            // More than the handlers that an upstream allows one connection.
            Way::Outbound => (6, 50),
            Way::InboundHttp1 => (1, 10),
            Way::InboundHttp2 => (1, 50),
        };
        let request = self.held_request();
        let callers = self.callers;
        for _ in 0..waves {
            self.stall(vec![request.clone(); size], &callers.http2, "requests abandoned").await;
            self.stalled.shutdown().await;
            callers.turn_over().await;
        }
        if self.way == Way::InboundHttp2 {
            // Whether the resets overtake the proxy is a race, so it is run several times.
            for _ in 0..3 {
                let burst = callers.http2.cancel_at_once(self.site, &request, size).await;
                if let Err(error) = burst {
                    self.site.report(Violation::Harmed, self.way, &error.to_string());
                }
                self.site.count("bursts of cancelled requests");
                callers.turn_over().await;
            }
        }
    }

    /// Each gets an answer of its own. Over HTTP/2 they go on the callers' connection.
    async fn send_large_heads(&self) {
        let site = self.site;
        // An upstream takes 8 KiB, a backend anything, and the proxy 64 KiB.
        let above_8_kib = if self.way == Way::Outbound { 431 } else { 200 };
        let heads = [
            ("é", 3_600, 200),
            ("é", 12_000, above_8_kib),
            ("c", 20_000, above_8_kib),
            ("c", 60_000, above_8_kib),
            ("c", 70_000, 431),
        ];
        for (letter, bytes, expected) in heads {
            let cookie = letter.repeat(bytes / letter.len()).into_bytes();
            let request = Request { cookie, ..Request::tagged(site.new_tag(self.way, false, 0)) };
            let credentials = site.credentials();
            let mut client = Client::new(self.way, &self.callers.http2);
            let sending = client.send(site, &credentials, &request);
            let got = match timeout(site.call_bound(), sending).await {
                Ok(Ok(reply)) if reply.status == expected => None,
                Ok(Ok(reply)) => Some(format!("{} {}", reply.status, reply.body.trim())),
                Ok(Err(error)) => Some(error.to_string()),
                Err(_) => Some("no answer".into()),
            };
            if let Some(got) = got {
                let what = format!("{bytes} bytes of {letter} got {got}, and not {expected}");
                site.report(Violation::Misjudged, self.way, &what);
            }
            site.count("large heads");
        }
    }

    /// Returns when the server has them all.
    async fn stall(&mut self, requests: Vec<Request>, http2: &Http2Client, what: &'static str) {
        let arrived = &self.site.servers.arrived;
        let goal = arrived.load(SeqCst) + requests.len() as u64;
        for request in requests {
            let site = self.site.clone();
            let mut client = Client::new(self.way, http2);
            // What becomes of it is its own affair.
            self.stalled.spawn(async move { drop(client.stall(&site, &request).await) });
            self.site.count(what);
        }
        self.site.until("the neighbours' requests", || arrived.load(SeqCst) >= goal).await;
    }

    fn held_request(&self) -> Request {
        Request::get(format!("/hold/{}", self.site.step()))
    }
}
