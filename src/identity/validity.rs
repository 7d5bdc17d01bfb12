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
}
