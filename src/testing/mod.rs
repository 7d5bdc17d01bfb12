//! Certificates, writers and servers for rotation tests, ours and yours.
//!
//! Like any test code, everything here panics when it cannot do its job.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
//! use freshtls::{Keyloader, http::Client};
//!
//! let ca = Authority::new("test");
//! let server = StandIn::builder(Speaks::Http1, &ca).start().await;
//! let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
//! let keys = Keyloader::builder(dir.files()).start().await?;
//! let client = Client::builder(&keys, server.url()).build()?;
//!
//! let next = ca.issue(Leaf::client());
//! dir.rotate(&next);
//! keys.reload().await?;
//! client.get("/").await?;
//! assert_eq!(server.last_serial().as_deref(), Some(next.serial()));
//! # Ok(()) }
//! ```

pub(crate) mod authority;
pub(crate) mod cert_dir;
pub(crate) mod exchange;
pub(crate) mod serve;
pub(crate) mod stand_in;

pub use authority::{Authority, Issued, Leaf};
pub use cert_dir::{CertDir, Writer};
pub use exchange::{Answer, Seen, Speaks};
pub use stand_in::{StandIn, StandInBuilder};
