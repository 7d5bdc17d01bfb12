//! What a process holds.

use std::fs;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    descriptors: usize,
    tasks: usize,
    resident_kib: usize,
}

impl Usage {
    pub(crate) fn now() -> Self {
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        Self { tasks, ..Self::of_processes(&[std::process::id()]) }
    }

    /// Their sum. Tasks cannot be counted from outside.
    pub(crate) fn of_processes(ids: &[u32]) -> Self {
        let mut sum = Self::default();
        for id in ids {
            let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap();
            let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
            sum.resident_kib += resident.trim_end_matches("kB").trim().parse::<usize>().unwrap();
            sum.descriptors += fs::read_dir(format!("/proc/{id}/fd")).unwrap().count();
        }
        sum
    }

    /// A task ends a moment after its connection. One that does not is in what this returns.
    pub(crate) async fn once_back_at(baseline: &Self, measure: impl Fn() -> Self) -> Self {
        let patience = Instant::now() + Duration::from_secs(10);
        loop {
            let now = measure();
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
