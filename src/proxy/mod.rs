//! A local proxy, plain in and mTLS out, for programs that cannot reload their certificates.
//!
//! Whoever can connect to it acts with its identity, so it is closed by default. A route can also
//! be inbound, as mTLS in front of a plain service.
//!
//! ```no_run
//! # async fn run(keys: freshtls::Keyloader) -> Result<(), freshtls::Error> {
//! use freshtls::proxy::{Proxy, Route};
//!
//! let route = Route::new("consul", &keys, "unix:/run/freshtls/consul.sock", "https://127.0.0.1:8501");
//! Proxy::bind([route]).await?.serve(std::future::pending(), std::time::Duration::from_secs(30)).await;
//! # Ok(()) }
//! ```

pub(crate) mod access_log;
pub(crate) mod admin;
pub(crate) mod egress;
pub(crate) mod ingress;
pub(crate) mod monitor;
pub(crate) mod route;
pub(crate) mod server;
pub(crate) mod service;
pub(crate) mod spec;
pub(crate) mod table;

pub use admin::Admin;
pub use monitor::{Monitor, RouteStatus};
pub use route::Route;
pub use server::Proxy;
