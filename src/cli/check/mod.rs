//! `freshtls check`, which finds the identities and ports of a host or a cluster.

pub(crate) mod agent;
pub(crate) mod command;
mod describe;
mod discover;
mod exporter;
mod flags;
mod identity;
mod output;
pub(crate) mod processes;
mod run;
