//! What Consul's calls return.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use serde::{Deserialize, Deserializer, Serialize};

use crate::hashicorp::wire::{nullable, record};

record! {
    /// The reply of `agent/self`.
    #[derive(Debug)]
    pub struct AgentSelf {
        /// The stable part of the agent's configuration.
        "Config" config: AgentConfig,
    }

    /// What an agent says of itself.
    #[derive(Debug)]
    pub struct AgentConfig {
        /// Its datacenter.
        "Datacenter" datacenter: String,
        /// Its node's name in the catalog.
        "NodeName" node_name: String,
        /// Whether it is a server.
        "Server" server: bool,
        /// Consul's version.
        "Version" version: String,
    }

    /// A node in the catalog.
    #[derive(Debug)]
    pub struct Node {
        /// Its name.
        "Node" name: String,
        /// Its address.
        "Address" address: String,
        /// Its datacenter.
        "Datacenter" datacenter: String,
        /// Its metadata.
        "Meta" meta: BTreeMap<String, String>,
    }

    /// One instance of a service.
    #[derive(Debug)]
    pub struct Service {
        /// Unique on its node.
        "ID" id: String,
        /// The service's name.
        "Service" name: String,
        /// Its tags.
        "Tags" tags: Vec<String>,
        /// Empty when the node's address applies.
        "Address" address: String,
        /// Its port.
        "Port" port: u16,
        /// Its metadata.
        "Meta" meta: BTreeMap<String, String>,
    }

    /// One instance of a service, as the catalog lists it.
    #[derive(Debug)]
    pub struct CatalogService {
        /// Its node's name.
        "Node" node: String,
        /// Its node's address.
        "Address" node_address: String,
        /// Its datacenter.
        "Datacenter" datacenter: String,
        /// Unique on its node.
        "ServiceID" id: String,
        /// The service's name.
        "ServiceName" name: String,
        /// Its tags.
        "ServiceTags" tags: Vec<String>,
        /// Empty when the node's address applies. See [`host`](Self::host).
        "ServiceAddress" address: String,
        /// Its port.
        "ServicePort" port: u16,
        /// Its metadata.
        "ServiceMeta" meta: BTreeMap<String, String>,
    }

    /// One instance of a service, with its node and the checks of both.
    #[derive(Debug)]
    pub struct ServiceHealth {
        /// Where it runs.
        "Node" node: Node,
        /// The instance.
        "Service" service: Service,
        /// The checks of the node and of the instance.
        "Checks" checks: Vec<Check>,
    }

    /// The state of a health check.
    #[derive(Debug)]
    pub struct Check {
        /// Unique on its node.
        "CheckID" id: String,
        /// Its name.
        "Name" name: String,
        /// Its result.
        "Status" status: CheckStatus,
        /// What it last printed.
        "Output" output: String,
        /// Empty for a check of the node.
        "ServiceID" service_id: String,
    }
}

impl CatalogService {
    /// Where to connect: the service's address, or else its node's.
    pub fn host(&self) -> &str {
        if self.address.is_empty() { &self.node_address } else { &self.address }
    }
}

impl ServiceHealth {
    /// Where to connect: the service's address, or else its node's.
    pub fn host(&self) -> &str {
        if self.service.address.is_empty() { &self.node.address } else { &self.service.address }
    }
}

/// The result of a health check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CheckStatus {
    /// Healthy.
    Passing,
    /// Working, but not well.
    Warning,
    /// Not healthy. A status that this version does not know counts as this.
    #[default]
    #[serde(other)]
    Critical,
}

/// A key and its value. `Debug` leaves out the value.
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct KvPair {
    /// The whole key.
    #[serde(deserialize_with = "nullable")]
    pub key: String,
    /// The value.
    #[serde(deserialize_with = "from_base64")]
    pub value: Vec<u8>,
    /// A number that its writer chose.
    #[serde(deserialize_with = "nullable")]
    pub flags: u64,
    /// The index of its last change, for check-and-set.
    #[serde(deserialize_with = "nullable")]
    pub modify_index: u64,
    /// The session that holds its lock.
    pub session: Option<String>,
    /// How often its lock has been taken.
    #[serde(deserialize_with = "nullable")]
    pub lock_index: u64,
}

impl fmt::Debug for KvPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvPair")
            .field("key", &self.key)
            .field("modify_index", &self.modify_index)
            .finish_non_exhaustive()
    }
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    let text: String = nullable(deserializer)?;
    base64::engine::general_purpose::STANDARD
        .decode(text)
        .map_err(|_| serde::de::Error::custom("a value is not base64"))
}
