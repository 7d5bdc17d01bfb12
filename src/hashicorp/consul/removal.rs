//! Takes a service out of the catalog, and makes sure of it.

use std::time::Duration;

use hyper::Method;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout_at};

use super::client::Consul;
use super::definition::ServiceDefinition;
use super::registrar::{Registrar, leave_agent, register};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::shutdown::Shutdown;

impl Registrar {
    pub(super) async fn remove(
        &self,
        service: &ServiceDefinition,
        shutdown: Shutdown,
    ) -> Result<(), Error> {
        Removal { registrar: self, service, shutdown }.run().await
    }
}

struct Removal<'a> {
    registrar: &'a Registrar,
    service: &'a ServiceDefinition,
    shutdown: Shutdown,
}

impl Removal<'_> {
    async fn run(&self) -> Result<(), Error> {
        let id = self.service.service_id();
        let explain =
            |error: Error, outcome: &str| error.within(format!("service \"{id}\" {outcome}"));
        let consul = match timeout_at(self.shutdown.at_percent(40), self.registrar.live_client())
            .await
        {
            Ok(Ok((consul, _))) => consul,
            // The agent can remove it even while the servers are silent.
            Err(_) => self.registrar.consul.clone(),
            Ok(Err(dead)) => {
                // The agent may still take the token from its cache, and stop its checks.
                let _ = leave_agent(&self.registrar.consul, self.service, self.shutdown).await;
                return Err(explain(
                    dead,
                    "may stay in the catalog, as there is no live token (`fallback_token_file`) to remove it",
                ));
            }
        };
        let witness = timeout_at(self.shutdown.at_percent(60), async {
            // An older agent removes it from the catalog with the token that registered it, whichever
            // asks. A newer one uses its own, so the removal may work even if this fails.
            if let Err(error) = register(&consul, self.service).await {
                let error = explain(error, "could not be registered once more before its removal");
                tracing::warn!("{error}");
            }
            // A token without the right to read sees an empty list, which looks like "gone". So
            // its absence counts only for a token that has seen it there.
            self.witness(&consul).await
        })
        .await;
        let left = leave_agent(&consul, self.service, self.shutdown).await;
        left.map_err(|error| match error.may_have_been_processed() {
            true => explain(error, "may not have been removed"),
            false => explain(error, "was not removed"),
        })?;
        let Ok(Witness { reader, node, is_ours }) = witness else {
            let why = "the catalog did not show it to our tokens. Fix: give one service:read and node:read, and agent:read \
                       if other nodes use the same ID; and check that the cluster has a leader";
            return Err(explain(
                Error::new(ErrorKind::Unconfirmed, why),
                "has left the agent, but that is not confirmed",
            ));
        };
        let is_gone_by = async |percent| {
            timeout_at(self.shutdown.at_percent(percent), self.until_gone(&reader, &node))
                .await
                .is_ok()
        };
        if is_gone_by(75).await {
            return Ok(());
        }
        if !is_ours {
            let why = format!(
                "the catalog lists that ID on node \"{node}\", which may not be ours. Fix: give \
                 one of our tokens agent:read and node:read"
            );
            return Err(explain(
                Error::new(ErrorKind::Unconfirmed, why),
                "has left the agent, but that is not confirmed",
            ));
        }
        let directly = consul
            .for_service(self.service)
            .request(Method::PUT, "catalog/deregister")
            .json(&json!({"Node": node, "ServiceID": id}));
        let still_listed =
            |error| explain(error, "has left the agent, but is still in the catalog");
        directly
            .repeatable()
            .timeout(self.shutdown.time_left())
            .send()
            .await
            .map_err(still_listed)?;
        is_gone_by(100).await.then_some(()).ok_or_else(|| {
            still_listed(Error::new(
                ErrorKind::Unconfirmed,
                "something registers it again, or the servers are slow",
            ))
        })
    }

    async fn witness(&self, consul: &Consul) -> Witness {
        let readers: Vec<_> = [consul].into_iter().chain(&self.registrar.fallback).collect();
        let mut own_node = None;
        for reader in &readers {
            if own_node.is_none() {
                own_node = self.own_node(reader).await;
            }
        }
        loop {
            for reader in &readers {
                let mut nodes = self.nodes(reader).await.unwrap_or_default();
                nodes.retain(|node| own_node.as_ref().is_none_or(|own| own == node));
                if let [node] = &nodes[..] {
                    let reader = (*reader).clone();
                    let is_ours = own_node.is_some();
                    return Witness { reader, node: node.clone(), is_ours };
                }
            }
            sleep(CATALOG_POLL).await;
        }
    }

    /// The agent tells its name only with `agent:read`, but its checks carry it too.
    async fn own_node(&self, reader: &Consul) -> Option<String> {
        if let Ok(agent) = reader.for_service(self.service).agent_self().await {
            return Some(agent.config.node_name);
        }
        let checks: Value = reader.for_service(self.service).get("agent/checks").await.ok()?;
        checks.as_object()?.values().find_map(|check| Some(check.get("Node")?.as_str()?.to_owned()))
    }

    async fn until_gone(&self, reader: &Consul, node: &String) {
        while !self.nodes(reader).await.is_ok_and(|nodes| !nodes.contains(node)) {
            sleep(CATALOG_POLL).await;
        }
    }

    async fn nodes(&self, reader: &Consul) -> Result<Vec<String>, Error> {
        let reader = reader.for_service(self.service);
        let instances = reader.catalog_service(self.service.service_name()).await?;
        Ok(instances
            .into_iter()
            .filter(|instance| instance.id == self.service.service_id())
            .map(|instance| instance.node)
            .collect())
    }
}

/// A client that sees the instance in the catalog.
struct Witness {
    reader: Consul,
    node: String,
    /// Otherwise the node is a guess, and removing the entry could hit another node's service.
    is_ours: bool,
}

const CATALOG_POLL: Duration = Duration::from_millis(100);
