//! The planner's clock.

use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::util::time::Timestamp;

/// Milliseconds since 1970. Looks and turns need more than the seconds of a [`Timestamp`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct Time(pub(crate) i64);

impl Time {
    /// Whether `now` is less than `span` after this time. It is not, once the clock is set back.
    pub(crate) fn is_within(self, span: Duration, now: Self) -> bool {
        self.0 <= now.0 && now.0 < (self + span).0
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().min(i64::MAX as u128) as i64))
    }
}

/// Zero if `earlier` is later.
impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).max(0) as u64)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(0) + time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self(time.unix() * 1000)
    }
}

impl From<Time> for Timestamp {
    fn from(time: Time) -> Self {
        Self::from_unix(time.0.div_euclid(1000))
    }
}

/// One of several servers that must not reload together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    /// From 0.
    pub(crate) index: u32,
    pub(crate) count: u32,
}

impl Turn {
    /// Time is cut into slots, which the servers take in turn. A signal goes out only in the first
    /// half of one, so the second half is quiet.
    pub(crate) fn wait(self, slot: Duration, now: Time) -> Duration {
        let slot = slot.as_millis().max(2) as i128;
        let round = slot * i128::from(self.count);
        let into_turn = (i128::from(now.0) - slot * i128::from(self.index)).rem_euclid(round);
        Duration::from_millis(if into_turn < slot / 2 { 0 } else { (round - into_turn) as u64 })
    }
}
