//! The clients for Nomad, Consul and Vault, and what they share.

// Assigning through an index of a `serde_json::Value` panics if a reply has another shape.
#![warn(clippy::indexing_slicing)]

#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod api;
#[cfg(any(feature = "consul", feature = "vault"))]
mod call_name;
#[cfg(feature = "consul")]
pub mod consul;
#[cfg(any(feature = "consul", feature = "vault"))]
mod consul_outage;
#[cfg(feature = "nomad")]
pub mod nomad;
#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod reply;
#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod request;
#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod shutdown;
#[cfg(feature = "vault")]
pub mod vault;
#[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
pub(crate) mod watch;
#[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
pub(crate) mod wire;
