//! A program on hyper-rustls and ring, in a crate of its own so that it has only its own features.
//!
//! It takes a certificate, a key and a CA. For each `METHOD URL` on stdin, it prints one line.

use freshtls::{Files, Keyloader};
use http_body_util::BodyExt;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // This panics if anything has given rustls a second provider.
    #[allow(deprecated, reason = "programs call it")]
    let _ = rustls::ClientConfig::builder();

    let files: Vec<_> = std::env::args().skip(1).collect();
    let keys = Keyloader::builder(Files::new(&files[0], &files[1], &files[2])).start().await?;
    let client = keys.per_generation(|tls| {
        let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_only();
        Ok(Client::builder(TokioExecutor::new()).build(https.enable_all_versions().build()))
    })?;
    for line in std::io::stdin().lines() {
        let line = line?;
        let (method, url) = line.split_once(' ').ok_or("expected METHOD URL")?;
        keys.reload().await?;
        let request = hyper::Request::builder().method(method).uri(url).body(String::new())?;
        match client.current()?.request(request).await {
            Ok(reply) => {
                let body = reply.into_body().collect().await?.to_bytes();
                println!("{}", String::from_utf8_lossy(&body).trim());
            }
            Err(error) => println!("failed: {error:?}"),
        }
    }
    Ok(())
}
