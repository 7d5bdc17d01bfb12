//! A secret that rotates: fixed, from a file, or pushed.

pub(crate) mod file;
#[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
pub(crate) mod refusal;
pub(crate) mod value;
