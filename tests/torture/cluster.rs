//! The two servers of one client, and the ways in which they misbehave.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use freshtls::testing::{Answer, Authority, Issued, Seen, Speaks, StandIn};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;

use crate::oracle::{Oracle, Tag};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mood {
    Well,
    /// Takes requests and holds the replies.
    Stalled,
    /// Takes a request and cuts its connection.
    Resetting,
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
    /// For each `Exposure`: goes up as a fault that touches it begins and ends, so it is odd
    /// during one.
    epochs: [AtomicU64; 4],
}

#[derive(Clone, Copy)]
pub(crate) struct Epochs([u64; 4]);

impl Cluster {
    pub(crate) async fn start(speaks: Speaks, ca: &Authority, oracle: &Arc<Oracle>) -> Self {
        let server = async || Server::start(speaks, ca, oracle.clone()).await;
        Self { servers: [server().await, server().await], epochs: Default::default() }
    }

    pub(crate) fn urls(&self, scheme: &str) -> [String; 2] {
        self.servers.each_ref().map(|server| format!("{scheme}{}", server.address()))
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
        let advance = || {
            for epoch in &self.epochs[..=reach as usize] {
                epoch.fetch_add(1, SeqCst);
            }
        };
        advance();
        fault.await;
        advance();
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
    async fn start(speaks: Speaks, ca: &Authority, oracle: Arc<Oracle>) -> Self {
        let port = TcpSocket::new_v4().unwrap();
        port.set_reuseaddr(true).unwrap();
        port.bind(([127, 0, 0, 1], 0).into()).unwrap();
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
            oracle.judge_record(&seen, refused.load(SeqCst));
            answer(seen, moods.clone())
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

    fn address(&self) -> SocketAddr {
        self.port.local_addr().unwrap()
    }
}

async fn answer(seen: Seen, mut moods: watch::Receiver<Mood>) -> Answer {
    let mood = moods.wait_for(|mood| *mood != Mood::Stalled).await.map(|mood| *mood);
    // Pings pass, or no RPC write would get as far as being cut.
    let Some((tag, _)) = Tag::of(&seen) else { return Answer::json(()) };
    if mood.ok() != Some(Mood::Well) {
        return Answer::hang_up();
    }
    tag.until_answer_is_due().await;
    Answer::json(tag.to_string())
}
