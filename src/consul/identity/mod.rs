//! Service-identity tokens for Consul Connect tasks.

mod derive;
mod file;
mod mark;
mod proposal;
mod reconcile;
mod revoke;

pub use derive::{ServiceIdentities, ServiceIdentitiesBuilder, TaskToken};
pub use file::TokenFile;
pub use reconcile::{Orphan, Sweep};
pub use revoke::Revocation;
