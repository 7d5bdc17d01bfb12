//! A client for Nomad's RPC port (4647): msgpack over yamux over TLS, as Nomad's own agents use it.
//!
//! HashiCorp treats this protocol as internal, so replies are decoded leniently.

pub(crate) mod batch;
pub(crate) mod calls;
pub(crate) mod channel;
pub(crate) mod client;
pub(crate) mod connection;
pub(crate) mod discovery;
#[cfg(feature = "consul")]
pub(crate) mod discovery_consul;
pub(crate) mod event_history;
pub(crate) mod event_types;
pub(crate) mod events;
pub(crate) mod json;
pub(crate) mod names;
pub(crate) mod query;
pub(crate) mod request;
pub(crate) mod scanner;
pub(crate) mod types;
pub(crate) mod variables;

pub use client::NomadBuilder;
pub use event_types::{Event, EventBatch};
pub use events::Subscription;
pub use query::{Page, Query};
pub use types::{Job, Member, NamespaceServices, Node, ServiceName, ServiceRegistration, Variable};
