use std::sync::{Arc, Mutex};

use freshtls::Options;
use freshtls::http::Client;
use freshtls::testing::{Authority, Leaf, Speaks, StandIn};
use freshtls::tls::Peer;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic_health::ServingStatus::NotServing;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::listening::{listen, served};
use crate::ends::End;
use crate::support::*;

async fn a_stream_survives_rotations_at_both_ends(by_tonic: bool) {
    let (server, client) = End::pair(&Authority::new("root")).await;
    let (listener, address) = listen(&server).await;
    let (reporter, health) = tonic_health::server::health_reporter();
    let seen = Arc::new(Mutex::new(String::new()));
    let last = seen.clone();
    let service = InterceptedService::new(health, move |request: tonic::Request<()>| {
        let peer = request.extensions().get::<Peer>().unwrap();
        *last.lock().unwrap() = peer.certificate.serial().into();
        Ok(request)
    });
    if by_tonic {
        let server = tonic::transport::Server::builder().add_service(service);
        tokio::spawn(server.serve_with_incoming(listener.incoming()));
    } else {
        tokio::spawn(listener.serve(Routes::new(service), std::future::pending()));
    }
    let http = Client::builder(&client.keys, format!("https://{address}")).build().unwrap();
    let mut grpc = HealthClient::new(http);
    let mut stream = soon(grpc.watch(HealthCheckRequest::default())).await.unwrap().into_inner();
    let mut status = async || soon(stream.message()).await.unwrap().unwrap().status();
    assert_eq!(status().await, ServingStatus::Serving);
    assert_eq!(*seen.lock().unwrap(), client.first.serial());

    let next = server.rotate().await;
    assert_eq!(served(address, &client).await, next);
    if !by_tonic {
        let ours = || server.keys.status().current_connections();
        until("the probe has left", || ours() == 0).await;
        soon(async {
            while ours() == 0 {
                grpc.check(HealthCheckRequest::default()).await.unwrap();
            }
        })
        .await;
    }
    let next = client.rotate().await;
    soon(grpc.check(HealthCheckRequest::default())).await.unwrap();
    assert_eq!(*seen.lock().unwrap(), next);

    reporter.set_service_status("", NotServing).await;
    assert_eq!(status().await, ServingStatus::NotServing);
    let unknown = soon(grpc.check(HealthCheckRequest { service: "other".into() })).await;
    assert_eq!(unknown.unwrap_err().code(), tonic::Code::NotFound);
}

#[tokio::test]
async fn a_grpc_stream_survives_rotations_under_tonics_server() {
    a_stream_survives_rotations_at_both_ends(true).await;
}

#[tokio::test]
async fn a_grpc_stream_survives_its_connections_retirement() {
    a_stream_survives_rotations_at_both_ends(false).await;
}

#[tokio::test]
async fn a_requests_deadline_holds_against_a_server_that_ignores_it() {
    let ca = Authority::new("root");
    let server = StandIn::builder(Speaks::Http2, &ca).handler(|_| std::future::pending());
    let (server, client) = (server.start().await, End::new(&ca, Leaf::client()).await);
    let mut grpc = HealthClient::new(Client::builder(&client.keys, server.url()).build().unwrap());
    let mut request = tonic::Request::new(HealthCheckRequest::default());
    request.set_timeout(ms(500));
    let status = soon(grpc.check(request)).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::Cancelled, "{status}");
    assert!(status.message().contains("500ms"), "{status}");
}

#[tokio::test]
async fn a_server_that_is_down_or_untrusted_is_unavailable() {
    let client = End::new(&Authority::new("root"), Leaf::client()).await;
    let stranger = StandIn::builder(Speaks::Http2, &Authority::new("other")).start().await;
    let closed = closed_port();
    let down = format!("https://{}", closed.local_addr().unwrap());
    for (url, cause) in [(down, "refused"), (stranger.url(), "we refused the server's certificate")]
    {
        let http = Client::builder(&client.keys, url).options(Options::new().retry_window(ms(0)));
        let mut grpc = HealthClient::new(http.build().unwrap());
        let unary = soon(grpc.check(HealthCheckRequest::default())).await.unwrap_err();
        let stream = soon(grpc.watch(HealthCheckRequest::default())).await.unwrap_err();
        for status in [unary, stream] {
            assert_eq!(status.code(), tonic::Code::Unavailable, "{status}");
            assert!(status.message().contains(cause), "{status}");
        }
    }
}
