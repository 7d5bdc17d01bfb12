//! What only the command does: it finds the identities and ports of a host or a cluster.

mod agent;
mod describe;
mod discover;
pub(crate) mod exporter;
pub(crate) mod flags;
mod identity;
pub(crate) mod processes;
mod run;
