//! How many connections to dial when each carries one call at a time.
//!
//! After a rotation every caller needs a new connection. A quick server answers many calls in the time
//! of one handshake, so callers first share a few. If none comes free, as with long polls or a distant
//! server, the pool soon dials one for each.

use std::time::Duration;

#[derive(Default)]
pub(super) struct Pace {
    /// Waiters that got a used connection since the last tick.
    shared: usize,
    /// Connections do not come free, so waiting for one is of no use.
    is_eager: bool,
    /// `None` while nobody waits for a tick.
    ticks: Option<usize>,
}

impl Pace {
    pub(super) fn note_reuse(&mut self) {
        (self.shared, self.is_eager) = (self.shared + 1, false);
    }

    /// Whether waiters are being served without a dial.
    pub(super) fn is_sharing(&self) -> bool {
        self.ticks.is_some() && self.shared > 0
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
            (self.ticks, self.shared) = (Some(0), 0);
        }
        is_first
    }

    pub(super) fn stop_ticking(&mut self) {
        self.ticks = None;
    }

    /// How many more dials to start for the `waiters` that have none. `size` counts connections and dials.
    pub(super) fn tick(&mut self, waiters: usize, size: usize) -> usize {
        let (shared, ticks) = (std::mem::take(&mut self.shared), self.ticks.unwrap_or(0) + 1);
        self.ticks = Some(ticks);
        if shared == 0 {
            let more = (size * 3).max(FIRST_DIALS);
            self.is_eager = more >= waiters;
            return more.min(waiters);
        }
        let for_a_short_wait = (size * waiters / (shared * MAX_WAIT_TICKS)).saturating_sub(size);
        // The pool grows on until nobody waits, but ever more slowly.
        let steady = usize::from(ticks.is_multiple_of(1 + size / 8));
        for_a_short_wait.min(size).max(steady).min(waiters)
    }
}

pub(super) const TICK: Duration = Duration::from_millis(10);
const FIRST_DIALS: usize = 4;
const MAX_WAIT_TICKS: usize = 5;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_long_polls_have_their_dials_within_five_ticks() {
        let (mut pace, mut size) = (Pace::default(), FIRST_DIALS);
        for _ in 0..4 {
            size += pace.tick(1000 - size, size);
        }
        assert_eq!((size, pace.dials_at_once(7, size)), (1000, 7));
    }

    #[test]
    fn a_thousand_quick_calls_share_a_few_connections() {
        let (mut pace, mut size) = (Pace::default(), FIRST_DIALS);
        for _ in 0..100 {
            (0..400).for_each(|_| pace.note_reuse());
            size += pace.tick(1000 - size, size);
        }
        assert!((20..50).contains(&size), "{size}");
    }
}
