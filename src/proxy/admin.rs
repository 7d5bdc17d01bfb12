//! The plain HTTP port for metrics, health and status.

use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::ingress::brief::BriefConnections;
use super::monitor::{Monitor, RouteStatus};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::redact::redact_value;
use crate::identity::certificate::Certificate;
use crate::identity::verdicts::ServerRefusal;
use crate::metrics::collector::encode;
use crate::util::accept::next_connection;
use crate::util::throttle::Throttle;
use crate::util::time::Timestamp;

/// Serves `/metrics` and, for a proxy, `/health` and `/status`. It has no authentication.
#[derive(Debug)]
#[must_use = "nothing is answered until it is served"]
pub struct Admin {
    listener: TcpListener,
    address: SocketAddr,
    pages: Pages,
}

#[derive(Debug, Default)]
struct Pages {
    registry: Registry,
    monitored: Option<Box<dyn Monitored>>,
}

/// What `/health` and `/status` are about.
pub(crate) trait Monitored: std::fmt::Debug + Send + Sync {
    fn unhealthy(&self) -> Option<String>;

    fn status(&self) -> Value;
}

impl Monitored for Monitor {
    fn unhealthy(&self) -> Option<String> {
        self.unhealthy()
    }

    fn status(&self) -> Value {
        status(self)
    }
}

impl Admin {
    /// Listens on `HOST:PORT`.
    ///
    /// # Errors
    /// When the address is not valid, or is taken.
    pub async fn bind(address: &str) -> Result<Self, Error> {
        let failed = |error| {
            let address = redact_value(address);
            Error::new(
                ErrorKind::Io,
                format!("cannot serve metrics on {address:?}: {error}. Fix: give a free HOST:PORT"),
            )
        };
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        Ok(Self {
            address: listener.local_addr().map_err(failed)?,
            listener,
            pages: Pages::default(),
        })
    }

    /// Where it listens, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Adds to the metrics.
    pub fn metrics(mut self, collector: impl prometheus_client::collector::Collector) -> Self {
        self.pages.registry.register_collector(Box::new(collector));
        self
    }

    /// Adds a proxy's metrics, health and status.
    pub fn proxy(self, monitor: Monitor) -> Self {
        self.about(monitor)
    }

    pub(crate) fn about(
        mut self,
        monitored: impl Monitored + prometheus_client::collector::Collector + Clone,
    ) -> Self {
        self.pages.monitored = Some(Box::new(monitored.clone()));
        self.metrics(monitored)
    }

    /// Answers until the future is dropped: 16 connections at a time, for 5 s each. Those that have
    /// sent no request make room for others.
    pub async fn serve(self) {
        let pages = Arc::new(self.pages);
        let warnings = Throttle::seconds(5);
        let mut connections = BriefConnections::default();
        loop {
            let (stream, _) = next_connection(|| self.listener.accept(), &warnings, || ()).await;
            let pages = pages.clone();
            connections
                .serve(stream, move |request| ready(pages.answer(request.uri().path())))
                .await;
        }
    }
}

impl Pages {
    fn answer(&self, path: &str) -> Response<String> {
        let (status, content_type, body) = match (path, &self.monitored) {
            ("/metrics", _) => (StatusCode::OK, METRICS, encode(&self.registry)),
            ("/health", Some(monitored)) => match monitored.unhealthy() {
                Some(why) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, why + "\n"),
                None => (StatusCode::OK, TEXT, "ok\n".into()),
            },
            ("/status", Some(monitored)) => {
                (StatusCode::OK, "application/json", format!("{:#}\n", monitored.status()))
            }
            _ => (StatusCode::NOT_FOUND, TEXT, "try /metrics\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }
}

fn status(proxy: &Monitor) -> Value {
    json!({
        "now": Timestamp::now().to_string(),
        "draining": proxy.draining.is_cancelled(),
        "file_error": proxy.file_error(),
        "waiting": proxy.waiting_routes().iter().map(|(name, error)| json!({"name": name, "error": error})).collect::<Value>(),
        "routes": proxy.routes().iter().map(route_status).collect::<Value>(),
    })
}

fn route_status(route: &RouteStatus) -> Value {
    let identity = &route.identity;
    let generation = route.identity.generation();
    let mut certificate = generation.leaf().map(Certificate::to_json);
    if let Some(leaf) = &mut certificate {
        leaf["role"] = "leaf".into();
    }
    json!({
        "name": route.name,
        "listen": route.listen,
        "to": route.upstreams,
        "connections": route.connections,
        "callers": route.callers,
        "upstream_error": route.upstream_error,
        "identity": {
            "name": identity.name(),
            "generation": generation.number(),
            "expires_in_seconds": identity.expires_in_seconds(),
            "certificate": certificate,
            "roots": generation.roots().count(),
            "reload_error": identity.health().last_error(),
            "refused_by": identity.refusals().iter().map(refusal_status).collect::<Value>(),
            "connections": {
                "current": identity.current_connections(),
                "draining": identity.draining_connections(),
            },
        },
    })
}

fn refusal_status(refusal: &ServerRefusal) -> Value {
    json!({
        "server": refusal.server(),
        "since": refusal.since().to_string(),
        "error": refusal.error().to_string(),
        "fall_back": refusal.fall_back().and_then(|it| it.leaf()).map(Certificate::to_json),
    })
}

const TEXT: &str = "text/plain; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
