use crate::util::time::Timestamp;

/// The span of time in which a certificate is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    not_before: Timestamp,
    not_after: Timestamp,
}

impl Validity {
    pub(crate) fn new(not_before: Timestamp, not_after: Timestamp) -> Self {
        Self { not_before, not_after }
    }

    /// When it begins.
    pub fn not_before(self) -> Timestamp {
        self.not_before
    }

    /// Its last second.
    pub fn not_after(self) -> Timestamp {
        self.not_after
    }

    /// Both ends count, as RFC 5280 and webpki have it. Go refuses once the last second has begun.
    pub(crate) fn contains(self, time: Timestamp) -> bool {
        self.not_before <= time && time <= self.not_after
    }

    pub(crate) fn overlap(self, other: Self) -> Self {
        Self::new(self.not_before.max(other.not_before), self.not_after.min(other.not_after))
    }

    /// From this moment, a renewal is late.
    pub(crate) fn late_from(self) -> Timestamp {
        let end = self.not_after().unix();
        let margin = (end - self.not_before().unix()) as f64 * LATE_FRACTION;
        Timestamp::from_unix(end - margin.ceil() as i64)
    }
}

/// consul-template renews by 95% of a lifetime, so a renewal is late when less than this is left.
pub(crate) const LATE_FRACTION: f64 = 0.04;
