//! One run: a warm-up, a baseline, the rest of the load, and the report.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::faults::{MUST_HAPPEN, MUST_HAPPEN_IN_NETWORK, Tormentor, authority};
use crate::network::NETWORK;
use crate::oracle::{Tally, Violation};
use crate::usage::Usage;
use crate::world::{CALLERS, Client, LANES, Lane};

/// A mistake that is planted in the clients, to test the oracle.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Bug {
    LoadsOnce,
    CutsAtRotation,
    RepeatsWrites,
    NeverFailsOver,
    MissesFileEvents,
    FallsBackUnrecorded,
    NeverProbes,
}

impl Bug {
    pub(crate) fn shows_as(self) -> Violation {
        match self {
            Self::LoadsOnce | Self::FallsBackUnrecorded => Violation::Stale,
            Self::CutsAtRotation => Violation::Unexplained,
            Self::RepeatsWrites => Violation::AppliedTwice,
            Self::NeverFailsOver => Violation::Spread,
            Self::MissesFileEvents => Violation::Late,
            Self::NeverProbes => Violation::Blocked,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    seed: u64,
    calls: u64,
    rotations: u64,
    lanes: usize,
    bug: Option<Bug>,
}

impl Plan {
    pub(crate) fn from_env() -> Self {
        Self {
            seed: number_from_env("TORTURE_SEED", 1),
            calls: number_from_env("TORTURE_CALLS", 15_000),
            rotations: number_from_env("TORTURE_ROTATIONS", 300).max(1),
            lanes: LANES,
            bug: None,
        }
    }

    /// Runs on beyond this size until the bug shows.
    pub(crate) fn planted(bug: Bug) -> Self {
        let rotations = if bug == Bug::MissesFileEvents { 1 } else { 25 };
        Self { calls: 500, rotations, lanes: 5, bug: Some(bug), ..Self::from_env() }
    }

    /// Each step takes seconds there, so the run is short.
    pub(crate) fn in_network(bug: Option<Bug>) -> Self {
        let rotations = if bug.is_some() { 1 } else { number_from_env("TORTURE_ROTATIONS", 40) };
        Self { calls: 500, rotations, lanes: 6, bug, ..Self::from_env() }
    }

    fn is_done(&self, tally: &Tally) -> bool {
        self.has_reached(1, tally)
            && match self.bug {
                Some(bug) => tally.violations().contains(&bug.shows_as()),
                None if NETWORK.initialized() => {
                    MUST_HAPPEN_IN_NETWORK.iter().all(|what| tally.get(what) > 0)
                }
                None => MUST_HAPPEN.iter().all(|what| tally.get(what) > 0),
            }
    }

    fn has_reached(&self, one_in: u64, tally: &Tally) -> bool {
        tally.get("calls") >= self.calls / one_in
            && tally.get("rotations") >= self.rotations / one_in
    }

    /// Wide enough for a debug build on a busy machine.
    fn time_limit(&self) -> Duration {
        Duration::from_secs(120 + self.calls / 500 + self.rotations / 20)
    }
}

pub(crate) struct Report {
    plan: Plan,
    took: Duration,
    pub(crate) tally: Arc<Tally>,
    pub(crate) before: Usage,
    pub(crate) after: Usage,
}

impl Report {
    /// The share of calls that were allowed to fail.
    pub(crate) fn excused_calls(&self) -> f64 {
        self.tally.get("calls that a fault may fail") as f64 / self.tally.get("calls") as f64
    }

    /// The share of rotations at which one of the lane's five clients was allowed to fail.
    pub(crate) fn excused_rotations(&self) -> f64 {
        self.tally.get("rotations during a fault") as f64 / self.tally.get("rotations") as f64
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} took {:.1?}\n{}", self.plan, self.took, self.tally)?;
        let (calls, rotations) = (100.0 * self.excused_calls(), 100.0 * self.excused_rotations());
        writeln!(f, "allowed to fail: {calls:.1}% of calls, {rotations:.1}% of rotations")?;
        write!(f, "after warm-up: {:?}\nat the end:    {:?}", self.before, self.after)
    }
}

pub(crate) fn run(plan: Plan) -> Report {
    let tally = Arc::<Tally>::default();
    let (usage, took) = run_within(plan.time_limit(), plan.bug.is_none(), drive(plan, &tally));
    let (before, after) = usage.unwrap_or_else(|| panic!("{plan:?} ran out of time\n{tally}"));
    Report { plan, took, tally, before, after }
}

/// The outcome, unless `limit` passes first, and the time that it took.
pub(crate) fn run_within<T>(
    limit: Duration,
    measures_usage: bool,
    run: impl Future<Output = T>,
) -> (Option<T>, Duration) {
    // Descriptors and memory belong to the whole process, so a run that measures them is alone.
    // The others hear each other's SIGHUP, which no planted bug depends on.
    static PROCESS: RwLock<()> = RwLock::new(());
    let _alone = measures_usage.then(|| PROCESS.write().unwrap_or_else(PoisonError::into_inner));
    let _beside = (!measures_usage).then(|| PROCESS.read().unwrap_or_else(PoisonError::into_inner));
    crate::descriptors::raise_limit();

    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(2).max_blocking_threads(4).enable_all().build().unwrap();
    let began = Instant::now();
    let outcome = runtime.block_on(async { tokio::time::timeout(limit, run).await });
    (outcome.ok(), began.elapsed())
}

pub(crate) fn number_from_env(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}

async fn drive(plan: Plan, tally: &Arc<Tally>) -> (Usage, Usage) {
    let mut rng = Rng::with_seed(plan.seed);
    let start = async |(number, mut rng): (usize, Rng)| {
        let ca = authority(&mut rng);
        let lane = Lane::start(number, &ca, plan.bug, tally.clone()).await;
        Tormentor::new(lane, ca, rng, plan.calls / plan.rotations)
    };
    let lanes = join_all((0..plan.lanes).map(|number| (number, rng.fork())).map(start)).await;
    if plan.bug.is_some() || NETWORK.initialized() {
        torment(lanes, &mut rng, move |tally| plan.is_done(tally)).await;
        return Default::default();
    }

    let lanes = torment(lanes, &mut rng, move |tally| plan.has_reached(4, tally)).await;
    join_all(lanes.iter().map(come_to_rest)).await;
    let before = Usage::now();

    let lanes = torment(lanes, &mut rng, move |tally| plan.is_done(tally)).await;
    join_all(lanes.iter().map(come_to_rest)).await;
    (before, Usage::once_back_at(&before, Usage::now).await)
}

/// Loads and torments every lane until there has been `enough`.
async fn torment(
    lanes: Vec<Tormentor>,
    rng: &mut Rng,
    enough: impl Fn(&Tally) -> bool + Copy + Send + 'static,
) -> Vec<Tormentor> {
    let stop = CancellationToken::new();
    let (mut callers, mut tormentors) = (JoinSet::new(), JoinSet::new());
    for (number, mut tormentor) in lanes.into_iter().enumerate() {
        for caller in 0..CALLERS {
            let lane = tormentor.lane.clone();
            callers.spawn(crate::load::call(lane, caller, rng.fork(), stop.clone()));
        }
        for client in [Client::Nomad, Client::Consul] {
            let lane = tormentor.lane.clone();
            callers.spawn(crate::load::poll(lane, client, rng.fork(), stop.clone()));
        }
        tormentors.spawn(async move {
            while !enough(&tormentor.lane.oracle.tally) {
                tormentor.step().await;
            }
            (number, tormentor)
        });
    }
    let mut lanes = tormentors.join_all().await;
    stop.cancel();
    callers.join_all().await;
    // In their first order, so that the seed means the same in the next phase.
    lanes.sort_by_key(|(number, _)| *number);
    lanes.into_iter().map(|(_, it)| it).collect()
}

/// A rotation with no load must close every connection, so that what is left can be compared.
async fn come_to_rest(tormentor: &Tormentor) {
    let lane = &tormentor.lane;
    lane.until("the proxy's clients", || {
        lane.proxy.routes().iter().all(|route| route.connections == 0)
    })
    .await;
    tormentor.rotate().await;
    lane.until("old connections", || !lane.has_connections()).await;
    lane.forget_records();
}
