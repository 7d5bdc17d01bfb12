//! Consul's typed calls.

use std::collections::BTreeMap;

use bytes::Bytes;
use hyper::Method;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::client::Consul;
use super::config_form::for_old_consul;
use super::definition::{CheckDefinition, ServiceDefinition};
use super::dialect::Complaint;
use super::query::Query;
use super::types::{
    AgentSelf, CatalogService, Check, CheckStatus, KvPair, Node, Service, ServiceHealth,
};
use crate::error::call::Error;
use crate::hashicorp::api::{escape_name, escape_path};
use crate::hashicorp::request::ApiRequest;

impl Consul {
    /// The Raft address of the leader, which is empty while there is none. Needs no token.
    pub async fn leader(&self) -> Result<String, Error> {
        self.get("status/leader").await
    }

    /// The agent's own name, datacenter and version.
    pub async fn agent_self(&self) -> Result<AgentSelf, Error> {
        self.get("agent/self").await
    }

    /// The known datacenters, nearest first. Needs no token.
    pub async fn datacenters(&self) -> Result<Vec<String>, Error> {
        self.query("catalog/datacenters").await
    }

    /// Any read as a [`Query`], to block on it or watch it.
    pub fn query<T: DeserializeOwned + Default>(&self, path: &str) -> Query<T> {
        Query::new(self, self.request(Method::GET, path))
    }

    /// The agent's services, by ID.
    pub async fn agent_services(&self) -> Result<BTreeMap<String, Service>, Error> {
        self.query("agent/services").await
    }

    /// The agent's checks, by ID.
    pub async fn agent_checks(&self) -> Result<BTreeMap<String, Check>, Error> {
        self.query("agent/checks").await
    }

    /// Registers a service and its checks with the agent, once.
    pub async fn register_service(&self, service: &ServiceDefinition) -> Result<(), Error> {
        send_definition(self.request(Method::PUT, "agent/service/register"), service).await
    }

    /// Removes a service and its checks from the agent.
    pub async fn deregister_service(&self, id: &str) -> Result<(), Error> {
        done(self.named(Method::PUT, "agent/service/deregister", escape_name(id))).await
    }

    /// Registers a check with the agent.
    pub async fn register_check(&self, check: &CheckDefinition) -> Result<(), Error> {
        done(self.request(Method::PUT, "agent/check/register").json(&check.standalone())).await
    }

    /// Removes a check from the agent.
    pub async fn deregister_check(&self, id: &str) -> Result<(), Error> {
        done(self.named(Method::PUT, "agent/check/deregister", escape_name(id))).await
    }

    /// Sets the status of a TTL check, and restarts its timer.
    pub async fn update_ttl(
        &self,
        id: &str,
        status: CheckStatus,
        output: &str,
    ) -> Result<(), Error> {
        let update = json!({"Status": status, "Output": output});
        done(self.named(Method::PUT, "agent/check/update", escape_name(id)).json(&update)).await
    }

    /// The catalog's nodes.
    pub fn catalog_nodes(&self) -> Query<Vec<Node>> {
        self.query("catalog/nodes")
    }

    /// The catalog's service names, each with its tags.
    pub fn catalog_services(&self) -> Query<BTreeMap<String, Vec<String>>> {
        Query::decoded_by(self, self.request(Method::GET, "catalog/services"), |reply| {
            let services = reply.json::<Option<BTreeMap<_, Option<_>>>>()?.unwrap_or_default();
            Ok(services.into_iter().map(|(name, tags)| (name, tags.unwrap_or_default())).collect())
        })
    }

    /// The instances of a service, whatever their health.
    pub fn catalog_service(&self, name: &str) -> Query<Vec<CatalogService>> {
        Query::new(self, self.named(Method::GET, "catalog/service", escape_name(name)))
    }

    /// The instances of a service, with their checks.
    pub fn service_health(&self, name: &str) -> Query<Vec<ServiceHealth>> {
        Query::new(self, self.named(Method::GET, "health/service", escape_name(name)))
    }

    /// The instances of a service whose checks all pass.
    pub fn healthy_service(&self, name: &str) -> Query<Vec<ServiceHealth>> {
        self.service_health(name).param("passing", true)
    }

    /// One key, or `None` if it does not exist.
    pub fn kv_get(&self, key: &str) -> Query<Option<KvPair>> {
        Query::decoded_by(self, self.kv(Method::GET, key), |reply| {
            Ok(reply.json::<Option<Vec<_>>>()?.and_then(|mut pairs| pairs.pop()))
        })
    }

    /// Every key that begins with `prefix`, with its value.
    pub fn kv_list(&self, prefix: &str) -> Query<Vec<KvPair>> {
        Query::new(self, self.named(Method::GET, "kv", escape_path(prefix))).param("recurse", "")
    }

    /// The names of the keys that begin with `prefix`.
    pub fn kv_keys(&self, prefix: &str) -> Query<Vec<String>> {
        Query::new(self, self.named(Method::GET, "kv", escape_path(prefix))).param("keys", "")
    }

    /// Writes a key.
    pub async fn kv_put(&self, key: &str, value: impl Into<Bytes>) -> Result<(), Error> {
        done(self.kv(Method::PUT, key).body(value)).await
    }

    /// Writes a key only if its modify index is still `index`; with 0, only if it does not
    /// exist. Returns whether it was written.
    pub async fn kv_put_cas(
        &self,
        key: &str,
        value: impl Into<Bytes>,
        index: u64,
    ) -> Result<bool, Error> {
        self.kv(Method::PUT, key).query("cas", index).body(value).send().await?.json()
    }

    /// Deletes a key. One that does not exist is no error.
    pub async fn kv_delete(&self, key: &str) -> Result<(), Error> {
        done(self.kv(Method::DELETE, key)).await
    }

    /// Deletes a key only if its modify index is still `index`. Returns whether it did.
    pub async fn kv_delete_cas(&self, key: &str, index: u64) -> Result<bool, Error> {
        self.kv(Method::DELETE, key).query("cas", index).send().await?.json()
    }

    fn kv(&self, method: Method, key: &str) -> ApiRequest {
        self.named(method, "kv", escape_name(key))
    }
}

/// An agent before 1.11 refuses one field, and behaves as asked without it.
pub(super) async fn send_definition(
    request: ApiRequest,
    service: &ServiceDefinition,
) -> Result<(), Error> {
    match done(request.clone().json(service)).await {
        Err(error) if Complaint::of(&error) == Some(Complaint::NoWarningThreshold) => {
            let mut fields = json!(service);
            for_old_consul(&mut fields);
            done(request.json(&fields)).await
        }
        outcome => outcome,
    }
}

async fn done(request: ApiRequest) -> Result<(), Error> {
    request.send().await.map(drop)
}
