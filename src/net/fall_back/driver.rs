//! Gives one server's machine its events, and runs the tests that it asks for in one task.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use super::machine::{Change, Choice, Machine};
use crate::error::call::Error;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::store::Store;
use crate::identity::verdicts::{Proven, ServerRefusal, ServerVerdicts};
use crate::net::handshake::Handshaker;
use crate::tls::stream::Observer;
use crate::tls::verdict::Verdict;
use crate::util::sync::lock;
use crate::util::task::{blocking, spawn_logged};
use crate::util::time::Timestamp;

pub(crate) struct FallBack {
    store: Arc<Store>,
    handshaker: Arc<Handshaker>,
    server: String,
    limit: Duration,
    state: Mutex<State>,
}

struct State {
    machine: Machine,
    /// The number of the generation that the machine was last told of.
    generation: u64,
    /// While dials wait for tests, the machine hears of no new generation, or quick rotations would
    /// keep them waiting for ever.
    choosing_for: Option<Arc<Generation>>,
    in_use: Option<Arc<Generation>>,
    refusal: Option<(Error, Timestamp)>,
    proven: Option<Proven>,
    task: Option<Task>,
}

struct Task {
    wake: Arc<Notify>,
    /// It closes when the task ends, or the runtime does.
    chosen: watch::Receiver<Option<Chosen>>,
}

type Chosen = Result<Arc<Generation>, Error>;

enum Job {
    Choose(Arc<Generation>),
    Retest(Arc<Generation>),
    Wait(Instant),
}

impl FallBack {
    /// With a `limit` of zero it only keeps the record.
    pub(crate) fn new(
        store: Arc<Store>,
        handshaker: Arc<Handshaker>,
        limit: Duration,
    ) -> Arc<Self> {
        let server = handshaker.address.to_string();
        // A route that is changed gets new clients, which must not start from nothing.
        let proven = store.servers().proven_at(&server);
        let chain = proven.as_ref().map(|proven| proven.chain);
        let state = Mutex::new(State {
            machine: Machine::new(!limit.is_zero(), chain, fastrand::u64(..)),
            generation: 0,
            choosing_for: None,
            in_use: None,
            refusal: None,
            proven,
            task: None,
        });
        let fall_back = Arc::new(Self { store, handshaker, server, limit, state });
        fall_back.store.earlier_keys().keep_for(limit);
        fall_back.store.servers().add(Arc::downgrade(&fall_back) as _);
        fall_back
    }

    /// The generation for a dial, which is never older than the one that is current now.
    pub(crate) async fn choose(self: &Arc<Self>) -> Chosen {
        let oldest = self.store.current_number();
        loop {
            let mut chosen = {
                let mut state = lock(&self.state);
                if state.choosing_for.is_none() {
                    let current = self.catch_up(&mut state);
                    match state.choice(&current) {
                        Ok(generation) => return Ok(generation),
                        Err(_needs_test) => state.choosing_for = Some(current),
                    }
                }
                self.wake_task(&mut state)
            };
            if chosen.changed().await.is_err() {
                continue;
            }
            match chosen.borrow().clone() {
                Some(Ok(generation)) if generation.number() < oldest => {}
                Some(outcome) => return outcome,
                None => {}
            }
        }
    }

    /// Whether the server refuses the current certificate, and there is an earlier one to try.
    pub(crate) fn has_alternative(&self) -> bool {
        let mut state = lock(&self.state);
        if state.choosing_for.is_none() {
            self.catch_up(&mut state);
        }
        state.machine.is_refused() && state.machine.has_earlier_key(Instant::now())
    }

    /// Tells the machine of the current generation and of the time.
    fn catch_up(&self, state: &mut State) -> Arc<Generation> {
        let current = self.store.current();
        if state.generation != current.number() {
            state.generation = current.number();
            let earlier = self.store.earlier_keys().ends(current.chain_number(), self.limit);
            state.machine.new_generation(current.chain_number(), &earlier);
        }
        if state.machine.advance(Instant::now()) == Some(Change::RunsOut) {
            tracing::error!(
                identity = &**self.store.name(),
                "the fall-back to serial {} for {} has run out, so calls to it fail. Fix: have that \
                 server accept the current certificate",
                state.in_use.as_deref().map_or("none", serial),
                self.server
            );
        }
        state.withdraw_if_ended();
        current
    }

