//! The plain HTTP listener behind `--metrics`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::process::Failure;

pub(crate) struct Page {
    pub(crate) status: StatusCode,
    pub(crate) content_type: &'static str,
    pub(crate) body: String,
}

impl Page {
    pub(crate) fn metrics(collector: impl Collector) -> Self {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(collector));
        registry.register(
            "freshtls_log_lines_dropped",
            "Log lines that were dropped because stderr did not take them",
            ConstCounter::new(crate::logging::dropped_lines()),
        );
        let mut body = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_text::encode(&mut body, &registry);
        Self {
            status: StatusCode::OK,
            content_type: "text/plain; version=0.0.4; charset=utf-8",
            body,
        }
    }

    pub(crate) fn text(status: StatusCode, body: String) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body }
    }
}

pub(crate) async fn serve_metrics(
    address: Option<&str>,
    collector: freshtls::metrics::Collector,
) -> Result<(), Failure> {
    serve(address, move |path| (path == "/metrics").then(|| Page::metrics(collector.clone()))).await
}

/// Listens now, if there is an address, and answers in the background.
pub(crate) async fn serve(
    address: Option<&str>,
    pages: impl Fn(&str) -> Option<Page> + Send + Sync + 'static,
) -> Result<(), Failure> {
    let Some(address) = address else { return Ok(()) };
    let listener = TcpListener::bind(address).await;
    let listener = listener.map_err(|error| {
        Failure::new(format!(
            "cannot serve metrics on {:?}: {error}. Fix: give a free HOST:PORT",
            freshtls::redact_value(address)
        ))
    })?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    let (pages, places) = (Arc::new(pages), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    tokio::spawn(async move {
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let pages = pages.clone();
            let service = hyper::service::service_fn(move |request: Request<_>| {
                let page = pages(request.uri().path())
                    .unwrap_or_else(|| Page::text(StatusCode::NOT_FOUND, "try /metrics\n".into()));
                let mut response = Response::new(page.body);
                *response.status_mut() = page.status;
                response
                    .headers_mut()
                    .insert(CONTENT_TYPE, HeaderValue::from_static(page.content_type));
                std::future::ready(Ok::<_, Infallible>(response))
            });
            let connection = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                (tokio::time::timeout(CONNECTION_LIMIT, connection).await, drop(place))
            });
        }
    });
    Ok(())
}

/// They come out of the descriptors that reloads need too.
const MAX_CONNECTIONS: usize = 16;
const CONNECTION_LIMIT: Duration = Duration::from_secs(5);
