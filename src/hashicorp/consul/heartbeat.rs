//! Keeps TTL checks passing. It has a task of its own, so that a slow removal cannot let one lapse.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use hyper::Method;
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout_at;

use super::client::Consul;
use super::definition::ServiceDefinition;
use super::registrar::{CALL_TIMEOUT, Registrar};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::escape_name;
use crate::util::sync::lock;
use crate::util::task::spawn_logged;
use crate::util::time::after;

/// The services that the agent has taken.
pub(super) type Registered = Arc<Mutex<Vec<ServiceDefinition>>>;

/// It beats until it is dropped.
pub(super) struct Heartbeat {
    state: Arc<State>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct State {
    wake: Notify,
    failure: Mutex<Option<Error>>,
    has_lost_check: AtomicBool,
}

impl Heartbeat {
    pub(super) fn start(registrar: Registrar, services: Registered) -> Self {
        let state = Arc::new(State::default());
        Self { task: spawn_logged(keep_beating(registrar, services, state.clone())), state }
    }

    pub(super) fn beat_now(&self) {
        self.state.wake.notify_one();
    }

    /// Why the latest beat failed.
    pub(super) fn failure(&self) -> Option<Error> {
        lock(&self.state.failure).clone()
    }

    /// Whether the agent has said that it does not know a check, since this was last asked.
    pub(super) fn take_lost_check(&self) -> bool {
        self.state.has_lost_check.swap(false, Relaxed)
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn keep_beating(registrar: Registrar, services: Registered, state: Arc<State>) {
    loop {
        let registered = lock(&services).clone();
        let mut checks = Vec::new();
        for service in &registered {
            checks.extend(service.ttl_checks().into_iter().map(|(id, ttl)| (service, id, ttl)));
        }
        let interval = checks
            .iter()
            .map(|(_, _, ttl)| (*ttl / 3).max(MIN_INTERVAL))
            .min()
            .unwrap_or(Duration::MAX);
        let usual = after(interval);
        let soon = after(interval.min(RETRY_PAUSE));
        let beats = checks.iter().map(|(service, id, _)| beat(&registrar, service, id));
        let outcomes = join_all(beats).await;
        let (lost, failed): (Vec<_>, Vec<_>) = outcomes
            .into_iter()
            .filter_map(Result::err)
            .partition(|error| error.kind() == ErrorKind::NotFound);
        let next = if lost.is_empty() && failed.is_empty() { usual } else { soon };
        state.has_lost_check.fetch_or(!lost.is_empty(), Relaxed);
        *lock(&state.failure) = failed.into_iter().next();
        let _ = timeout_at(next, state.wake.notified()).await;
    }
}

async fn beat(
    registrar: &Registrar,
    service: &ServiceDefinition,
    check: &str,
) -> Result<(), Error> {
    let pass = async |consul: &Consul| {
        let consul = consul.for_service(service);
        let request = consul.named(Method::PUT, "agent/check/update", escape_name(check));
        request.json(&json!({"Status": "passing"})).repeatable().timeout(CALL_TIMEOUT).send().await
    };
    let outcome = match (pass(&registrar.consul).await, &registrar.fallback) {
        (Err(error), Some(fallback)) if error.kind() == ErrorKind::TokenDead => {
            pass(fallback).await
        }
        (outcome, _) => outcome,
    };
    outcome.map(drop).map_err(|error| error.within(format!("the heartbeat of check \"{check}\"")))
}

const MIN_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
