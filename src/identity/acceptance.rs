//! Which servers refuse an identity, and the earlier certificates that it can fall back to.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::chain::Chain;
use super::generation::Generation;
use super::standing::{ServerRefusal, Standing};
use crate::util::sync::lock;

#[derive(Debug, Default)]
pub(crate) struct Acceptance(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    standings: Vec<Weak<Standing>>,
    /// Oldest first.
    earlier: Vec<Earlier>,
    /// The longest fall-back that a client has asked for. While it is zero, no old key is kept.
    keep_for: Duration,
    previous_serial: Option<String>,
}

/// A certificate and key that have been replaced.
#[derive(Clone)]
pub(crate) struct Earlier {
    #[cfg_attr(
        not(any(feature = "http", feature = "nomad")),
        expect(dead_code, reason = "no client")
    )]
    chain: Arc<Chain>,
    chain_number: u64,
    pub(crate) replaced: Instant,
}

impl Acceptance {
    /// Each server once, by its address.
    pub(crate) fn refusals(&self, current: &Generation) -> Vec<ServerRefusal> {
        let standings = lock(&self.0).live_standings();
        let mut all: Vec<_> = standings.iter().filter_map(|it| it.refusal_of(current)).collect();
        all.sort_by_key(|refusal| (refusal.server().to_owned(), refusal.fall_back().is_none()));
        all.dedup_by(|a, b| a.server() == b.server());
        all
    }

    /// The chain of `previous` is about to be replaced.
    pub(super) fn replacing(&self, previous: &Generation) {
        let (mut state, Some(chain)) = (lock(&self.0), previous.chain.clone()) else { return };
        state.previous_serial = Some(chain.leaf.serial().into());
        state.earlier.push(Earlier {
            chain,
            chain_number: previous.chain_number,
            replaced: Instant::now(),
        });
        // However many renewals a server refuses, the last one that it accepted stays.
        let accepted: Vec<_> =
            state.live_standings().iter().filter_map(|it| Some(it.last_accepted()?.0)).collect();
        let (keep_for, mut newer) = (state.keep_for, state.earlier.len());
        state.earlier.retain(|earlier| {
            newer -= 1;
            earlier.replaced.elapsed() < keep_for
                && (newer < MAX_UNPROVEN || accepted.contains(&earlier.chain_number))
        });
    }
}

#[cfg(any(feature = "http", feature = "nomad"))]
impl Acceptance {
    /// Begins a client's record of a server, and keeps replaced keys for as long as it asks.
    pub(crate) fn standing(&self, server: String, fall_back: Duration) -> Arc<Standing> {
        let (mut state, standing) = (lock(&self.0), Arc::new(Standing::new(server)));
        state.keep_for = state.keep_for.max(fall_back);
        state.standings.retain(|standing| standing.strong_count() > 0);
        state.standings.push(Arc::downgrade(&standing));
        standing
    }

    /// Those that were replaced within `limit`: the last that this server accepted, and then the
    /// others from the newest.
    pub(crate) fn earlier(
        &self,
        current: &Generation,
        standing: &Standing,
        limit: Duration,
    ) -> Vec<Earlier> {
        let mut all = lock(&self.0).earlier.clone();
        all.retain(|earlier| {
            earlier.chain_number < current.chain_number && earlier.replaced.elapsed() < limit
        });
        let accepted = standing.last_accepted().map(|(number, _)| number);
        all.sort_by_key(|earlier| {
            std::cmp::Reverse((Some(earlier.chain_number) == accepted, earlier.chain_number))
        });
        all
    }

    /// What a server that refuses the current certificate had before, for the log.
    pub(crate) fn history(&self, standing: &Standing) -> String {
        match (standing.last_accepted(), &lock(&self.0).previous_serial) {
            (Some((_, serial)), _) => format!("it last accepted serial {serial}"),
            (None, Some(serial)) => format!("the one before was serial {serial}"),
            (None, None) => "there was none before it".into(),
        }
    }
}

#[cfg(any(feature = "http", feature = "nomad"))]
impl Earlier {
    /// This certificate and key under the trust of `current`, unless it has expired or is revoked.
    /// Blocks.
    pub(crate) fn under(self, current: &Generation) -> Option<Generation> {
        current.with_earlier(self.chain, self.chain_number)
    }
}

impl fmt::Debug for Earlier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Earlier").field(&self.chain_number).finish()
    }
}

impl State {
    fn live_standings(&self) -> Vec<Arc<Standing>> {
        self.standings.iter().filter_map(Weak::upgrade).collect()
    }
}

/// Kept for servers that were not called while they were current.
const MAX_UNPROVEN: usize = 3;
