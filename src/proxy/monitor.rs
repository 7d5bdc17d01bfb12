//! What a running proxy tells of itself.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwapOption;
use hyper::StatusCode;
use prometheus_client::encoding::DescriptorEncoder;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tokio_util::sync::CancellationToken;

use super::ingress::limits::RouteLimits;
use super::spec::{Listen, RouteSpec};
use crate::error::call::Error;
use crate::error::printable::printable;
use crate::identity::keyloader::Keyloader;
use crate::identity::status::Status;
use crate::metrics::collector::Collector;
use crate::metrics::families::{Families, Series};
use crate::util::sync::lock;
use crate::util::throttle::Throttle;

/// A view of a [`Proxy`](crate::proxy::Proxy). It is also a Prometheus collector for its routes and
/// their identities.
#[derive(Clone, Debug)]
pub struct Monitor {
    view: Arc<Mutex<View>>,
    pub(super) draining: CancellationToken,
}

#[derive(Debug, Default)]
struct View {
    /// By name, each with its place in the settings.
    routes: BTreeMap<String, (usize, RouteView)>,
    file_error: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) enum RouteView {
    Serves(Arc<RouteState>),
    /// And why.
    Waits(String),
}

/// A snapshot of one route.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RouteStatus {
    /// Its name.
    pub name: String,
    /// Where it listens, with the real port.
    pub listen: String,
    /// Where it leads.
    pub upstreams: Vec<String>,
    /// Its identity.
    pub identity: Status,
    /// Open local connections.
    pub connections: usize,
    /// Responses by status class, from 1xx to 5xx.
    pub requests: [u64; 5],
    /// Why the latest request did not reach an upstream, or `None` if it did.
    pub upstream_error: Option<String>,
    /// The IDs of the latest processes that have connected to its Unix socket, up to 16.
    pub callers: Vec<u32>,
}

impl Monitor {
    pub(crate) fn new() -> Self {
        Self { view: Arc::default(), draining: CancellationToken::new() }
    }

    /// `None` keeps what was known of that route.
    pub(super) fn replace_routes(&self, routes: Vec<(String, Option<RouteView>)>) {
        let mut view = lock(&self.view);
        let mut earlier = std::mem::take(&mut view.routes);
        for (place, (name, route)) in routes.into_iter().enumerate() {
            let route = route.or_else(|| Some(earlier.remove(&name)?.1));
            view.routes.extend(route.map(|route| (name, (place, route))));
        }
    }

    #[cfg(feature = "commands")]
    pub(super) fn set_route(&self, name: &str, route: RouteView) {
        if let Some((_, known)) = lock(&self.view).routes.get_mut(name) {
            *known = route;
        }
    }

    #[cfg(feature = "commands")]
    pub(crate) fn serves(&self, name: &str) -> bool {
        matches!(lock(&self.view).routes.get(name), Some((_, RouteView::Serves(_))))
    }

    #[cfg(feature = "commands")]
    pub(crate) fn serves_any(&self) -> bool {
        lock(&self.view).routes.values().any(|(_, route)| matches!(route, RouteView::Serves(_)))
    }

    /// Returns the earlier one.
    #[cfg(feature = "commands")]
    pub(crate) fn set_file_error(&self, error: Option<String>) -> Option<String> {
        std::mem::replace(&mut lock(&self.view).file_error, error)
    }

    /// The name of each route that is waiting for its identity or its socket, and why.
    pub fn waiting_routes(&self) -> Vec<(String, String)> {
        self.in_order().1
    }

    /// Why the route file is not the one in use, or `None` if it is.
    pub fn file_error(&self) -> Option<String> {
        lock(&self.view).file_error.clone()
    }

    /// Every route that runs.
    pub fn routes(&self) -> Vec<RouteStatus> {
        let status = |state: &Arc<RouteState>| RouteStatus {
            name: state.spec.name().into(),
            listen: state.listen.clone(),
            upstreams: state.spec.config.upstreams.to_vec(),
            identity: state.keys.status(),
            connections: state.limits.open(),
            requests: state.requests.each_ref().map(|count| count.load(Relaxed)),
            callers: lock(&state.callers).clone(),
            upstream_error: state.failure.load().as_deref().cloned(),
        };
        self.in_order().0.iter().map(status).collect()
    }

    /// Why the proxy should get no clients: it is draining, a route waits, or an identity has expired. An
    /// upstream's outage does not count, since restarting the proxy would not cure it.
    pub fn unhealthy(&self) -> Option<String> {
        if self.draining.is_cancelled() {
            return Some("draining".into());
        }
        if let Some((name, why)) = self.waiting_routes().first() {
            return Some(format!("route {name} is waiting: {why}"));
        }
        let expired =
            self.routes().into_iter().find(|route| route.identity.expires_in_seconds() <= 0)?;
        Some(format!("the identity of route {} has expired", expired.name))
    }

