//! What an operator does to a site: new certificates, CRLs, CAs and routes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use fastrand::Rng;
use freshtls::Timestamp;
use freshtls::testing::{Authority, Issued, Leaf};
use tokio::time::timeout;

use super::callers::{Callers, Client};
use super::doomed_server::judge_withdrawal;
use super::http2::Http2Client;
use super::request::{Request, Way};
use super::run::Bug;
use super::site::{INBOUND, OUTBOUND, Site};
use crate::faults::authority;
use crate::oracle::{Violation, serial_of};

pub(super) struct Operator {
    site: Arc<Site>,
    clients_ca: Authority,
    /// Of the route file.
    edition: usize,
    rng: Rng,
}

impl Operator {
    pub(super) fn new(site: Arc<Site>, clients_ca: Authority, rng: Rng) -> Self {
        Self { site, clients_ca, edition: 0, rng }
    }

    pub(super) async fn rotate(&self) {
        let site = &self.site;
        let next = site.ca.issue(Leaf::server());
        let version = site.oracle.next_version();
        site.oracle.issued(&serial_of(next.certificate().der()));
        self.publish(|| site.layout.dir.rotate(&next)).await;
        for route in site.proxy.routes() {
            assert_eq!(route["identity"]["certificate"]["serial"], next.serial());
        }
        site.certificate.store(version, SeqCst);
        site.count("rotations");
    }

    pub(super) async fn revoke_a_client(&self) {
        let site = &self.site;
        let doomed = Arc::new(self.clients_ca.issue(Leaf::client()));
        let listed: &[&Issued] =
            if site.plan.bug == Some(Bug::MissesRevocation) { &[] } else { &[&doomed] };
        self.expel(&doomed, || site.layout.write_crl(&self.clients_ca, listed)).await;
        site.count("clients revoked");
    }

    pub(super) async fn revoke_a_server(&self) {
        let site = &self.site;
        let served = site.ca.issue(Leaf::server());
        let listed: &[&Issued] =
            if site.plan.bug == Some(Bug::MissesServersRevocation) { &[] } else { &[&served] };
        let is_revoked = AtomicBool::new(false);
        let revoke = async {
            self.publish(|| site.layout.write_crl(&site.ca, listed)).await;
            is_revoked.store(true, SeqCst);
        };
        judge_withdrawal(site, &served, revoke, || is_revoked.load(SeqCst)).await;
        site.count("servers revoked");
    }

    pub(super) async fn let_a_server_expire(&self) {
        let site = &self.site;
        let from_now = |seconds| Timestamp::from_unix(Timestamp::now().unix() + seconds);
        let end = from_now(2);
        let real_end = if site.plan.bug == Some(Bug::MissesExpiry) { from_now(600) } else { end };
        let served = site.ca.issue(Leaf::server().valid(from_now(-30), real_end));
        judge_withdrawal(site, &served, async {}, || Timestamp::now() > end).await;
        site.count("servers expired");
    }

    /// The callers move to the new CA while both are trusted. One client stays behind.
    pub(super) async fn replace_clients_ca(&mut self, callers: &Callers) {
        let next = authority(&mut self.rng);
        let site = &self.site;
        let roots = site.ca.root_pem() + &next.root_pem();
        let with_old = roots.clone() + &self.clients_ca.root_pem();
        self.publish(|| site.layout.dir.set_ca(&with_old)).await;
        *site.credentials.lock().unwrap() = Arc::new(next.issue(Leaf::client()));
        callers.turn_over().await;

        let doomed = Arc::new(self.clients_ca.issue(Leaf::client()));
        self.expel(&doomed, || site.layout.dir.set_ca(&roots)).await;
        site.count("CAs replaced");
        self.clients_ca = next;
    }

    /// Sends both routes to their other servers, under a crowd of busy and of mostly idle clients.
    pub(super) async fn change_routes(&mut self) {
        let site = self.site.clone();
        let busy = Callers::start(&site, 8, 0..20, &mut self.rng);
        // Some pauses are shorter than a drain's grace, and some longer.
        let idle = Callers::start(&site, 4, 100..500, &mut self.rng);
        busy.advance(1).await;

        let turn = (self.edition + 1) % 2;
        let targets = [OUTBOUND, INBOUND].map(|route| &site.layout.targets[route][turn]);
        let calls_before = targets.map(|server| server.calls.load(SeqCst));
        self.edit_routes().await;
        for (server, before) in targets.iter().zip(calls_before) {
            site.until("a call at the new server", || server.calls.load(SeqCst) > before).await;
        }
        busy.turn_over().await;
        busy.stop().await;
        idle.advance(1).await;
        idle.stop().await;
        site.count("route changes");
    }

    pub(super) async fn edit_routes(&mut self) {
        self.edition += 1;
        self.site.layout.write_routes(self.edition);
        self.site.proxy.hang_up();
        let routes = 4 + self.edition % 2;
        self.site.until("the new routes", || self.site.proxy.routes().len() == routes).await;
    }

    /// `write` withdraws the trust in `doomed`, which has a request open in each version of HTTP.
    async fn expel(&self, doomed: &Arc<Issued>, write: impl FnOnce()) {
        let site = &self.site;
        let ways = [Way::InboundHttp1, Way::InboundHttp2];
        let mut open = Vec::new();
        for way in ways {
            let site = site.clone();
            let doomed = doomed.clone();
            open.push(tokio::spawn(async move {
                let request = Request::get(format!("/hold/{}", site.step()));
                Client::new(way, &Http2Client::default()).send(&site, &doomed, &request).await
            }));
        }
        site.until("the doomed client", || site.servers.arrived.load(SeqCst) >= 2).await;
        self.publish(write).await;

        for (way, call) in ways.into_iter().zip(open) {
            // The server holds the request, so only a cut ends it.
            if timeout(site.cut_bound(), call).await.is_err() {
                site.report(Violation::Admitted, way, "its open request was not cut");
            }
            let request = Request::tagged(site.new_tag(way, true, 0));
            let mut client = Client::new(way, &Http2Client::default());
            if let Ok(reply) = client.send(site, doomed, &request).await {
                site.report(Violation::Admitted, way, &format!("it got {} anew", reply.status));
            }
        }
    }

    /// Waits until every route has taken what `write` wrote.
    async fn publish(&self, write: impl FnOnce()) {
        let generations = || -> Vec<u64> {
            let routes = self.site.proxy.routes();
            routes.iter().map(|route| route["identity"]["generation"].as_u64().unwrap()).collect()
        };
        let before = generations();
        write();
        let has_moved = || generations().iter().zip(&before).all(|(now, then)| now > then);
        self.site.until("a new generation", has_moved).await;
    }
}
