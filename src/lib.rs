//! mTLS clients that never keep an old certificate.
//!
//! A [`Keyloader`] follows a certificate, its key and the CAs, on disk or as you push them. Each change makes a new
//! [`Generation`]. Turn on the crypto provider that your program's rustls has, `aws-lc-rs` or `ring`:
//!
//! ```toml
//! freshtls = { version = "0.2", default-features = false, features = ["ring"] }
//! ```
//!
//! ```no_run
//! # async fn run() -> Result<(), freshtls::LoadError> {
//! use freshtls::{Files, Keyloader};
//!
//! let keys = Keyloader::builder(Files::new("cert.pem", "key.pem", "ca.pem")).start().await?;
//! # Ok(()) }
//! ```
//!
//! A program with no Tokio runtime calls [`start_on_thread`](KeyloaderBuilder::start_on_thread) instead. From there,
//! there are three ways in.
//!
//! # 1. A rustls config
//! [`tls::live_config`] and [`tls::live_server_config`] use the current generation at each handshake. That is enough
//! only if connections are not kept, since a connection keeps the certificate that it began with.
//!
//! ```no_run
//! # fn run(keys: freshtls::Keyloader) -> Result<(), freshtls::Error> {
//! let config: rustls::ClientConfig = freshtls::tls::live_config(&keys, None)?;
//! # Ok(()) }
//! ```
//!
//! # 2. Your own client, with its pool
//! [`Keyloader::per_generation`] builds your client again for each generation, so no request uses an old connection.
//!
//! ```no_run
//! # async fn run(keys: freshtls::Keyloader) -> Result<(), Box<dyn std::error::Error>> {
//! let client = keys.per_generation(|mut tls| {
//!     tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
//!     Ok(reqwest::Client::builder().tls_backend_preconfigured(tls).build()?)
//! })?;
//! let reply = client.current()?.get("https://api.internal/health").send().await?;
//! # Ok(()) }
//! ```
//!
//! # 3. Our clients
//! The clients for Nomad, Consul, Vault and any HTTP or gRPC server also fail over, retry what is safe, explain a
//! refusal and count their connections.
//!
//! ```no_run
//! # #[cfg(all(feature = "consul", feature = "nomad"))]
//! # async fn run(keys: freshtls::Keyloader) -> Result<(), Box<dyn std::error::Error>> {
//! use freshtls::{Consul, Nomad, Token};
//!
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
//! [Where the promises end](https://docs.rs/crate/freshtls/latest/source/docs/limits.md) lists the
//! exceptions. The rest of [the manual](https://docs.rs/crate/freshtls/latest/source/docs/) is beside it.
//!
//! It runs on Tokio, on Unix, and logs through `tracing`.
//!
//! # Features
//! The default, `cli`, builds the command line and brings aws-lc-rs, so a library turns it off. The
//! keyloader, tokens and [`tls`] are always there.
//!
//! | Feature | Adds |
//! |---|---|
//! | `aws-lc-rs`, `ring` | That crypto provider, in rustls too. One is needed, and with both, aws-lc-rs is used. ring has no post-quantum exchange or P-521, signs with RSA only up to 4096 bits, and makes no RSA key for `vault-pki` |
//! | `encrypted-keys` | Encrypted PKCS#8 keys. `archives` includes it |
//! | `nomad`, `consul`, `vault` | That product's client |
//! | `http` | The client for any other server, also under tonic's generated clients |
//! | `vault-pki` | Vault's PKI engine as a keyloader's source |
//! | `archives` | PKCS#12 and PKCS#7 files. `config` and `check` include it |
//! | `config` | Clients from a Nomad agent's config and the environment |
//! | `prometheus` | A collector for `prometheus-client` |
//! | `check`, `proxy` | The diagnosis of files and ports; the local proxy |
//! | `server` | Serving a tower service, with graceful retirement |
//! | `axum`, `tonic`, `reqwest` | The listener for those servers; a reqwest client |
//! | `testing` | A CA, writers and stand-in servers for rotation tests |
//! | `commands`, `cli` | The command line, without and with its demo |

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
pub use tls::per_generation::PerGeneration;
pub use token::value::{Token, TokenChanges, TokenSender};
pub use util::time::Timestamp;

#[cfg(all(doctest, feature = "consul", feature = "nomad"))]
#[doc = include_str!("../README.md")]
struct ReadmeExample;
