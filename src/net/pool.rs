//! The connections to one server.
//!
//! Callers only ever wait in a queue. The pool dials in tasks of its own, so a caller that is
//! cancelled, or no longer polled, holds up nobody. When every connection is full another is
//! opened, so long polls never make a short call wait for long (see `pace`).

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use dials::{Dial, Ticker};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use super::address::Address;
use super::connection::{Connection, Trace};
use super::dialer::Dialer;
use super::pace::Pace;
use super::protocol::{Capacity, Opened, Protocol};
use super::retirement::Retirement;
use super::sharing::Sharing;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::backoff::Backoff;
use crate::util::sync::lock;
use crate::util::task::spawn_logged;

mod dials;
mod unshared;

pub(crate) struct Pool<P: Protocol> {
    dialer: Arc<Dialer>,
    sharing: Sharing,
    /// The same server's pools for the other kinds of `Sharing`.
    unshared: OnceLock<Arc<Self>>,
    serial: OnceLock<Arc<Self>>,
    /// Limits the calls in flight of those two.
    permits: Option<Arc<Semaphore>>,
    state: Mutex<State<P>>,
    /// Connections that are not retired.
    live: AtomicUsize,
    /// Calls that the server has answered.
    answers: AtomicU64,
    /// The latest connection's protocol can carry calls side by side.
    multiplexing: AtomicBool,
    /// Spares the lock after each answer, while the backoff has nothing to forget.
    failing: AtomicBool,
}

struct State<P: Protocol> {
    /// Connections with room for a call, the most recently used last.
    available: Vec<Arc<Connection<P>>>,
    waiters: VecDeque<Waiter<P>>,
    dials: usize,
    reuse: Reuse,
    pace: Pace,
    backoff: Backoff,
    /// When to dial again after a failure, and the generation that failed.
    pause: Option<(Instant, u64)>,
    last_silence: Option<Instant>,
}

/// The [`Capacity`] of the latest connection.
#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    Multiplexed,
    Serial,
    SingleUse,
}

struct Waiter<P: Protocol> {
    /// The generation that was current when it came. No older one may serve it.
    generation: u64,
    reply: oneshot::Sender<Result<Checkout<P>, Error>>,
}

impl<P: Protocol> Pool<P> {
    pub(super) fn new(dialer: Arc<Dialer>) -> Self {
        let state = State {
            available: Vec::new(),
            waiters: VecDeque::new(),
            dials: 0,
            reuse: Reuse::Multiplexed,
            pace: Pace::default(),
            backoff: Backoff::quick(),
            pause: None,
            last_silence: None,
        };
        Self {
            dialer,
            sharing: Sharing::Shared,
            unshared: OnceLock::new(),
            serial: OnceLock::new(),
            permits: None,
            state: Mutex::new(state),
            live: AtomicUsize::new(0),
            answers: AtomicU64::new(0),
            multiplexing: AtomicBool::new(false),
            failing: AtomicBool::new(false),
        }
    }

    pub(super) fn dialer(&self) -> &Arc<Dialer> {
        &self.dialer
    }

    pub(crate) fn address(&self) -> &Address {
        &self.dialer.address
    }

    /// A slot on an open connection of the current generation, if there is one and the call may
    /// share it.
    pub(super) fn try_acquire(self: &Arc<Self>, sharing: Sharing) -> Option<Checkout<P>> {
        if sharing != Sharing::Shared {
            return None;
        }
        self.take_available(&mut lock(&self.state)).map(Checkout::begin)
    }

    /// A slot on an open connection, or else on a new one. Cancel safe.
    pub(crate) async fn acquire(self: &Arc<Self>) -> Result<Checkout<P>, Error> {
        let permit = self.wait_for_permit().await?;
        let mut checkout = self.wait_in_queue().await?;
        // The caller may not have been polled for a long time. Only one more turn, so that rapid
        // rotations cannot starve it.
        if checkout.is_older_than(self.dialer.store.current_number()) {
            drop(checkout);
            checkout = self.wait_in_queue().await?;
        }
        checkout.permit = permit;
        Ok(checkout.begin())
    }

