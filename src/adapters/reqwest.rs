//! A reqwest client that follows rotations.

use reqwest::ClientBuilder;
use reqwest::redirect::Policy;

use crate::error::call::Error;
use crate::identity::keyloader::Keyloader;
use crate::tls::per_generation::PerGeneration;

/// Hands out a `reqwest::Client` for the current generation. reqwest cannot empty its pool, so
/// each rotation gets a new client, and requests in flight finish on the old one.
///
/// Redirects and system proxies are off, since reqwest would carry `X-Vault-Token` and its like
/// to other hosts, and `http://` URLs are refused. Its connections are not counted in the metrics.
///
/// Whatever is to outlast a rotation, such as a cookie jar, must be made outside `configure`.
///
/// ```no_run
/// # async fn run(keys: freshtls::Keyloader) -> Result<(), Box<dyn std::error::Error>> {
/// let jar = std::sync::Arc::new(reqwest::cookie::Jar::default());
/// let client = freshtls::reqwest::Client::new(&keys, move |builder| builder.cookie_provider(jar.clone()))?;
/// let body = client.current()?.get("https://api.internal/health").send().await?.text().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Client(PerGeneration<reqwest::Client>);

impl Client {
    /// `configure` adds your settings to each generation's client. Its TLS settings are ignored.
    ///
    /// # Errors
    /// When reqwest refuses those settings.
    pub fn new(
        keys: &Keyloader,
        configure: impl Fn(ClientBuilder) -> ClientBuilder + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let clients = keys.per_generation(move |mut tls| {
            let builder = configure(
                ClientBuilder::new().redirect(Policy::none()).no_proxy().https_only(true),
            );
            tls.alpn_protocols = protocols(&builder);
            Ok(builder.tls_backend_preconfigured(tls).build()?)
        });
        clients.map(Self)
    }

    /// The client for one request. Do not keep it: its pool stays on this generation.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn current(&self) -> Result<reqwest::Client, Error> {
        self.0.current().map(|client| (*client).clone())
    }
}

/// reqwest sets no ALPN on a config that it is given, and only its `Debug` tells what was asked for.
fn protocols(builder: &ClientBuilder) -> Vec<Vec<u8>> {
    let settings = format!("{builder:?}");
    if settings.contains("http1_only: true") {
        vec![b"http/1.1".into()]
    } else if settings.contains("http2_prior_knowledge: true") {
        vec![b"h2".into()]
    } else {
        vec![b"h2".into(), b"http/1.1".into()]
    }
}
