//! What a running proxy tells of itself.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwapOption;
use hyper::StatusCode;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::registry::Registry;
use tokio_util::sync::CancellationToken;

use super::ingress::slots::Slots;
use super::route::Route;
use crate::error::call::Error;
use crate::identity::status::Status;
use crate::metrics::collector::{Collector, encode};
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

#[derive(Clone, Debug, Default)]
pub(super) struct View {
    pub(super) routes: Vec<Arc<RouteState>>,
    /// The name of each route that has not started, and why.
    pub(super) waiting: Vec<(String, String)>,
    pub(super) file_error: Option<String>,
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
}

impl Monitor {
    pub(super) fn new(draining: CancellationToken) -> Self {
        Self { view: Arc::default(), draining }
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut View) -> T) -> T {
        change(&mut lock(&self.view))
    }

    /// The name of each route that is waiting for its identity, and why it cannot be loaded.
    pub fn waiting_routes(&self) -> Vec<(String, String)> {
        lock(&self.view).waiting.clone()
    }

    /// Why the route file is not the one in use, or `None` if it is.
    pub fn file_error(&self) -> Option<String> {
        lock(&self.view).file_error.clone()
    }

    /// Every route that runs.
    pub fn routes(&self) -> Vec<RouteStatus> {
        let status = |state: &Arc<RouteState>| RouteStatus {
            name: state.route.name.clone(),
            listen: state.listen.clone(),
            upstreams: state.route.upstreams.to_vec(),
            identity: state.route.keys.status(),
            connections: state.slots.open(),
            requests: state.requests.each_ref().map(|count| count.load(Relaxed)),
            upstream_error: state.failure.load().as_deref().cloned(),
        };
        let routes = lock(&self.view).routes.clone();
        routes.iter().map(status).collect()
    }

    /// Why the proxy should get no clients: it is draining, or an identity is missing or has expired. An
    /// upstream's outage does not count, since restarting the proxy would not cure it.
    pub fn unhealthy(&self) -> Option<String> {
        if self.draining.is_cancelled() {
            return Some("draining".into());
        }
        if let Some((name, _)) = self.waiting_routes().first() {
            return Some(format!("route {name} is waiting for its identity"));
        }
        let expired =
            self.routes().into_iter().find(|route| route.identity.expires_in_seconds() <= 0)?;
        Some(format!("the identity of route {} has expired", expired.name))
    }

    /// One scrape in Prometheus's text format.
    pub fn metrics(&self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.clone()));
        encode(&registry)
    }
}

impl prometheus_client::collector::Collector for Monitor {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut out = Families(&mut encoder);
        let mut identities = Collector::new();
        let view = lock(&self.view).clone();
        for state in &view.routes {
            identities = identities.keyloader(&state.route.keys);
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
        up.extend(
            view.waiting.iter().map(|(name, _)| Series::new(0).of(name).label("route", name)),
        );
        out.gauge("proxy_route_up", "Whether the route runs, or is waiting for its identity.", up)?;
        out.gauge(
            "proxy_last_reload_successful",
            "Whether the route file is the one in use.",
            vec![Series::new(u8::from(view.file_error.is_none()))],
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
    pub(crate) route: Route,
    listen: String,
    pub(crate) slots: Arc<Slots>,
    requests: [AtomicU64; 5],
    /// Why the latest request did not reach an upstream.
    failure: ArcSwapOption<String>,
    warnings: Throttle,
}

impl RouteState {
    pub(crate) fn new(route: Route, listen: String, slots: Arc<Slots>) -> Arc<Self> {
        Arc::new(Self {
            route,
            listen,
            slots,
            requests: Default::default(),
            failure: ArcSwapOption::empty(),
            warnings: Throttle::seconds(5),
        })
    }

    pub(crate) fn count(&self, status: StatusCode) {
        self.requests[usize::from(status.as_u16() / 100).clamp(1, 5) - 1].fetch_add(1, Relaxed);
    }

    pub(crate) fn upstream_failed(&self, error: &Error) {
        self.failure.store(Some(Arc::new(error.to_string())));
        if self.warnings.allows() {
            tracing::warn!(route = self.route.name, "{error}");
        }
    }

    pub(crate) fn upstream_answered(&self) {
        if self.failure.load().is_some() {
            self.failure.store(None);
        }
    }
}
