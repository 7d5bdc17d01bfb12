//! The connections to one server.
//!
//! A connection takes calls until its generation is superseded, it is old, or a certificate on
//! it is about to expire. It closes when its last call ends. When every connection is full
//! another is opened, so long polls never make a short call wait.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{Address, Backoff, Cord, Options};
use crate::identity::Store;
use crate::tls::{ClientStream, Refusal};
use crate::{Error, Timestamp, lock};

/// HTTP or Nomad RPC.
pub(crate) trait Protocol: Send + Sync + Sized + 'static {
    /// What calls are made through. Dropping it closes the connection.
    type Sender: Send + Sync + 'static;

    fn open(
        &self,
        address: &Address,
        options: &Options,
    ) -> impl Future<Output = Result<Opened<Self>, Error>> + Send;
}

pub(crate) struct Opened<P: Protocol> {
    pub(crate) sender: P::Sender,
    /// Moves the bytes, and ends with the connection.
    pub(crate) driver: BoxFuture<'static, ()>,
    /// How many calls it carries at once. `None` for one at a time, where a call that is
    /// abandoned spoils the connection.
    pub(crate) streams: Option<Arc<AtomicUsize>>,
    /// `None` without TLS.
    pub(crate) session: Option<Session>,
}

/// What the pool must know of a TLS connection.
pub(crate) struct Session {
    generation: u64,
    expiry: Timestamp,
    refusal: Refusal,
    cord: Option<Cord>,
}

impl Session {
    pub(crate) fn of(stream: &ClientStream<tokio::net::TcpStream>, options: &Options) -> Self {
        Self {
            generation: stream.generation().number(),
            expiry: stream.expiry(),
            refusal: stream.refusal().clone(),
            cord: Cord::attach(stream.get_ref(), options),
        }
    }

    pub(crate) fn refusal(&self) -> Option<Error> {
        self.refusal.get().cloned()
    }
}

pub(crate) struct Pool<P: Protocol> {
    address: Address,
    protocol: Arc<P>,
    store: Arc<Store>,
    options: Arc<Options>,
    state: Mutex<State<P>>,
    /// Lets one caller dial at a time, where the others can share the result.
    dialling: tokio::sync::Mutex<()>,
    /// The server's connections carry one call each, so callers dial side by side.
    exclusive: AtomicBool,
    failing: AtomicBool,
}

struct State<P: Protocol> {
    /// Connections with room for a call, the most recently used last.
    available: Vec<Arc<Connection<P>>>,
    backoff: Backoff,
    failure: Option<Failure>,
}

struct Failure {
    error: Error,
    at: Instant,
    retry_at: Instant,
    generation: u64,
}

struct Connection<P: Protocol> {
    sender: P::Sender,
    generation: Option<u64>,
    refusal: Option<Refusal>,
    streams: Option<Arc<AtomicUsize>>,
    /// This and `listed` change only under the pool's lock.
    calls: AtomicUsize,
    listed: AtomicBool,
    retired: AtomicBool,
    recently_used: AtomicBool,
}

