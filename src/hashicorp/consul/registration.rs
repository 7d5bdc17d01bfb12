//! Keeps a service registered.
//!
//! An agent syncs a service and each check with the token that registered it. Once that token is
//! dead, the catalog and DNS keep the last status for ever. Only registering the whole definition
//! again, with a live token, cures that.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::client::Consul;
use super::definition::ServiceDefinition;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::hashicorp::api::escape_name;
use crate::refresh::health::{Health, HealthRecord};
use crate::refresh::renewal::{Renewal, Renewed, keep_renewing};
use crate::refresh::requests::{Reload, Reloader};
use crate::token::value::{Secret, Token};

impl Consul {
    /// Begins a registration that stays true. This client should have one address, the local
    /// agent's.
    pub fn keep_registered(&self, service: ServiceDefinition) -> RegistrationBuilder {
        RegistrationBuilder(Registrar { consul: self.clone(), fallback: None, service })
    }
}

/// Sets up a [`Registration`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RegistrationBuilder(Registrar);

#[derive(Clone, Debug)]
pub(super) struct Registrar {
    pub(super) consul: Consul,
    pub(super) fallback: Option<Consul>,
    pub(super) service: ServiceDefinition,
}

impl RegistrationBuilder {
    /// A token for when the client's own is dead, to keep the checks flowing and to remove the
    /// service. It needs `service:write` and `node:read`.
    pub fn fallback_token(mut self, token: Token) -> Self {
        self.0.fallback = Some(self.0.consul.with_token(token));
        self
    }

    /// Registers the service, and does so again, with its checks, when the token changes and
    /// when the agent has lost it.
    ///
    /// # Errors
    /// When the first registration fails.
    pub async fn start(self) -> Result<Registration, Error> {
        let registrar = self.0;
        let name = printable(registrar.service.service_id());
        let record = Arc::new(HealthRecord::new(format!("registration \"{name}\""), None));
        let mut renewal = RegistrationRenewal {
            token_changes: registrar.consul.token().map(Token::subscribe),
            registrar: registrar.clone(),
            record: record.clone(),
            registered_with: None,
            rounds: 0,
        };
        renewal.register(&registrar.live_client().await?.0).await?;
        let (running, requests) = Reloader::channel();
        let task = keep_renewing(renewal, Some(LOOK_EVERY), requests);
        Ok(Registration { name, registrar, record, running, task })
    }
}

/// A service that is kept registered. Dropping it stops that and leaves the service in place;
/// [`deregister`](Self::deregister) removes it.
pub struct Registration {
    name: String,
    registrar: Registrar,
    pub(crate) record: Arc<HealthRecord>,
    running: Reloader,
    task: JoinHandle<()>,
}

impl Registration {
    /// The service's ID.
    pub fn id(&self) -> &str {
        &self.name
    }

    /// How often it was registered again, and whether that is failing.
    pub fn health(&self) -> Health {
        self.record.health()
    }

    /// Removes the service, even if the token that registered it is dead, and waits until the
    /// catalog no longer lists it. If cancelled, the service may stay.
    ///
    /// # Errors
    /// When it could not be removed, or that could not be confirmed. The message says which.
    pub async fn deregister(self) -> Result<(), Error> {
        // A registration still in flight could otherwise land after the removal.
        drop(self.running);
        let _ = self.task.await;
        self.registrar.remove().await
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("id", &self.name).finish_non_exhaustive()
    }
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

    pub(super) async fn register(&self, consul: &Consul) -> Result<(), Error> {
        let request = consul.request(Method::PUT, "agent/service/register").json(&self.service);
        request.repeatable().timeout(CALL_TIMEOUT).send().await.map(drop)
    }
}

/// An agent goes on accepting a deleted token from its cache, but this path asks the servers.
async fn dead_token(consul: &Consul) -> Option<Error> {
    consul.token()?;
    let asked =
        consul.request(Method::GET, "acl/token/self").timeout(TOKEN_CHECK_TIMEOUT).send().await;
    asked.err().filter(|error| error.kind() == ErrorKind::TokenDead)
}

struct RegistrationRenewal {
    registrar: Registrar,
    record: Arc<HealthRecord>,
    token_changes: Option<watch::Receiver<Secret>>,
    registered_with: Option<Secret>,
    rounds: u64,
}

impl RegistrationRenewal {
    async fn register(&mut self, consul: &Consul) -> Result<(), Error> {
        let secret = consul.token().map(Token::secret);
        self.registrar.register(consul).await?;
        self.registered_with = secret;
        tracing::info!("made the {}", self.record.subject());
        Ok(())
    }

    fn uses(&self, consul: &Consul) -> bool {
        consul
            .token()
            .zip(self.registered_with.as_ref())
            .is_none_or(|(token, used)| Arc::ptr_eq(&token.secret(), used))
    }
}

impl Renewal for RegistrationRenewal {
    fn record(&self) -> &HealthRecord {
        &self.record
    }

    async fn renew(&mut self, _replace: bool) -> Result<Renewed, Error> {
        self.rounds += 1;
        // The agent answers the rest by itself, but asking about the token loads the servers.
        let settled =
            self.uses(&self.registrar.consul) && self.record.health().last_error().is_none();
        let (consul, dead) =
            match settled && !self.rounds.is_multiple_of(ROUNDS_BETWEEN_TOKEN_CHECKS) {
                true => (self.registrar.consul.clone(), None),
                false => self.registrar.live_client().await?,
            };
        let known = consul.named(
            Method::GET,
            "agent/service",
            escape_name(self.registrar.service.service_id()),
        );
        let outcome = if self.uses(&consul)
            && known.accept(&[404]).timeout(CALL_TIMEOUT).send().await?.status().is_success()
        {
            Reload::Unchanged
        } else {
            self.register(&consul).await?;
            Reload::Changed
        };
        // The fallback keeps the catalog true, but the dead token still needs an operator.
        dead.map_or(Ok(()), Err)?;
        match outcome {
            Reload::Changed => self.record.changed(None),
            Reload::Unchanged => self.record.unchanged(),
        }
        Ok(Renewed { outcome, lifetime: Some(LOOK_EVERY) })
    }

    async fn outdated(&mut self) {
        Token::changed(self.token_changes.as_mut()).await
    }
}

/// As a lifetime, so the agent is asked about every two seconds.
const LOOK_EVERY: Duration = Duration::from_secs(3);
const ROUNDS_BETWEEN_TOKEN_CHECKS: u64 = 5;
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const TOKEN_CHECK_TIMEOUT: Duration = Duration::from_secs(3);
