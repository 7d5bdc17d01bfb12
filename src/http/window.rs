//! How much of a reply an HTTP/2 server may send ahead of its reader.
//!
//! A download gets at most one window in each round trip, and a reader that stalls leaves one
//! window in our memory. All streams of a connection have the same, which is set when it opens.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Set while the proxy's stalled downloads hold much of their budget.
pub(crate) static IS_MEMORY_SHORT: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub(crate) bytes: u32,
    /// What it would be with memory to spare. `None` if that makes no difference.
    ample: Option<u32>,
}

impl Window {
    /// A program reads its own replies, but a proxy is `frugal`, since any client may stall.
    pub(super) fn new(round_trip: Duration, frugal: bool) -> Self {
        let filled = (round_trip.as_secs_f64() * BYTES_PER_SECOND) as u32;
        if !frugal {
            return Self { bytes: filled.clamp(MIN_FOR_PROGRAMS, MAX), ample: None };
        }
        let ample = filled.clamp(MIN, MAX);
        Self { bytes: affordable(ample), ample: Some(ample) }
    }

    /// Whether memory has become short, or is so no longer.
    pub(super) fn is_outdated(self) -> bool {
        self.ample.is_some_and(|ample| affordable(ample) != self.bytes)
    }

    /// The window of the whole connection. One for each stream keeps unread replies from stalling
    /// the others. The rest is for h2, which charges each unread frame what it lacks of 256 bytes,
    /// and closes the connection when that reaches half of this window.
    pub(super) fn for_connection(self, streams: usize) -> u32 {
        self.bytes.saturating_mul(8 * streams as u32).min(i32::MAX as u32)
    }
}

fn affordable(ample: u32) -> u32 {
    if IS_MEMORY_SHORT.load(Relaxed) { MIN.max(ample / 16) } else { ample }
}

/// The speed that a window is to allow: about a gigabit a second.
const BYTES_PER_SECOND: f64 = (128 << 20) as f64;
const MIN: u32 = 32 << 10;
const MIN_FOR_PROGRAMS: u32 = 1 << 20;
const MAX: u32 = 4 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_the_round_trip() {
        let kib = |micros, frugal| Window::new(Duration::from_micros(micros), frugal).bytes >> 10;
        assert_eq!([50, 1000, 10_000, 50_000].map(|it| kib(it, true)), [32, 131, 1310, 4096]);
        assert_eq!([50, 50_000].map(|it| kib(it, false)), [1024, 4096]);
        assert_eq!(Window::new(Duration::MAX, true).for_connection(100), i32::MAX as u32);
    }
}
