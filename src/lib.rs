//! mTLS clients that never keep an old certificate.
//!
//! A [`Keyloader`] follows a certificate, its key and the CA on disk. Clients take its current
//! [`Generation`] at each handshake, and retire their connections when it changes.
//!
//! ```no_run
//! # #[cfg(all(feature = "consul", feature = "nomad"))]
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! use freshtls::{Consul, Files, Keyloader, Nomad, Token};
//!
//! let keys = Keyloader::builder(Files::new("cert.pem", "key.pem", "ca.pem")).reload_on_sighup().start().await?;
//! let consul = Consul::builder(&keys, "https://127.0.0.1:8501").token(Token::from_file("token").await?).build()?;
//! let nomad = Nomad::builder(&keys).discover(&consul).build()?;
//! println!("{} until {}", nomad.leader().await?, keys.current().not_after());
//! # Ok(()) }
//! ```
//!
//! # Promises
//! 1. **Never stale.** A request that starts after a reload never uses an older certificate: not
//!    by a pooled connection, and not by a resumed TLS session.
//! 2. **Never dropped.** A rotation fails no request and cuts no stream, unless you set a drain
//!    deadline.
//! 3. **Never worse.** A bad reload keeps the last good identity. It shows in the status, the
//!    metrics and the log, and so do a read that hangs for 10 s and a certificate that has expired
//!    in use. A bad first load is an error.
//! 4. **Quiet.** Unchanged content makes no new generation and no reconnect.
//! 5. **No secrets out.** No key or token appears in a log, an error, `Debug` or a metric.
//! 6. **No globals.** The library installs no crypto provider, recorder, subscriber or unrequested
//!    signal handler. There is no switch that skips verification.
//! 7. **No fault spreads.** One caller's, server's or route's trouble stays its own, and nothing
//!    but its own source can stop an identity from reloading. You may drop any future, or stop
//!    polling it, and hold up no other call.
//!
//! It runs on Tokio, on Unix, and logs through `tracing`.
//!
//! # Features
//! The default, `cli`, builds the command line. A library turns it off and picks from these. The
//! keyloader, tokens and [`tls`] are always there.
//!
//! | Feature | Adds |
//! |---|---|
//! | `nomad`, `consul`, `vault` | That product's client |
//! | `http` | The client for any other server, also under tonic's generated clients |
//! | `vault-pki` | Vault's PKI engine as a keyloader's source |
//! | `config` | Clients from a Nomad agent's config and the environment |
//! | `prometheus` | A collector for `prometheus-client` |
//! | `check`, `proxy` | Those commands as library calls |
//! | `server` | Serving a tower service, with graceful retirement |
//! | `axum`, `tonic`, `reqwest` | The listener for those servers; a reqwest client |
//! | `testing` | A CA, writers and stand-in servers for rotation tests |

#![cfg_attr(docsrs, feature(doc_cfg))]
// Internal helpers serve several features. The build with all of them finds what none uses.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports, unused_macros))]

mod adapters;
#[cfg(feature = "check")]
pub mod check;
#[cfg(feature = "config")]
pub mod config;
#[cfg(feature = "consul")]
pub mod consul;
mod descriptors;
mod error;
mod finding;
#[cfg(all(fuzzing, feature = "config"))]
#[doc(hidden)]
pub mod fuzzing;
mod health;
#[cfg(feature = "http")]
pub mod http;
mod identity;
#[cfg(feature = "prometheus")]
pub mod metrics;
#[cfg(any(feature = "http", feature = "nomad"))]
mod net;
#[cfg(feature = "nomad")]
pub mod nomad;
#[cfg(feature = "proxy")]
pub mod proxy;
mod redact;
mod reload;
#[cfg(any(feature = "consul", feature = "vault"))]
mod renewal;
mod task;
#[cfg(feature = "testing")]
pub mod testing;
mod text;
mod timestamp;
pub mod tls;
mod token;
#[cfg(feature = "vault")]
pub mod vault;
#[cfg(any(feature = "consul", feature = "nomad"))]
mod watch;
#[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
mod wire;

#[cfg(feature = "reqwest")]
pub use adapters::reqwest;
#[cfg(feature = "consul")]
pub use consul::client::Consul;
pub use error::{Error, ErrorKind};
pub use finding::{Fault, Finding, LoadError, Severity};
pub use health::Health;
pub use identity::{
    Certificate, Changes, Generation, HandshakeResult, Keyloader, Reload, Status, Validity,
};
#[cfg(any(feature = "http", feature = "nomad"))]
pub use net::Options;
#[cfg(feature = "nomad")]
pub use nomad::client::Nomad;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use redact::redact_value;
pub use reload::{Files, KeyloaderBuilder};
/// The rustls that this crate's API is written against.
pub use rustls;
/// The secrecy that this crate's API is written against.
pub use secrecy;
pub use timestamp::Timestamp;
pub use token::{Token, TokenSender};
#[cfg(feature = "vault")]
pub use vault::client::Vault;
#[cfg(any(feature = "consul", feature = "nomad"))]
pub use watch::{Indexed, Watch};

/// No lock here guards state that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The instant `span` from now. Adding to an instant can overflow, so "for ever" is 30 years.
fn after(span: std::time::Duration) -> tokio::time::Instant {
    tokio::time::Instant::now() + span.min(std::time::Duration::from_secs(30 * 365 * 86_400))
}

#[cfg(all(doctest, feature = "consul", feature = "nomad"))]
#[doc = include_str!("../README.md")]
struct ReadmeExample;
