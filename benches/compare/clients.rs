//! The HTTP client against raw hyper with a fixed certificate, and against its peers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use freshtls::Keyloader;
use freshtls::testing::{CertDir, Leaf, Writer};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONNECTION, HOST, HeaderMap, HeaderValue};
use hyper::{Request, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

use crate::go::GoClient;
use crate::measure::{CONCURRENCY, Chart, cpu_per_call, own_cpu};
use crate::rig::Rig;

enum Caller {
    Raw(TlsConnector, u16, Option<SendRequest<Empty<Bytes>>>),
    Fresh(freshtls::http::Client),
    HyperUtil(Box<legacy::Client<HttpsConnector<HttpConnector>, Empty<Bytes>>>, Uri),
    Reqwest(reqwest::Client, reqwest::Url),
}

impl Caller {
    async fn get(mut self, calls: usize, reconnect: bool) -> Self {
        for _ in 0..calls {
            let headers = HeaderMap::from_iter(
                reconnect.then_some((CONNECTION, HeaderValue::from_static("close"))),
            );
            let mut request = Request::new(Empty::new());
            *request.headers_mut() = headers;
            let body = match &mut self {
                Self::Raw(tls, port, kept) => {
                    let mut sender = match kept.take().filter(|_| !reconnect) {
                        Some(sender) => sender,
                        None => dial(tls, *port).await,
                    };
                    request.headers_mut().insert(HOST, HeaderValue::from_static("127.0.0.1"));
                    sender.ready().await.unwrap();
                    let body = sender
                        .send_request(request)
                        .await
                        .unwrap()
                        .collect()
                        .await
                        .unwrap()
                        .to_bytes();
                    *kept = Some(sender).filter(|_| !reconnect);
                    body
                }
                Self::Fresh(client) => {
                    client.send(request).await.unwrap().collect().await.unwrap().to_bytes()
                }
                Self::HyperUtil(client, uri) => {
                    *request.uri_mut() = uri.clone();
                    client.request(request).await.unwrap().collect().await.unwrap().to_bytes()
                }
                Self::Reqwest(client, url) => client
                    .get(url.clone())
                    .headers(request.into_parts().0.headers)
                    .send()
                    .await
                    .unwrap()
                    .bytes()
                    .await
                    .unwrap(),
            };
            assert_eq!(body, "\"127.0.0.1:8300\"");
        }
        self
    }
}

async fn dial(tls: &TlsConnector, port: u16) -> SendRequest<Empty<Bytes>> {
    let tcp = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    tcp.set_nodelay(true).unwrap();
    let stream = tls.connect("127.0.0.1".try_into().unwrap(), tcp).await.unwrap();
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    sender
}

pub(crate) fn fixed_config(rig: &Rig, provider: CryptoProvider) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(rig.client.ca()).unwrap()).unwrap();
    let key = PrivateKeyDer::from_pem_file(rig.client.key()).unwrap();
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![rig.issued.certificate().der().clone()], key)
        .unwrap();
    config.resumption = rustls::client::Resumption::disabled();
    config
}

pub(crate) async fn run(rig: &Rig, chart: &mut Chart) {
    // Every contender offers the key exchanges that freshtls does, so that ratios show overhead.
    let groups = vec![X25519MLKEM768, X25519, SECP256R1, SECP384R1];
    let config = fixed_config(rig, CryptoProvider { kx_groups: groups, ..default_provider() });
    let stock = TlsConnector::from(Arc::new(fixed_config(rig, default_provider())));
    let keys = Keyloader::builder(rig.client.files()).start().await.unwrap();
    for (title, reconnect, calls) in [
        ("Kept-alive GET: client CPU", false, 4000),
        ("Full handshake and GET: client CPU", true, 96),
    ] {
        let fresh = freshtls::http::Client::builder(&keys, rig.url()).build().unwrap();
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let pooled = legacy::Client::builder(TokioExecutor::new())
            .build(HttpsConnector::from((tcp, config.clone())));
        let reqwest = reqwest::Client::builder()
            .no_proxy()
            .tls_backend_preconfigured(config.clone())
            .build()
            .unwrap();
        let raw = TlsConnector::from(Arc::new(config.clone()));
        let many = |make: &dyn Fn() -> Caller| (0..CONCURRENCY).map(|_| make()).collect::<Vec<_>>();
        let mut callers = [
            many(&|| Caller::Raw(raw.clone(), rig.port, None)),
            many(&|| Caller::Fresh(fresh.clone())),
            many(&|| Caller::HyperUtil(Box::new(pooled.clone()), rig.url().parse().unwrap())),
            many(&|| Caller::Reqwest(reqwest.clone(), rig.url().parse().unwrap())),
            many(&|| Caller::Raw(stock.clone(), rig.port, None)),
        ];
        let mut go = GoClient::start(rig, reconnect);
        let measure = async |index: usize| match callers.get_mut(index) {
            Some(callers) => {
                cpu_per_call(calls, callers, |caller, calls| caller.get(calls, reconnect)).await
            }
            None => go.cpu_per_call(calls),
        };
        let names = ["raw hyper", "freshtls", "hyper-util", "reqwest", "raw, stock groups", "Go"];
        chart.compare(title, &names, 100, measure).await;
    }
    rotating(rig, chart).await;
}

/// Each run lasts a second. Writing the files counts as the client's CPU too.
async fn rotating(rig: &Rig, chart: &mut Chart) {
    let dir = CertDir::new(Writer::Rename, &rig.issued, &rig.ca.root_pem());
    let keys = Keyloader::builder(dir.files()).start().await.unwrap();
    let client = freshtls::http::Client::builder(&keys, rig.url()).build().unwrap();
    let mut callers: Vec<_> = (0..CONCURRENCY).map(|_| Caller::Fresh(client.clone())).collect();
    let measure = async |rotate: usize| {
        let (next, generation) = (rig.ca.issue(Leaf::client()), keys.current().number());
        let (started, before, mut calls) = (Instant::now(), own_cpu(), 0);
        if rotate == 1 {
            dir.rotate(&next);
        }
        while started.elapsed() < Duration::from_secs(1) {
            cpu_per_call(1600, &mut callers, |caller, calls| caller.get(calls, false)).await;
            calls += 1600;
        }
        assert_eq!(keys.current().number(), generation + rotate as u64);
        (own_cpu() - before).as_secs_f64() * 1e6 / f64::from(calls)
    };
    chart
        .compare(
            "Kept-alive GET: the cost of a rotation every second",
            &["no rotation", "freshtls, rotating"],
            15,
            measure,
        )
        .await;
}
