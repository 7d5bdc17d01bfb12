//! Service-identity tokens for Consul Connect tasks.

pub(crate) mod file;
pub(crate) mod manager;
pub(crate) mod mark;
pub(crate) mod proposal;
pub(crate) mod reconcile;
pub(crate) mod revoke;
