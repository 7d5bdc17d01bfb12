//! Small helpers that know nothing of certificates.

pub(crate) mod accept;
#[cfg(any(feature = "http", feature = "nomad"))]
pub(crate) mod backoff;
pub(crate) mod crypto;
pub(crate) mod descriptors;
#[cfg(feature = "vault")]
pub(crate) mod digest;
pub(crate) mod encoding;
#[cfg(feature = "consul")]
pub(crate) mod hcl;
pub(crate) mod keepalive;
pub(crate) mod named_bytes;
#[cfg(any(feature = "consul", feature = "vault"))]
pub(crate) mod replacement;
#[cfg(any(feature = "http", feature = "nomad"))]
pub(crate) mod single_flight;
pub(crate) mod sync;
pub(crate) mod task;
pub(crate) mod throttle;
pub(crate) mod time;
