//! Room for tests that hold both ends of many connections, which passes the usual soft limit.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(8192);
    setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit }).unwrap();
}
