//! Keeps the running routes equal to their settings.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::timeout_at;

use super::reload::{Supervision, unreadable};
use super::route_task::Report;
use crate::cli::routes::file::RouteFile;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::proxy::ingress::listener::Listener;
use crate::proxy::monitor::Monitor;
use crate::proxy::server::Proxy;
use crate::proxy::table::Table;
use crate::refresh::requests::Reloader;
use crate::refresh::task::keep_fresh;
use crate::util::task::spawn_logged;
use crate::util::time::after;

/// Starts a [`Proxy`] from settings. Each route waits by itself for what it lacks while the others
/// serve. It can read the route file again on SIGHUP.
#[derive(Debug)]
#[must_use]
pub(crate) struct Supervisor {
    settings: Settings,
    sockets: Vec<OwnedFd>,
    file: Option<PathBuf>,
    access_log: bool,
    monitor: Monitor,
}

impl Supervisor {
    /// Identities are reloaded and waited for as `settings` say.
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            settings,
            sockets: Vec::new(),
            file: None,
            access_log: false,
            monitor: Monitor::new(),
        }
    }

    /// Adds a listening socket, such as one from systemd. The route with its address serves it.
    pub(crate) fn inherit(mut self, socket: OwnedFd) -> Self {
        self.sockets.push(socket);
        self
    }

    /// Reads this route file again on SIGHUP. Routes that have not changed notice nothing, and
    /// neither does any route if the file has a mistake.
    pub(crate) fn reload_on_sighup(self, file: impl Into<PathBuf>) -> Self {
        Self { file: Some(file.into()), ..self }
    }

    /// Turns the access log on for every route.
    pub(crate) fn access_log(self) -> Self {
        Self { access_log: true, ..self }
    }

    /// A view of the proxy that this will start, which shows the routes that wait during the start too.
    pub(crate) fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Each route serves as soon as it has its identity and its socket. This returns when all do, or
    /// when the time to wait for files is up, though a first attempt gets at least 5 s. The routes
    /// that still wait are then tried again in the background.
    ///
    /// # Errors
    /// When a route is not valid, or cannot listen at its first attempt, or when none has started.
    pub(crate) async fn start(self, routes: RouteFile) -> Result<Proxy, Error> {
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
        let table = Arc::new(Table::new(inherited, self.monitor));
        let proxy = Proxy { table: table.clone(), _supervision: Some(reloader) };
        table.serve(None);
        let patience = self.settings.following.wait_for_files;
        let names = routes.routes.iter().map(|route| printable(route.name())).collect();
        let mut supervision = Supervision::new(table, self.settings, self.file, self.access_log);
        let (reports, reported) = mpsc::unbounded_channel();
        let started = match supervision.start(routes, reports).await {
            Ok(()) => {
                // A reload need not wait for the start, and may bring what that waits for.
                spawn_logged(keep_fresh(supervision, requests));
                await_routes(names, reported, patience, &proxy.table.monitor).await
            }
            Err(error) => Err(error),
        };
        if let Err(error) = started {
            // The sockets of the routes that did start are closed before the caller hears of it.
            proxy.serve(std::future::ready(()), Duration::ZERO).await;
            return Err(error);
        }
        for address in proxy.table.unused_sockets() {
            let address = printable(address);
            tracing::warn!("no route serves the inherited socket {address}, so its clients wait");
        }
        Ok(proxy)
    }
}

/// Waits until the start has succeeded or failed.
async fn await_routes(
    names: Vec<String>,
    mut reports: mpsc::UnboundedReceiver<Report>,
    patience: Duration,
    monitor: &Monitor,
) -> Result<(), Error> {
    let give_up = after(patience);
    let leave_behind = give_up.max(after(FIRST_ATTEMPT));
    // The routes that do not serve, each with its failure once it has had one.
    let mut waiting: BTreeMap<_, Option<Error>> =
        names.iter().map(|it| (it.clone(), None)).collect();
    let mut untried = names.len();
    while !waiting.is_empty() {
        let end = match (untried, monitor.serves_any()) {
            (0, _) => give_up,
            (_, true) => leave_behind,
            // Each attempt has deadlines of its own.
            (_, false) => after(Duration::MAX),
        };
        let report = timeout_at(end, reports.recv()).await;
        let Ok(Some(Report { name, outcome })) = report else { break };
        if matches!(waiting.remove(&name), Some(None)) {
            untried -= 1;
        }
        match outcome {
            Ok(()) => {}
            Err(failure) if failure.is_lasting => return Err(failure.error),
            Err(failure) => drop(waiting.insert(name, Some(failure.error))),
        }
    }
    match names.first().and_then(|first| waiting.get(first)) {
        Some(Some(error)) if !monitor.serves_any() => Err(error.clone()),
        Some(_) | None => Ok(()),
    }
}

/// A route whose first attempt takes longer does not hold up the news that the others serve.
const FIRST_ATTEMPT: Duration = Duration::from_secs(5);

#[cfg(test)]
#[cfg(feature = "testing")]
mod tests;
