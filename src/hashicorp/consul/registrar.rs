//! Registers a service with a token that is alive.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hyper::Method;

use super::calls::send_definition;
use super::client::Consul;
use super::definition::ServiceDefinition;
use super::types::Check;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::request::ApiRequest;
use crate::hashicorp::shutdown::Shutdown;

#[derive(Clone, Debug)]
pub(super) struct Registrar {
    pub(super) consul: Consul,
    pub(super) fallback: Option<Consul>,
}

impl Registrar {
    /// The client whose token is alive and, if that is the fallback, why.
    pub(super) async fn live_client(&self) -> Result<(Consul, Option<Error>), Error> {
        match (dead_token(&self.consul).await, &self.fallback) {
            (None, _) => Ok((self.consul.clone(), None)),
            (Some(dead), Some(fallback)) if dead_token(fallback).await.is_none() => {
                Ok((fallback.clone(), Some(dead)))
            }
            (Some(dead), _) => Err(dead),
        }
    }
}

impl Consul {
    /// The client for calls about `service`, which may have a namespace of its own.
    pub(super) fn for_service(&self, service: &ServiceDefinition) -> Self {
        service.namespace().map_or_else(|| self.clone(), |namespace| self.in_namespace(namespace))
    }
}

/// Checks that the definition no longer has stay, until [`remove_earlier_checks`].
pub(super) async fn register(consul: &Consul, service: &ServiceDefinition) -> Result<(), Error> {
    let request = consul.for_service(service).request(Method::PUT, "agent/service/register");
    send_definition(request.repeatable().timeout(CALL_TIMEOUT), service).await
}

/// Removes the checks that an earlier definition of the service had: those among `ours`, and those
/// that the agent has numbered. Any other may be another program's.
///
/// The agent's `replace-existing-checks` would take those too, and maintenance, so that a service
/// which fails or is drained would pass.
pub(super) async fn remove_earlier_checks(
    consul: &Consul,
    service: &ServiceDefinition,
    ours: &BTreeSet<String>,
) -> Result<(), Error> {
    let consul = consul.for_service(service);
    let listing = consul.request(Method::GET, "agent/checks").timeout(CALL_TIMEOUT).send().await?;
    for check in listing.json::<BTreeMap<String, Check>>()?.values() {
        if service.lacks(check) && (ours.contains(&check.id) || is_numbered(check)) {
            let request =
                consul.named(Method::PUT, "agent/check/deregister", escape_name(&check.id));
            remove(request.timeout(CALL_TIMEOUT)).await?;
        }
    }
    Ok(())
}

/// Such as `service:web` or `service:web:2`.
fn is_numbered(check: &Check) -> bool {
    match check.id.strip_prefix("service:").and_then(|rest| rest.strip_prefix(&check.service_id)) {
        Some("") => true,
        Some(rest) => rest.strip_prefix(':').is_some_and(|number| number.parse::<u32>().is_ok()),
        None => false,
    }
}

/// Takes the service from the agent, which passes that on to the catalog.
pub(super) async fn leave_agent(
    consul: &Consul,
    service: &ServiceDefinition,
    shutdown: Shutdown,
) -> Result<(), Error> {
    let id = escape_name(service.service_id());
    let request = consul.for_service(service).named(Method::PUT, "agent/service/deregister", id);
    remove(request.timeout(shutdown.time_left())).await
}

/// What is gone already is no error.
async fn remove(request: ApiRequest) -> Result<(), Error> {
    match request.repeatable().send().await {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// An agent goes on accepting a deleted token from its cache, but this path asks the servers.
async fn dead_token(consul: &Consul) -> Option<Error> {
    consul.token()?;
    let asked =
        consul.request(Method::GET, "acl/token/self").timeout(TOKEN_CHECK_TIMEOUT).send().await;
    asked.err().filter(|error| error.kind() == ErrorKind::TokenDead)
}

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const TOKEN_CHECK_TIMEOUT: Duration = Duration::from_secs(3);
