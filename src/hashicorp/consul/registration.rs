//! Keeps a service registered.
//!
//! An agent syncs a service and each check with the token that registered it. Once that token is
//! dead, the catalog and DNS keep the last status for ever. Only registering the whole definition
//! again, with a live token, cures that.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::timeout_at;

use super::client::Consul;
use super::definition::ServiceDefinition;
use super::heartbeat::Registered;
use super::reconciler::{LOOK_EVERY, ServiceReconciler};
use super::registrar::Registrar;
use super::service_file::WantedServices;
use crate::error::call::Error;
use crate::error::printable::printable;
use crate::hashicorp::shutdown::Shutdown;
use crate::refresh::follow::FollowOptions;
use crate::refresh::health::{Health, HealthRecord};
use crate::refresh::renewal::keep_renewing;
use crate::refresh::requests::Reloader;
use crate::token::value::Token;
use crate::util::sync::lock;

impl Consul {
    /// Begins a registration that stays true. This client should have one address, the local
    /// agent's.
    pub fn keep_registered(&self, service: ServiceDefinition) -> RegistrationBuilder {
        self.keep_all_registered(vec![service])
    }

    /// The same for several services, as one registration.
    pub fn keep_all_registered(&self, services: Vec<ServiceDefinition>) -> RegistrationBuilder {
        self.registration(Source::Fixed(services))
    }

    /// The same for the services in a file, in any form that [`ServiceDefinition::parse_all`] reads.
    /// They are added, changed and removed as the file changes. A bad file changes nothing, and
    /// shows in the registration's health.
    pub fn keep_file_registered(&self, path: impl Into<PathBuf>) -> RegistrationBuilder {
        self.registration(Source::File(path.into()))
    }

    fn registration(&self, source: Source) -> RegistrationBuilder {
        RegistrationBuilder {
            registrar: Registrar { consul: self.clone(), fallback: None },
            source,
            has_heartbeat: false,
        }
    }
}

/// Sets up a [`Registration`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RegistrationBuilder {
    registrar: Registrar,
    source: Source,
    has_heartbeat: bool,
}

#[derive(Clone, Debug)]
enum Source {
    Fixed(Vec<ServiceDefinition>),
    File(PathBuf),
}

impl RegistrationBuilder {
    /// A token for when the client's own is dead, to keep the checks flowing and to remove the
    /// service. It needs `service:write` and `node:read`.
    pub fn fallback_token(mut self, token: Token) -> Self {
        self.registrar.fallback = Some(self.registrar.consul.with_token(token));
        self
    }

    /// Keeps the TTL checks passing, at a third of their TTL, for as long as the registration exists.
    pub fn heartbeat(self) -> Self {
        Self { has_heartbeat: true, ..self }
    }

    /// Registers the service, and does so again, with its checks, when the token changes and
    /// when the agent has lost it. A service that is in maintenance stays so.
    ///
    /// # Errors
    /// When the first registration fails, or a heartbeat has no TTL check.
    pub async fn start(self) -> Result<Registration, Error> {
        let Self { registrar, source, has_heartbeat } = self;
        let wanted = match source {
            Source::Fixed(services) => WantedServices::fixed(services),
            Source::File(path) => WantedServices::in_file(path, FollowOptions::default()).await?,
        };
        let services = wanted.services.borrow().clone();
        let name = printable(
            services
                .first()
                .ok_or_else(|| Error::invalid("there is no service to register"))?
                .service_id(),
        );
        if has_heartbeat && services.iter().all(|service| service.ttl_checks().is_empty()) {
            return Err(Error::invalid("a heartbeat needs a check with a TTL, and there is none"));
        }
        let record = Arc::new(HealthRecord::new(format!("registration \"{name}\""), None));
        let mut reconciler = ServiceReconciler::new(registrar.clone(), wanted, record.clone());
        reconciler.register_first(has_heartbeat).await?;
        let registered = reconciler.registered.clone();
        let (running, requests) = Reloader::channel();
        let task = keep_renewing(reconciler, Some(LOOK_EVERY), requests);
        Ok(Registration { name, registrar, registered, record, running, task })
    }
}

/// A service that is kept registered. Dropping it stops that and leaves the service in place;
/// [`deregister`](Self::deregister) removes it.
pub struct Registration {
    name: String,
    registrar: Registrar,
    registered: Registered,
    pub(crate) record: Arc<HealthRecord>,
    running: Reloader,
    task: JoinHandle<()>,
}

impl Registration {
    /// The service's ID. Of several, that of the first at the start.
    pub fn id(&self) -> &str {
        &self.name
    }

    /// How often it was registered again, and whether that is failing.
    pub fn health(&self) -> Health {
        self.record.health()
    }

    /// Removes the service, even if the token that registered it is dead, and waits until the
    /// catalog no longer lists it. That takes 5 s at most, whatever is down. If cancelled, the
    /// service may stay.
    ///
    /// # Errors
    /// When it could not be removed, or that could not be confirmed. The message says which.
    pub async fn deregister(mut self) -> Result<(), Error> {
        let shutdown = Shutdown::begin();
        // A registration still in flight could otherwise land after the removal.
        drop(self.running);
        let _ = timeout_at(shutdown.at_percent(20), &mut self.task).await;
        self.task.abort();
        let services = lock(&self.registered).clone();
        join_all(services.iter().map(|service| self.registrar.remove(service, shutdown)))
            .await
            .into_iter()
            .collect()
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("id", &self.name).finish_non_exhaustive()
    }
}
