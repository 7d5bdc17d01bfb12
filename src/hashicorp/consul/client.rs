use std::sync::Arc;

use hyper::Method;
use hyper::header::HeaderMap;
use serde::de::DeserializeOwned;

use super::dialect::DIALECT;
use crate::error::call::Error;
use crate::hashicorp::api::Api;
use crate::hashicorp::request::ApiRequest;
use crate::http::client::{Client, ClientBuilder};
use crate::identity::keyloader::Keyloader;
use crate::net::options::Options;
use crate::token::value::Token;

/// A Consul client. Clones share their connections.
///
/// Every call is cancel safe, though a write that is dropped may still be applied. Every call
/// fails with an [`Error`] whose [`kind`](Error::kind) tells why.
///
/// ```no_run
/// # async fn run(keys: freshtls::Keyloader) -> Result<(), Box<dyn std::error::Error>> {
/// use freshtls::{Consul, Token};
///
/// let consul = Consul::builder(&keys, "https://127.0.0.1:8501").token(Token::from_file("token").await?).build()?;
/// consul.kv_put("app/mode", "fast").await?;
/// let mut web = consul.healthy_service("web").watch();
/// loop {
///     match web.recv().await {
///         Ok(instances) => println!("{} healthy", instances.value.len()),
///         Err(error) => eprintln!("{error}"),
///     }
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Consul {
    pub(super) api: Arc<Api>,
    pub(super) datacenter: Option<Arc<str>>,
    namespace: Option<Arc<str>>,
}

impl Consul {
    /// Begins a client for `address`: `https://host:port`, or `http://` or `unix:///path` for
    /// a local agent or proxy.
    pub fn builder(keys: &Keyloader, address: impl Into<String>) -> ConsulBuilder {
        ConsulBuilder::new(Client::builder(keys, address), None)
    }

    /// The identity that it connects with.
    pub fn keyloader(&self) -> &Keyloader {
        self.api.client.servers().keys()
    }

    /// The token that it sends.
    pub fn token(&self) -> Option<&Token> {
        self.api.token.as_ref()
    }

    /// A client on the same connections that sends another token.
    pub fn with_token(&self, token: Token) -> Self {
        Self { api: Arc::new(Api { token: Some(token), ..Api::clone(&self.api) }), ..self.clone() }
    }

    /// A client on the same connections whose calls have these headers too, such as `traceparent`.
    /// It is cheap enough to make for each call.
    pub fn with_headers(&self, headers: HeaderMap) -> Self {
        Self { api: self.api.with_headers(headers), ..self.clone() }
    }

    /// A client on the same connections whose calls go to another datacenter.
    pub fn in_datacenter(&self, datacenter: &str) -> Self {
        Self { datacenter: Some(datacenter.into()), ..self.clone() }
    }

    /// A client on the same connections whose calls name a namespace (Consul Enterprise).
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self.clone() }
    }

    /// Begins a request for any path. It may have a query, and `/v1/` may be left out.
    pub fn request(&self, method: Method, path: &str) -> ApiRequest {
        self.scoped(ApiRequest::typed_by_user(&self.api, method, path))
    }

    /// Reads any path as JSON.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.request(Method::GET, path).send().await?.json()
    }

    /// A request for `endpoint` followed by a user's `name`, which has been escaped.
    pub(super) fn named(
        &self,
        method: Method,
        endpoint: &str,
        name: Result<String, Error>,
    ) -> ApiRequest {
        self.scoped(ApiRequest::new(
            &self.api,
            method,
            name.map(|name| format!("{endpoint}/{name}")),
        ))
    }

    fn scoped(&self, mut request: ApiRequest) -> ApiRequest {
        if let Some(datacenter) = &self.datacenter {
            request = request.query("dc", datacenter);
        }
        if let Some(namespace) = &self.namespace {
            request = request.query("ns", namespace);
        }
        request
    }
}

/// Sets up a [`Consul`] client.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsulBuilder {
    client: ClientBuilder,
    token: Option<Token>,
    pub(crate) headers: HeaderMap,
}

impl ConsulBuilder {
    pub(crate) fn new(client: ClientBuilder, token: Option<Token>) -> Self {
        Self { client, token, headers: HeaderMap::new() }
    }

    /// Adds an agent to fail over to. Calls under `agent/` act on whichever agent answers.
    pub fn address(self, address: impl Into<String>) -> Self {
        Self { client: self.client.address(address), ..self }
    }

    /// The name to verify servers as, such as `server.dc1.consul`. Default: each address's host.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { client: self.client.server_name(name), ..self }
    }

    /// The ACL token. Default: none, so that the agent's default token applies.
    pub fn token(self, token: Token) -> Self {
        Self { token: Some(token), ..self }
    }

    /// Timeouts and limits.
    pub fn options(self, options: Options) -> Self {
        Self { client: self.client.options(options), ..self }
    }

    /// Makes the client. It connects at its first call.
    ///
    /// # Errors
    /// When an address or the server name is not valid.
    pub fn build(self) -> Result<Consul, Error> {
        let api = Api {
            client: self.client.build()?,
            token: self.token,
            headers: self.headers,
            dialect: &DIALECT,
        };
        Ok(Consul { api: Arc::new(api), datacenter: None, namespace: None })
    }
}