impl<P: Protocol> Pool<P> {
    pub(super) fn new(
        address: Address,
        protocol: Arc<P>,
        store: Arc<Store>,
        options: Arc<Options>,
    ) -> Arc<Self> {
        Arc::new(Self {
            address,
            protocol,
            store,
            options,
            state: Mutex::new(State {
                available: Vec::new(),
                backoff: Backoff::quick(),
                failure: None,
            }),
            dialling: tokio::sync::Mutex::new(()),
            exclusive: AtomicBool::new(false),
            failing: AtomicBool::new(false),
        })
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    /// A place on an open connection of the current generation, if there is one.
    pub(super) fn checkout(self: &Arc<Self>) -> Option<Lease<P>> {
        let current = self.store.current_number();
        let mut state = lock(&self.state);
        loop {
            let connection = state.available.pop()?;
            connection.listed.store(false, Relaxed);
            let usable = connection.generation.is_none_or(|generation| generation >= current);
            if usable && !connection.retired.load(Relaxed) && connection.has_room() {
                return Some(self.lend(&mut state, connection, true));
            }
        }
    }

    /// A place on an open connection, or else on a new one. Cancel safe.
    pub(crate) async fn acquire(self: &Arc<Self>) -> Result<Lease<P>, Error> {
        if let Some(lease) = self.checkout() {
            return Ok(lease);
        }
        let asked = Instant::now();
        let mut turn = Some(self.dialling.lock().await);
        if let Some(lease) = self.checkout() {
            return Ok(lease);
        }
        let current = self.store.current_number();
        let failure = (lock(&self.state).failure.as_ref())
            .filter(|failure| failure.generation == current)
            .map(|failure| {
                if failure.at > asked { Err(failure.error.clone()) } else { Ok(failure.retry_at) }
            });
        if let Some(retry_at) = failure.transpose()? {
            let _ = timeout_at(retry_at, self.store.superseded(current)).await;
        } else if self.exclusive.load(Relaxed) {
            turn.take();
        }
        let generation = self.store.current_number();
        // Boxed, so that calls which find a connection do not carry room for a handshake.
        let opened = Box::pin(self.protocol.open(&self.address, &self.options)).await;
        Ok(self.adopt(opened.inspect_err(|error| self.note_failure(error, generation))?))
    }

    pub(crate) fn note_success(&self) {
        if self.failing.load(Relaxed) && self.failing.swap(false, Relaxed) {
            let mut state = lock(&self.state);
            state.failure = None;
            state.backoff.reset();
        }
    }

    fn note_failure(&self, error: &Error, generation: u64) {
        let mut state = lock(&self.state);
        let at = Instant::now();
        state.failure = Some(Failure {
            error: error.clone(),
            at,
            retry_at: at + state.backoff.next_pause(),
            generation,
        });
        self.failing.store(true, Relaxed);
    }

    /// Lets calls in flight finish, but starts no more on the connections that are open now.
    pub(super) fn retire_available(&self) {
        for connection in lock(&self.state).available.drain(..) {
            connection.retired.store(true, Relaxed);
        }
    }

    fn adopt(self: &Arc<Self>, opened: Opened<P>) -> Lease<P> {
        let Opened { sender, driver, streams, session } = opened;
        self.exclusive.store(streams.is_none(), Relaxed);
        let connection = Arc::new(Connection {
            sender,
            generation: session.as_ref().map(|session| session.generation),
            refusal: session.as_ref().map(|session| session.refusal.clone()),
            streams,
            calls: AtomicUsize::new(0),
            listed: AtomicBool::new(false),
            retired: AtomicBool::new(false),
            recently_used: AtomicBool::new(true),
        });
        let minder = Minder {
            pool: Arc::downgrade(self),
            connection: Arc::downgrade(&connection),
            store: self.store.clone(),
            options: self.options.clone(),
        };
        tokio::spawn(minder.run(tokio::spawn(driver), session));
        let mut state = lock(&self.state);
        // The pause is over, but it grows on until a call has been answered.
        state.failure = None;
        self.lend(&mut state, connection, false)
    }

    fn lend(
        self: &Arc<Self>,
        state: &mut State<P>,
        connection: Arc<Connection<P>>,
        reused: bool,
    ) -> Lease<P> {
        connection.calls.fetch_add(1, Relaxed);
        connection.recently_used.store(true, Relaxed);
        state.list(&connection);
        Lease { pool: self.clone(), connection, reused, finished: false }
    }
}

impl<P: Protocol> State<P> {
    fn list(&mut self, connection: &Arc<Connection<P>>) {
        let wanted = connection.has_room()
            && !connection.retired.load(Relaxed)
            && self.available.len() < MAX_AVAILABLE;
        if wanted && !connection.listed.swap(true, Relaxed) {
            self.available.push(connection.clone());
        }
    }
}

impl<P: Protocol> Connection<P> {
    fn has_room(&self) -> bool {
        self.calls.load(Relaxed) < self.streams.as_ref().map_or(1, |streams| streams.load(Relaxed))
    }
}

/// One call's place on a connection.
pub(crate) struct Lease<P: Protocol> {
    pool: Arc<Pool<P>>,
    connection: Arc<Connection<P>>,
    reused: bool,
    finished: bool,
}

impl<P: Protocol> Lease<P> {
    pub(crate) fn sender(&self) -> &P::Sender {
        &self.connection.sender
    }

