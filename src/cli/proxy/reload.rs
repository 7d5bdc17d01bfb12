//! Keeps the routes equal to the route file. It only compares specs; each route's task does the waiting.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::identity::{RouteIdentity, Session};
use super::route_task::{Report, RouteTask, SupervisedRoute};
use crate::cli::logins::Logins;
use crate::cli::routes::file::RouteFile;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Finding, LoadError};
use crate::proxy::ingress::sockets::Location;
use crate::proxy::table::{Change, Table};
use crate::refresh::deadline::ReadDeadline;
use crate::refresh::requests::{Outcome, Reload};
use crate::refresh::task::{Refresh, Trigger};
use crate::util::task::spawn_logged;

pub(super) struct Supervision {
    table: Arc<Table>,
    sources: Arc<Settings>,
    waits_for_files: bool,
    file: Option<PathBuf>,
    access_log: bool,
    metrics: Option<String>,
    routes: BTreeMap<String, Running>,
    /// Those of the last file that was refused. The next try goes on from what they have gained.
    refused: BTreeMap<String, SupervisedRoute>,
    sessions: Logins<Session>,
    /// Those of every file that was refused since the last good one, whose secret IDs may be spent.
    refused_sessions: Vec<Arc<Session>>,
    deadline: ReadDeadline,
}

struct Running {
    route: SupervisedRoute,
    retry: Arc<Notify>,
    /// Ends its task, if it has one.
    _task: Option<DropGuard>,
}

impl Supervision {
    pub(super) fn new(
        table: Arc<Table>,
        settings: Settings,
        file: Option<PathBuf>,
        access_log: bool,
    ) -> Self {
        Self {
            table,
            waits_for_files: !settings.following.wait_for_files.is_zero(),
            sources: Arc::new(settings.wait_for_files(Duration::ZERO)),
            file,
            access_log,
            metrics: None,
            routes: BTreeMap::new(),
            refused: BTreeMap::new(),
            sessions: Logins::new(),
            refused_sessions: Vec::new(),
            deadline: ReadDeadline::default(),
        }
    }

    /// Checks the routes, and gives each its task.
    pub(super) async fn start(
        &mut self,
        file: RouteFile,
        reports: mpsc::UnboundedSender<Report>,
    ) -> Result<(), Error> {
        self.metrics.clone_from(&file.metrics);
        let routes = self.check(file)?;
        let changes =
            routes.iter().map(|route| (route.spec.clone(), Change::Waits(None))).collect();
        self.table.replace(changes).await?;
        let is_quiet = routes.len() == 1 && !self.waits_for_files;
        for route in routes {
            let running = self.spawn(route, Some(reports.clone()), is_quiet);
            self.routes.insert(running.route.spec.name().into(), running);
        }
        Ok(())
    }

    /// Makes `file` the routes, or else changes nothing.
    pub(super) async fn apply(&mut self, file: RouteFile) -> Result<(), Error> {
        let metrics = file.metrics.clone();
        let routes = self.check(file)?;
        if let Err(error) = self.commit(&routes).await {
            self.table.settle().await;
            self.refused_sessions = self.sessions.all();
            self.refused = routes.into_iter().map(|it| (it.spec.name().into(), it)).collect();
            return Err(error);
        }
        self.refused.clear();
        self.refused_sessions.clear();
        if metrics != self.metrics {
            self.metrics = metrics;
            tracing::warn!(
                "a change of `metrics` in the route file takes effect at the next start"
            );
        }
        Ok(())
    }

    /// Each route of `file`, with what it takes over from an earlier one of its name. A route that
    /// has not changed keeps its very spec.
    fn check(&mut self, mut file: RouteFile) -> Result<Vec<SupervisedRoute>, Error> {
        for route in &mut file.routes {
            route.access_log |= self.access_log;
        }
        let mut routes = Vec::new();
        for (spec, settings) in file.specs(&self.sources.options)?.into_iter().zip(&file.routes) {
            let running = self.routes.get(spec.name()).map(|running| &running.route);
            let mut earlier = running.into_iter().chain(self.refused.get(spec.name()));
            let socket = earlier.clone().find(|it| it.spec.listen == spec.listen);
            let socket = socket.map(|it| it.socket.clone()).unwrap_or_default();
            let same_source =
                earlier.find(|it| it.identity.source.has_same_source_as(&settings.identity));
            let identity = match same_source {
                Some(earlier) => earlier.identity.clone(),
                None => Arc::new(RouteIdentity::new(
                    settings.name(),
                    &settings.identity,
                    &mut self.sessions,
                )),
            };
            let unchanged = running
                .filter(|it| it.spec.config == spec.config && Arc::ptr_eq(&it.identity, &identity));
            routes.push(unchanged.cloned().unwrap_or(SupervisedRoute { spec, identity, socket }));
        }
        Ok(routes)
    }

