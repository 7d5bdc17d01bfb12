//! Diagnoses an identity's files, and a connection made with them.
//!
//! ```no_run
//! # async fn run() -> Result<(), freshtls::Error> {
//! use freshtls::{Files, check::Check};
//!
//! let files = Files::new("cert.pem", "key.pem", "ca.pem");
//! for finding in Check::new(files).connect("https://127.0.0.1:8501").run().await?.findings {
//!     println!("{:?}: {finding}", finding.severity());
//! }
//! # Ok(()) }
//! ```

pub(crate) mod builder;
pub(crate) mod files;
pub(crate) mod report;
pub(crate) mod run;
pub(crate) mod server;

pub use builder::{Check, Margin};
pub use report::{Report, Role};
