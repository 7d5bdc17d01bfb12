//! Settings as operators have them: a Nomad agent's own config, and `NOMAD_*`, `CONSUL_*` and
//! `VAULT_*`.
//!
//! ```no_run
//! # async fn run() -> Result<(), freshtls::Error> {
//! let settings = freshtls::config::Settings::from_env().nomad_config("/etc/nomad.d")?.reload_on_sighup();
//! let clients = settings.clients().await?;
//! println!("{} {}", clients.nomad.leader().await?, clients.consul.leader().await?);
//! # Ok(()) }
//! ```

pub(crate) mod agent;
pub(crate) mod client_settings;
pub(crate) mod hcl;
pub(crate) mod layers;
#[cfg(feature = "vault-pki")]
pub(crate) mod pki;
pub(crate) mod settings;

pub use client_settings::{ClientSettings, Product};
#[cfg(feature = "vault-pki")]
pub use pki::PkiSettings;
pub use settings::{Clients, Settings};
