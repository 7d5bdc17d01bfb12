//! The nodes behind one name, and which of them have failed.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::util::sync::lock;

#[derive(Debug, Default)]
pub(super) struct Nodes(Mutex<Vec<Known>>);

#[derive(Debug)]
struct Known {
    ip: IpAddr,
    failed_at: Option<Instant>,
    /// Retires the present connections to it.
    left: CancellationToken,
}

impl Nodes {
    /// Keeps the resolver's order, but puts those that have failed last, by the time of that.
    pub(super) fn sort(&self, addresses: &mut [SocketAddr]) {
        addresses.sort_by_cached_key(|address| self.failed_at(address.ip()));
    }

    /// The token that is cancelled when calls next leave `ip`.
    pub(super) fn left(&self, ip: IpAddr) -> CancellationToken {
        self.with(ip, |known| known.left.clone())
    }

    /// New connections go elsewhere, if they can.
    pub(super) fn note_failure(&self, ip: IpAddr) {
        self.with(ip, |known| known.failed_at = Some(Instant::now()));
    }

    pub(super) fn retire_connections(&self, ip: IpAddr) {
        self.with(ip, |known| std::mem::take(&mut known.left)).cancel();
    }

    /// Whether one of the name's `addresses` may do better than `ip`.
    pub(super) fn has_other_than(&self, ip: IpAddr, addresses: &[SocketAddr]) -> bool {
        let is_listed = addresses.iter().any(|address| address.ip() == ip);
        addresses.iter().map(SocketAddr::ip).any(|other| {
            // An address of the other family is most likely the same node.
            let is_other_node = !is_listed || (other != ip && other.is_ipv4() == ip.is_ipv4());
            is_other_node && self.failed_at(other).is_none_or(|at| at.elapsed() >= MIN_REST)
        })
    }

    fn failed_at(&self, ip: IpAddr) -> Option<Instant> {
        lock(&self.0).iter().find(|known| known.ip == ip)?.failed_at
    }

    fn with<T>(&self, ip: IpAddr, act: impl FnOnce(&mut Known) -> T) -> T {
        let mut all = lock(&self.0);
        if let Some(known) = all.iter_mut().find(|known| known.ip == ip) {
            return act(known);
        }
        let mut known = Known { ip, failed_at: None, left: CancellationToken::new() };
        let outcome = act(&mut known);
        all.truncate(MAX_KNOWN - 1);
        all.insert(0, known);
        outcome
    }
}

/// While every node fails, this keeps calls from paying a handshake each.
const MIN_REST: Duration = Duration::from_secs(1);
const MAX_KNOWN: usize = 64;
