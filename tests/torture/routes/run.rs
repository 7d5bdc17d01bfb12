//! One run: each site goes through its steps in a random order, while its callers keep calling.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;

use super::callers::Callers;
use super::changes::Operator;
use super::neighbours::{Mischief, Neighbour};
use super::request::{WAYS, Way};
use super::site::Site;
use crate::faults::authority;
use crate::oracle::{Tally, Violation};
use crate::run::{number_from_env, run_within};
use crate::usage::Usage;

/// A mistake that is planted around the proxy, to test the oracle.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Bug {
    IgnoresConnectionClose,
    LargeHeadCutsAll,
    SharesHandlers,
    MissesRevocation,
    MissesServersRevocation,
    MissesExpiry,
    HidesHeadLimit,
}

impl Bug {
    pub(crate) fn shows_as(self) -> Violation {
        match self {
            Self::IgnoresConnectionClose | Self::LargeHeadCutsAll => Violation::Harmed,
            Self::SharesHandlers => Violation::Blocked,
            Self::MissesRevocation | Self::MissesServersRevocation | Self::MissesExpiry => {
                Violation::Admitted
            }
            Self::HidesHeadLimit => Violation::Misjudged,
        }
    }

    fn shows_in(self) -> Step {
        match self {
            Self::IgnoresConnectionClose => Step::Rotation,
            Self::LargeHeadCutsAll | Self::HidesHeadLimit => {
                Step::Neighbour(Mischief::LargeHeads, Way::Outbound)
            }
            Self::SharesHandlers => Step::Neighbour(Mischief::Vanishing, Way::Outbound),
            Self::MissesRevocation => Step::Revocation,
            Self::MissesServersRevocation => Step::ServerRevocation,
            Self::MissesExpiry => Step::ServerExpiry,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub(super) seed: u64,
    /// In a round, each site takes each step.
    rounds: u64,
    /// How many short lines are sent to each stalled reader, at most.
    pub(super) lines: u64,
    sites: usize,
    pub(super) bug: Option<Bug>,
}

impl Plan {
    pub(crate) fn from_env() -> Self {
        Self {
            seed: number_from_env("TORTURE_SEED", 1),
            rounds: number_from_env("TORTURE_ROUNDS", 1).max(1),
            lines: number_from_env("TORTURE_LINES", 200),
            // One's outbound route listens on TCP, and the other's on a Unix socket.
            sites: 2,
            bug: None,
        }
    }

    /// Repeats the step that the bug needs, until it shows.
    pub(crate) fn planted(bug: Bug) -> Self {
        Self { sites: 1, bug: Some(bug), ..Self::from_env() }
    }

    /// Wide enough for a debug build on a busy machine.
    fn time_limit(&self) -> Duration {
        Duration::from_secs(60 + self.rounds * (120 + self.lines / 50))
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
    pub(crate) fn share_sent_again(&self) -> f64 {
        let again = self.tally.get(SENT_AGAIN_HTTP1) + self.tally.get(SENT_AGAIN_HTTP2);
        again as f64 / self.tally.get("calls") as f64
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} took {:.1?}\n{}", self.plan, self.took, self.tally)?;
        write!(f, "at the start: {:?}\nat the end:   {:?}", self.before, self.after)
    }
}

pub(crate) fn run(plan: Plan) -> Report {
    let tally = Arc::<Tally>::default();
    let (usage, took) = run_within(plan.time_limit(), plan.bug.is_none(), drive(plan, &tally));
    let (before, after) = usage.unwrap_or_else(|| panic!("{plan:?} ran out of time\n{tally}"));
    Report { plan, took, tally, before, after }
}

async fn drive(plan: Plan, tally: &Arc<Tally>) -> (Usage, Usage) {
    let mut rng = Rng::with_seed(plan.seed);
    let mut tormentors = Vec::new();
    for number in 0..plan.sites {
        let clients_ca = authority(&mut rng);
        let site = Arc::new(Site::start(number, plan, &clients_ca, tally.clone()).await);
        let operator = Operator::new(site.clone(), clients_ca, rng.fork());
        tormentors.push(Tormentor { site, operator, rng: rng.fork() });
    }
    let proxies: Vec<_> = tormentors.iter().map(|it| it.site.proxy.id()).collect();
    let usage = || Usage::of_processes(&proxies);
    let before = usage();
    join_all(tormentors.iter_mut().map(Tormentor::run)).await;
    if plan.bug.is_some() {
        return Default::default();
    }
    join_all(tormentors.iter_mut().map(Tormentor::come_to_rest)).await;
    (before, Usage::once_back_at(&before, usage).await)
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Rotation,
    Revocation,
    ServerRevocation,
    ServerExpiry,
    NewCa,
    RouteChange,
    Neighbour(Mischief, Way),
}

struct Tormentor {
    site: Arc<Site>,
    operator: Operator,
    rng: Rng,
}

impl Tormentor {
    async fn run(&mut self) {
        let plan = self.site.plan;
        let callers = Callers::start(&self.site, 3, 0..1, &mut self.rng);
        callers.turn_over().await;
        if let Some(bug) = plan.bug {
            while !self.site.oracle.tally.violations().contains(&bug.shows_as()) {
                self.take(bug.shows_in(), &callers).await;
            }
        } else {
            for _ in 0..plan.rounds {
                for step in self.shuffled_steps() {
                    self.take(step, &callers).await;
                }
            }
        }
        callers.stop().await;
    }

    fn shuffled_steps(&mut self) -> Vec<Step> {
        let mut steps = vec![Step::Rotation; 5];
        // Two changes, so that a round ends with the routes that it began with.
        steps.extend([Step::Revocation, Step::NewCa, Step::RouteChange, Step::RouteChange]);
        steps.extend([Step::ServerRevocation, Step::ServerExpiry]);
        for mischief in [
            Mischief::StalledUploads,
            Mischief::StalledReaders,
            Mischief::Vanishing,
            Mischief::LargeHeads,
        ] {
            steps.extend(WAYS.map(|way| Step::Neighbour(mischief, way)));
        }
        self.rng.shuffle(&mut steps);
        steps
    }

    async fn take(&mut self, step: Step, callers: &Callers) {
        *self.site.doing.lock().unwrap() = format!("{step:?}");
        match step {
            Step::Rotation => self.operator.rotate().await,
            Step::Revocation => self.operator.revoke_a_client().await,
            Step::ServerRevocation => self.operator.revoke_a_server().await,
            Step::ServerExpiry => self.operator.let_a_server_expire().await,
            Step::NewCa => self.operator.replace_clients_ca(callers).await,
            Step::RouteChange => self.operator.change_routes().await,
            Step::Neighbour(mischief, way) => {
                let mut neighbour = Neighbour::new(&self.site, callers, way);
                neighbour.commit(mischief).await;
                // Its stalled requests must not hold up a rotation either.
                if self.rng.u8(..3) == 0 {
                    self.operator.rotate().await;
                    callers.turn_over().await;
                }
            }
        }
        let servers = &self.site.servers;
        servers.step.send_modify(|number| {
            *number += 1;
            servers.arrived.store(0, SeqCst);
        });
        callers.turn_over().await;
    }

    /// With no clients, a route that is replaced must leave nothing behind.
    async fn come_to_rest(&mut self) {
        let site = &self.site;
        let is_empty = || site.proxy.routes().iter().all(|route| route["connections"] == 0);
        site.until("the proxy's clients", is_empty).await;
        self.operator.edit_routes().await;
        self.operator.edit_routes().await;
    }
}

pub(super) const SENT_AGAIN_HTTP1: &str = "calls sent again that crossed an idle close";
pub(super) const SENT_AGAIN_HTTP2: &str = "calls sent again that HTTP/2 had not taken";
