//! `freshtls check`, which finds the identities and ports of a host or a cluster.

mod agent;
mod cause;
pub(crate) mod command;
mod describe;
mod discover;
mod exporter;
mod flags;
mod identity;
mod members;
mod operands;
mod output;
mod routes;
mod run;
mod servers;
mod services;
mod shell;
