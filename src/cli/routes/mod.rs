//! The settings of routes: as flags, as the route file, and as the cure for a Nomad agent.

pub(crate) mod cure;
pub(crate) mod cure_advice;
pub(crate) mod file;
pub(crate) mod settings;
pub(crate) mod socket;
mod spec;
