//! One long-lived `rustls::ClientConfig` for a client that has no pool, here tokio-rustls.
//!
//! `cargo run --example live_config --features testing`

use std::sync::Arc;

use freshtls::Keyloader;
use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ca = Authority::new("example");
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let keys = Keyloader::builder(dir.files()).start().await?;

    let config = freshtls::tls::live_config(&keys, None)?;
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    for _ in 0..2 {
        // Only a new connection takes the new certificate.
        let tcp = tokio::net::TcpStream::connect(server.address()).await?;
        let mut tls = connector.connect("localhost".try_into()?, tcp).await?;
        tls.write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").await?;
        tls.read_u8().await?;
        println!("the server sees {}", server.last_serial().unwrap_or_default());
        dir.rotate(&ca.issue(Leaf::client()));
        keys.reload().await?;
    }
    Ok(())
}
