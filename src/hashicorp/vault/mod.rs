//! A client for Vault's HTTP API.

pub(crate) mod calls;
pub(crate) mod client;
pub(crate) mod dialect;
pub(crate) mod grant;
pub(crate) mod kv;
pub(crate) mod lease;
pub(crate) mod login;
#[cfg(feature = "vault-pki")]
pub(crate) mod pki;

pub use calls::{Secret, ServerHealth};
pub use client::VaultBuilder;
pub use kv::{Kv, Versioned};
pub use login::CertLogin;
#[cfg(feature = "vault-pki")]
pub use pki::Pki;