    fn wake_task(self: &Arc<Self>, state: &mut State) -> watch::Receiver<Option<Chosen>> {
        let running = state.task.take().filter(|task| task.chosen.has_changed().is_ok());
        let task = state.task.insert(running.unwrap_or_else(|| {
            let (sender, chosen) = watch::channel(None);
            let wake = Arc::new(Notify::new());
            spawn_logged(Self::drive(Arc::downgrade(self), wake.clone(), sender));
            Task { wake, chosen }
        }));
        task.wake.notify_one();
        task.chosen.mark_unchanged();
        task.chosen.clone()
    }

    /// Ends when there is nothing left to do, or with the client.
    async fn drive(weak: Weak<Self>, wake: Arc<Notify>, chosen: watch::Sender<Option<Chosen>>) {
        while let Some(this) = weak.upgrade() {
            match this.next_job() {
                Some(Job::Choose(current)) => {
                    let outcome = this.test_until_chosen(&current).await;
                    let mut state = lock(&this.state);
                    state.choosing_for = None;
                    chosen.send_replace(Some(outcome));
                }
                // A server that cannot be reached has said nothing.
                Some(Job::Retest(current)) => drop(this.test(current).await),
                Some(Job::Wait(until)) => {
                    drop(this);
                    let _ = timeout_at(until, wake.notified()).await;
                }
                None => return,
            }
        }
    }

    fn next_job(&self) -> Option<Job> {
        let mut state = lock(&self.state);
        if let Some(current) = &state.choosing_for {
            return Some(Job::Choose(current.clone()));
        }
        let current = self.catch_up(&mut state);
        if state.machine.take_due_test(Instant::now()) {
            return Some(Job::Retest(current));
        }
        let wake_at = state.machine.wake_at();
        // Under the lock, so that a refusal at this moment starts another task.
        state.task.take_if(|_| wake_at.is_none());
        wake_at.map(Job::Wait)
    }

    async fn test_until_chosen(self: &Arc<Self>, current: &Arc<Generation>) -> Chosen {
        for _ in 0..MAX_TESTS {
            let choice = lock(&self.state).choice(current);
            let candidate = match choice {
                Ok(generation) => return Ok(generation),
                Err(chain) if chain == current.chain_number() => Some(current.clone()),
                Err(chain) => self.earlier_under(chain, current).await,
            };
            if let Some(candidate) = candidate {
                self.test(candidate).await?;
            }
        }
        Ok(current.clone())
    }

    /// An earlier certificate with the current trust, unless that ends it.
    async fn earlier_under(
        &self,
        chain: u64,
        current: &Arc<Generation>,
    ) -> Option<Arc<Generation>> {
        let key = self.store.earlier_keys().key(chain).cloned();
        let end = lock(&self.state).machine.end_of(chain);
        let current = current.clone();
        let candidate = blocking(move || current.with_earlier(key?, chain, end?)).await;
        let end = candidate.as_ref().and_then(Generation::fall_back_end);
        lock(&self.state).machine.key_ends(chain, end.unwrap_or_else(Instant::now));
        candidate.map(Arc::new)
    }

    /// Has the server judge `generation`, on a connection that carries nothing.
    async fn test(self: &Arc<Self>, generation: Arc<Generation>) -> Result<(), Error> {
        let began = Instant::now();
        let refusal = Arc::new(EarlyRefusal::default());
        let observer = Arc::downgrade(&refusal);
        let verdict = match self.handshaker.connect(generation.clone(), None, observer).await {
            Ok(stream) => stream.close_and_wait(VERDICT_PATIENCE + began.elapsed()).await,
            Err(error) => Verdict::Refused(refusal.0.get().cloned().ok_or(error)?),
        };
        self.record(&generation, &verdict, Some(&generation));
        Ok(())
    }

    /// `tested` is `generation` itself, if the verdict is that of a test.
    fn record(
        self: &Arc<Self>,
        generation: &Generation,
        verdict: &Verdict,
        tested: Option<&Arc<Generation>>,
    ) {
        let Some(leaf) = generation.leaf() else { return };
        let chain = generation.chain_number();
        let is_refusal = matches!(verdict, Verdict::Refused(_));
        let was_known = is_refusal && self.store.servers().is_refused_by(&self.server, generation);
        let mut state = lock(&self.state);
        let change = match tested {
            Some(_) => state.machine.tested(chain, verdict, Instant::now()),
            None => state.machine.verdict(chain, verdict, Instant::now()),
        };
        state.withdraw_if_ended();
        if state.machine.proven() == Some(chain) {
            state.proven = Some(Proven { chain, serial: leaf.serial().into() });
        }
        if let Verdict::Refused(error) = verdict
            && chain == state.machine.current()
        {
            let known = state.refusal.take().filter(|_| change != Some(Change::Refuses));
            let since = known.map_or_else(Timestamp::now, |(_, since)| since);
            state.refusal = Some((error.clone(), since));
            self.wake_task(&mut state);
        }
        if change == Some(Change::FallsBack) {
            state.in_use = tested.cloned();
        }
        if let Some(change) = change.filter(|_| !was_known) {
            self.log(change, generation, state);
        }
    }

