//! The reserve of file descriptors that accepted connections may not use up.
//!
//! Reloads, lookups, dials and the admin port all need some.

use std::os::fd::AsRawFd;

use rustix::process::{Resource, getrlimit};

/// How many descriptors accepted connections may still take.
#[cfg(feature = "proxy")]
pub(crate) fn available() -> u64 {
    let open = std::fs::read_dir("/dev/fd").map_or(0, Iterator::count);
    below_reserve().saturating_sub(open as u64)
}

/// Whether this new descriptor comes out of the reserve. The system hands out the lowest number
/// that is free, so all below it are taken.
pub(crate) fn is_reserved(new: &impl AsRawFd) -> bool {
    new.as_raw_fd() as u64 >= below_reserve()
}

fn below_reserve() -> u64 {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit - RESERVE.min(limit / 4)
}

const RESERVE: u64 = 64;
