//! The routes of a proxy: which of them serve, and on which sockets.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::coop::unconstrained;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use super::ingress::budget::Budget;
use super::ingress::limits::{RouteLimits, Shutdown};
use super::ingress::listener::Listener;
use super::ingress::sockets::{Location, SocketDeadline, SocketId, Sockets};
use super::monitor::{Monitor, RouteState, RouteView};
use super::service::Service;
use super::spec::RouteSpec;
use crate::error::call::Error;
use crate::identity::keyloader::Keyloader;
use crate::util::accept::next_connection;
use crate::util::sync::lock;
use crate::util::task::spawn_logged;
use crate::util::throttle::Throttle;

pub(crate) struct Table {
    state: Mutex<State>,
    pub(crate) sockets: Sockets,
    budget: Arc<Budget>,
    pub(crate) shutdown: Shutdown,
    pub(crate) monitor: Monitor,
}

struct State {
    routes: BTreeMap<String, Row>,
    /// The route that has each socket, even while it waits.
    owners: BTreeMap<SocketId, String>,
    /// Routes that were changed or removed, and still have connections.
    draining: JoinSet<()>,
    drain_timeout: Duration,
    is_serving: bool,
}

struct Row {
    spec: Arc<RouteSpec>,
    socket: Option<SocketId>,
    /// `None` while it waits.
    entry: Option<Entry>,
}

/// A route that is ready to run, or running.
pub(crate) struct Entry {
    socket: SocketId,
    listener: Arc<Listener>,
    deadline: Arc<SocketDeadline>,
    service: Arc<Service>,
    route: Arc<RouteState>,
    shutdown: Shutdown,
    accepting: Option<JoinHandle<()>>,
}

/// What is to become of a route.
#[cfg_attr(
    not(feature = "commands"),
    expect(dead_code, reason = "only a supervisor's routes wait")
)]
pub(crate) enum Change {
    Stays,
    Serves(Entry),
    /// With its socket, if that is known.
    Waits(Option<SocketId>),
}

impl Table {
    pub(crate) fn new(inherited: Vec<Listener>, monitor: Monitor) -> Self {
        let state = State {
            routes: BTreeMap::new(),
            owners: BTreeMap::new(),
            draining: JoinSet::new(),
            drain_timeout: Duration::from_secs(30),
            is_serving: false,
        };
        let shutdown = Shutdown { draining: monitor.draining.clone(), ..Shutdown::default() };
        let sockets = Sockets::new(inherited);
        Self { state: Mutex::new(state), sockets, budget: Budget::new(), shutdown, monitor }
    }

    /// Opens the route's socket, or finds it open. No other route notices.
    pub(crate) async fn prepare(
        &self,
        spec: &Arc<RouteSpec>,
        keys: &Keyloader,
        location: &Location,
        deadline: &Arc<SocketDeadline>,
    ) -> Result<Entry, Error> {
        let listener = self.sockets.open(spec, location, deadline).await?;
        let address = listener.tcp_address();
        let limits = RouteLimits::new(&spec.config, &self.budget);
        let route = RouteState::new(spec.clone(), keys.clone(), address, limits);
        let service = Service::new(&route, address);
        Ok(Entry {
            // With the real port, or another route could name that and share the socket.
            socket: address.map_or(location.id.clone(), SocketId::Tcp),
            listener,
            deadline: deadline.clone(),
            service: Arc::new(service.map_err(|error| spec.placed(error))?),
            route,
            shutdown: self.shutdown.child(),
            accepting: None,
        })
    }

    /// Fails if two of these routes would have the same socket.
    pub(crate) fn check_owners(&self, routes: &[(Arc<RouteSpec>, Change)]) -> Result<(), Error> {
        lock(&self.state).owners_with(routes).map(drop)
    }

    /// Makes these the routes, or else changes nothing.
    pub(crate) async fn replace(&self, routes: Vec<(Arc<RouteSpec>, Change)>) -> Result<(), Error> {
        let mut outcome = self.check_owners(&routes);
        let mut touched = Vec::new();
        for (spec, change) in &routes {
            if let (Change::Serves(entry), Ok(())) = (change, &outcome) {
                touched.push(entry.socket.clone());
                outcome = entry.deadline.restrict(spec, &entry.listener).await;
            }
        }
        match outcome {
            Ok(()) => outcome = self.commit(routes),
            Err(_) => drop(routes),
        }
        // Even after a commit, since the task of a replaced route may have set its own meanwhile.
        self.restore_access(&touched).await;
        outcome
    }

