//! A client for Consul's HTTP API.

mod calls;
pub(crate) mod client;
mod definition;
mod query;
mod types;

use client::Consul;
pub use client::ConsulBuilder;
pub use definition::{CheckDefinition, ServiceDefinition};
pub use query::Query;
pub use types::{
    AgentConfig, AgentSelf, CatalogService, Check, CheckStatus, KvPair, Node, Service,
    ServiceHealth,
};
