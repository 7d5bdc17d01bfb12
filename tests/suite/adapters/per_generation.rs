use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use freshtls::testing::{Authority, Leaf, Speaks, StandIn};
use http_body_util::BodyExt;
use hyper::Version;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;

use crate::ends::{End, from_now};
use crate::support::*;

fn hyper_client(tls: rustls::ClientConfig) -> Client<HttpsConnector<HttpConnector>, String> {
    let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_only();
    Client::builder(TokioExecutor::new()).build(https.enable_all_versions().build())
}

#[tokio::test]
async fn hyper_sends_no_stale_request_in_ten_rotations() {
    for (speaks, version) in [(Speaks::Http1, Version::HTTP_11), (Speaks::Http2, Version::HTTP_2)] {
        let ca = Authority::new("root");
        let server = StandIn::builder(speaks, &ca).start().await;
        let end = End::new(&ca, Leaf::client()).await;
        let client = end.keys.per_generation(|tls| Ok(hyper_client(tls))).unwrap();
        for _ in 0..10 {
            let serial = end.rotate().await;
            until("the old pool is closed", || server.open_connections() == 0).await;
            for _ in 0..20 {
                let reply = client.current().unwrap().get(server.url().parse().unwrap());
                let reply = soon(reply).await.unwrap();
                assert_eq!(reply.version(), version);
                reply.into_body().collect().await.unwrap();
            }
            let seen = server.take_seen();
            assert_eq!(seen.len(), 20);
            assert!(seen.iter().all(|it| it.serial == serial && !it.resumed), "{seen:?}");
        }
        assert!(server.accepted_connections() < 50, "connections are kept alive");
    }
}

#[tokio::test]
async fn a_revoked_server_gets_no_request_on_a_pooled_connection() {
    let ca = Authority::new("root");
    let (server, served) =
        (StandIn::builder(Speaks::Http2, &ca).start().await, ca.issue(Leaf::server()));
    server.reconfigure(&served, &ca.root_pem());
    let end = End::with_crl(&ca, Leaf::client()).await;
    let client = end.keys.per_generation(|tls| Ok(hyper_client(tls))).unwrap();
    let call = async || soon(client.current().unwrap().get(server.url().parse().unwrap())).await;
    call().await.unwrap();
    end.set_crl(&ca.crl(&[&served], from_now(3600))).await;
    call().await.unwrap_err();
    assert_eq!(server.seen().len(), 1);
}

#[tokio::test]
async fn an_old_value_lasts_until_its_last_caller_is_done() {
    let end = End::new(&Authority::new("root"), Leaf::client()).await;
    let values = end.keys.per_generation(Ok).unwrap();
    let held = values.current().unwrap();
    assert!(Arc::ptr_eq(&held, &values.clone().current().unwrap()));
    end.rotate().await;
    until("only its caller has it", || Arc::strong_count(&held) == 1).await;
    assert!(!Arc::ptr_eq(&held, &values.current().unwrap()));
}

#[tokio::test]
async fn a_failed_build_is_an_error_and_never_the_old_value() {
    let end = End::new(&Authority::new("root"), Leaf::client()).await;
    let is_broken = Arc::new(AtomicBool::new(true));
    let flag = is_broken.clone();
    let build = move |_| if flag.load(SeqCst) { Err("no resolver".into()) } else { Ok(()) };
    end.keys.per_generation(build.clone()).unwrap_err();
    is_broken.store(false, SeqCst);
    let values = end.keys.per_generation(build).unwrap();

    is_broken.store(true, SeqCst);
    end.rotate().await;
    let error = values.current().unwrap_err();
    assert!(error.to_string().contains("generation 2: no resolver"), "{error}");
    is_broken.store(false, SeqCst);
    values.current().unwrap();
}