    /// Waits for the files of sockets that were just closed to go, though not for a dead mount.
    #[cfg(feature = "commands")]
    pub(crate) async fn settle(&self) {
        let removals = self.sockets.removals.clone();
        crate::util::task::blocking(move || removals.wait_for(|_| true)).await;
    }

    pub(crate) fn serve(&self, drain_timeout: Option<Duration>) {
        let mut state = lock(&self.state);
        state.drain_timeout = drain_timeout.unwrap_or(state.drain_timeout);
        state.is_serving = true;
        for entry in state.routes.values_mut().filter_map(|row| row.entry.as_mut()) {
            entry.start_accepting();
        }
    }

    /// Closes the listeners, and returns the tasks that wait for the connections.
    pub(super) fn stop(&self) -> JoinSet<()> {
        let mut state = lock(&self.state);
        self.shutdown.draining.cancel();
        self.sockets.close_inherited();
        let all = std::mem::take(&mut state.routes);
        state.drain(all.into_values());
        std::mem::take(&mut state.draining)
    }

    fn commit(&self, routes: Vec<(Arc<RouteSpec>, Change)>) -> Result<(), Error> {
        let mut state = lock(&self.state);
        if self.shutdown.draining.is_cancelled() {
            return Ok(());
        }
        // A waiting route may have found its socket since this was last looked at.
        let owners = state.owners_with(&routes)?;
        for (socket, name) in &state.owners {
            if !owners.contains_key(socket) && self.sockets.is_inherited(socket) {
                tracing::warn!(
                    "no route serves the inherited socket that route {name} had, so its clients wait"
                );
            }
        }
        state.owners = owners;
        let with_streams = routes.iter().filter(|(it, _)| it.kind.is_inbound && !it.kind.is_tunnel);
        self.budget.share_among(routes.len(), with_streams.count());
        let mut earlier = std::mem::take(&mut state.routes);
        let mut views = Vec::new();
        for (spec, change) in routes {
            let name = spec.name().to_owned();
            let (row, view) = match change {
                Change::Stays => (earlier.remove(&name), None),
                Change::Waits(socket) => {
                    (Some(Row { spec, socket, entry: None }), Some(RouteView::starting()))
                }
                Change::Serves(mut entry) => {
                    if state.is_serving {
                        entry.start_accepting();
                    }
                    let view = RouteView::Serves(entry.route.clone());
                    (
                        Some(Row { spec, socket: Some(entry.socket.clone()), entry: Some(entry) }),
                        Some(view),
                    )
                }
            };
            views.push((name.clone(), view));
            state.routes.extend(row.map(|row| (name, row)));
        }
        state.drain(earlier.into_values());
        self.monitor.replace_routes(views);
        self.sockets.forget_closed();
        Ok(())
    }

    /// Gives these sockets back the access of the routes that serve them.
    async fn restore_access(&self, sockets: &[SocketId]) {
        let mut running = Vec::new();
        for row in lock(&self.state).routes.values() {
            if let Some(entry) = row.entry.as_ref().filter(|entry| sockets.contains(&entry.socket))
            {
                running.push((row.spec.clone(), entry.listener.clone(), entry.deadline.clone()));
            }
        }
        for (spec, listener, deadline) in running {
            if let Err(error) = deadline.restrict(&spec, &listener).await {
                tracing::warn!("{error}");
            }
        }
    }
}

/// What the task of a waiting route asks for. Once a reload has replaced its `spec`, nothing happens.
#[cfg(feature = "commands")]
impl Table {
    /// Reserves the socket, which keeps two routes from sharing one.
    pub(crate) fn claim(&self, spec: &Arc<RouteSpec>, socket: &SocketId) -> Result<(), Error> {
        let mut state = lock(&self.state);
        let State { routes, owners, .. } = &mut *state;
        let Some(row) = routes.get_mut(spec.name()).filter(|row| Arc::ptr_eq(&row.spec, spec))
        else {
            return Err(spec.cannot_listen("the route has been replaced"));
        };
        if let Some(owner) = owners.get(socket).filter(|owner| *owner != spec.name()) {
            return Err(spec.taken_by(owner));
        }
        if let Some(earlier) = row.socket.replace(socket.clone()) {
            owners.remove(&earlier);
        }
        owners.insert(socket.clone(), spec.name().into());
        Ok(())
    }

