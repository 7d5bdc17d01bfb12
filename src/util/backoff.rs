use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that double up to a limit, with jitter so that a fleet does not retry in step.
#[derive(Debug)]
pub(crate) struct Backoff {
    builder: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    /// Between dials of one server, and between the rounds of one call: up to 1 s.
    pub(crate) fn quick() -> Self {
        Self::between(Duration::from_millis(20), Duration::from_millis(500))
    }

    pub(crate) fn between(first: Duration, longest: Duration) -> Self {
        Self::new(doubling(first, longest))
    }

    /// Between the attempts of work in the background: up to 10 s.
    #[cfg_attr(
        not(any(feature = "consul", feature = "nomad", feature = "vault")),
        expect(dead_code, reason = "only they work in the background")
    )]
    pub(crate) fn patient() -> Self {
        Self::new(Self::patient_pauses())
    }

    /// The same, for backon's retry loops.
    pub(crate) fn patient_pauses() -> ExponentialBuilder {
        doubling(Duration::from_millis(100), Duration::from_secs(5))
    }

    fn new(builder: ExponentialBuilder) -> Self {
        Self { builder, pauses: builder.build() }
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or(Duration::from_secs(1))
    }

    pub(crate) fn reset(&mut self) {
        self.pauses = self.builder.build();
    }
}

/// Jitter adds up to as much again.
fn doubling(first: Duration, longest: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_delay(longest)
        .with_jitter()
        .without_max_times()
}
