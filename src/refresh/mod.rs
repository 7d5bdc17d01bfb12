//! What keeps anything current: requests, SIGHUP, the schedule, file events, and its health.

pub(crate) mod deadline;
mod events;
pub(crate) mod follow;
pub(crate) mod health;
pub(crate) mod part;
pub(crate) mod read;
mod reader;
#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod renewal;
pub(crate) mod requests;
pub(crate) mod task;
pub(crate) mod watcher;
