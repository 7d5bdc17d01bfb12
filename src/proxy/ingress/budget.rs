//! The connections and requests that the process's descriptors allow, counted by route name.
//!
//! Each may need a second descriptor for its upstream. Half of all are shared out, so that a crowd
//! on one route locks out neither another route nor the reloads, and half are for whichever route
//! needs them. Shares follow from the routes alone, so a reload ends where a start would.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::util::descriptors::available;
use crate::util::sync::lock;

#[derive(Debug)]
pub(crate) struct Budget {
    counts: Mutex<Counts>,
    /// Tells of each charge that ends, and of new shares.
    pub(super) changed: Notify,
}

/// What has a share. A route's streams have their own, so that they lock out none of its clients.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Account {
    Connections(Arc<str>),
    /// The HTTP/2 requests of an inbound route beyond the first of each connection.
    Streams(Arc<str>),
}

/// One connection or stream, until it is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    budget: Arc<Budget>,
    account: Account,
}

/// Why an account cannot be charged now.
#[derive(Debug, PartialEq)]
pub(super) enum Shortage {
    OwnLimit,
    Descriptors,
}

#[derive(Debug, Default)]
struct Counts {
    /// Those that were free before any route had started.
    descriptors: usize,
    routes: usize,
    accounts: usize,
    total: usize,
    /// It includes what a route's earlier settings still have open.
    balances: BTreeMap<Account, Balance>,
}

#[derive(Debug, Default)]
struct Balance {
    open: usize,
    room_wanted: Arc<Notify>,
}

impl Budget {
    pub(crate) fn new() -> Arc<Self> {
        Self::of(available().min(MAX_DESCRIPTORS) as usize)
    }

    /// `with_streams` of the routes are inbound HTTP routes.
    pub(crate) fn share_among(&self, routes: usize, with_streams: usize) {
        let mut counts = lock(&self.counts);
        counts.routes = routes;
        counts.accounts = routes + with_streams;
        drop(counts);
        self.changed.notify_waiters();
    }

    /// What each account can have, whatever the others do.
    pub(super) fn share(&self) -> usize {
        lock(&self.counts).share()
    }

    /// If descriptors are short, the idle connections that stand in the way are asked to close.
    pub(super) fn charge(
        self: &Arc<Self>,
        account: &Account,
        limit: usize,
    ) -> Result<Charge, Shortage> {
        let mut counts = lock(&self.counts);
        let open = counts.balances.get(account).map_or(0, |balance| balance.open);
        if open >= limit {
            return Err(Shortage::OwnLimit);
        }
        if counts.is_full() || (open >= counts.share() && counts.common_left() == 0) {
            counts.ask_for_room(account);
            return Err(Shortage::Descriptors);
        }
        counts.balances.entry(account.clone()).or_default().open += 1;
        counts.total += 1;
        Ok(Charge { budget: self.clone(), account: account.clone() })
    }

    fn of(descriptors: usize) -> Arc<Self> {
        let counts = Counts { descriptors, ..Counts::default() };
        Arc::new(Self { counts: Mutex::new(counts), changed: Notify::new() })
    }
}

impl Charge {
    /// Ends for one waiter of the account, each time that room is wanted there.
    pub(super) async fn room_wanted(&self) {
        let wanted =
            lock(&self.budget.counts).balances.get(&self.account).map(|it| it.room_wanted.clone());
        match wanted {
            Some(wanted) => wanted.notified().await,
            None => std::future::pending().await,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut counts = lock(&self.budget.counts);
        counts.total -= 1;
        match counts.balances.get_mut(&self.account) {
            Some(balance) if balance.open > 1 => balance.open -= 1,
            Some(_) | None => drop(counts.balances.remove(&self.account)),
        }
        drop(counts);
        self.budget.changed.notify_waiters();
    }
}

impl Counts {
    fn capacity(&self) -> usize {
        let free = self.descriptors.saturating_sub(self.routes * DESCRIPTORS_OF_A_ROUTE);
        (free / 2).max(MIN_CAPACITY)
    }

    /// This limits an account within its share only where the accounts outnumber the shares.
    fn is_full(&self) -> bool {
        self.total >= self.capacity()
    }

    fn share(&self) -> usize {
        (self.capacity() / 2 / self.accounts.max(1)).max(1)
    }

    fn common_left(&self) -> usize {
        let share = self.share();
        let common = self.capacity().saturating_sub(share * self.accounts).max(self.capacity() / 2);
        let taken = self.balances.values().map(|balance| balance.open.saturating_sub(share)).sum();
        common.saturating_sub(taken)
    }

    fn ask_for_room(&self, wanting: &Account) {
        let share = self.share();
        for (account, balance) in &self.balances {
            if account == wanting || balance.open > share || self.is_full() {
                balance.room_wanted.notify_one();
            }
        }
    }
}

/// Its socket, and the pair by which its identity hears of SIGHUP.
const DESCRIPTORS_OF_A_ROUTE: usize = 3;
const MAX_DESCRIPTORS: u64 = 1 << 26;
/// A proxy that serves nobody would be of no use, however low the limit is.
const MIN_CAPACITY: usize = 4;

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(budget: &Arc<Budget>, account: Account, limit: usize) -> (Vec<Charge>, Shortage) {
        let mut charges = Vec::new();
        loop {
            match budget.charge(&account, limit) {
                Ok(charge) => charges.push(charge),
                Err(shortage) => return (charges, shortage),
            }
        }
    }

    fn crowd(budget: &Arc<Budget>, route: &str) -> Vec<Charge> {
        let (charges, shortage) = fill(budget, Account::Connections(route.into()), 1000);
        assert_eq!(shortage, Shortage::Descriptors);
        charges
    }

    #[test]
    fn a_crowd_leaves_each_other_route_its_share_whatever_the_routes_were_before() {
        for earlier in [1, 2, 50] {
            let budget = Budget::of(406);
            budget.share_among(earlier, 0);
            budget.share_among(2, 0);
            let mut crowded = crowd(&budget, "crowded");
            let quiet = crowd(&budget, "quiet");
            assert_eq!((crowded.len(), quiet.len()), (150, 50));
            crowded.pop();
            assert_eq!(crowd(&budget, "quiet").len(), 1);
        }
    }

    #[test]
    fn a_routes_streams_leave_its_connections_their_share() {
        let budget = Budget::of(403);
        budget.share_among(1, 1);
        let (streams, _) = fill(&budget, Account::Streams("a".into()), 1000);
        assert_eq!((streams.len(), crowd(&budget, "a").len()), (150, 50));
    }

    #[test]
    fn more_routes_than_shares_never_take_more_descriptors_than_there_are() {
        let budget = Budget::of(948);
        budget.share_among(200, 0);
        let taken: Vec<_> = (0..200).map(|route| crowd(&budget, &route.to_string())).collect();
        assert_eq!((taken[0].len(), taken[1].len()), (88, 1));
        assert_eq!(taken.iter().flatten().count() * 2 + 200 * DESCRIPTORS_OF_A_ROUTE, 948);
    }

    #[test]
    fn a_limit_counts_the_connections_of_a_routes_earlier_settings() {
        let budget = Budget::of(406);
        let (earlier, shortage) = fill(&budget, Account::Connections("a".into()), 3);
        assert_eq!((earlier.len(), shortage), (3, Shortage::OwnLimit));
        assert_eq!(fill(&budget, Account::Connections("a".into()), 5).0.len(), 2);
    }
}
