//! Keeps the running routes equal to their settings.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout_at};

use super::ingress::listener::Listener;
use super::route::Route;
use super::server::Proxy;
use super::table::Table;
use crate::config::route::RouteSettings;
use crate::config::route_file::RouteFile;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::identity::keyloader::Keyloader;
use crate::refresh::deadline::ReadDeadline;
use crate::refresh::read::read_file;
use crate::refresh::requests::{Outcome, Reload, Reloader};
use crate::refresh::task::{Refresh, Trigger, keep_fresh};
use crate::util::backoff::Backoff;
use crate::util::task::spawn_logged;
use crate::util::time::after;

/// Starts a [`Proxy`] from settings. It waits for routes whose files are missing while the others
/// serve, and can read the route file again on SIGHUP.
#[derive(Debug)]
#[must_use]
pub struct Supervisor {
    settings: Settings,
    sockets: Vec<OwnedFd>,
    file: Option<PathBuf>,
    access_log: bool,
}

impl Supervisor {
    /// Identities are reloaded and waited for as `settings` say.
    pub fn new(settings: Settings) -> Self {
        Self { settings, sockets: Vec::new(), file: None, access_log: false }
    }

    /// Adds a listening socket, such as one from systemd. The route with its address serves it.
    pub fn inherit(mut self, socket: OwnedFd) -> Self {
        self.sockets.push(socket);
        self
    }

    /// Reads this route file again on SIGHUP. Routes that have not changed notice nothing, and
    /// neither does any route if the file has a mistake.
    pub fn reload_on_sighup(self, file: impl Into<PathBuf>) -> Self {
        Self { file: Some(file.into()), ..self }
    }

    /// Turns the access log on for every route.
    pub fn access_log(self) -> Self {
        Self { access_log: true, ..self }
    }

    /// Each route serves as soon as its identity is loaded. This returns when all do, or when the
    /// time to wait for files is up; the others are then tried again in the background.
    ///
    /// # Errors
    /// When a route is not valid or cannot listen, or when none has started.
    pub async fn start(self, routes: RouteFile) -> Result<Proxy, Error> {
        let unusable =
            |error| Error::new(ErrorKind::Io, format!("cannot use an inherited socket: {error}"));
        let inherited = self
            .sockets
            .into_iter()
            .map(Listener::inherit)
            .collect::<Result<_, _>>()
            .map_err(unusable)?;
        let (reloader, requests) =
            Reloader::with_sighup(self.file.is_some()).map_err(unreadable)?;
        let proxy = Proxy { table: Arc::new(Table::new(inherited)), _supervision: Some(reloader) };
        proxy.table.serve(None);
        let give_up = after(self.settings.following.wait_for_files);
        let mut task = Supervision {
            table: proxy.table.clone(),
            waits_for_files: !self.settings.following.wait_for_files.is_zero(),
            settings: self.settings.wait_for_files(Duration::ZERO),
            file: self.file,
            access_log: self.access_log,
            metrics: routes.metrics,
            routes: Vec::new(),
            deadline: ReadDeadline::default(),
            pauses: Backoff::between(Duration::from_millis(100), Duration::from_secs(1)),
        };
        task.apply(routes.routes, Missing::Waits).await?;
        while task.first_waiting().is_some() && timeout_at(give_up, task.due()).await.is_ok() {
            task.retry().await?;
        }
        if task.routes.iter().all(|route| route.keys.is_err())
            && let Some(error) = task.first_waiting()
        {
            return Err(error.clone());
        }
        for address in task.table.unused_sockets() {
            tracing::warn!("no route serves the inherited socket {address}, so its clients wait");
        }
        spawn_logged(keep_fresh(task, requests));
        Ok(proxy)
    }
}

struct Supervision {
    table: Arc<Table>,
    settings: Settings,
    file: Option<PathBuf>,
    access_log: bool,
    waits_for_files: bool,
    metrics: Option<String>,
    routes: Vec<Supervised>,
    deadline: ReadDeadline,
    pauses: Backoff,
}

struct Supervised {
    settings: RouteSettings,
    /// The route runs if this is `Ok`, and waits if not.
    keys: Result<Keyloader, Error>,
}

/// What becomes of a route whose identity cannot be loaded.
#[derive(Clone, Copy, PartialEq)]
enum Missing {
    Waits,
    /// Unless it was waiting already, it counts as a mistake in the file.
    Fails,
}