    pub(crate) fn address(&self) -> &Address {
        &self.pool.address
    }

    pub(super) fn is_reused(&self) -> bool {
        self.reused
    }

    /// The call has ended in good order.
    pub(crate) fn finish(mut self) {
        self.finished = true;
    }

    /// Retires the connection, which failed with `error`. Returns the better explanation.
    pub(crate) fn broke(&self, error: Error) -> Error {
        self.connection.retired.store(true, Relaxed);
        let refusal = self.connection.refusal.as_ref().and_then(|refusal| refusal.get());
        let Some((refusal, generation)) = refusal.zip(self.connection.generation) else {
            return error;
        };
        self.pool.note_failure(refusal, generation);
        refusal.clone()
    }
}

impl<P: Protocol> Drop for Lease<P> {
    fn drop(&mut self) {
        let connection = &self.connection;
        if !self.finished && connection.streams.is_none() {
            connection.retired.store(true, Relaxed);
        }
        let mut state = lock(&self.pool.state);
        connection.calls.fetch_sub(1, Relaxed);
        if !connection.retired.load(Relaxed) {
            state.list(connection);
        } else if connection.listed.swap(false, Relaxed) {
            state.available.retain(|other| !Arc::ptr_eq(other, connection));
        }
    }
}

/// Retires one connection when its time has come. It holds nothing open.
struct Minder<P: Protocol> {
    pool: Weak<Pool<P>>,
    connection: Weak<Connection<P>>,
    store: Arc<Store>,
    options: Arc<Options>,
}

impl<P: Protocol> Minder<P> {
    async fn run(self, mut driver: tokio::task::JoinHandle<()>, session: Option<Session>) {
        let lifetime = lifetime(
            self.options.max_connection_age,
            session.as_ref().map(|session| session.expiry),
        );
        let (generation, cord) =
            session.map_or((u64::MAX, None), |session| (session.generation, session.cord));
        tokio::select! {
            _ = &mut driver => return self.retire(),
            () = self.store.superseded(generation) => {}
            () = sleep_until(crate::after(lifetime)) => {}
            () = self.idle() => {}
        }
        self.retire();
        if let Some((cord, deadline)) = cord.zip(self.options.drain_deadline) {
            tokio::select! {
                _ = driver => {}
                () = async { self.store.superseded(generation).await; sleep(deadline).await } => cord.cut(),
            }
        }
    }

    async fn idle(&self) {
        let busy = |connection: Arc<Connection<P>>| {
            connection.recently_used.swap(false, Relaxed) || connection.calls.load(Relaxed) > 0
        };
        while self.connection.upgrade().is_some_and(busy) {
            sleep(IDLE_CHECK).await;
        }
    }

    fn retire(&self) {
        let (Some(pool), Some(connection)) = (self.pool.upgrade(), self.connection.upgrade())
        else {
            return;
        };
        let mut state = lock(&pool.state);
        connection.retired.store(true, Relaxed);
        state.available.retain(|other| !Arc::ptr_eq(other, &connection));
    }
}

fn lifetime(max_age: Duration, expiry: Option<Timestamp>) -> Duration {
    let age = max_age - (max_age / 5).mul_f64(fastrand::f64());
    // Inside the margin the connection runs to the expiry itself, or each call would dial anew.
    let margin =
        |left: Duration| if left > EXPIRY_MARGIN * 2 { left - EXPIRY_MARGIN } else { left };
    expiry.and_then(Timestamp::remaining).map_or(age, |left| age.min(margin(left)))
}

/// Well under the 100 (Nomad) and 200 (Consul) connections that servers allow one address.
const MAX_AVAILABLE: usize = 64;
/// An unused connection closes after one to two of these, before servers and firewalls drop it.
const IDLE_CHECK: Duration = Duration::from_secs(30);
const EXPIRY_MARGIN: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maximum_age_is_jittered_downwards() {
        let ages: Vec<_> =
            (0..100).map(|_| lifetime(Duration::from_secs(100), None).as_secs()).collect();
        assert!(
            ages.iter().all(|age| (80..=100).contains(age))
                && ages.iter().any(|age| *age != ages[0]),
            "{ages:?}"
        );
        assert!(lifetime(Duration::MAX, None) > Duration::MAX / 2);
    }
}
