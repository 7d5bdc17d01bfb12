//! An axum server whose certificate rotates, and whose handler sees the verified client.
//!
//! `cargo run --example axum --features axum,testing`

use axum::{Extension, Router, routing::get};
use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use freshtls::tls::{Acceptor, Listener, Peer, Peers};
use freshtls::{Keyloader, http::Client};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // One identity serves as both ends here.
    let (ca, leaf) = (Authority::new("example"), Leaf::server().name("spiffe://example.org/web"));
    let dir = CertDir::new(Writer::Rename, &ca.issue(leaf.clone()), &ca.root_pem());
    let keys = Keyloader::builder(dir.files()).start().await?;

    let hello =
        async |Extension(peer): Extension<Peer>| format!("hello, {}", peer.certificate.serial());
    let app = Router::new().route("/", get(hello));
    let peers = Peers::named(["spiffe://example.org/web"]);
    let acceptor = Acceptor::new(&keys, peers).alpn(["h2", "http/1.1"]);
    let listener = Listener::new(tokio::net::TcpListener::bind("127.0.0.1:0").await?, acceptor);
    let url = format!("https://{}", listener.local_addr()?);
    tokio::spawn(listener.serve(app, std::future::pending()));

    let client = Client::builder(&keys, url).build()?;
    for _ in 0..2 {
        let body = client.get("/").await?.into_body().bytes(1024).await?;
        println!("{}", String::from_utf8_lossy(&body));
        dir.rotate(&ca.issue(leaf.clone()));
        keys.reload().await?;
    }
    Ok(())
}
