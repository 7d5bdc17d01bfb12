//! `freshtls renew`: for each certificate, one loop that observes, plans and acts.

pub(crate) mod actions;
pub(crate) mod command;
pub(crate) mod command_line;
pub(crate) mod directory;
pub(crate) mod dry_run;
pub(crate) mod evidence;
pub(crate) mod explain;
pub(crate) mod issuance;
pub(crate) mod job;
pub(crate) mod lock;
pub(crate) mod metrics;
pub(crate) mod monitor;
pub(crate) mod plan;
pub(crate) mod poll;
pub(crate) mod probes;
pub(crate) mod progress;
pub(crate) mod renewer;
pub(crate) mod report;
pub(crate) mod session;
pub(crate) mod set;
pub(crate) mod settings;
pub(crate) mod signal;
pub(crate) mod storage;
pub(crate) mod worker;
