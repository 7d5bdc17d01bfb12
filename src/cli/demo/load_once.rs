use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::ClientConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::client::TlsStream;
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

use crate::hashicorp::nomad::channel::Channel;
use crate::identity::provider::default_provider;
use crate::testing::authority::{certificates, roots};

/// The client that freshtls replaces: hyper-util and hyper-rustls with files that are read once.
/// It works for as long as its connections last, even after its certificate has expired.
pub(crate) struct LoadOnce {
    config: Arc<ClientConfig>,
    http: Client<HttpsConnector<HttpConnector>, String>,
    rpc: Mutex<Option<Channel<Compat<TlsStream<TcpStream>>>>>,
}

type BoxError = Box<dyn std::error::Error + Send + Sync>;

impl LoadOnce {
    /// Reads the three PEM files.
    pub(crate) fn new(cert: impl AsRef<Path>, key: impl AsRef<Path>, ca: impl AsRef<Path>) -> Self {
        let read = |path: &Path| std::fs::read_to_string(path).expect("the file can be read");
        let key =
            PrivateKeyDer::from_pem_slice(read(key.as_ref()).as_bytes()).expect("the key is PEM");
        let builder = ClientConfig::builder_with_provider(default_provider())
            .with_safe_default_protocol_versions();
        let builder = builder
            .expect("the provider is complete")
            .with_root_certificates(roots(&read(ca.as_ref())));
        let config = builder
            .with_client_auth_cert(certificates(&read(cert.as_ref())), key)
            .expect("the key matches");
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(config.clone())
            .https_only()
            .enable_all_versions()
            .build();
        Self {
            config: Arc::new(config),
            http: Client::builder(TokioExecutor::new()).build(connector),
            rpc: Mutex::default(),
        }
    }

    /// The body of a GET.
    ///
    /// # Errors
    /// When there is no response, or its status is not 2xx.
    pub(crate) async fn get(&self, url: &str) -> Result<String, BoxError> {
        let response = self.http.get(url.parse()?).await.map_err(|error| root_cause(&error))?;
        if !response.status().is_success() {
            return Err(response.status().to_string().into());
        }
        Ok(String::from_utf8_lossy(&response.into_body().collect().await?.to_bytes()).into())
    }

    /// Calls a Nomad method that takes no arguments, on one connection that it keeps.
    ///
    /// # Errors
    /// When there is no reply, or it is an error.
    pub(crate) async fn rpc(&self, server: SocketAddr, method: &str) -> Result<Value, BoxError> {
        let mut kept = self.rpc.lock().await;
        let mut request = rmp_serde::to_vec(&json!({"ServiceMethod": method, "Seq": 1}))?;
        request.extend(rmp_serde::to_vec(&json!({"Region": "global"}))?);
        loop {
            let reused = kept.is_some();
            let mut channel = match kept.take() {
                Some(channel) => channel,
                None => self.dial(server).await?,
            };
            // If the write fails, the read tells why.
            let _ = channel.send(&request).await;
            let header: Value = match channel.receive(usize::MAX).await {
                Err(_) if reused => continue,
                header => header.map_err(|error| root_cause(&error))?,
            };
            let body = channel.receive(usize::MAX).await?;
            *kept = Some(channel);
            return header["Error"]
                .as_str()
                .filter(|error| !error.is_empty())
                .map_or(Ok(body), |error| Err(error.into()));
        }
    }

    async fn dial(
        &self,
        server: SocketAddr,
    ) -> Result<Channel<Compat<TlsStream<TcpStream>>>, BoxError> {
        let mut tcp = TcpStream::connect(server).await?;
        tcp.set_nodelay(true)?;
        tcp.write_u8(4).await?;
        let mut tls = tokio_rustls::TlsConnector::from(self.config.clone())
            .connect("server.global.nomad".try_into()?, tcp)
            .await?;
        tls.write_u8(1).await?;
        Ok(Channel::new(tls.compat()))
    }
}

impl fmt::Debug for LoadOnce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadOnce").finish_non_exhaustive()
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}
