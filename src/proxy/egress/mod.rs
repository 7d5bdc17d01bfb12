//! The side of a route that leads to its upstreams.

pub(crate) mod download;
pub(crate) mod forward;
pub(crate) mod headers;
pub(crate) mod splice;
pub(crate) mod tunnel;
