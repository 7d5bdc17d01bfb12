//! Where credentials come from.

pub(crate) mod credentials;
pub(crate) mod files;
#[cfg(any(feature = "consul", feature = "vault-pki"))]
pub(crate) mod issued;
pub(crate) mod pushed;
