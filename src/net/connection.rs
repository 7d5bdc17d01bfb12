//! One pooled connection.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use tokio_util::sync::CancellationToken;

use super::host::Node;
use super::protocol::{Capacity, Protocol, TlsInfo};
use crate::identity::generation::Generation;
use crate::tls::peer_trust::PeerTrust;
use crate::tls::stream::Refusal;

pub(super) struct Connection<P: Protocol> {
    pub(super) sender: P::Sender,
    /// `None` without TLS, as are the next two.
    pub(super) generation: Option<Arc<Generation>>,
    pub(super) refusal: Option<Refusal>,
    pub(super) trust: Option<Arc<PeerTrust>>,
    pub(super) capacity: Capacity,
    pub(super) activity: Arc<Activity>,
    /// This goes up, and `listed` changes, only under the pool's lock.
    pub(super) calls: AtomicUsize,
    pub(super) listed: AtomicBool,
    /// Calls that we have left, and that the server may still be working on.
    abandoned: AtomicUsize,
}

/// What can be watched of a connection without holding it open.
pub(super) struct Activity {
    /// How many calls it has taken.
    pub(super) checkouts: AtomicU64,
    /// Cancelled once it takes no more.
    pub(super) retired: CancellationToken,
    /// `None` unless the server's address has a name.
    pub(super) node: Option<Node>,
}

impl<P: Protocol> Connection<P> {
    pub(super) fn new(
        sender: P::Sender,
        capacity: Capacity,
        tls: Option<&TlsInfo>,
        node: Option<Node>,
    ) -> Arc<Self> {
        let retired = node.as_ref().map(|node| node.left.child_token()).unwrap_or_default();
        Arc::new(Self {
            sender,
            generation: tls.map(|tls| tls.generation.clone()),
            refusal: tls.map(|tls| tls.refusal.clone()),
            trust: tls.map(|tls| tls.trust.clone()),
            capacity,
            activity: Arc::new(Activity { checkouts: AtomicU64::new(0), retired, node }),
            calls: AtomicUsize::new(0),
            listed: AtomicBool::new(false),
            abandoned: AtomicUsize::new(0),
        })
    }

    pub(super) fn takes_calls(&self) -> bool {
        let limit = match &self.capacity {
            Capacity::Multiplexed(streams) => streams.load(Relaxed),
            Capacity::Serial | Capacity::SingleUse => 1,
        };
        self.calls.load(Relaxed) + self.abandoned.load(Relaxed) < limit && !self.is_retired()
    }

    pub(super) fn is_multiplexed(&self) -> bool {
        matches!(self.capacity, Capacity::Multiplexed(_))
    }

    /// A call has been left before its end.
    ///
    /// The server never says when it has finished with such a call, so its slot stays taken. Once
    /// half of the slots are lost, a new connection takes over.
    pub(super) fn note_abandoned_call(&self) {
        match &self.capacity {
            Capacity::Multiplexed(streams) if P::COUNTS_ABANDONED_CALLS => {
                let abandoned = self.abandoned.fetch_add(1, Relaxed) + 1;
                if abandoned * 2 >= streams.load(Relaxed) {
                    self.retire();
                }
            }
            Capacity::Multiplexed(_) => {}
            Capacity::Serial | Capacity::SingleUse => self.retire(),
        }
    }

    pub(super) fn is_older_than(&self, generation: u64) -> bool {
        self.generation.as_ref().is_some_and(|own| own.number() < generation)
    }

    pub(super) fn is_retired(&self) -> bool {
        self.activity.retired.is_cancelled()
            || self.generation.as_ref().is_some_and(|own| own.is_withdrawn())
    }

    pub(super) fn retire_if_unfit(&self) {
        // Its timer would see an expiry too, but that can be late, as after a step of the clock.
        let is_untrusted = self.trust.as_ref().is_some_and(|trust| !trust.is_trusted());
        if is_untrusted || P::is_outdated(&self.sender) {
            self.retire();
        }
    }

    pub(super) fn retire(&self) {
        self.activity.retired.cancel();
    }
}

/// What the retry rule remembers of the connection that a call was sent on.
pub(super) struct Trace {
    pub(super) activity: Arc<Activity>,
    pub(super) position: u64,
    /// The connection was not dialled for this call.
    pub(super) reused: bool,
    /// The server speaks HTTP/2 or RPC.
    pub(super) multiplexing: bool,
}

impl Trace {
    pub(super) fn is_retired(&self) -> bool {
        self.activity.retired.is_cancelled()
    }

    pub(super) async fn retired(&self) {
        self.activity.retired.cancelled().await;
    }

    /// Returns whether the server's name has another node, to which calls go from now on.
    pub(super) async fn leave_node(&self) -> bool {
        match &self.activity.node {
            Some(node) => Box::pin(node.leave()).await,
            None => false,
        }
    }

    /// How many calls the connection took after this one.
    pub(super) fn later_calls(&self) -> u64 {
        self.activity.checkouts.load(Relaxed).saturating_sub(self.position + 1)
    }
}