    async fn commit(&mut self, routes: &[SupervisedRoute]) -> Result<(), Error> {
        let locations = try_join_all(routes.iter().map(|route| self.locate(route))).await?;
        let located = || routes.iter().zip(&locations);
        // Before any is opened, or a route would take its neighbour for another process.
        self.table.check_owners(&Vec::from_iter(located().map(|(route, location)| {
            let change = match location {
                Some(location) => Change::Waits(Some(location.id.clone())),
                None => Change::Stays,
            };
            (route.spec.clone(), change)
        })))?;
        let changes =
            try_join_all(located().map(|(route, at)| self.prepare(route, at.clone()))).await?;
        let mut announcements = Vec::new();
        let mut waiting = Vec::new();
        let mut has_serving = false;
        for (route, change) in routes.iter().zip(&changes) {
            waiting.push(matches!(change, Change::Waits(_)));
            match change {
                Change::Serves(entry) => announcements.push(entry.route().clone()),
                Change::Stays => has_serving |= self.table.monitor.serves(route.spec.name()),
                Change::Waits(_) => {}
            }
        }
        let is_unchanged = routes.len() == self.routes.len()
            && changes.iter().all(|change| matches!(change, Change::Stays));
        if !has_serving && announcements.is_empty() && !is_unchanged {
            return Err(Error::invalid("no route would serve, since each is still waiting"));
        }
        self.table
            .replace(routes.iter().map(|route| route.spec.clone()).zip(changes).collect())
            .await?;

        announcements.iter().for_each(|route| route.announce());
        let mut earlier = std::mem::take(&mut self.routes);
        for (route, is_waiting) in routes.iter().zip(waiting) {
            let same = earlier
                .remove(route.spec.name())
                .filter(|it| Arc::ptr_eq(&it.route.spec, &route.spec));
            let running = match same {
                Some(running) => running,
                None if is_waiting => self.spawn(route.clone(), None, false),
                None => Running { route: route.clone(), retry: Arc::default(), _task: None },
            };
            self.routes.insert(route.spec.name().into(), running);
        }
        for name in earlier.keys() {
            tracing::info!("route {name} is removed");
        }
        Ok(())
    }

    /// `None` for a route that has not changed.
    async fn locate(&self, route: &SupervisedRoute) -> Result<Option<Location>, Error> {
        let running = self.routes.get(route.spec.name());
        if running.is_some_and(|running| Arc::ptr_eq(&running.route.spec, &route.spec)) {
            return Ok(None);
        }
        self.table.sockets.locate(&route.spec, &route.socket).await.map(Some)
    }

    /// A route that is new or serving must be ready now. One that was waiting may go on waiting,
    /// but not for what would end a start.
    async fn prepare(
        &self,
        route: &SupervisedRoute,
        location: Option<Location>,
    ) -> Result<Change, Error> {
        let Some(location) = location else { return Ok(Change::Stays) };
        let running = self.routes.get(route.spec.name());
        let waiting = running.filter(|_| !self.table.monitor.serves(route.spec.name()));
        if let Some(waiting) = waiting {
            let is_same = Arc::ptr_eq(&waiting.route.identity, &route.identity);
            let may_hang = is_same || route.identity.source.vault_pki.is_some();
            if may_hang && !route.identity.is_loaded() {
                return Ok(Change::Waits(Some(location.id)));
            }
        }
        route.identity.try_early();
        match route.prepare(&self.table, &self.sources, &location).await {
            Ok(entry) => Ok(Change::Serves(entry)),
            Err(failure) if waiting.is_some() && !failure.is_lasting => {
                Ok(Change::Waits(Some(location.id)))
            }
            Err(failure) => Err(failure.error),
        }
    }

    fn spawn(
        &self,
        route: SupervisedRoute,
        reports: Option<mpsc::UnboundedSender<Report>>,
        is_quiet: bool,
    ) -> Running {
        let retry = Arc::new(Notify::new());
        let replaced = CancellationToken::new();
        let table = self.table.clone();
        let sources = self.sources.clone();
        let task = RouteTask {
            route: route.clone(),
            table,
            sources,
            retry: retry.clone(),
            reports,
            is_quiet,
        };
        spawn_logged(replaced.clone().run_until_cancelled_owned(task.run()));
        Running { route, retry, _task: Some(replaced.drop_guard()) }
    }

    async fn reload(&mut self, path: PathBuf) -> Result<(), Error> {
        let paths = [path.clone()];
        self.deadline.try_early();
        let file = self.deadline.run(&paths, move || RouteFile::read(&path)).await;
        self.apply(file.map_err(unreadable)??).await
    }
}

impl Refresh for Supervision {
    async fn due(&mut self) {
        std::future::pending().await
    }

    async fn refresh(&mut self, _: Trigger) -> Outcome {
        for running in self.routes.values() {
            running.retry.notify_one();
        }
        let Some(path) = self.file.clone() else { return Ok(Reload::Unchanged) };
        let failure = self.reload(path).await.err().map(|error| error.to_string());
        let earlier = self.table.monitor.set_file_error(failure.clone());
        match (failure, earlier) {
            (Some(error), _) => tracing::error!("{error} (the running routes stay as they are)"),
            (None, Some(_)) => tracing::info!("the route file is in use again"),
            (None, None) => {}
        }
        Ok(Reload::Unchanged)
    }
}

pub(super) fn unreadable(finding: Finding) -> Error {
    LoadError::new("the route file", finding).into()
}

#[cfg(test)]
#[cfg(feature = "testing")]
mod tests;
