use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::egress::forward::Forwarder;
use super::egress::tunnel::Tunneller;
use super::ingress::guard::Guard;
use super::ingress::listener::Listener;
use super::ingress::slots::{Budget, Shutdown, Slots};
use super::monitor::{Monitor, RouteState};
use super::route::Route;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::accept::next_connection;
use crate::util::throttle::Throttle;

/// Routes that are listening. Connections wait until [`serve`](Self::serve) is called.
pub struct Proxy {
    routes: Vec<Bound>,
    shutdown: Shutdown,
}

struct Bound {
    listener: Listener,
    upstream: Upstream,
    state: Arc<RouteState>,
}

#[derive(Clone)]
enum Upstream {
    Https(Arc<Forwarder>),
    Tls(Arc<Tunneller>),
}

impl Proxy {
    /// Listens on every route's address, or on none.
    ///
    /// The descriptors that are free now are shared among the routes, so raise the limit on open
    /// files first.
    ///
    /// # Errors
    /// When a route is not valid, or its address is taken or not allowed.
    pub async fn bind(routes: impl IntoIterator<Item = Route>) -> Result<Self, Error> {
        let routes: Vec<Route> = routes.into_iter().collect();
        let budget = Budget::for_routes(routes.len());
        let mut all: Vec<Bound> = Vec::new();
        for route in routes {
            let (name, origin) = (route.name.clone(), route.origin.clone());
            if all.iter().any(|other| other.state.route.name == name) {
                return Err(Error::invalid(format!("two routes are named \"{name}\"")));
            }
            let bound = Bound::new(route, &budget).await;
            let place = origin.map(|origin| origin + ": ").unwrap_or_default();
            all.push(bound.map_err(|error| error.within(format!("{place}route \"{name}\"")))?);
        }
        Ok(Self { routes: all, shutdown: Shutdown::default() })
    }

    /// A view of the routes, for status and metrics.
    pub fn monitor(&self) -> Monitor {
        let routes = self.routes.iter().map(|bound| bound.state.clone()).collect();
        Monitor { routes, draining: self.shutdown.draining.clone() }
    }

    /// Serves until `stop` ends. It then closes its listeners and idle connections, gives the
    /// rest `drain_timeout` to finish, and cuts them. Dropping the future cuts them at once.
    pub async fn serve(self, stop: impl Future<Output = ()>, drain_timeout: Duration) {
        let shutdown = self.shutdown.clone();
        let _cut_on_return = shutdown.cut.clone().drop_guard();
        let states = self.monitor().routes;
        tokio::select! {
            _ = join_all(self.routes.into_iter().map(|bound| bound.accept(&shutdown))) => {}
            () = stop => {}
        }
        shutdown.draining.cancel();
        let all_ended = join_all(states.iter().map(|state| state.slots.all_free()));
        if timeout(drain_timeout, all_ended).await.is_err() {
            let open: usize = states.iter().map(|state| state.slots.open()).sum();
            tracing::warn!(
                "cutting {open} connections that are still busy after the drain timeout"
            );
        }
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxy").field(&self.monitor()).finish()
    }
}

impl Bound {
    async fn new(route: Route, budget: &Budget) -> Result<Self, Error> {
        let all_begin =
            |scheme| route.upstreams.iter().all(|upstream| upstream.starts_with(scheme));
        let is_tunnel = all_begin("tls://");
        let for_requests =
            !(route.hosts.is_empty() && route.origins.is_empty() && route.redirects.is_empty());
        if !is_tunnel && !all_begin("https://") {
            return Err(Error::invalid(
                "its upstreams must all begin with https:// or all with tls://",
            ));
        } else if !is_tunnel && (route.max_age.is_some() || !route.alpn.is_empty()) {
            return Err(Error::invalid("ALPN and a maximum age are for tls:// tunnels"));
        } else if is_tunnel && for_requests {
            return Err(Error::invalid(
                "a tls:// tunnel sees no requests, so it cannot allow hosts, origins or redirects",
            ));
        } else if is_tunnel && route.http1_only {
            return Err(Error::invalid(
                "a tls:// tunnel passes on what its client speaks, so it cannot be HTTP/1.1 only",
            ));
        }
        let cannot_listen =
            |why| Error::new(ErrorKind::Io, format!("cannot listen on {}: {why}", route.listen));
        let listener = Listener::bind(&route).await.map_err(cannot_listen)?;
        let slots = Slots::new(&route, budget);
        let state = RouteState::new(route, listener.address(), slots);
        let route = &state.route;
        let upstream = if is_tunnel {
            Upstream::Tls(Arc::new(Tunneller::new(route, state.clone())?))
        } else {
            let guard = listener.ip().map(|listening_on| Guard {
                listening_on,
                hosts: route.hosts.clone(),
                origins: route.origins.clone(),
            });
            Upstream::Https(Arc::new(Forwarder::new(route, guard, state.clone())?))
        };
        Ok(Self { listener, upstream, state })
    }

    async fn accept(self, shutdown: &Shutdown) {
        let warnings = Throttle::seconds(5);
        loop {
            let stream = next_connection(|| self.listener.accept(), &warnings, || ()).await;
            let Some(slot) = self.state.slots.acquire(shutdown).await else { return };
            match self.upstream.clone() {
                Upstream::Https(forwarder) => drop(tokio::spawn(async move {
                    slot.until_cut(crate::proxy::ingress::local::serve(stream, &forwarder, &slot))
                        .await
                })),
                Upstream::Tls(tunneller) => {
                    drop(tokio::spawn(async move { slot.until_cut(tunneller.serve(stream)).await }))
                }
            }
        }
    }
}