impl Supervision {
    /// Makes `wanted` the routes, or else changes nothing.
    async fn apply(&mut self, wanted: Vec<RouteSettings>, missing: Missing) -> Result<(), Error> {
        let loaded = join_all(wanted.iter().map(|route| self.keys_for(route))).await;
        let (mut next, mut starting, mut staying) = (Vec::new(), Vec::new(), Vec::new());
        for (settings, keys) in wanted.into_iter().zip(loaded) {
            let before = self.find(settings.name());
            let was_waiting = before.is_some_and(|before| before.keys.is_err());
            match &keys {
                Ok(_)
                    if !was_waiting
                        && before.is_some_and(|before| before.settings.is_same_as(&settings)) =>
                {
                    staying.push(settings.name().to_owned());
                }
                Ok(keys) => {
                    let route = Route::with_keys(&settings, keys, &self.settings)?;
                    starting.push(if self.access_log { route.access_log() } else { route });
                }
                Err(error) if may_pass(error) && (was_waiting || missing == Missing::Waits) => {}
                Err(error) => return Err(error.clone()),
            }
            next.push(Supervised { settings, keys });
        }
        let names = self.routes.iter().map(|route| route.settings.name().to_owned());
        let leaving: Vec<_> = names.filter(|name| !staying.contains(name)).map(printable).collect();
        self.table.replace(&leaving, starting, next.len()).await?;
        let previous = std::mem::replace(&mut self.routes, next);
        self.report(&previous, &staying);
        Ok(())
    }

    /// A route that changes keeps its identity if it can, and so the keys that it may fall back to.
    async fn keys_for(&self, route: &RouteSettings) -> Result<Keyloader, Error> {
        match self.find(route.name()) {
            Some(Supervised { settings, keys: Ok(keys) })
                if settings.has_same_identity_as(route) =>
            {
                Ok(keys.clone())
            }
            _ => route.load_identity(&self.settings).await,
        }
    }

    fn report(&self, previous: &[Supervised], staying: &[String]) {
        for route in self.table.monitor.routes() {
            if !staying.iter().any(|name| printable(name) == route.name) {
                tracing::info!(
                    "route {} listens on {} and leads to {}",
                    route.name,
                    route.listen,
                    route.upstreams.join(", ")
                );
            }
        }
        for gone in previous.iter().filter(|route| self.find(route.settings.name()).is_none()) {
            tracing::info!("route {} is removed", printable(gone.settings.name()));
        }
        let mut waiting = Vec::new();
        for route in &self.routes {
            let (name, Err(error)) = (route.settings.name(), &route.keys) else { continue };
            let before = previous.iter().find(|it| it.settings.name() == name);
            let known = before.and_then(|it| it.keys.as_ref().err()).and_then(Error::finding);
            let is_news = before.is_none()
                || known.map(Finding::fault) != error.finding().map(Finding::fault);
            // When there is nothing to wait for, the caller reports it.
            if is_news && (self.routes.len() > 1 || self.waits_for_files) {
                tracing::warn!("route {} is waiting for its identity: {error}", printable(name));
            }
            waiting.push((printable(name), error.to_string()));
        }
        self.table.monitor.update(|view| view.waiting = waiting);
    }

    async fn retry(&mut self) -> Result<(), Error> {
        self.apply(self.routes.iter().map(|route| route.settings.clone()).collect(), Missing::Waits)
            .await
    }

    async fn reload(&mut self, path: PathBuf) -> Result<(), Error> {
        let paths = [path.clone()];
        let read = self.deadline.run(&paths, move || {
            let content = read_file(&path).map_err(unreadable)?;
            RouteFile::parse(&content.bytes, &path)
        });
        let file = read.await.map_err(unreadable)??;
        self.apply(file.routes, Missing::Fails).await?;
        if std::mem::replace(&mut self.metrics, file.metrics) != self.metrics {
            tracing::warn!(
                "a change of `metrics` in the route file takes effect at the next start"
            );
        }
        Ok(())
    }

    fn find(&self, name: &str) -> Option<&Supervised> {
        self.routes.iter().find(|route| route.settings.name() == name)
    }

    fn first_waiting(&self) -> Option<&Error> {
        self.routes.iter().find_map(|route| route.keys.as_ref().err())
    }
}

impl Refresh for Supervision {
    async fn due(&mut self) {
        if self.first_waiting().is_none() {
            return std::future::pending().await;
        }
        sleep(self.pauses.next_pause()).await;
    }

    async fn refresh(&mut self, trigger: Trigger) -> Outcome {
        let file = self.file.clone().filter(|_| trigger != Trigger::Due);
        let failure = match &file {
            Some(path) => self.reload(path.clone()).await,
            None => self.retry().await,
        };
        let failure = failure.err().map(|error| error.to_string());
        // A retry that works says nothing about the file.
        if file.is_some() || failure.is_some() {
            let previous = self
                .table
                .monitor
                .update(|view| std::mem::replace(&mut view.file_error, failure.clone()));
            match failure {
                Some(error) if file.is_some() || previous.as_ref() != Some(&error) => {
                    tracing::error!("{error} (the running routes stay as they are)");
                }
                None if previous.is_some() => tracing::info!("the route file is in use again"),
                _ => {}
            }
        }
        Ok(Reload::Unchanged)
    }
}

/// Whether it can mend with no change of the settings, as when a file is still to be written.
fn may_pass(error: &Error) -> bool {
    error.kind() != ErrorKind::InvalidInput
        && error.finding().map(Finding::fault) != Some(Fault::Setting)
}

fn unreadable(finding: Finding) -> Error {
    LoadError::new("the route file", finding).into()
}
