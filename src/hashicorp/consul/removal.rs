//! Takes a service out of the catalog, and makes sure of it.

use std::time::Duration;

use hyper::Method;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::client::Consul;
use super::definition::ServiceDefinition;
use super::registrar::{CALL_TIMEOUT, Registrar, register};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::escape_name;

impl Registrar {
    pub(super) async fn remove(&self, service: &ServiceDefinition) -> Result<(), Error> {
        Removal { registrar: self, service }.run().await
    }
}

struct Removal<'a> {
    registrar: &'a Registrar,
    service: &'a ServiceDefinition,
}

impl Removal<'_> {
    async fn run(&self) -> Result<(), Error> {
        let id = self.service.service_id();
        let explain =
            |error: Error, outcome: &str| error.within(format!("service \"{id}\" {outcome}"));
        let consul = match self.registrar.live_client().await {
            Ok((consul, _)) => consul,
            Err(dead) => {
                // The agent may still take the token from its cache, and stop its checks.
                let _ = self.leave_agent(&self.registrar.consul).await;
                return Err(explain(
                    dead,
                    "may stay in the catalog, as there is no live token (--fallback-token-file) to remove it",
                ));
            }
        };
        // An older agent removes it from the catalog with the token that registered it, whichever
        // asks. A newer one uses its own, so the removal may work even if this fails.
        let not_removed = |error| explain(error, "was not removed");
        if let Err(error) = register(&consul, self.service).await {
            tracing::warn!(
                "{}",
                explain(error, "could not be registered once more before its removal")
            );
        }
        // A token without the right to read sees an empty list, which looks like "gone". So
        // its absence counts only for a token that has seen it there.
        let witness = timeout(CATALOG_PATIENCE, self.witness(&consul)).await;
        self.leave_agent(&consul).await.map_err(not_removed)?;
        let Ok(Witness { reader, node, is_ours }) = witness else {
            let why = "the catalog did not show it to our tokens. Fix: give one service:read and node:read, and agent:read \
                       if other nodes use the same ID; and check that the cluster has a leader";
            return Err(explain(
                Error::new(ErrorKind::Unconfirmed, why),
                "has left the agent, but that is not confirmed",
            ));
        };
        let gone =
            async || timeout(CATALOG_PATIENCE, self.until_gone(&reader, &node)).await.is_ok();
        if gone().await {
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
            .request(Method::PUT, "catalog/deregister")
            .json(&json!({"Node": node, "ServiceID": id}));
        let still_listed =
            |error| explain(error, "has left the agent, but is still in the catalog");
        directly.repeatable().timeout(CALL_TIMEOUT).send().await.map_err(still_listed)?;
        gone().await.then_some(()).ok_or_else(|| {
            still_listed(Error::new(ErrorKind::Unconfirmed, "something registers it again"))
        })
    }

    async fn leave_agent(&self, consul: &Consul) -> Result<(), Error> {
        let request = consul.named(
            Method::PUT,
            "agent/service/deregister",
            escape_name(self.service.service_id()),
        );
        match request.repeatable().timeout(CALL_TIMEOUT).send().await {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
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
                    let (reader, is_ours) = ((*reader).clone(), own_node.is_some());
                    return Witness { reader, node: node.clone(), is_ours };
                }
            }
            sleep(CATALOG_POLL).await;
        }
    }

    /// The agent tells its name only with `agent:read`, but its checks carry it too.
    async fn own_node(&self, reader: &Consul) -> Option<String> {
        if let Ok(agent) = reader.agent_self().await {
            return Some(agent.config.node_name);
        }
        let checks: Value = reader.get("agent/checks").await.ok()?;
        checks.as_object()?.values().find_map(|check| Some(check["Node"].as_str()?.to_owned()))
    }

    async fn until_gone(&self, reader: &Consul, node: &String) {
        while !self.nodes(reader).await.is_ok_and(|nodes| !nodes.contains(node)) {
            sleep(CATALOG_POLL).await;
        }
    }

    async fn nodes(&self, reader: &Consul) -> Result<Vec<String>, Error> {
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

/// An agent syncs a change within about three seconds.
const CATALOG_PATIENCE: Duration = Duration::from_secs(5);
const CATALOG_POLL: Duration = Duration::from_millis(100);
