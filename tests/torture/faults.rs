//! What is done to a lane while it is under load.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fastrand::Rng;
use freshtls::Timestamp;
use freshtls::testing::{Authority, CertDir, Leaf};
use rustix::process::{Signal, getpid, kill_process};
use secrecy::ExposeSecret;
use tokio::time::{sleep, timeout};

use crate::cluster::{Exposure, Mood};
use crate::network::{NETWORK, Network, WAIT_BOUND};
use crate::oracle::Violation;
use crate::run::Bug;
use crate::world::{CLIENTS, Client, Lane, Trigger};

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Rotate,
    BadFile,
    RotateCa,
    Storm,
    ChangeToken,
    Restart,
    Stall,
    Reset,
    Kill,
    Refuse,
}

/// Steps are dealt from a shuffled deck, so that even a short run has each in its share.
const DECK: [(Step, usize); 10] = [
    (Step::Rotate, 16),
    (Step::BadFile, 3),
    (Step::RotateCa, 1),
    (Step::Storm, 1),
    (Step::ChangeToken, 3),
    (Step::Restart, 1),
    (Step::Stall, 1),
    (Step::Reset, 1),
    (Step::Kill, 1),
    (Step::Refuse, 1),
];

/// A run is not over until each of these has been counted.
pub(crate) const MUST_HAPPEN: [&str; 17] = [
    "bad files",
    "CA rotations",
    "renewals refused",
    "calls that fell back",
    "SIGHUP storms",
    "tokens pushed",
    "tokens written",
    "servers restarted",
    "servers stalled",
    "servers resetting",
    "servers dead",
    "servers refusing",
    "calls cancelled",
    "calls paused",
    "uploads abandoned",
    "long polls",
    "long polls sent again",
];

pub(crate) const MUST_HAPPEN_IN_NETWORK: [&str; 3] =
    ["servers silent", "servers sealed", "names moved"];

pub(crate) struct Tormentor {
    pub(crate) lane: Arc<Lane>,
    ca: Authority,
    rng: Rng,
    deck: Vec<Step>,
    calls_per_rotation: u64,
    /// The lane's calls as of its last rotation.
    calls: u64,
}

/// Leaves come from an intermediate, so that there is a chain to write in two parts.
pub(crate) fn authority(rng: &mut Rng) -> Authority {
    let number = rng.u32(..);
    Authority::new(&format!("root {number}")).intermediate(&format!("issuer {number}"))
}

impl Tormentor {
    pub(crate) fn new(lane: Lane, ca: Authority, rng: Rng, calls_per_rotation: u64) -> Self {
        Self { lane: Arc::new(lane), ca, rng, deck: Vec::new(), calls_per_rotation, calls: 0 }
    }

    pub(crate) async fn step(&mut self) {
        if let Some(network) = NETWORK.get() {
            return self.break_network(network).await;
        }
        if self.deck.is_empty() {
            self.deck = DECK.iter().flat_map(|(step, times)| vec![*step; *times]).collect();
            self.rng.shuffle(&mut self.deck);
        }
        match self.deck.pop().unwrap() {
            _ if self.lane.bug == Some(Bug::MissesFileEvents) => self.rotate().await,
            Step::Rotate if self.lane.bug == Some(Bug::NeverFailsOver) => {
                self.break_servers(Step::Refuse).await
            }
            // That bug needs a reset of the right server, which the deck alone deals too rarely.
            Step::Rotate if self.lane.bug == Some(Bug::RepeatsWrites) => {
                self.break_servers(Step::Reset).await
            }
            Step::Rotate if self.lane.bug == Some(Bug::FallsBackUnrecorded) => {
                self.rotate_ca().await
            }
            Step::Rotate => self.rotate_in_turn().await,
            Step::BadFile => self.bad_file().await,
            // That client would be refused as well as stale.
            Step::RotateCa if self.lane.bug == Some(Bug::LoadsOnce) => {}
            Step::RotateCa => self.rotate_ca().await,
            Step::Storm => drop(tokio::join!(self.storm(), self.rotate())),
            Step::ChangeToken => self.change_token().await,
            fault => self.break_servers(fault).await,
        }
    }

    /// Keeps rotations in step with calls, so that both are spread over the whole run.
    async fn rotate_in_turn(&mut self) {
        let calls = || self.lane.progress().iter().sum::<u64>();
        self.calls += self.calls_per_rotation;
        self.lane.until("calls", || calls() >= self.calls).await;
        self.rotate().await;
    }

    pub(crate) async fn rotate(&self) {
        let next = self.ca.issue(Leaf::client());
        self.lane.oracle.issued(next.serial());
        self.publish(|dir| dir.rotate(&next)).await;
        assert_eq!(self.lane.keys.current().leaf().unwrap().serial(), next.serial());
    }

