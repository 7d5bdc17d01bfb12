//! A client for Vault's HTTP API.

mod calls;
pub(crate) mod client;
mod kv;

pub use calls::{Secret, ServerHealth};
use client::Vault;
pub use client::VaultBuilder;
pub use kv::{Kv, Versioned};
