//! Your own hyper client, with a new pool at each rotation.
//!
//! `cargo run --example hyper --no-default-features --features ring,testing`

use freshtls::Keyloader;
use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ca = Authority::new("example");
    let server = StandIn::builder(Speaks::Http2, &ca).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let keys = Keyloader::builder(dir.files()).start().await?;

    let client = keys.per_generation(|tls| {
        let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_only();
        let connector = https.enable_all_versions().build();
        Ok(Client::builder(TokioExecutor::new()).build::<_, String>(connector))
    })?;
    for _ in 0..2 {
        client.current()?.get(server.url().parse()?).await?;
        println!("the server sees {}", server.last_serial().unwrap_or_default());
        dir.rotate(&ca.issue(Leaf::client()));
        keys.reload().await?;
    }
    Ok(())
}