    async fn publish(&self, write: impl FnOnce(&CertDir)) {
        let (lane, next) = (&self.lane, self.lane.keys.current().number() + 1);
        write(&lane.dir);
        match lane.trigger {
            Trigger::FileEvent => {}
            Trigger::Sighup => hang_up(),
            Trigger::Reload => {
                lane.keys.reload().await.unwrap();
                assert_eq!(lane.keys.current().number(), next, "{}", lane.name);
            }
        }
        lane.until("a new generation", || lane.keys.current().number() >= next).await;
        assert_eq!(lane.keys.current().number(), next, "{}: one write, two changes", lane.name);
        self.count("rotations");
    }

    /// Waits until each caller has made a whole call that began after now.
    async fn let_calls_turn_over(&self) {
        let before = self.lane.progress();
        let moved = || self.lane.progress().iter().zip(before).all(|(now, then)| *now >= then + 2);
        self.lane.until("every caller", moved).await;
    }

    async fn bad_file(&mut self) {
        let (dir, keys) = (&self.lane.dir, &self.lane.keys);
        let (good, other) = (keys.current().number(), self.ca.issue(Leaf::client()));
        let ago = |seconds: i64| Timestamp::from_unix(Timestamp::now().unix() - seconds);
        let file = self.rng.choice([dir.cert(), dir.key(), dir.ca()]).unwrap();
        // Written through any link, which the lane's writer expects to find again.
        match self.rng.u8(..5) {
            0 => fs::write(file, "").unwrap(),
            1 => fs::write(file, "garbage\n").unwrap(),
            2 => fs::write(&file, &fs::read(&file).unwrap()[..100]).unwrap(),
            3 => fs::write(dir.key(), other.key_pem()).unwrap(),
            _ => dir.rotate(&self.ca.issue(Leaf::client().valid(ago(7200), ago(3600)))),
        }
        assert!(keys.reload().await.is_err(), "{}: a bad file was taken", self.lane.name);
        self.let_calls_turn_over().await;
        assert_eq!(keys.current().number(), good);
        self.count("bad files");
        self.rotate_in_turn().await;
    }

    /// As an operator does it: each step has taken effect before the next.
    async fn rotate_ca(&mut self) {
        let next = authority(&mut self.rng);
        let both = self.ca.root_pem() + &next.root_pem();
        self.reconfigure_servers(&both);
        self.publish(|dir| dir.set_ca(&both)).await;
        self.let_calls_turn_over().await;

        let old = std::mem::replace(&mut self.ca, next);
        self.reconfigure_servers(&both);
        if self.lane.falls_back {
            self.renew_too_early(&old).await;
            self.reconfigure_servers(&both);
            self.lane
                .until("the end of the fall-back", || self.lane.keys.status().refusals().is_empty())
                .await;
        } else {
            self.rotate().await;
        }
        self.let_calls_turn_over().await;

        self.reconfigure_servers(&self.ca.root_pem());
        self.publish(|dir| dir.set_ca(&self.ca.root_pem())).await;
        self.count("CA rotations");
        // These three and the one of a storm did not wait for their turn.
        self.calls += 4 * self.calls_per_rotation;
    }

    /// Some servers trust only the `old` CA when the new leaf comes. That may fail no call.
    async fn renew_too_early(&mut self, old: &Authority) {
        let (identity, version) = (self.ca.issue(Leaf::server()), self.lane.oracle.next_version());
        for server in self.lane.clusters.iter().flat_map(|cluster| &cluster.servers) {
            if self.rng.bool() {
                server.reconfigure(&identity, &old.root_pem());
                // With that bug, the oracle is not told: to it, a willing server gets an old certificate.
                if self.lane.bug.is_none() {
                    server.refused.store(version, SeqCst);
                }
            }
        }
        self.rotate().await;
        self.let_calls_turn_over().await;
        self.count("renewals refused");
    }

    fn reconfigure_servers(&self, roots: &str) {
        let identity = self.ca.issue(Leaf::server());
        for server in self.lane.clusters.iter().flat_map(|cluster| &cluster.servers) {
            server.reconfigure(&identity, roots);
        }
    }

    async fn storm(&self) {
        for _ in 0..10 {
            (0..5).for_each(|_| hang_up());
            sleep(Duration::from_millis(2)).await;
        }
        self.count("SIGHUP storms");
    }

    async fn change_token(&self) {
        let lane = &self.lane;
        let version = lane.token_version.load(SeqCst) + 1;
        let secret = format!("token-{version}");
        if let Some(sender) = &lane.token_sender {
            sender.set(secret, None).unwrap();
            self.count("tokens pushed");
        } else {
            CertDir::replace(lane.dir.path().join("token"), format!("{secret}\n"));
            lane.until("the token", || lane.token.current().expose_secret() == secret).await;
            self.count("tokens written");
        }
        lane.token_version.store(version, SeqCst);
    }