    pub(crate) fn report_waiting(&self, spec: &Arc<RouteSpec>, error: &Error) {
        let state = lock(&self.state);
        if state.routes.get(spec.name()).is_some_and(|row| Arc::ptr_eq(&row.spec, spec)) {
            self.monitor.set_route(spec.name(), RouteView::Waits(error.to_string()));
        }
    }

    pub(crate) async fn start_route(&self, mut entry: Entry) -> Result<(), Error> {
        let spec = entry.route.spec.clone();
        self.claim(&spec, &entry.socket)?;
        entry.deadline.restrict(&spec, &entry.listener).await?;
        let mut state = lock(&self.state);
        if let Some(row) =
            state.routes.get_mut(spec.name()).filter(|it| Arc::ptr_eq(&it.spec, &spec))
        {
            self.monitor.set_route(spec.name(), RouteView::Serves(entry.route.clone()));
            entry.route.announce();
            entry.start_accepting();
            row.entry = Some(entry);
        }
        Ok(())
    }

    /// The addresses of inherited sockets that no route uses or waits for.
    pub(crate) fn unused_sockets(&self) -> Vec<String> {
        let mut unused = Vec::new();
        for listener in self.sockets.inherited() {
            // This copy and the list's own are all that there are.
            if Arc::strong_count(&listener) == 2 {
                unused.extend(listener.tcp_address().map(|address| address.to_string()));
                unused.extend(listener.path().map(|path| format!("unix:{}", path.display())));
            }
        }
        unused
    }
}

impl State {
    /// Who would have each socket, unless two routes would have the same one.
    fn owners_with(
        &self,
        routes: &[(Arc<RouteSpec>, Change)],
    ) -> Result<BTreeMap<SocketId, String>, Error> {
        let mut owners = BTreeMap::new();
        for (spec, change) in routes {
            let socket = match change {
                Change::Stays => self.routes.get(spec.name()).and_then(|row| row.socket.as_ref()),
                Change::Serves(entry) => Some(&entry.socket),
                Change::Waits(socket) => socket.as_ref(),
            };
            if let Some(owner) =
                socket.and_then(|it| owners.insert(it.clone(), spec.name().to_owned()))
            {
                return Err(spec.taken_by(&owner));
            }
        }
        Ok(owners)
    }

    fn drain(&mut self, rows: impl Iterator<Item = Row>) {
        while self.draining.try_join_next().is_some() {}
        for Entry { route, shutdown, accepting, .. } in rows.filter_map(|row| row.entry) {
            // One that has never accepted has no connections.
            let (Some(accepting), limit) = (accepting, self.drain_timeout) else { continue };
            shutdown.draining.cancel();
            // A proxy can be dropped after its runtime.
            let Ok(runtime) = tokio::runtime::Handle::try_current() else { continue };
            let drained = async move {
                let _cut = shutdown.cut.drop_guard();
                let _ = accepting.await;
                if timeout(limit, route.limits.all_free()).await.is_err() {
                    let open = route.limits.open();
                    let route = route.spec.name();
                    tracing::warn!(
                        route,
                        "cutting {open} connections that are still busy after the drain timeout"
                    );
                }
            };
            self.draining.spawn_on(drained, &runtime);
        }
    }
}

impl Entry {
    #[cfg(feature = "commands")]
    pub(crate) fn route(&self) -> &Arc<RouteState> {
        &self.route
    }

    fn start_accepting(&mut self) {
        if self.accepting.is_some() {
            return;
        }
        let listener = self.listener.clone();
        let service = self.service.clone();
        let limits = self.route.limits.clone();
        let shutdown = self.shutdown.clone();
        self.accepting = Some(spawn_logged(async move {
            let warnings = Throttle::seconds(5);
            let mut draining = pin!(shutdown.draining.cancelled());
            loop {
                let stream = tokio::select! {
                    biased;
                    () = &mut draining => return,
                    stream = next_connection(|| listener.accept(), &warnings, || ()) => stream,
                };
                let permit = tokio::select! {
                    biased;
                    // It must not yield while a permit is free, or a stop could drop this client.
                    permit = unconstrained(limits.acquire(&shutdown)) => permit,
                    () = &mut draining => return listener.give_back(stream),
                };
                let service = service.clone();
                tokio::spawn(async move { service.serve(stream, permit).await });
            }
        }));
    }
}
