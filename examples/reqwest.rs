//! A reqwest client that leaves its pooled connections behind at a rotation.
//!
//! `cargo run --example reqwest --features reqwest,testing`

use freshtls::Keyloader;
use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ca = Authority::new("example");
    let server = StandIn::builder(Speaks::Http2, &ca).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let keys = Keyloader::builder(dir.files()).start().await?;

    let client = freshtls::reqwest::Client::new(&keys, |builder| builder.user_agent("example"))?;
    for _ in 0..2 {
        client.current()?.get(server.url()).send().await?.error_for_status()?;
        println!("the server sees {}", server.last_serial().unwrap_or_default());
        dir.rotate(&ca.issue(Leaf::client()));
        keys.reload().await?;
    }
    Ok(())
}
