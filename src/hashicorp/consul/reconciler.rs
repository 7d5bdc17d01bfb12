//! Keeps the agent's services equal to the wanted ones.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hyper::Method;

use super::client::Consul;
use super::definition::ServiceDefinition;
use super::heartbeat::{Heartbeat, Registered};
use super::registrar::{CALL_TIMEOUT, Registrar, leave_agent, register, remove_earlier_checks};
use super::service_file::WantedServices;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::shutdown::Shutdown;
use crate::refresh::health::{FailedAttempt, HealthRecord};
use crate::refresh::renewal::{Renewal, Renewed};
use crate::refresh::requests::Reload;
use crate::token::value::{Secret, Token, TokenChanges};
use crate::util::sync::lock;

pub(super) struct ServiceReconciler {
    registrar: Registrar,
    wanted: WantedServices,
    pub(super) registered: Registered,
    record: Arc<HealthRecord>,
    heartbeat: Option<Heartbeat>,
    token_changes: Option<TokenChanges>,
    registered_with: Option<Secret>,
    /// Registered, but the agent may still have checks of an earlier definition.
    unpruned: Vec<ServiceDefinition>,
    /// The IDs of the checks that we have registered, and not yet removed.
    own_checks: BTreeSet<String>,
    rounds: u64,
}

impl ServiceReconciler {
    pub(super) fn new(
        registrar: Registrar,
        wanted: WantedServices,
        record: Arc<HealthRecord>,
    ) -> Self {
        let token_changes = registrar.consul.token().map(Token::subscribe);
        let registered = Registered::default();
        Self {
            registrar,
            wanted,
            registered,
            record,
            heartbeat: None,
            token_changes,
            registered_with: None,
            unpruned: Vec::new(),
            own_checks: BTreeSet::new(),
            rounds: 0,
        }
    }

    /// If one service fails, those before it are taken back.
    pub(super) async fn register_first(&mut self, has_heartbeat: bool) -> Result<(), Error> {
        let consul = self.registrar.live_client().await?.0;
        if let Err(error) = self.synchronise(&consul).await {
            let registered = lock(&self.registered).clone();
            let shutdown = Shutdown::begin();
            join_all(registered.iter().map(|service| leave_agent(&consul, service, shutdown)))
                .await;
            return Err(error);
        }
        self.heartbeat = has_heartbeat
            .then(|| Heartbeat::start(self.registrar.clone(), self.registered.clone()));
        // The service is registered, so this fails no start. The next round tries again.
        if let Err(error) = self.prune(&consul).await {
            self.record
                .failed(FailedAttempt::new("remove the checks of an earlier definition", &error));
        }
        Ok(())
    }

    /// Removes the checks of earlier definitions. What fails is kept for the next round.
    async fn prune(&mut self, consul: &Consul) -> Result<(), Error> {
        let mut outcome = Ok(());
        for service in std::mem::take(&mut self.unpruned) {
            if !lock(&self.registered).contains(&service) {
                continue;
            }
            if let Err(error) = remove_earlier_checks(consul, &service, &self.own_checks).await {
                let id = service.service_id();
                outcome = Err(error.within(format!("service \"{id}\" may keep earlier checks")));
                self.unpruned.push(service);
            }
        }
        if outcome.is_ok() {
            self.own_checks = lock(&self.registered).iter().flat_map(|it| it.check_ids()).collect();
        }
        outcome
    }

    /// One service's failure does not hold up the others.
    async fn synchronise(&mut self, consul: &Consul) -> Result<Reload, Error> {
        let wanted = self.wanted.services.borrow_and_update().clone();
        let secret = consul.token().map(Token::secret);
        let is_due =
            !self.uses(consul) || self.heartbeat.as_ref().is_some_and(Heartbeat::take_lost_check);
        let mut outcome = Reload::Unchanged;
        let mut failure = None;
        for service in &wanted {
            match self.ensure(consul, service, is_due).await {
                Ok(Reload::Changed) => outcome = Reload::Changed,
                Ok(Reload::Unchanged) => {}
                Err(error) => {
                    failure = Some(error.within(format!("service \"{}\"", service.service_id())))
                }
            }
        }
        // Nothing is removed after a failure, so that a service whose ID has changed stays
        // registered until its successor is.
        failure.map_or(Ok(()), Err)?;
        self.registered_with = secret;
        let registered = lock(&self.registered).clone();
        for gone in
            registered.iter().filter(|old| wanted.iter().all(|it| !it.is_same_instance(old)))
        {
            match self.registrar.remove(gone, Shutdown::begin()).await {
                Err(error) if error.kind() == ErrorKind::Unconfirmed => tracing::warn!("{error}"),
                removed => removed?,
            }
            lock(&self.registered).retain(|service| service != gone);
            tracing::info!("service \"{}\" is removed", printable(gone.service_id()));
            outcome = Reload::Changed;
        }
        Ok(outcome)
    }

    async fn ensure(
        &mut self,
        consul: &Consul,
        service: &ServiceDefinition,
        is_due: bool,
    ) -> Result<Reload, Error> {
        let id = service.service_id();
        let is_ours = lock(&self.registered).contains(service);
        let known = consul
            .for_service(service)
            .named(Method::GET, "agent/service", escape_name(id))
            .accept(&[404])
            .timeout(CALL_TIMEOUT);
        if !is_due && is_ours && known.send().await?.status().is_success() {
            return Ok(Reload::Unchanged);
        }
        register(consul, service).await?;
        self.own_checks.extend(service.check_ids());
        let mut registered = lock(&self.registered);
        registered.retain(|old| !old.is_same_instance(service));
        registered.push(service.clone());
        drop(registered);
        self.unpruned.retain(|old| !old.is_same_instance(service));
        self.unpruned.push(service.clone());
        if let Some(heartbeat) = &self.heartbeat {
            heartbeat.beat_now();
        }
        tracing::info!("made the registration \"{}\"", printable(id));
        Ok(Reload::Changed)
    }

    fn uses(&self, consul: &Consul) -> bool {
        let both = consul.token().zip(self.registered_with.as_ref());
        both.is_none_or(|(token, used)| Arc::ptr_eq(&token.secret(), used))
    }
}

impl Renewal for ServiceReconciler {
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
        let outcome = self.synchronise(&consul).await;
        let pruned = self.prune(&consul).await;
        let outcome = outcome?;
        pruned?;
        // The catalog is true, but each of these still needs an operator.
        let bad_file = self
            .wanted
            .file
            .as_ref()
            .and_then(|(record, _)| record.health().last_error().map(Error::invalid));
        dead.or(bad_file).or_else(|| self.heartbeat.as_ref()?.failure()).map_or(Ok(()), Err)?;
        match outcome {
            Reload::Changed => self.record.changed(None),
            Reload::Unchanged => self.record.unchanged(),
        }
        Ok(Renewed { outcome, lifetime: Some(LOOK_EVERY) })
    }

    async fn outdated(&mut self) {
        tokio::select! {
            () = Token::changed(self.token_changes.as_mut()) => {}
            () = self.wanted.changed() => {}
        }
    }
}

/// As a lifetime, so the agent is asked about every two seconds.
pub(super) const LOOK_EVERY: Duration = Duration::from_secs(3);
const ROUNDS_BETWEEN_TOKEN_CHECKS: u64 = 5;
