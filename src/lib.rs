//! mTLS clients that never keep an old certificate.
//!
//! A [`Keyloader`] follows a certificate, its key and the CA, on disk or as you push them. Clients take its current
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
//!    by a pooled connection, and not by a resumed TLS session. The exception is a server
//!    that has refused the new one, if you asked for a fall-back.
//! 2. **Never dropped.** A rotation to a certificate that the server accepts fails no call and cuts
//!    no stream, unless you set a drain deadline.
//! 3. **Never worse.** A certificate, CA file or CRL that is bad keeps its last good value. A fault
//!    that lasts for 2 s shows in the status, the metrics and the log. So do a read that hangs for
//!    12 s, a certificate that a server refuses, and one that has expired in use. A bad first load
//!    is an error.
//! 4. **Quiet.** Unchanged content makes no new generation and no reconnect.
//! 5. **No secrets out.** No key or token appears in a log, an error, `Debug` or a metric.
//! 6. **No globals.** The library installs no crypto provider, recorder, subscriber or unrequested
//!    signal handler. There is no switch that skips verification.
//! 7. **No fault spreads.** One caller's, server's or route's trouble stays its own, and nothing
//!    but its own source can stop an identity from reloading. You may drop any future, or stop
//!    polling it, and hold up no other call.
//!
//! The manual's `docs/limits.md` lists the exceptions.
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
//! | `archives` | PKCS#12 and PKCS#7 files. `config` and `check` include it |
//! | `config` | Clients from a Nomad agent's config and the environment |
//! | `prometheus` | A collector for `prometheus-client` |
//! | `check`, `proxy` | Those commands as library calls |
//! | `routes` | The proxy's route file, and routes from a Nomad agent's config |
//! | `server` | Serving a tower service, with graceful retirement |
//! | `axum`, `tonic`, `reqwest` | The listener for those servers; a reqwest client |
//! | `testing` | A CA, writers and stand-in servers for rotation tests |
//! | `commands` | The command line without its demo, and so without stand-in servers |
//! | `demo`, `cli` | The whole command line, and all of the above but the four for other crates |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(not(any(feature = "aws-lc-rs", feature = "ring")))]
compile_error!(
    "freshtls needs a crypto provider. Turn on its feature `aws-lc-rs` or `ring`, whichever your rustls uses"
);

mod adapters;
#[cfg(feature = "check")]
pub mod check;
#[cfg(feature = "commands")]
mod cli;
#[cfg(feature = "config")]
pub mod config;
mod error;
mod hashicorp;
#[cfg(feature = "http")]
pub mod http;
mod identity;
#[cfg(feature = "prometheus")]
pub mod metrics;
#[cfg(any(feature = "http", feature = "nomad"))]
mod net;
#[cfg(feature = "proxy")]
pub mod proxy;
mod refresh;
mod source;
#[cfg(feature = "testing")]
pub mod testing;
pub mod tls;
mod token;
mod util;

#[cfg(feature = "reqwest")]
pub use adapters::reqwest;
#[cfg(feature = "commands")]
#[doc(hidden)]
pub use cli::entry::main;
#[cfg(all(fuzzing, feature = "cli"))]
#[doc(hidden)]
pub use cli::fuzzing;
pub use error::call::Error;
pub use error::finding::{Fault, Finding, LoadError, Severity};
pub use error::kind::ErrorKind;
#[cfg(any(feature = "consul", feature = "nomad"))]
pub use hashicorp::watch::Indexed;
#[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
pub use hashicorp::watch::Watch;
#[cfg(feature = "consul")]
pub use hashicorp::{consul, consul::client::Consul};
#[cfg(feature = "nomad")]
pub use hashicorp::{nomad, nomad::client::Nomad};
#[cfg(feature = "vault")]
pub use hashicorp::{vault, vault::client::Vault};
pub use identity::certificate::Certificate;
pub use identity::generation::Generation;
pub use identity::keyloader::{Changes, Keyloader};
pub use identity::status::Status;
pub use identity::traffic::{CallCount, HandshakeResult};
pub use identity::validity::Validity;
pub use identity::verdicts::ServerRefusal;
#[cfg(any(feature = "http", feature = "nomad"))]
pub use net::options::Options;
#[cfg(any(feature = "http", feature = "nomad"))]
pub use net::startup::wait_for_server;
pub use refresh::health::Health;
pub use refresh::part::Part;
pub use refresh::requests::Reload;
/// The rustls that this crate's API is written against.
pub use rustls;
/// The secrecy that this crate's API is written against.
pub use secrecy;
pub use source::credentials::Credentials;
pub use source::files::builder::KeyloaderBuilder;
pub use source::files::paths::Files;
pub use source::pushed::CredentialsSender;
pub use token::value::{Token, TokenChanges, TokenSender};
pub use util::time::Timestamp;

#[cfg(all(doctest, feature = "consul", feature = "nomad"))]
#[doc = include_str!("../README.md")]
struct ReadmeExample;
