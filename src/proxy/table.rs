//! The routes that are running.
//!
//! A listener is apart from what lies behind it, so a route that changes keeps its socket, and no
//! client is refused meanwhile.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::coop::unconstrained;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use super::ingress::listener::{Listener, LocalAddress};
use super::ingress::slots::{Budget, Shutdown, Slots};
use super::monitor::{Monitor, RouteState};
use super::route::Route;
use super::service::Service;
use super::shape::Shape;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::accept::next_connection;
use crate::util::sync::lock;
use crate::util::task::spawn_logged;
use crate::util::throttle::Throttle;

pub(super) struct Table {
    state: Mutex<State>,
    budget: Budget,
    pub(super) shutdown: Shutdown,
    pub(super) monitor: Monitor,
}

struct State {
    running: Vec<Entry>,
    /// They stay open even while no route uses them.
    inherited: Vec<Arc<Listener>>,
    /// Routes that were changed or removed, and still have connections.
    draining: JoinSet<()>,
    drain_timeout: Duration,
    is_serving: bool,
}

/// A route that is ready to run, or running.
pub(super) struct Entry {
    listener: Arc<Listener>,
    service: Arc<Service>,
    route: Arc<RouteState>,
    shutdown: Shutdown,
    accepting: Option<JoinHandle<()>>,
}

impl Table {
    pub(super) fn new(inherited: Vec<Listener>) -> Self {
        let shutdown = Shutdown::default();
        let state = State {
            running: Vec::new(),
            inherited: inherited.into_iter().map(Arc::new).collect(),
            draining: JoinSet::new(),
            drain_timeout: Duration::from_secs(30),
            is_serving: false,
        };
        let monitor = Monitor::new(shutdown.draining.clone());
        Self { state: Mutex::new(state), budget: Budget::new(), shutdown, monitor }
    }

    /// Makes the `new` routes run in place of those that are named in `leaving`, or else changes
    /// nothing. `total` is how many routes share the descriptors.
    pub(super) async fn replace(
        &self,
        leaving: &[String],
        new: Vec<Route>,
        total: usize,
    ) -> Result<(), Error> {
        let mut entries: Vec<Entry> = Vec::new();
        for route in new {
            let context = context(&route);
            let entry = self.prepare(route, leaving, &entries, total).await;
            entries.push(entry.map_err(|error| error.within(context))?);
        }
        let mut state = lock(&self.state);
        if self.shutdown.draining.is_cancelled() {
            return Ok(());
        }
        state.restrict(&entries)?;
        let (gone, kept) = std::mem::take(&mut state.running)
            .into_iter()
            .partition(|entry| leaving.contains(&entry.route.route.name));
        state.running = kept;
        state.drain(gone);
        state.running.extend(entries);
        state.start_accepting();
        self.monitor.update(|view| {
            view.routes = state.running.iter().map(|entry| entry.route.clone()).collect()
        });
        Ok(())
    }

    async fn prepare(
        &self,
        route: Route,
        leaving: &[String],
        others: &[Entry],
        total: usize,
    ) -> Result<Entry, Error> {
        if others.iter().any(|other| other.route.route.name == route.name) {
            return Err(Error::invalid("two routes have that name"));
        }
        let shape = Shape::of(&route)?;
        let failed = |why| cannot_listen(&route, why);
        let address = LocalAddress::of(&route, shape).await.map_err(failed)?;
        let listener = self.listener_for(&route, address, leaving, others).map_err(failed)?;
        let listen = match route.listen.split_once("://") {
            Some((scheme, _)) if shape.is_inbound => format!("{scheme}://{}", listener.address()),
            _ => listener.address(),
        };
        let slots = Slots::new(&route, &self.budget, total);
        let route = RouteState::new(route, listen, slots);
        let service = Arc::new(Service::new(&route, shape, listener.ip())?);
        Ok(Entry { listener, service, route, shutdown: self.shutdown.child(), accepting: None })
    }

