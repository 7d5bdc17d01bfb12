//! A gRPC client and server, with a stream that stays open through a rotation.
//!
//! `cargo run --example tonic --features tonic,testing`

use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use freshtls::tls::{Acceptor, Listener, Peer, Peers};
use freshtls::{Keyloader, http::Client};
use tonic::service::{Routes, interceptor::InterceptedService};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // One identity serves as both ends here.
    let ca = Authority::new("example");
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::server()), &ca.root_pem());
    let keys = Keyloader::builder(dir.files()).start().await?;

    let (reporter, health) = tonic_health::server::health_reporter();
    let service = InterceptedService::new(health, |request: tonic::Request<()>| {
        if let Some(peer) = request.extensions().get::<Peer>() {
            println!("the server sees {}", peer.certificate.serial());
        }
        Ok(request)
    });
    let acceptor = Acceptor::new(&keys, Peers::named(["localhost"])).alpn(["h2"]);
    let listener = Listener::new(tokio::net::TcpListener::bind("127.0.0.1:0").await?, acceptor);
    let url = format!("https://{}", listener.local_addr()?);
    tokio::spawn(listener.serve(Routes::new(service), std::future::pending()));

    let mut client = HealthClient::new(Client::builder(&keys, url).build()?);
    let mut stream = client.watch(HealthCheckRequest::default()).await?.into_inner();
    println!("the stream says {:?}", stream.message().await?);

    dir.rotate(&ca.issue(Leaf::server()));
    keys.reload().await?;
    client.check(HealthCheckRequest::default()).await?;
    reporter.set_service_status("", tonic_health::ServingStatus::NotServing).await;
    println!("the same stream says {:?}", stream.message().await?);
    Ok(())
}
