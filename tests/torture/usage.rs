//! What the process holds.

use std::fs;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    descriptors: usize,
    tasks: usize,
    /// Zero where there is no `/proc`.
    resident_kib: usize,
}

impl Usage {
    pub(crate) fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        Self {
            descriptors: fs::read_dir("/dev/fd").unwrap().count(),
            tasks: tokio::runtime::Handle::current().metrics().num_alive_tasks(),
            resident_kib: resident
                .map_or(0, |kib| kib.trim_end_matches("kB").trim().parse().unwrap()),
        }
    }

    /// A task ends a moment after its connection. One that does not is in what this returns.
    pub(crate) async fn once_back_at(baseline: &Self) -> Self {
        let patience = Instant::now() + Duration::from_secs(10);
        loop {
            let now = Self::now();
            if now.holds_no_more_than(baseline) || Instant::now() > patience {
                return now;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub(crate) fn holds_no_more_than(&self, baseline: &Self) -> bool {
        self.descriptors <= baseline.descriptors && self.tasks <= baseline.tasks
    }

    pub(crate) fn assert_flat(&self, baseline: &Self) {
        assert!(self.holds_no_more_than(baseline), "{baseline:?} grew to {self:?}");
        let limit = baseline.resident_kib + ALLOCATOR_SLACK_KIB;
        assert!(self.resident_kib <= limit, "{baseline:?} grew to {self:?}");
    }
}

/// The allocator keeps its peak. This does not grow with the run, so over a million calls a leak
/// of 20 bytes in each is too much.
const ALLOCATOR_SLACK_KIB: usize = 12 << 10;
