//! A client for Consul's HTTP API.

mod calls;
pub(crate) mod client;
mod definition;
mod identity;
mod query;
mod registration;
mod removal;
mod types;

use client::Consul;
pub use client::ConsulBuilder;
pub use definition::{CheckDefinition, ServiceDefinition};
pub use identity::{
    Orphan, Revocation, ServiceIdentities, ServiceIdentitiesBuilder, Sweep, TaskToken, TokenFile,
};
pub use query::Query;
pub use registration::{Registration, RegistrationBuilder};
pub use types::{
    AgentConfig, AgentSelf, CatalogService, Check, CheckStatus, KvPair, Node, Service,
    ServiceHealth,
};
