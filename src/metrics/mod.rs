//! Prometheus metrics, computed at each scrape from what is in use.
//!
//! Without Prometheus, [`Keyloader::status`](crate::Keyloader::status) gives the same figures as plain values.

pub(crate) mod collector;
pub(crate) mod families;
mod labels;

pub use collector::Collector;
/// The prometheus-client that [`Collector`] is written against.
pub use prometheus_client;