    /// The socket of a route that is leaving, or an inherited one, or else a new one.
    fn listener_for(
        &self,
        route: &Route,
        address: LocalAddress,
        leaving: &[String],
        others: &[Entry],
    ) -> Result<Arc<Listener>, String> {
        let state = lock(&self.state);
        let is_there = |entry: &&Entry| {
            entry.listener.asked == address
                && (!address.is_any_port() || entry.route.route.name == route.name)
        };
        let staying =
            state.running.iter().filter(|entry| !leaving.contains(&entry.route.route.name));
        if let Some(owner) = staying.chain(others).find(is_there) {
            return Err(format!(
                "route \"{}\" listens there. Fix: choose another address",
                owner.route.route.name
            ));
        }
        let vacated = state.running.iter().find(is_there).map(|entry| &entry.listener);
        let known =
            vacated.or(state.inherited.iter().find(|listener| listener.asked == address)).cloned();
        drop(state);
        match known {
            Some(listener) => Ok(listener),
            None => Listener::bind(address, route).map(Arc::new),
        }
    }

    pub(super) fn serve(&self, drain_timeout: Option<Duration>) {
        let mut state = lock(&self.state);
        state.drain_timeout = drain_timeout.unwrap_or(state.drain_timeout);
        state.is_serving = true;
        state.start_accepting();
    }

    /// Closes the listeners, and returns the tasks that wait for the connections.
    pub(super) fn stop(&self) -> JoinSet<()> {
        let mut state = lock(&self.state);
        self.shutdown.draining.cancel();
        state.inherited.clear();
        let all = std::mem::take(&mut state.running);
        state.drain(all);
        std::mem::take(&mut state.draining)
    }

    /// The addresses of inherited sockets that no route uses.
    #[cfg(feature = "routes")]
    pub(super) fn unused_sockets(&self) -> Vec<String> {
        let state = lock(&self.state);
        let is_unused = |listener: &&Arc<Listener>| {
            !state.running.iter().any(|entry| Arc::ptr_eq(&entry.listener, listener))
        };
        state.inherited.iter().filter(is_unused).map(|listener| listener.address()).collect()
    }
}

impl State {
    /// Gives each socket the access that its new route asks for, or else leaves all as they were.
    fn restrict(&self, new: &[Entry]) -> Result<(), Error> {
        let outcome = new.iter().try_for_each(Entry::restrict);
        if outcome.is_err() {
            for entry in &self.running {
                let _ = entry.restrict();
            }
        }
        outcome
    }

    fn start_accepting(&mut self) {
        for entry in &mut self.running {
            if self.is_serving && entry.accepting.is_none() {
                entry.accepting = Some(spawn_logged(entry.accept()));
            }
        }
    }

    fn drain(&mut self, entries: Vec<Entry>) {
        while self.draining.try_join_next().is_some() {}
        for Entry { route, shutdown, accepting, .. } in entries {
            // One that has never accepted has no connections.
            let (Some(accepting), limit) = (accepting, self.drain_timeout) else { continue };
            shutdown.draining.cancel();
            // A proxy can be dropped after its runtime.
            let Ok(runtime) = tokio::runtime::Handle::try_current() else { continue };
            let drained = async move {
                let _cut = shutdown.cut.drop_guard();
                let _ = accepting.await;
                if timeout(limit, route.slots.all_free()).await.is_err() {
                    let (open, route) = (route.slots.open(), &route.route.name);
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
    fn restrict(&self) -> Result<(), Error> {
        let route = &self.route.route;
        self.listener
            .restrict(route)
            .map_err(|why| cannot_listen(route, why).within(context(route)))
    }

    fn accept(&self) -> impl Future<Output = ()> + use<> {
        let (listener, service) = (self.listener.clone(), self.service.clone());
        let (slots, shutdown) = (self.route.slots.clone(), self.shutdown.clone());
        let accept = self.shutdown.draining.clone().run_until_cancelled_owned(async move {
            let warnings = Throttle::seconds(5);
            loop {
                let stream = next_connection(|| listener.accept(), &warnings, || ()).await;
                // It must not yield while a slot is free, or a drain could drop this client.
                let Some(slot) = unconstrained(slots.acquire(&shutdown)).await else { return };
                let service = service.clone();
                tokio::spawn(async move { service.serve(stream, slot).await });
            }
        });
        accept.map(drop)
    }
}

fn context(route: &Route) -> String {
    let origin = route.origin.clone().map(|origin| origin + ": ").unwrap_or_default();
    format!("{origin}route \"{}\"", route.name)
}

fn cannot_listen(route: &Route, why: String) -> Error {
    Error::new(ErrorKind::Io, format!("cannot listen on {}: {why}", route.listen))
}
