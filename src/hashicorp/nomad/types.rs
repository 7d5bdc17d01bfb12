//! What Nomad's calls return.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Deserializer};

use crate::hashicorp::wire::{nullable, record};
use crate::identity::certificate::ip_address;

record! {
    /// A client node.
    #[derive(Debug)]
    pub struct Node {
        /// Its UUID.
        "ID" id: String,
        /// Its name.
        "Name" name: String,
        /// Its address.
        "Address" address: String,
        /// Its datacenter.
        "Datacenter" datacenter: String,
        /// Its class.
        "NodeClass" class: String,
        /// Its pool. Empty before Nomad 1.6.
        "NodePool" pool: String,
        /// Nomad's version there.
        "Version" version: String,
        /// Such as `ready` or `down`.
        "Status" status: String,
        /// Whether it is being drained.
        "Drain" drain: bool,
        /// `eligible` or `ineligible`.
        "SchedulingEligibility" scheduling_eligibility: String,
    }

    /// The outline of a job.
    #[derive(Debug)]
    pub struct Job {
        /// Unique in its namespace.
        "ID" id: String,
        /// Its name.
        "Name" name: String,
        /// Its namespace.
        "Namespace" namespace: String,
        /// Such as `service` or `batch`.
        "Type" kind: String,
        /// `pending`, `running` or `dead`.
        "Status" status: String,
        /// Its priority.
        "Priority" priority: i64,
        /// Whether it was stopped.
        "Stop" stop: bool,
        /// Where it may run.
        "Datacenters" datacenters: Vec<String>,
        /// When it was submitted, in nanoseconds since 1970.
        "SubmitTime" submit_time: i64,
        /// The index of its last change.
        "ModifyIndex" modify_index: u64,
    }

    /// The services of one namespace.
    #[derive(Debug)]
    pub struct NamespaceServices {
        /// The namespace.
        "Namespace" namespace: String,
        /// Its services.
        "Services" services: Vec<ServiceName>,
    }

    /// A service's name, with the tags of all its instances.
    #[derive(Debug)]
    pub struct ServiceName {
        /// The name.
        "ServiceName" name: String,
        /// The tags.
        "Tags" tags: Vec<String>,
    }

    /// One instance of a service.
    #[derive(Debug)]
    pub struct ServiceRegistration {
        /// Unique in its namespace.
        "ID" id: String,
        /// The service's name.
        "ServiceName" name: String,
        /// Its namespace.
        "Namespace" namespace: String,
        /// The node that it runs on.
        "NodeID" node_id: String,
        /// Its datacenter.
        "Datacenter" datacenter: String,
        /// Its job.
        "JobID" job_id: String,
        /// Its allocation.
        "AllocID" alloc_id: String,
        /// Its tags.
        "Tags" tags: Vec<String>,
        /// Its address.
        "Address" address: String,
        /// Its port.
        "Port" port: u16,
    }

    /// A variable. `Debug` leaves out its items.
    pub struct Variable {
        /// Its namespace.
        "Namespace" namespace: String,
        /// Its path.
        "Path" path: String,
        /// Its keys and values.
        "Items" items: BTreeMap<String, String>,
        /// The index of its last change.
        "ModifyIndex" modify_index: u64,
    }
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Variable")
            .field("namespace", &self.namespace)
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

/// A server, as gossip knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Member {
    /// Its name and region, as `name.region`.
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    /// Its gossip address.
    #[serde(rename = "Addr", deserialize_with = "raw_ip")]
    pub address: Option<IpAddr>,
    /// Its gossip port. The RPC port is the tag `port`.
    #[serde(deserialize_with = "nullable")]
    pub port: u16,
    /// Such as `alive` or `failed`.
    #[serde(deserialize_with = "nullable")]
    pub status: String,
    /// Among them `rpc_addr`, `port`, `region`, `dc` and `build`.
    #[serde(deserialize_with = "nullable")]
    pub tags: BTreeMap<String, String>,
}

fn raw_ip<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<IpAddr>, D::Error> {
    Ok(rmpv::Value::deserialize(deserializer)?
        .as_slice()
        .and_then(ip_address)
        .map(|address| address.to_canonical()))
}
