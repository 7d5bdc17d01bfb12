//! The one time limit of what a program calls on its way out.

use std::time::Duration;

use tokio::time::Instant;

/// The steps of one removal or log-out share [`LIMIT`], so that the step which matters is reached
/// however long the others hang.
#[derive(Clone, Copy)]
pub(crate) struct Shutdown {
    began: Instant,
}

impl Shutdown {
    pub(crate) fn begin() -> Self {
        Self { began: Instant::now() }
    }

    /// When this share of the limit has passed.
    pub(crate) fn at_percent(self, percent: u32) -> Instant {
        self.began + LIMIT * percent / 100
    }

    /// The timeout for a request. A request may overrun its timeout a little, to name the cause.
    pub(crate) fn time_left(self) -> Duration {
        self.at_percent(98).saturating_duration_since(Instant::now())
    }
}

/// Container runtimes commonly kill a process 10 s after SIGTERM.
const LIMIT: Duration = Duration::from_secs(5);
