//! How many connections to dial when each carries one call at a time.
//!
//! After a rotation every caller needs a new connection. A quick server answers many calls in the time
//! of one handshake, so callers first share a few, and the pool grows for as long as that serves more
//! calls. If none comes free, as with long polls or a distant server, it soon dials one for each.

use std::time::Duration;

#[derive(Default)]
pub(super) struct Pace {
    /// Waiters that got a used connection since the last tick.
    served: usize,
    /// Connections do not come free, so waiting for one is of no use.
    is_eager: bool,
    /// `None` while nobody waits for a tick.
    ticks: Option<usize>,
    /// Ticks in a row that served nobody.
    stalled_ticks: usize,
    /// Those of them in which no dial was under way.
    blocked_ticks: usize,
    /// The last tick began with dials under way, so it says little of what the pool can carry.
    was_dialling: bool,
    /// The calls that a connection served in a tick, before the pool last doubled.
    rate_before: f64,
}

/// A pool's counts at a tick.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) live: usize,
    pub(super) dials: usize,
    /// Waiters beyond those that the dials will serve.
    pub(super) waiters: usize,
}

impl Pace {
    pub(super) fn note_reuse(&mut self) {
        (self.served, self.is_eager) = (self.served + 1, false);
    }

    /// Whether waiters are being served without a dial.
    pub(super) fn is_sharing(&self) -> bool {
        self.ticks.is_some() && self.served > 0
    }

    /// How many dials should be under way now, beside `live` connections.
    pub(super) fn dials_at_once(&self, waiters: usize, live: usize) -> usize {
        match self.ticks {
            _ if self.is_eager => waiters,
            None => waiters.min(FIRST_DIALS),
            Some(_) => waiters.min(FIRST_DIALS.saturating_sub(live)),
        }
    }

    /// Returns true if the caller is to tick from now on.
    pub(super) fn start_ticking(&mut self) -> bool {
        let is_first = self.ticks.is_none();
        if is_first {
            *self = Self { ticks: Some(0), is_eager: self.is_eager, ..Self::default() };
        }
        is_first
    }

    pub(super) fn stop_ticking(&mut self) {
        self.ticks = None;
    }

    /// How many more dials to start.
    pub(super) fn tick(&mut self, load: Load) -> usize {
        self.ticks = self.ticks.map(|ticks| ticks + 1);
        let more = match std::mem::take(&mut self.served) {
            0 => self.when_stalled(load),
            served => self.when_serving(load, served),
        };
        self.was_dialling = load.dials + more > 0;
        more.min(load.waiters)
    }

    fn when_stalled(&mut self, load: Load) -> usize {
        self.stalled_ticks += 1;
        self.blocked_ticks += usize::from(load.dials == 0);
        // Our own handshakes can be what keeps the server from answering.
        if self.blocked_ticks < MAX_BLOCKED_TICKS && self.stalled_ticks < MAX_STALLED_TICKS {
            return 0;
        }
        let more = ((load.live + load.dials) * 3).max(FIRST_DIALS);
        self.is_eager = more >= load.waiters;
        more
    }

    fn when_serving(&mut self, load: Load, served: usize) -> usize {
        (self.stalled_ticks, self.blocked_ticks) = (0, 0);
        if self.was_dialling || load.dials > 0 {
            return 0;
        }
        // Once a CPU is the limit, twice the connections serve half as many calls each.
        let rate = served as f64 / load.live.max(1) as f64;
        if rate > self.rate_before * 0.75 {
            self.rate_before = rate;
            return load.live;
        }
        // The pool grows on until nobody waits, but slowly, since each handshake delays every call.
        let gap = if load.waiters > served { 1 + load.live / 4 } else { SLOWEST_GROWTH_TICKS };
        usize::from(self.ticks.is_some_and(|ticks| ticks.is_multiple_of(gap)))
    }
}

pub(super) const TICK: Duration = Duration::from_millis(10);
const FIRST_DIALS: usize = 4;
const MAX_BLOCKED_TICKS: usize = 2;
const MAX_STALLED_TICKS: usize = 10;
const SLOWEST_GROWTH_TICKS: usize = 50;

#[cfg(test)]
mod tests {
    use super::*;

    /// The pool's size after so many ticks with 1,000 callers. A dial takes `dial_ticks`, and
    /// `served` gives the calls in a tick from the connections and the dials.
    fn size_after(ticks: usize, dial_ticks: usize, served: fn(usize, usize) -> usize) -> usize {
        let (mut pace, mut dialled_at) = (Pace::default(), vec![0; FIRST_DIALS]);
        pace.start_ticking();
        for now in 1..=ticks {
            let dials = dialled_at.iter().filter(|start| *start + dial_ticks > now).count();
            let live = dialled_at.len() - dials;
            for _ in 0..served(live, dials) {
                pace.note_reuse();
            }
            let more = pace.tick(Load { live, dials, waiters: 1000 - dialled_at.len() });
            dialled_at.extend(vec![now; more]);
        }
        dialled_at.len()
    }

    #[test]
    fn long_polls_all_have_their_dials_in_50_ms_or_in_130_if_the_server_is_far() {
        assert_eq!(size_after(5, 1, |_, _| 0), 1000);
        assert_eq!(size_after(13, 50, |_, _| 0), 1000);
    }

    #[test]
    fn a_busy_server_gets_few_handshakes_even_if_they_stall_it() {
        let size = size_after(100, 3, |_, dials| if dials > 1 { 0 } else { 200 });
        assert!((8..40).contains(&size), "{size}");
    }

    #[test]
    fn the_pool_doubles_while_that_serves_more_calls() {
        assert!(size_after(30, 2, |live, _| live * 2) >= 512);
    }
}
