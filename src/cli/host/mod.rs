//! The agents that run on this host, as the kernel shows them. All of it blocks.

pub(crate) mod nomad;
pub(crate) mod process;
pub(crate) mod servers;
pub(crate) mod variables;
