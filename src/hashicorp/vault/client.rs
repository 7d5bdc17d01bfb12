use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use hyper::Method;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use super::dialect::DIALECT;
use super::lockout::RefusedLogins;
use crate::error::call::Error;
use crate::hashicorp::api::Api;
use crate::hashicorp::request::ApiRequest;
use crate::http::client::{Client, ClientBuilder};
use crate::identity::keyloader::Keyloader;
use crate::net::options::Options;
use crate::token::value::Token;

/// A Vault client. Clones share their connections.
///
/// Every call is cancel safe, though a write that is dropped may still be applied. Every call
/// fails with an [`Error`] whose [`kind`](Error::kind) tells why.
///
/// ```no_run
/// # async fn run(keys: freshtls::Keyloader) -> Result<(), Box<dyn std::error::Error>> {
/// use freshtls::{Token, Vault};
///
/// let vault = Vault::builder(&keys, "https://vault.internal:8200").token(Token::from_file("token").await?).build()?;
/// let login = vault.kv("secret").get::<serde_json::Value>("db/login").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Vault {
    pub(super) api: Arc<Api>,
    pub(super) namespace: Option<Arc<str>>,
    /// The KV mounts, with their namespace, that need not be asked for their version again.
    pub(super) versioned_mounts: Arc<Mutex<HashSet<String>>>,
    pub(crate) refused_logins: RefusedLogins,
}

impl Vault {
    /// Begins a client for `address`: `https://host:port`, or `http://` or `unix:///path` for
    /// a local agent or proxy.
    pub fn builder(keys: &Keyloader, address: impl Into<String>) -> VaultBuilder {
        VaultBuilder::new(Client::builder(keys, address), None)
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
        self.with_optional_token(Some(token))
    }

    /// A client on the same connections whose calls have these headers too, such as `traceparent`.
    /// It is cheap enough to make for each call.
    pub fn with_headers(&self, headers: HeaderMap) -> Self {
        Self { api: self.api.with_headers(headers), ..self.clone() }
    }

    /// A client on the same connections whose calls name a namespace. The community edition
    /// ignores it, and serves the root namespace.
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self.clone() }
    }

    /// Begins a request for any path. It may have a query, and `/v1/` may be left out.
    pub fn request(&self, method: Method, path: &str) -> ApiRequest {
        match ApiRequest::typed_by_user(&self.api, method, path) {
            // Its statuses are data, and it exists only in the root namespace.
            health if health.path() == Some("/v1/sys/health") => {
                health.accept(&[429, 472, 473, 474, 501, 503, 530])
            }
            other => self.scoped(other),
        }
    }

    /// A request for a path that has been escaped.
    pub(super) fn escaped(&self, method: Method, path: Result<String, Error>) -> ApiRequest {
        self.scoped(ApiRequest::new(&self.api, method, path))
    }

    pub(crate) fn with_optional_token(&self, token: Option<Token>) -> Self {
        Self { api: Arc::new(Api { token, ..Api::clone(&self.api) }), ..self.clone() }
    }

    fn scoped(&self, request: ApiRequest) -> ApiRequest {
        match &self.namespace {
            Some(namespace) => request.header("x-vault-namespace", namespace),
            None => request,
        }
    }
}

/// Sets up a [`Vault`] client.
#[derive(Clone, Debug)]
#[must_use]
pub struct VaultBuilder {
    client: ClientBuilder,
    token: Option<Token>,
}

impl VaultBuilder {
    pub(crate) fn new(client: ClientBuilder, token: Option<Token>) -> Self {
        Self { client, token }
    }

    /// Adds a server to fail over to.
    pub fn address(self, address: impl Into<String>) -> Self {
        Self { client: self.client.address(address), ..self }
    }

    /// The name to verify servers as. Default: each address's host.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { client: self.client.server_name(name), ..self }
    }

    /// Lets a standby's redirect send the request, with its token, to `origin`. The client's own
    /// addresses are always allowed.
    pub fn allow_redirect(self, origin: impl Into<String>) -> Self {
        Self { client: self.client.allow_redirect(origin), ..self }
    }

    /// The token. Default: none.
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
    pub fn build(self) -> Result<Vault, Error> {
        // Vault Agent can be set to require this.
        let headers = HeaderMap::from_iter([(
            HeaderName::from_static("x-vault-request"),
            HeaderValue::from_static("true"),
        )]);
        let api =
            Api { client: self.client.build()?, token: self.token, headers, dialect: &DIALECT };
        Ok(Vault {
            api: Arc::new(api),
            namespace: None,
            versioned_mounts: Arc::default(),
            refused_logins: RefusedLogins::default(),
        })
    }
}
