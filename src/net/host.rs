//! A server's host, and the lookups of its name.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::nodes::Nodes;
use crate::util::single_flight::SingleFlight;
use crate::util::sync::lock;
use crate::util::task::blocking;

/// A DNS name or an IP address. Clones share their lookups.
#[derive(Clone, Debug)]
pub(crate) struct Host(Arc<Lookups>);

#[derive(Debug)]
struct Lookups {
    /// An IPv6 address has no brackets here.
    name: String,
    /// A lookup cannot be cancelled, so a silent resolver must not get one for each dial.
    running: SingleFlight<Result<Addresses, Arc<io::Error>>>,
    last_good: ArcSwapOption<Vec<SocketAddr>>,
    /// When the latest lookup began.
    looked_up: Mutex<Option<Instant>>,
    nodes: Nodes,
}

/// Their ports are zero.
type Addresses = Arc<Vec<SocketAddr>>;

impl Host {
    pub(super) fn new(name: &str) -> Self {
        Self(Arc::new(Lookups {
            name: name.to_ascii_lowercase(),
            running: SingleFlight::default(),
            last_good: ArcSwapOption::empty(),
            looked_up: Mutex::default(),
            nodes: Nodes::default(),
        }))
    }

    pub(super) fn name(&self) -> &str {
        &self.0.name
    }

    pub(super) fn nodes(&self) -> &Nodes {
        &self.0.nodes
    }

    /// `None` if the host is an IP address, which has no other node.
    pub(super) fn node(&self, ip: IpAddr) -> Option<Node> {
        let is_name = self.name().parse::<IpAddr>().is_err();
        is_name.then(|| Node { host: self.clone(), ip, left: self.nodes().left(ip) })
    }

    /// Looks the name up anew.
    pub(super) async fn resolve(&self) -> io::Result<Addresses> {
        if let Ok(ip) = self.name().parse::<IpAddr>() {
            return Ok(Arc::new(vec![(ip, 0).into()]));
        }
        let outcome = self.0.running.join(|| self.clone().look_up()).await;
        let outcome =
            outcome.ok_or_else(|| io::Error::other("the lookup's runtime has stopped"))?;
        outcome.map_err(|error| io::Error::new(error.kind(), error))
    }

    /// Looks the name up anew, but settles for its last good addresses if the resolver fails or
    /// takes longer than `patience`.
    pub(super) async fn resolve_or_recall(&self, patience: Duration) -> io::Result<Addresses> {
        let Some(last_good) = self.0.last_good.load_full() else { return self.resolve().await };
        let failure = match timeout(patience, self.resolve()).await {
            Ok(Ok(addresses)) => return Ok(addresses),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the resolver is slow".into(),
        };
        tracing::debug!("using the last good addresses of {}: {failure}", self.name());
        Ok(last_good)
    }

    async fn look_up(self) -> Result<Addresses, Arc<io::Error>> {
        let name = self.name().to_owned();
        *lock(&self.0.looked_up) = Some(Instant::now());
        match blocking(move || (name, 0).to_socket_addrs()).await {
            Ok(found) => {
                let addresses = Arc::new(Vec::from_iter(found));
                self.0.last_good.store(Some(addresses.clone()));
                Ok(addresses)
            }
            Err(error) => {
                if self.0.last_good.load().is_some() {
                    let name = self.name();
                    tracing::warn!("cannot resolve {name}, which was known before: {error}");
                }
                Err(Arc::new(error))
            }
        }
    }
}

impl PartialEq for Host {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Host {}

/// The node behind a name that a connection leads to.
#[derive(Clone)]
pub(crate) struct Node {
    host: Host,
    ip: IpAddr,
    /// Cancelled when calls leave it.
    pub(super) left: CancellationToken,
}

impl Node {
    /// New connections go to another node, if the name has one.
    pub(crate) fn note_failure(&self) {
        self.host.nodes().note_failure(self.ip);
    }

    /// It cannot serve. Retires its connections if the name leads to another node by now, and
    /// returns whether it does.
    pub(crate) async fn leave(&self) -> bool {
        if self.left.is_cancelled() {
            return true;
        }
        self.note_failure();
        let lookups = &self.host.0;
        let is_fresh = lock(&lookups.looked_up).is_some_and(|at| at.elapsed() < MIN_LOOKUP_GAP);
        let addresses = match lookups.last_good.load_full().filter(|_| is_fresh) {
            Some(known) => known,
            None => self.host.resolve_or_recall(RESOLVER_PATIENCE).await.unwrap_or_default(),
        };
        let has_other = lookups.nodes.has_other_than(self.ip, &addresses);
        if has_other {
            lookups.nodes.retire_connections(self.ip);
        }
        has_other
    }
}

pub(super) const RESOLVER_PATIENCE: Duration = Duration::from_millis(250);
/// Calls that fail must not flood the resolver.
const MIN_LOOKUP_GAP: Duration = Duration::from_millis(500);
