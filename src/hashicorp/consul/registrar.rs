//! Registers a service with a token that is alive.

use std::time::Duration;

use hyper::Method;

use super::client::Consul;
use super::definition::ServiceDefinition;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;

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

/// Checks that the definition no longer has are removed.
pub(super) async fn register(consul: &Consul, service: &ServiceDefinition) -> Result<(), Error> {
    let request = consul
        .request(Method::PUT, "agent/service/register")
        .query("replace-existing-checks", true);
    request.json(service).repeatable().timeout(CALL_TIMEOUT).send().await.map(drop)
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
