//! One call's use of a pooled connection.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::connection::{Activity, Connection};
use super::{Address, Capacity, Pool, Protocol};
use crate::Error;

/// A place on a connection, which is given back when this is dropped.
pub(crate) struct Checkout<P: Protocol> {
    pool: Arc<Pool<P>>,
    connection: Arc<Connection<P>>,
    /// How many calls the connection had taken before.
    position: u64,
    reused: bool,
    /// From when a caller has it until its call has ended in good order.
    mid_call: bool,
}

impl<P: Protocol> Checkout<P> {
    /// The caller holds the pool's lock.
    pub(super) fn new(pool: &Arc<Pool<P>>, connection: Arc<Connection<P>>, reused: bool) -> Self {
        connection.calls.fetch_add(1, Relaxed);
        let position = connection.activity.checkouts.fetch_add(1, Relaxed);
        Self { pool: pool.clone(), connection, position, reused, mid_call: false }
    }

    pub(super) fn begin(mut self) -> Self {
        self.mid_call = true;
        self
    }

    /// The call has ended in good order.
    pub(crate) fn finish(mut self) {
        self.mid_call = false;
    }

    pub(crate) fn sender(&self) -> &P::Sender {
        &self.connection.sender
    }

    pub(crate) fn address(&self) -> &Address {
        self.pool.address()
    }

    pub(super) fn is_older_than(&self, generation: u64) -> bool {
        self.connection.is_older_than(generation)
    }

    pub(super) fn trace(&self) -> Trace {
        Trace {
            activity: self.connection.activity.clone(),
            position: self.position,
            reused: self.reused,
            multiplexing: self.pool.is_multiplexing(),
        }
    }

    /// Retires the connection, which failed with `error`. Returns the better explanation.
    pub(crate) fn broke(&self, error: Error) -> Error {
        self.connection.retire();
        let refusal = self.connection.refusal.as_ref().and_then(|refusal| refusal.get());
        let Some((refusal, generation)) = refusal.zip(self.connection.generation) else {
            return error;
        };
        self.pool.note_failure(generation);
        refusal.clone()
    }
}

impl<P: Protocol> Drop for Checkout<P> {
    fn drop(&mut self) {
        if self.mid_call && !matches!(self.connection.capacity, Capacity::Multiplexed(_)) {
            self.connection.retire();
        }
        self.connection.calls.fetch_sub(1, Relaxed);
        self.pool.offer(&self.connection, true);
    }
}

/// What the retry rule remembers of the connection that a call was sent on.
pub(super) struct Trace {
    activity: Arc<Activity>,
    position: u64,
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

    /// How many calls the connection took after this one.
    pub(super) fn later_calls(&self) -> u64 {
        self.activity.checkouts.load(Relaxed).saturating_sub(self.position + 1)
    }
}