    /// The routes that serve, and those that wait.
    pub(crate) fn in_order(&self) -> (Vec<Arc<RouteState>>, Vec<(String, String)>) {
        let mut routes = Vec::from_iter(lock(&self.view).routes.clone());
        routes.sort_by_key(|(_, (place, _))| *place);
        let mut serving = Vec::new();
        let mut waiting = Vec::new();
        for (name, (_, route)) in routes {
            match route {
                RouteView::Serves(state) => serving.push(state),
                RouteView::Waits(why) => waiting.push((name, why)),
            }
        }
        (serving, waiting)
    }
}

impl RouteView {
    pub(super) fn starting() -> Self {
        Self::Waits("its first attempt has not ended".into())
    }
}

impl prometheus_client::collector::Collector for Monitor {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut out = Families(&mut encoder);
        let mut identities = Collector::new();
        let (serving, waiting) = self.in_order();
        for state in &serving {
            identities = identities.keyloader(&state.keys);
        }
        identities.encode_identities(&mut out)?;
        let routes = self.routes();
        let series = |route: &RouteStatus, value: u64| {
            Series::new(value).of(route.identity.name()).label("route", &route.name)
        };
        let by_class = routes.iter().flat_map(|route| {
            (1..).zip(route.requests).map(move |(class, count)| {
                series(route, count).label("class", format!("{class}xx"))
            })
        });
        out.counter(
            "proxy_requests",
            "Responses to local clients by status class.",
            by_class.collect(),
        )?;
        let mut up: Vec<_> = routes.iter().map(|route| series(route, 1)).collect();
        up.extend(waiting.iter().map(|(name, _)| Series::new(0).of(name).label("route", name)));
        out.gauge("proxy_route_up", "Whether the route runs, or is waiting.", up)?;
        out.gauge(
            "proxy_last_reload_successful",
            "Whether the route file is the one in use.",
            vec![Series::new(u8::from(self.file_error().is_none()))],
        )?;
        out.gauge(
            "proxy_connections",
            "Open local connections.",
            routes.iter().map(|route| series(route, route.connections as u64)).collect(),
        )
    }
}

#[derive(Debug)]
pub(crate) struct RouteState {
    pub(crate) spec: Arc<RouteSpec>,
    pub(crate) keys: Keyloader,
    listen: String,
    pub(crate) limits: Arc<RouteLimits>,
    requests: [AtomicU64; 5],
    /// Why the latest request did not reach an upstream.
    failure: ArcSwapOption<String>,
    callers: Mutex<Vec<u32>>,
    warnings: Throttle,
}

impl RouteState {
    /// `check` learns from this that an agent really uses the route.
    pub(crate) fn note_caller(&self, id: u32) {
        let mut callers = lock(&self.callers);
        if callers.contains(&id) {
            return;
        }
        if callers.len() == MAX_CALLERS {
            // An agent may call seldom, and short commands must not push it out.
            let has_ended = |id: &u32| {
                Pid::from_raw(id.cast_signed())
                    .is_none_or(|id| test_kill_process(id) == Err(Errno::SRCH))
            };
            let oldest = callers.iter().position(has_ended).unwrap_or(0);
            callers.remove(oldest);
        }
        callers.push(id);
    }

    /// `address` is that of its socket, if that is a TCP one.
    pub(crate) fn new(
        spec: Arc<RouteSpec>,
        keys: Keyloader,
        address: Option<SocketAddr>,
        limits: Arc<RouteLimits>,
    ) -> Arc<Self> {
        let listen = match (&spec.listen, address, spec.config.listen.split_once("://")) {
            (Listen::Unix(path), ..) => format!("unix:{}", printable(path.display())),
            (_, Some(address), Some((scheme, _))) => format!("{scheme}://{address}"),
            (_, Some(address), None) => address.to_string(),
            (_, None, _) => printable(&spec.config.listen),
        };
        Arc::new(Self {
            spec,
            keys,
            listen,
            limits,
            requests: Default::default(),
            failure: ArcSwapOption::empty(),
            callers: Mutex::default(),
            warnings: Throttle::seconds(5),
        })
    }

    #[cfg(feature = "commands")]
    pub(crate) fn announce(&self) {
        let name = self.spec.name();
        let upstreams = self.spec.config.upstreams.join(", ");
        tracing::info!("route {name} listens on {} and leads to {upstreams}", self.listen);
    }

    pub(crate) fn count(&self, status: StatusCode) {
        self.requests[usize::from(status.as_u16() / 100).clamp(1, 5) - 1].fetch_add(1, Relaxed);
    }

    pub(crate) fn upstream_failed(&self, error: &Error) {
        self.failure.store(Some(Arc::new(error.to_string())));
        if self.warnings.allows() {
            tracing::warn!(route = self.spec.name(), "{error}");
        }
    }

    pub(crate) fn upstream_answered(&self) {
        if self.failure.load().is_some() {
            self.failure.store(None);
        }
    }
}

const MAX_CALLERS: usize = 16;