    fn log(&self, change: Change, generation: &Generation, state: MutexGuard<'_, State>) {
        let refusal = state.refusal.clone();
        let proven = state.proven.clone();
        drop(state);
        let identity = &**self.store.name();
        let server = &self.server;
        let serial = serial(generation);
        match (change, refusal, generation.fall_back_end()) {
            (Change::Refuses, Some((error, _)), _) => {
                let cause = error.finding().map_or_else(|| error.to_string(), ToString::to_string);
                let history = match (proven, self.store.earlier_keys().previous_serial.clone()) {
                    (Some(proven), _) => format!("it last accepted serial {}", proven.serial),
                    (None, Some(previous)) => format!("the one before was serial {previous}"),
                    (None, None) => "there was none before it".into(),
                };
                tracing::error!(
                    target: "freshtls::refusals",
                    identity,
                    "{server} refuses the current certificate (serial {serial}; {history}): {cause}"
                );
            }
            (Change::Accepts, ..) => {
                tracing::info!(identity, "{server} now accepts our certificate (serial {serial})");
            }
            (Change::StopsObjecting, ..) => tracing::info!(
                identity,
                "{server} has closed three test connections in a row with no objection to our \
                 certificate (serial {serial}), so calls use it again"
            ),
            (Change::FallsBack, _, Some(end)) => {
                let until = Timestamp::from(SystemTime::now() + (end - Instant::now()));
                tracing::warn!(
                    identity,
                    "calling {server} with the earlier certificate (serial {serial}), until {until} at most"
                );
            }
            (Change::Refuses | Change::FallsBack | Change::RunsOut, ..) => {}
        }
    }
}

impl State {
    /// The error is the chain that has to be tested first.
    fn choice(&self, current: &Arc<Generation>) -> Result<Arc<Generation>, u64> {
        match self.machine.choice(Instant::now()) {
            Choice::Current => Ok(current.clone()),
            Choice::Earlier(chain) => self.in_use.clone().ok_or(chain),
            Choice::AfterTest(chain) => Err(chain),
        }
    }

    fn withdraw_if_ended(&mut self) {
        if let Some(ended) = self.in_use.take_if(|_| self.machine.fall_back().is_none()) {
            ended.withdraw();
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.in_use.as_deref().inspect(|in_use| in_use.withdraw());
    }
}

impl ServerVerdicts for FallBack {
    fn server(&self) -> &str {
        &self.server
    }

    fn refusal_of(&self, current: &Generation) -> Option<ServerRefusal> {
        let state = lock(&self.state);
        if !state.machine.is_refused() || state.machine.current() != current.chain_number() {
            return None;
        }
        let (error, since) = state.refusal.clone()?;
        let in_use = state.in_use.clone();
        let fall_back = in_use.filter(|it| it.number() == current.number() && !it.is_withdrawn());
        Some(ServerRefusal { server: self.server.clone(), error, since, fall_back })
    }

    fn proven(&self) -> Option<Proven> {
        lock(&self.state).proven.clone()
    }
}

impl Observer for FallBack {
    fn accepted(self: Arc<Self>, generation: &Generation) {
        self.record(generation, &Verdict::Accepted, None);
    }

    fn refused(self: Arc<Self>, generation: &Generation, error: &Error) {
        self.record(generation, &Verdict::Refused(error.clone()), None);
    }
}

/// Under TLS 1.2 a refusal fails the handshake. Only a verified server's is heard here.
#[derive(Default)]
struct EarlyRefusal(OnceLock<Error>);

impl Observer for EarlyRefusal {
    fn accepted(self: Arc<Self>, _: &Generation) {}

    fn refused(self: Arc<Self>, _: &Generation, error: &Error) {
        self.0.get_or_init(|| error.clone());
    }
}

fn serial(generation: &Generation) -> &str {
    generation.leaf().map_or("none", Certificate::serial)
}

/// Enough for each key that is kept. Slow tests could otherwise go round and round.
const MAX_TESTS: usize = 10;
const VERDICT_PATIENCE: Duration = Duration::from_secs(1);
