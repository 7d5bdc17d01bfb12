//! The connections that the process's descriptors allow, counted by route name.
//!
//! A connection may need a second descriptor for its upstream. Half of all are shared out, so that a
//! crowd on one route locks out neither another route nor the reloads, and half are for whichever
//! route needs them. Shares follow from the number of routes alone, so a reload ends where a start would.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::util::descriptors::available;
use crate::util::sync::lock;

#[derive(Debug)]
pub(crate) struct Budget {
    counts: Mutex<Counts>,
    /// Tells of each connection that ends, and of new shares.
    pub(super) changed: Notify,
}

#[derive(Debug)]
struct Counts {
    /// Those that were free before any route had started.
    descriptors: usize,
    routes: usize,
    /// It includes what a route's earlier settings still have open.
    open: BTreeMap<Arc<str>, usize>,
}

/// Why a route may not have another connection now.
#[derive(Debug, PartialEq)]
pub(super) enum Shortage {
    OwnLimit,
    Descriptors,
}

impl Budget {
    pub(crate) fn new() -> Arc<Self> {
        Self::of(available().min(MAX_DESCRIPTORS) as usize)
    }

    pub(crate) fn share_among(&self, routes: usize) {
        lock(&self.counts).routes = routes;
        self.changed.notify_waiters();
    }

    /// The connections that each route can have, whatever the others do.
    pub(super) fn share(&self) -> usize {
        lock(&self.counts).share()
    }

    pub(super) fn take(&self, route: &Arc<str>, limit: usize) -> Result<(), Shortage> {
        let mut counts = lock(&self.counts);
        let open = counts.open.get(route).copied().unwrap_or(0);
        if open >= limit {
            return Err(Shortage::OwnLimit);
        }
        if open >= counts.share() && counts.common_left() == 0 {
            return Err(Shortage::Descriptors);
        }
        counts.open.insert(route.clone(), open + 1);
        Ok(())
    }

    pub(super) fn give_back(&self, route: &str) {
        let mut counts = lock(&self.counts);
        match counts.open.get_mut(route) {
            Some(open @ 2..) => *open -= 1,
            Some(_) | None => drop(counts.open.remove(route)),
        }
        drop(counts);
        self.changed.notify_waiters();
    }

    fn of(descriptors: usize) -> Arc<Self> {
        let counts = Counts { descriptors, routes: 0, open: BTreeMap::new() };
        Arc::new(Self { counts: Mutex::new(counts), changed: Notify::new() })
    }
}

impl Counts {
    fn connections(&self) -> usize {
        self.descriptors.saturating_sub(self.routes * DESCRIPTORS_OF_A_ROUTE) / 2
    }

    fn share(&self) -> usize {
        (self.connections() / 2 / self.routes.max(1)).max(1)
    }

    fn common_left(&self) -> usize {
        let share = self.share();
        let taken: usize = self.open.values().map(|open| open.saturating_sub(share)).sum();
        self.connections().saturating_sub(share * self.routes + taken)
    }
}

/// Its socket, and the pair by which its identity hears of SIGHUP.
const DESCRIPTORS_OF_A_ROUTE: usize = 3;
const MAX_DESCRIPTORS: u64 = 1 << 26;

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(budget: &Budget, route: &str, limit: usize) -> (usize, Shortage) {
        let mut taken = 0;
        loop {
            match budget.take(&route.into(), limit) {
                Ok(()) => taken += 1,
                Err(shortage) => return (taken, shortage),
            }
        }
    }

    #[test]
    fn a_crowd_leaves_each_other_route_its_share_whatever_the_routes_were_before() {
        for earlier in [1, 2, 50] {
            let budget = Budget::of(406);
            budget.share_among(earlier);
            budget.share_among(2);
            assert_eq!(fill(&budget, "crowded", 1000), (150, Shortage::Descriptors));
            assert_eq!(fill(&budget, "quiet", 1000), (50, Shortage::Descriptors));
            budget.give_back("crowded");
            assert_eq!(fill(&budget, "quiet", 1000), (1, Shortage::Descriptors));
        }
    }

    #[test]
    fn a_limit_counts_the_connections_of_a_routes_earlier_settings() {
        let budget = Budget::of(406);
        assert_eq!(fill(&budget, "a", 3), (3, Shortage::OwnLimit));
        assert_eq!(fill(&budget, "a", 5), (2, Shortage::OwnLimit));
    }
}
