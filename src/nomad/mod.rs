//! A client for Nomad's RPC port (4647): msgpack over yamux over TLS, as Nomad's own agents use it.
//!
//! HashiCorp treats this protocol as internal, so replies are decoded leniently.

mod batch;
mod calls;
pub(crate) mod channel;
pub(crate) mod client;
mod connection;
#[cfg(feature = "consul")]
mod discovery;
mod event_history;
mod events;
mod json;
mod query;
mod request;
pub(crate) mod scanner;
mod types;

use client::Nomad;
pub use client::NomadBuilder;
pub use events::{Event, EventBatch, Subscription};
pub use query::{Page, Query};
pub use types::{Job, Member, NamespaceServices, Node, ServiceName, ServiceRegistration, Variable};

/// The port of an address that names none.
pub(crate) const DEFAULT_PORT: u16 = 4647;
/// The one byte that precedes the TLS handshake.
pub(crate) const TLS_FOLLOWS: u8 = 4;
