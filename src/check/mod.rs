//! Diagnoses an identity's files, and a connection made with them.
//!
//! ```no_run
//! # async fn run() -> Result<(), freshtls::Error> {
//! use freshtls::Files;
//! use freshtls::check::{Check, Target};
//!
//! let files = Files::new("cert.pem", "key.pem", "ca.pem");
//! let consul = Target::new("https://127.0.0.1:8501")?;
//! for finding in Check::new(files).target(consul).run().await?.findings {
//!     println!("{:?}: {finding}", finding.severity());
//! }
//! # Ok(()) }
//! ```

pub(crate) mod builder;
mod ca_trust;
pub(crate) mod files;
pub(crate) mod go_warnings;
mod http_reply;
pub(crate) mod probe;
pub(crate) mod report;
pub(crate) mod rotation;
pub(crate) mod run;
pub(crate) mod server;
pub(crate) mod stale;
pub(crate) mod target;

pub use builder::{Check, Margin};
pub use report::{Question, Report, Role, ServerReport};
pub use target::Target;
