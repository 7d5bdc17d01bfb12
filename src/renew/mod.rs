//! `freshtls renew`: one loop that compares what is wanted, what is on disk and what is served.

pub(crate) mod delivery;
pub(crate) mod directory;
pub(crate) mod monitor;
pub(crate) mod renewer;
pub(crate) mod set;
pub(crate) mod settings;
pub(crate) mod signal;
pub(crate) mod supply;
pub(crate) mod wanted;