    async fn wait_in_queue(self: &Arc<Self>) -> Result<Checkout<P>, Error> {
        let (reply, outcome) = oneshot::channel();
        {
            let mut state = lock(&self.state);
            if let Some(checkout) = self.take_available(&mut state) {
                return Ok(checkout);
            }
            state
                .waiters
                .push_back(Waiter { generation: self.dialer.store.current_number(), reply });
        }
        self.start_dials();
        outcome.await.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Unreachable, "the runtime that was connecting has stopped"))
        })
    }

    fn take_available(self: &Arc<Self>, state: &mut State<P>) -> Option<Checkout<P>> {
        let current = self.dialer.store.current_number();
        loop {
            let connection = state.available.pop()?;
            connection.listed.store(false, Relaxed);
            connection.retire_if_unfit();
            if connection.takes_calls() && !connection.is_older_than(current) {
                let checkout = Checkout::new(self, connection.clone(), true);
                state.list(&connection);
                state.pace.note_reuse();
                return Some(checkout);
            }
        }
    }

    /// Gives the room on a connection to those who wait, and lists it if any is left.
    pub(super) fn offer(self: &Arc<Self>, connection: &Arc<Connection<P>>, reused: bool) {
        loop {
            let mut state = lock(&self.state);
            let Some(waiter) = state.next_waiter_for(connection) else {
                return state.list(connection);
            };
            let checkout = Checkout::new(self, connection.clone(), reused);
            if reused {
                state.pace.note_reuse();
            }
            // A checkout that is not taken comes back here, and needs the lock.
            drop(state);
            let _ = waiter.reply.send(Ok(checkout));
        }
    }

    fn start_dials(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        state.forget_cancelled();
        let waiters = state.waiters.len();
        let is_paced = state.reuse == Reuse::Serial && state.pause.is_none();
        let wanted = match state.reuse {
            _ if is_paced => state.pace.dials_at_once(waiters, self.live.load(Relaxed)),
            Reuse::SingleUse if state.pause.is_none() => waiters,
            _ => waiters.min(1),
        };
        let more = wanted.saturating_sub(state.dials);
        let needs_ticker = is_paced && waiters > state.dials + more && state.pace.start_ticking();
        self.dial(state, more);
        if needs_ticker {
            spawn_logged(Ticker(self.clone()).run());
        }
    }

    fn dial(self: &Arc<Self>, mut state: MutexGuard<'_, State<P>>, count: usize) {
        state.dials += count;
        drop(state);
        for _ in 0..count {
            spawn_logged(Dial { pool: self.clone(), ended: false }.run());
        }
    }

    fn adopt(self: &Arc<Self>, opened: Opened<P>) {
        let Opened { sender, driver, mut capacity, tls, peer } = opened;
        let multiplexing = matches!(capacity, Capacity::Multiplexed(_));
        self.multiplexing.store(multiplexing, Relaxed);
        if multiplexing && self.sharing != Sharing::Shared {
            capacity = Capacity::Serial;
        }
        {
            let mut state = lock(&self.state);
            state.reuse = match capacity {
                Capacity::Multiplexed(_) => Reuse::Multiplexed,
                Capacity::Serial => Reuse::Serial,
                Capacity::SingleUse => Reuse::SingleUse,
            };
            // The pause is over, but the backoff grows on until a call has been answered.
            state.pause = None;
        }
        let connection = Connection::new(sender, capacity, tls.as_ref(), self.address().node(peer));
        let kept = if self.sharing == Sharing::Shared { MAX_KEPT_IDLE } else { MAX_UNSHARED_IDLE };
        let is_surplus = self.live.fetch_add(1, Relaxed) >= kept;
        let retirement = Retirement {
            connection: Arc::downgrade(&connection),
            activity: connection.activity.clone(),
            store: self.dialer.store.clone(),
            options: self.dialer.options.clone(),
            idle_check: if is_surplus { SURPLUS_IDLE_CHECK } else { IDLE_CHECK },
        };
        let driver = tokio::spawn(driver);
        // Before it can be retired, so that even the shortest life serves those who wait.
        self.offer(&connection, false);
        let pool = Arc::downgrade(self);
        tokio::spawn(retirement.run(driver, tls, move || {
            if let Some(pool) = pool.upgrade() {
                pool.note_retirement();
            }
        }));
    }

    /// Passes a dial's error to the waiters that no other dial and no newer certificate can serve.
    fn fail_waiters(&self, error: &Error, generation: u64) {
        let mut state = lock(&self.state);
        let served_otherwise = if state.pace.is_sharing() {
            state.waiters.len().saturating_sub(1)
        } else {
            state.dials - 1
        };
        while state.waiters.len() > served_otherwise
            && state.waiters.front().is_some_and(|waiter| waiter.generation <= generation)
            && let Some(waiter) = state.waiters.pop_front()
        {
            let _ = waiter.reply.send(Err(error.clone()));
        }
    }

    pub(crate) fn note_answer(&self) {
        self.answers.fetch_add(1, Relaxed);
        if self.failing.load(Relaxed) && self.failing.swap(false, Relaxed) {
            let mut state = lock(&self.state);
            state.pause = None;
            state.backoff.reset();
        }
    }

    /// Makes the next dial wait, unless a generation after `generation` comes first.
    pub(super) fn note_failure(&self, generation: u64) {
        let mut state = lock(&self.state);
        state.pause = Some((Instant::now() + state.backoff.next_pause(), generation));
        self.failing.store(true, Relaxed);
    }

    /// A call has timed out, which was sent when the server had given `answers` answers.
    ///
    /// If none has come since, the connections may be dead, so no more calls start on them. That
    /// happens at most once a second, or one caller's short timeouts would pile up connections.
    pub(super) fn note_timeout(&self, answers: u64) {
        let mut state = lock(&self.state);
        if self.answers() == answers
            && state.last_silence.is_none_or(|last| last.elapsed() >= MIN_SILENCE_GAP)
        {
            state.last_silence = Some(Instant::now());
            for connection in state.available.drain(..) {
                connection.retire();
            }
        }
    }

    pub(super) fn note_retirement(self: &Arc<Self>) {
        self.live.fetch_sub(1, Relaxed);
        lock(&self.state).available.retain(|connection| !connection.is_retired());
        // Somebody may have been waiting for this very connection.
        self.start_dials();
    }

    pub(super) fn answers(&self) -> u64 {
        self.answers.load(Relaxed)
    }

    /// How many connections take calls, or are being dialled.
    pub(super) fn size(&self) -> usize {
        self.live.load(Relaxed) + lock(&self.state).waiters.len()
    }

    pub(super) fn is_multiplexing(&self) -> bool {
        self.multiplexing.load(Relaxed)
    }
}