    /// Hits one or both servers of one client.
    async fn break_servers(&mut self, fault: Step) {
        let lane = self.lane.clone();
        let cluster = self.rng.choice(&lane.clusters).unwrap();
        let servers = &cluster.servers[self.rng.choice([0..1, 1..2, 0..2]).unwrap()];
        let span = Duration::from_millis(self.rng.u64(20..120));
        let hits_both = servers.len() == 2;
        let (what, reach) = match fault {
            Step::Stall => ("servers stalled", Exposure::Hurried),
            Step::Restart => ("servers restarted", Exposure::Write),
            Step::Reset => ("servers resetting", Exposure::Write),
            Step::Kill => ("servers dead", Exposure::Write),
            // A refused request was never processed, so even a write goes to the other server.
            _ => ("servers refusing", Exposure::Tunnel),
        };
        let none_left = hits_both && !matches!(fault, Step::Stall | Step::Restart);
        let reach = if none_left { Exposure::Read } else { reach };
        let identity = self.ca.issue(Leaf::server());
        let fault = async {
            for server in servers {
                match fault {
                    Step::Stall => drop(server.mood.send_replace(Mood::Stalled)),
                    Step::Reset => drop(server.mood.send_replace(Mood::Resetting)),
                    Step::Restart => server.restart(),
                    Step::Kill => server.kill().await,
                    _ => {
                        if lane.falls_back {
                            server.refused.store(lane.oracle.next_version(), SeqCst);
                        }
                        server.reconfigure(&identity, &Authority::new("other").root_pem());
                    }
                }
                self.count(what);
            }
            // Only a new connection is refused.
            if fault == Step::Refuse {
                self.rotate().await;
                self.count("rotations during a fault");
            }
            sleep(span).await;
            for server in servers {
                match fault {
                    Step::Kill => server.revive(&self.ca).await,
                    Step::Refuse => server.reconfigure(&identity, &self.ca.root_pem()),
                    _ => drop(server.mood.send_replace(Mood::Well)),
                }
            }
            // A client learns of a cut connection some time later, and a write may be sent on it
            // till then. A rotation ends that for certain, where a grace period would be a guess.
            self.rotate().await;
            self.count("rotations during a fault");
        };
        cluster.during_fault(reach, fault).await;
        self.calls += self.calls_per_rotation;
    }

    /// One server of each client goes silent or is sealed, and the other stays well.
    async fn break_network(&mut self, network: &Network) {
        let lane = self.lane.clone();
        let (victim, seals, moves) = (self.rng.usize(..2), self.rng.bool(), self.rng.bool());
        // A tunnel cannot see a 503, and Nomad has none.
        let is_sealed =
            |index| seals && !moves && ![Client::Nomad, Client::Tunnel].contains(&CLIENTS[index]);
        for cluster in &lane.clusters {
            cluster.point_name_at(if moves { victim..victim + 1 } else { 0..2 });
        }
        self.rotate().await;
        self.let_calls_turn_over().await;
        for (index, cluster) in lane.clusters.iter().enumerate() {
            cluster.advance(Exposure::Write);
            if moves && cluster.name.is_some() {
                cluster.point_name_at(1 - victim..2 - victim);
                self.count("names moved");
            }
            if is_sealed(index) {
                cluster.servers[victim].mood.send_replace(Mood::Sealed);
                self.count("servers sealed");
            } else {
                network.firewall.set_silent(cluster.servers[victim].address(), true).await;
                self.count("servers silent");
            }
        }
        let began = Instant::now();
        let before = lane.progress();
        if timeout(WAIT_BOUND, self.let_calls_turn_over()).await.is_err() {
            let what = format!("the callers went from {before:?} to {:?}", lane.progress());
            lane.oracle.report_in(&lane.name, Violation::Blocked, &what);
        }
        let waited = began.elapsed().as_millis() as u64;
        lane.oracle
            .tally
            .keep_highest("ms until every caller had got past a fault, at most", waited);
        for (index, cluster) in lane.clusters.iter().enumerate() {
            cluster.servers[victim].mood.send_replace(Mood::Well);
            if !is_sealed(index) {
                network.firewall.set_silent(cluster.servers[victim].address(), false).await;
            }
            cluster.point_name_at(0..2);
        }
        // A client goes back to a node of a name only a second after that has failed.
        sleep(Duration::from_secs(1)).await;
        self.rotate().await;
        for cluster in &lane.clusters {
            cluster.advance(Exposure::Write);
        }
    }

    fn count(&self, what: &'static str) {
        self.lane.oracle.tally.count(what);
    }
}

pub(crate) fn hang_up() {
    kill_process(getpid(), Signal::HUP).unwrap();
}
