use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustls::pki_types::UnixTime;

/// A point in time, to the second, as certificates state it. It displays as RFC 3339 in UTC.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(i64);

impl Timestamp {
    /// The present, by the system clock.
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// From seconds since 1970. Times outside the years 1 to 9999 are moved to the nearest end.
    pub fn from_unix(seconds: i64) -> Self {
        Self(seconds.clamp(Self::MIN.0, Self::MAX.0))
    }

    /// Seconds since 1970.
    pub fn unix(self) -> i64 {
        self.0
    }

    /// How long until this time, or `None` if it has passed.
    pub fn remaining(self) -> Option<Duration> {
        SystemTime::from(self).duration_since(SystemTime::now()).ok()
    }

    /// How long until this second is over. A certificate is still valid in its last second.
    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(crate) fn remaining_through(self) -> Duration {
        Self::from_unix(self.0 + 1).remaining().unwrap_or_default()
    }

    pub(crate) fn from_rustls(time: UnixTime) -> Self {
        Self::from_unix(time.as_secs().try_into().unwrap_or(i64::MAX))
    }

    /// This time as seen from `now`, for people: such as `in 3h 5m` or `20s ago`.
    pub fn relative_to(self, now: Self) -> String {
        let span = rough_span(self.0.abs_diff(now.0));
        if self >= now { format!("in {span}") } else { format!("{span} ago") }
    }

    pub(crate) const MIN: Self = Self(-62_135_596_800);
    pub(crate) const MAX: Self = Self(253_402_300_799);
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let whole = |span: Duration| i64::try_from(span.as_secs()).unwrap_or(i64::MAX);
        Self::from_unix(
            time.duration_since(UNIX_EPOCH).map_or_else(|before| -whole(before.duration()), whole),
        )
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        let span = Duration::from_secs(time.0.unsigned_abs());
        if time.0 < 0 { UNIX_EPOCH - span } else { UNIX_EPOCH + span }
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = time::OffsetDateTime::from_unix_timestamp(self.0).map_err(|_| fmt::Error)?;
        let (hour, minute, second) = time.to_hms();
        write!(f, "{}T{hour:02}:{minute:02}:{second:02}Z", time.date())
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The instant `span` from now. Adding to an instant can overflow, so "for ever" is 30 years.
pub(crate) fn after(span: Duration) -> tokio::time::Instant {
    tokio::time::Instant::now() + span.min(Duration::from_secs(30 * 365 * 86_400))
}

/// Such as `20ms` or `1h30m`. humantime panics on some sums near the largest duration.
#[cfg(feature = "http")]
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    let short =
        text.len() <= 32 && text.split(char::is_alphabetic).all(|number| number.len() <= 10);
    short.then(|| humantime::parse_duration(text).ok())?
}

/// The two largest units of a span, which is all that a reader takes in.
pub(crate) fn rough_span(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3_600 => format!("{}m {}s", seconds / 60, seconds % 60),
        3_600..86_400 => format!("{}h {}m", seconds / 3_600, seconds % 3_600 / 60),
        _ => format!("{}d {}h", seconds / 86_400, seconds % 86_400 / 3_600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_displays() {
        assert_eq!(Timestamp::from_unix(1_798_175_707).to_string(), "2026-12-25T05:15:07Z");
        assert_eq!(Timestamp::from_unix(i64::MAX).to_string(), "9999-12-31T23:59:59Z");
        assert_eq!(Timestamp::from_unix(i64::MIN).to_string(), "0001-01-01T00:00:00Z");
    }

    #[test]
    fn relative_times_keep_two_units() {
        let now = Timestamp::from_unix(1_000_000);
        assert_eq!(Timestamp::from_unix(1_011_159).relative_to(now), "in 3h 5m");
        assert_eq!(Timestamp::from_unix(999_980).relative_to(now), "20s ago");
    }
}
