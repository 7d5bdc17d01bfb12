//! A reqwest client that follows rotations.

use std::fmt;
use std::sync::{Arc, Mutex};

use reqwest::ClientBuilder;
use reqwest::redirect::Policy;

use crate::error::call::Error;
use crate::identity::keyloader::Keyloader;
use crate::tls::live::live_config;
use crate::util::sync::lock;

/// Hands out a `reqwest::Client` for the current generation. reqwest cannot empty its pool, so
/// each rotation gets a new client, and requests in flight finish on the old one.
///
/// Redirects and system proxies are off, since reqwest would carry `X-Vault-Token` and its like
/// to other hosts, and `http://` URLs are refused. Its connections are not counted in the metrics.
///
/// ```no_run
/// # async fn run(keys: freshtls::Keyloader) -> Result<(), Box<dyn std::error::Error>> {
/// let client = freshtls::reqwest::Client::new(&keys, |builder| builder.user_agent("agent/1"))?;
/// let body = client.current()?.get("https://api.internal/health").send().await?.text().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client {
    keys: Keyloader,
    configure: Arc<dyn Fn(ClientBuilder) -> ClientBuilder + Send + Sync>,
    built: Arc<Mutex<Option<(u64, reqwest::Client)>>>,
}

impl Client {
    /// `configure` adds your settings to each generation's client. Its TLS settings are ignored.
    ///
    /// # Errors
    /// When reqwest refuses those settings.
    pub fn new(
        keys: &Keyloader,
        configure: impl Fn(ClientBuilder) -> ClientBuilder + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let client =
            Self { keys: keys.clone(), configure: Arc::new(configure), built: Arc::default() };
        client.current().map(|_| client)
    }

    /// The client for one request. Do not keep it: its pool stays on this generation.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn current(&self) -> Result<reqwest::Client, Error> {
        let mut built = lock(&self.built);
        let number = self.keys.store().current_number();
        if let Some((_, client)) = built.as_ref().filter(|(built_for, _)| *built_for == number) {
            return Ok(client.clone());
        }
        let mut tls = live_config(&self.keys, None)?;
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let builder = (self.configure)(
            ClientBuilder::new().redirect(Policy::none()).no_proxy().https_only(true),
        );
        let client = builder.tls_backend_preconfigured(tls).build();
        let client = client.map_err(|error| {
            Error::invalid(format!("reqwest refuses its settings: {error}")).caused_by(error)
        })?;
        Ok(built.insert((number, client)).1.clone())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("identity", &self.keys.name()).finish_non_exhaustive()
    }
}