impl<P: Protocol> State<P> {
    fn list(&mut self, connection: &Arc<Connection<P>>) {
        let wanted =
            connection.takes_calls() && !matches!(connection.capacity, Capacity::SingleUse);
        if wanted && !connection.listed.swap(true, Relaxed) {
            self.available.push(connection.clone());
        }
    }

    fn next_waiter_for(&mut self, connection: &Connection<P>) -> Option<Waiter<P>> {
        self.forget_cancelled();
        let generation = self.waiters.front()?.generation;
        connection.retire_if_unfit();
        if connection.takes_calls() && !connection.is_older_than(generation) {
            self.waiters.pop_front()
        } else {
            None
        }
    }

    fn forget_cancelled(&mut self) {
        while self.waiters.front().is_some_and(|waiter| waiter.reply.is_closed()) {
            self.waiters.pop_front();
        }
    }
}

/// A stream slot on a pooled connection, which is given back when this is dropped.
pub(crate) struct Checkout<P: Protocol> {
    pool: Arc<Pool<P>>,
    connection: Arc<Connection<P>>,
    /// How many calls the connection had taken before.
    position: u64,
    reused: bool,
    /// From when a caller has it until its call has ended in good order.
    mid_call: bool,
    /// Given back after the connection, so that the next call finds that free.
    permit: Option<OwnedSemaphorePermit>,
}

impl<P: Protocol> Checkout<P> {
    /// The caller holds the pool's lock.
    pub(super) fn new(pool: &Arc<Pool<P>>, connection: Arc<Connection<P>>, reused: bool) -> Self {
        connection.calls.fetch_add(1, Relaxed);
        let position = connection.activity.checkouts.fetch_add(1, Relaxed);
        Self { pool: pool.clone(), connection, position, reused, mid_call: false, permit: None }
    }

    pub(super) fn begin(mut self) -> Self {
        self.mid_call = true;
        self
    }

    /// The connection leaves the pool, and carries bytes that we do not understand.
    #[cfg(feature = "http")]
    pub(crate) fn note_upgrade(&self) {
        if let Some(trust) = &self.connection.trust {
            trust.set_carries(crate::tls::peer_trust::Carries::Bytes);
        }
    }

    /// The call has ended in good order.
    pub(crate) fn finish(mut self) {
        self.mid_call = false;
    }

    #[cfg(feature = "nomad")]
    pub(crate) fn dialer(&self) -> &Arc<Dialer> {
        &self.pool.dialer
    }

    pub(crate) fn pool(&self) -> &Arc<Pool<P>> {
        &self.pool
    }

    pub(crate) fn sender(&self) -> &P::Sender {
        &self.connection.sender
    }

    #[cfg(feature = "http")]
    pub(crate) fn address(&self) -> &Address {
        self.pool.address()
    }

    #[cfg(feature = "http")]
    pub(crate) fn node(&self) -> Option<&super::host::Node> {
        self.connection.activity.node.as_ref()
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
        let Some((refusal, generation)) = refusal.zip(self.connection.generation.as_ref()) else {
            return error;
        };
        self.pool.note_failure(generation.number());
        refusal.clone()
    }
}

impl<P: Protocol> Drop for Checkout<P> {
    fn drop(&mut self) {
        if self.mid_call {
            self.connection.note_abandoned_call();
        }
        self.connection.calls.fetch_sub(1, Relaxed);
        self.pool.offer(&self.connection, true);
    }
}

/// Servers and firewalls drop a connection that is idle for longer than two of these.
const IDLE_CHECK: Duration = Duration::from_secs(30);
/// Well under the 100 (Nomad) and 200 (Consul) connections that servers allow one address.
const MAX_KEPT_IDLE: usize = 64;
/// Such calls are rare, and nobody is charged for the descriptors that they leave behind.
const MAX_UNSHARED_IDLE: usize = 4;
/// Connections beyond those are kept only while callers keep them busy.
const SURPLUS_IDLE_CHECK: Duration = Duration::from_secs(1);
const MIN_SILENCE_GAP: Duration = Duration::from_secs(1);
