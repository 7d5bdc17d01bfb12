//! A client for Vault's HTTP API.

#[cfg(feature = "vault-pki")]
pub(crate) mod anchors;
pub(crate) mod calls;
pub(crate) mod client;
pub(crate) mod dialect;
pub(crate) mod grant;
pub(crate) mod kept_token;
pub(crate) mod kv;
pub(crate) mod kv_watch;
pub(crate) mod lease;
pub(crate) mod leased;
pub(crate) mod leased_token;
pub(crate) mod lockout;
pub(crate) mod login;
#[cfg(feature = "vault-pki")]
pub(crate) mod mount;
pub(crate) mod periodic;
#[cfg(feature = "vault-pki")]
pub(crate) mod pki;
pub(crate) mod secret;
#[cfg(feature = "vault-pki")]
pub(crate) mod signing;

#[cfg(feature = "vault-pki")]
pub use anchors::TrustLevel;
pub use calls::ServerHealth;
pub use client::VaultBuilder;
pub use kv::{Kv, Versioned};
pub use leased::Leased;
pub use login::Login;
#[cfg(feature = "vault-pki")]
pub use pki::Pki;
pub use secret::{IssuedToken, Secret};
