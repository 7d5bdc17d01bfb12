//! The library as a user sees it, against mTLS servers in this process.
#![allow(clippy::unwrap_used)]

mod absolute_urls;
mod acceptor;
mod adapters;
mod bad_files;
mod call_limits;
mod connections;
#[path = "../common/descriptors.rs"]
mod descriptors;
mod ends;
mod errors;
mod failover;
mod fall_back;
mod file_faults;
mod file_forms;
mod file_limits;
mod fixtures;
mod interfaces;
mod isolation;
mod layout;
mod links;
mod long_polls;
mod metrics;
mod observing;
mod parts;
mod parts_property;
mod process;
mod promises;
mod pushed;
mod reload_isolation;
mod retries;
mod revocation;
mod rotation;
mod runtimes;
mod secrets;
mod server;
mod settings;
mod sharing;
mod spawning;
mod support;
mod tokens;
mod unclear_verdicts;
mod upkeep;
mod verification;
mod withdrawal;
mod wrong_shapes;
