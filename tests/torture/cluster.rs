//! The two servers of one client, and the ways in which they misbehave.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use freshtls::testing::{Answer, Authority, Seen, Speaks, StandIn};
use tokio::sync::watch;

use crate::oracle::Tag;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mood {
    Well,
    /// Takes requests and holds the replies.
    Stalled,
    /// Takes a request and cuts its connection.
    Resetting,
}

pub(crate) struct Server {
    pub(crate) stand_in: StandIn,
    pub(crate) mood: watch::Sender<Mood>,
}

pub(crate) struct Cluster {
    pub(crate) servers: [Server; 2],
    /// Goes up as a fault begins and as it ends, so it is odd during one.
    epoch: AtomicU64,
}

impl Cluster {
    pub(crate) async fn start(speaks: Speaks, ca: &Authority) -> Self {
        let server = async || {
            let (mood, moods) = watch::channel(Mood::Well);
            let builder = StandIn::builder(speaks, ca);
            let stand_in = builder.handler(move |seen| answer(seen, moods.clone())).start().await;
            Server { stand_in, mood }
        };
        Self { servers: [server().await, server().await], epoch: AtomicU64::new(0) }
    }

    pub(crate) fn urls(&self) -> [String; 2] {
        self.servers.each_ref().map(|server| server.stand_in.url())
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    pub(crate) fn faulty_since(&self, epoch: u64) -> bool {
        epoch % 2 == 1 || self.epoch() != epoch
    }

    pub(crate) async fn during_fault(&self, fault: impl Future<Output = ()>) {
        self.epoch.fetch_add(1, SeqCst);
        fault.await;
        self.epoch.fetch_add(1, SeqCst);
    }
}

async fn answer(seen: Seen, mut moods: watch::Receiver<Mood>) -> Answer {
    let mood = moods.wait_for(|mood| *mood != Mood::Stalled).await.map(|mood| *mood);
    // Pings pass, or no RPC write would get as far as being cut.
    let Some((tag, _)) = Tag::of(&seen) else { return Answer::json(()) };
    if mood.ok() != Some(Mood::Well) {
        return Answer::hang_up();
    }
    if tag.hold_ms > 0 {
        tokio::time::sleep(Duration::from_millis(tag.hold_ms)).await;
    }
    Answer::json(tag.to_string())
}
