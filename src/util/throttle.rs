use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::sync::lock;

/// Lets a log line through at most once in a while, where a fault would write one for each call.
#[derive(Debug)]
pub(crate) struct Throttle {
    gap: Duration,
    last: Mutex<Option<Instant>>,
}

impl Throttle {
    pub(crate) fn seconds(gap: u64) -> Self {
        Self { gap: Duration::from_secs(gap), last: Mutex::new(None) }
    }

    pub(crate) fn allows(&self) -> bool {
        let mut last = lock(&self.last);
        let is_time = last.is_none_or(|last| last.elapsed() >= self.gap);
        if is_time {
            *last = Some(Instant::now());
        }
        is_time
    }
}
