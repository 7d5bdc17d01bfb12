//! A client for Vault's HTTP API.

mod calls;
pub(crate) mod client;
mod grant;
mod kv;
mod lease;
mod login;
#[cfg(feature = "vault-pki")]
mod pki;

pub use calls::{Secret, ServerHealth};
use client::Vault;
pub use client::VaultBuilder;
pub use kv::{Kv, Versioned};
pub use login::CertLogin;
#[cfg(feature = "vault-pki")]
pub use pki::Pki;
