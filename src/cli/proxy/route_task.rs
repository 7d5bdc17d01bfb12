//! Takes one route from its settings to serving. It waits alone, and a retry repeats only what failed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;

use super::identity::RouteIdentity;
use super::unavailable::turn_clients_away;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::proxy::ingress::sockets::{Location, SocketDeadline};
use crate::proxy::spec::RouteSpec;
use crate::proxy::table::{Entry, Table};
use crate::util::backoff::Backoff;

/// One route, with what outlasts its attempts.
#[derive(Clone)]
pub(super) struct SupervisedRoute {
    pub(super) spec: Arc<RouteSpec>,
    pub(super) identity: Arc<RouteIdentity>,
    pub(super) socket: Arc<SocketDeadline>,
}

pub(super) struct RouteTask {
    pub(super) route: SupervisedRoute,
    pub(super) table: Arc<Table>,
    pub(super) sources: Arc<Settings>,
    /// Ends a pause.
    pub(super) retry: Arc<Notify>,
    /// For a start that is still under way.
    pub(super) reports: Option<mpsc::UnboundedSender<Report>>,
    /// The caller reports the failure, since there is nothing else to serve or to wait for.
    pub(super) is_quiet: bool,
}

pub(super) struct Report {
    pub(super) name: String,
    pub(super) outcome: Result<(), StartFailure>,
}

pub(super) struct StartFailure {
    pub(super) error: Error,
    /// Waiting is unlikely to help, so a start that meets it at the first attempt gives up.
    pub(super) is_lasting: bool,
}

impl SupervisedRoute {
    pub(super) async fn prepare(
        &self,
        table: &Table,
        sources: &Arc<Settings>,
        location: &Location,
    ) -> Result<Entry, StartFailure> {
        let keys = self.identity.load(sources).await.map_err(|error| StartFailure {
            is_lasting: error.kind() == ErrorKind::InvalidInput
                || error.finding().map(Finding::fault) == Some(Fault::Setting),
            error: self.spec.placed(error),
        })?;
        table
            .prepare(&self.spec, &keys, location, &self.socket)
            .await
            .map_err(StartFailure::of_socket)
    }
}

impl RouteTask {
    /// Ends when the route serves, or the proxy stops.
    pub(super) async fn run(self) {
        let draining = self.table.shutdown.draining.clone();
        draining.run_until_cancelled(self.keep_trying()).await;
    }

    async fn keep_trying(&self) {
        let mut retries = Retries::new();
        let location = loop {
            match self.locate().await {
                Ok(location) => break location,
                Err(error) => self.wait(StartFailure::of_socket(error), &mut retries).await,
            }
        };
        let failures = retries.latest.subscribe();
        let start = async {
            while let Err(failure) = self.start(&location).await {
                self.wait(failure, &mut retries).await;
            }
        };
        match &location.inherited {
            Some(listener) => tokio::select! {
                biased;
                () = start => {}
                never = turn_clients_away(&self.route.spec, listener, failures) => match never {},
            },
            None => start.await,
        }
        self.report(Ok(()));
    }

    async fn locate(&self) -> Result<Location, Error> {
        let location = self.table.sockets.locate(&self.route.spec, &self.route.socket).await?;
        self.table.claim(&self.route.spec, &location.id)?;
        Ok(location)
    }

    async fn start(&self, location: &Location) -> Result<(), StartFailure> {
        let entry = self.route.prepare(&self.table, &self.sources, location).await?;
        self.table.start_route(entry).await.map_err(StartFailure::of_socket)
    }

    async fn wait(&self, failure: StartFailure, retries: &mut Retries) {
        let spec = &self.route.spec;
        let error = &failure.error;
        self.table.report_waiting(spec, error);
        let earlier = retries.latest.send_replace(Some(error.clone()));
        if earlier.as_ref().map(Error::fault_kind) != Some(error.fault_kind()) && !self.is_quiet {
            let is_socket =
                matches!(error.kind(), ErrorKind::Io) || self.route.identity.is_loaded();
            let what = if is_socket { "socket" } else { "identity" };
            tracing::warn!("route {} is waiting for its {what}: {error}", spec.name());
        }
        self.report(Err(StartFailure {
            is_lasting: failure.is_lasting && earlier.is_none(),
            ..failure
        }));
        let is_local =
            self.route.identity.is_loaded() || self.route.identity.source.vault_pki.is_none();
        let pause = if is_local { retries.local.next_pause() } else { retries.vault.next_pause() };
        if timeout(pause, self.retry.notified()).await.is_ok() {
            self.route.identity.try_early();
        }
    }

    fn report(&self, outcome: Result<(), StartFailure>) {
        if let Some(reports) = &self.reports {
            // Nobody listens once the start has returned.
            let _ = reports.send(Report { name: self.route.spec.name().into(), outcome });
        }
    }
}

impl StartFailure {
    fn of_socket(error: Error) -> Self {
        Self { is_lasting: error.kind() != ErrorKind::TimedOut, error }
    }
}

struct Retries {
    latest: watch::Sender<Option<Error>>,
    local: Backoff,
    /// Slower, since a fleet shares that server.
    vault: Backoff,
}

impl Retries {
    fn new() -> Self {
        let first = Duration::from_millis(100);
        Self {
            latest: watch::Sender::new(None),
            local: Backoff::between(first, Duration::from_secs(1)),
            vault: Backoff::between(first * 5, Duration::from_secs(5)),
        }
    }
}
