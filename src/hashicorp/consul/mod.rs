//! A client for Consul's HTTP API.

pub(crate) mod calls;
pub(crate) mod client;
pub(crate) mod config_form;
pub(crate) mod connect;
pub(crate) mod definition;
pub(crate) mod dialect;
pub(crate) mod heartbeat;
#[cfg(feature = "prometheus")]
pub(crate) mod metrics;
pub(crate) mod query;
pub(crate) mod reconciler;
pub(crate) mod registrar;
pub(crate) mod registration;
pub(crate) mod removal;
pub(crate) mod service_file;
pub(crate) mod service_identity;
pub(crate) mod types;

pub use client::ConsulBuilder;
pub use connect::{ConnectIdentity, ConnectIdentityBuilder};
pub use definition::{CheckDefinition, ServiceDefinition};
pub use query::Query;
pub use registration::{Registration, RegistrationBuilder};
pub use service_identity::file::TokenFile;
pub use service_identity::manager::{ServiceIdentities, ServiceIdentitiesBuilder, TaskToken};
pub use service_identity::reconcile::{Orphan, Sweep};
pub use service_identity::revoke::Revocation;
pub use types::{
    AgentConfig, AgentSelf, CatalogService, Check, CheckStatus, KvPair, Node, Service,
    ServiceHealth,
};
