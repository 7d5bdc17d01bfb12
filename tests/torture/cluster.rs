//! The two servers of one client, and the ways in which they misbehave.

use std::future::ready;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use freshtls::testing::{Answer, Authority, Issued, Seen, Speaks, StandIn};
use futures_util::future::Either;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;

use crate::network::NETWORK;
use crate::oracle::{Oracle, Tag};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mood {
    Well,
    /// Takes requests and holds the replies.
    Stalled,
    /// Takes a request and cuts its connection.
    Resetting,
    /// Answers 503.
    Sealed,
}

/// The kinds of call, from the one that most faults can fail to the one that fewest can.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Exposure {
    /// It has a short timeout.
    Hurried,
    /// Its bytes cannot be sent again.
    Tunnel,
    Write,
    Read,
}

pub(crate) struct Cluster {
    pub(crate) servers: [Server; 2],
    /// The name that leads to both, if the client knows them by one.
    pub(crate) name: Option<String>,
    /// For each `Exposure`: goes up as a fault that touches it begins and ends, so it is odd
    /// during one.
    epochs: [AtomicU64; 4],
}

#[derive(Clone, Copy)]
pub(crate) struct Epochs([u64; 4]);

impl Cluster {
    pub(crate) async fn start(
        speaks: Speaks,
        ca: &Authority,
        oracle: &Arc<Oracle>,
        name: Option<String>,
    ) -> Self {
        let server = async |address| Server::start(speaks, ca, oracle.clone(), address).await;
        let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
        let first = server(any_port).await;
        let same_port = SocketAddr::from(([127, 0, 0, 2], first.address().port()));
        let second = server(if name.is_some() { same_port } else { any_port }).await;
        let cluster = Self { servers: [first, second], name, epochs: Default::default() };
        cluster.point_name_at(0..2);
        cluster
    }

    pub(crate) fn point_name_at(&self, servers: Range<usize>) {
        if let Some((name, network)) = self.name.as_ref().zip(NETWORK.get()) {
            let addresses = self.servers[servers].iter().map(|server| server.address().ip());
            network.hosts.set(name, &Vec::from_iter(addresses));
        }
    }

    /// The second is `None` if one name leads to both.
    pub(crate) fn urls(&self, scheme: &str) -> (String, Option<String>) {
        let [first, second] = self.servers.each_ref().map(Server::address);
        match &self.name {
            Some(name) => (format!("{scheme}{name}:{}", first.port()), None),
            None => (format!("{scheme}{first}"), Some(format!("{scheme}{second}"))),
        }
    }

    pub(crate) fn epochs(&self) -> Epochs {
        Epochs(self.epochs.each_ref().map(|epoch| epoch.load(SeqCst)))
    }

    pub(crate) fn faulty_since(&self, then: Epochs) -> bool {
        self.touched_since(then, Exposure::Hurried)
    }

    pub(crate) fn touched_since(&self, then: Epochs, call: Exposure) -> bool {
        let epoch = then.0[call as usize];
        epoch % 2 == 1 || self.epochs[call as usize].load(SeqCst) != epoch
    }

    /// Runs a fault that may fail calls up to `reach`.
    pub(crate) async fn during_fault(&self, reach: Exposure, fault: impl Future<Output = ()>) {
        self.advance(reach);
        fault.await;
        self.advance(reach);
    }

    /// Such a fault begins or ends.
    pub(crate) fn advance(&self, reach: Exposure) {
        for epoch in &self.epochs[..=reach as usize] {
            epoch.fetch_add(1, SeqCst);
        }
    }
}

pub(crate) struct Server {
    pub(crate) mood: watch::Sender<Mood>,
    /// The newest version of our certificate that it has refused.
    pub(crate) refused: Arc<AtomicU64>,
    speaks: Speaks,
    oracle: Arc<Oracle>,
    /// Bound but not listening. It keeps the port ours while the server is dead.
    port: TcpSocket,
    stand_in: Mutex<Option<StandIn>>,
}

impl Server {
    async fn start(
        speaks: Speaks,
        ca: &Authority,
        oracle: Arc<Oracle>,
        address: SocketAddr,
    ) -> Self {
        let port = TcpSocket::new_v4().unwrap();
        port.set_reuseaddr(true).unwrap();
        port.bind(address).unwrap();
        let mood = watch::Sender::new(Mood::Well);
        let server = Self {
            mood,
            refused: Arc::default(),
            speaks,
            oracle,
            port,
            stand_in: Mutex::default(),
        };
        server.revive(ca).await;
        server
    }

    pub(crate) async fn revive(&self, ca: &Authority) {
        let (moods, oracle, refused) =
            (self.mood.subscribe(), self.oracle.clone(), self.refused.clone());
        let builder = StandIn::builder(self.speaks, ca).bind(self.address());
        let builder = builder.handler(move |seen| {
            // A sealed server applies no write.
            if *moods.borrow() == Mood::Sealed && Tag::of(&seen).is_some() {
                return Either::Left(ready(Answer::error(503, "Vault is sealed")));
            }
            oracle.judge_record(&seen, refused.load(SeqCst));
            Either::Right(answer(seen, moods.clone()))
        });
        *self.stand_in.lock().unwrap() = Some(builder.start().await);
    }

    pub(crate) async fn kill(&self) {
        self.stand_in.lock().unwrap().take();
        while TcpStream::connect(self.address()).await.is_ok() {
            tokio::task::yield_now().await;
        }
    }

    pub(crate) fn restart(&self) {
        self.if_alive(StandIn::restart);
    }

    pub(crate) fn reconfigure(&self, identity: &Issued, roots: &str) {
        self.if_alive(|stand_in| stand_in.reconfigure(identity, roots));
    }

    /// Keeps a long run's memory flat. The oracle has seen them already.
    pub(crate) fn forget_records(&self) {
        self.if_alive(StandIn::take_seen);
    }

    pub(crate) fn has_connections(&self) -> bool {
        self.if_alive(StandIn::open_connections) > Some(0)
    }

    fn if_alive<T>(&self, action: impl FnOnce(&StandIn) -> T) -> Option<T> {
        self.stand_in.lock().unwrap().as_ref().map(action)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.port.local_addr().unwrap()
    }
}

async fn answer(seen: Seen, mut moods: watch::Receiver<Mood>) -> Answer {
    let mood = moods.wait_for(|mood| *mood != Mood::Stalled).await.map(|mood| *mood).ok();
    // Pings pass, or no RPC write would get as far as being cut.
    let Some((tag, _)) = Tag::of(&seen) else { return Answer::json(()) };
    if !matches!(mood, Some(Mood::Well | Mood::Sealed)) {
        return Answer::hang_up();
    }
    tag.until_answer_is_due().await;
    Answer::json(tag.to_string())
}
