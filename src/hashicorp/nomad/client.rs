use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::connection::{Rpc, TLS_FOLLOWS, exchange};
use super::discovery::{by_function, parse_address};
#[cfg(feature = "consul")]
use super::discovery_consul::in_consul;
use super::json::to_json;
use super::names::RpcRules;
use super::request::{Fields, Scope, header, is_read, server_error};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::redact::Redacted;
use crate::identity::keyloader::Keyloader;
use crate::net::address::Unparsed;
use crate::net::handshake::TlsSettings;
use crate::net::options::Options;
use crate::net::retry::{Call, Resend};
use crate::net::servers::{Finder, Servers};
use crate::tls::connector::Connector;
use crate::token::refusal::advice;
use crate::token::value::{Secret, Token};

/// A Nomad RPC client. Clones share their connections.
///
/// Its certificate must be for `client.<region>.nomad` or `server.<region>.nomad`; the `cli.`
/// certificate of the HTTP API is refused here. A certificate grants no ACL rights.
///
/// Every call is cancel safe, though a write that is dropped may still be applied. Every call
/// fails with an [`Error`] whose [`kind`](Error::kind) tells why.
///
/// ```no_run
/// # async fn run(keys: freshtls::Keyloader) -> Result<(), freshtls::Error> {
/// let nomad = freshtls::Nomad::builder(&keys).address("nomad-1.internal").address("nomad-2.internal").build()?;
/// for job in nomad.jobs().prefix("web").await? {
///     println!("{} is {}", job.id, job.status);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Nomad {
    pub(super) servers: Arc<Servers<Rpc>>,
    pub(super) token: Option<Token>,
    pub(super) scope: Arc<Scope>,
}

impl Nomad {
    /// Begins a client. Give it addresses, discovery, or both.
    pub fn builder(keys: &Keyloader) -> NomadBuilder {
        NomadBuilder {
            keys: keys.clone(),
            addresses: Unparsed::default(),
            region: "global".into(),
            server_name: Redacted(None),
            token: None,
            options: Options::new(),
            discovery: None,
        }
    }

    /// The identity that it connects with.
    pub fn keyloader(&self) -> &Keyloader {
        self.servers.keys()
    }

    /// The token that it sends.
    pub fn token(&self) -> Option<&Token> {
        self.token.as_ref()
    }

    /// A client on the same connections that sends another token.
    pub fn with_token(&self, token: Token) -> Self {
        Self { token: Some(token), ..self.clone() }
    }

    /// A client on the same connections whose calls name a namespace; `*` lists all.
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self {
            scope: Arc::new(Scope { namespace: namespace.into(), ..Scope::clone(&self.scope) }),
            ..self.clone()
        }
    }

    /// A client on the same connections whose calls our servers forward to another region.
    pub fn in_region(&self, region: &str) -> Self {
        Self {
            scope: Arc::new(Scope { region: region.into(), ..Scope::clone(&self.scope) }),
            ..self.clone()
        }
    }

    /// Calls any method, such as `Job.GetJob`.
    ///
    /// `arguments` is `&()`, or a map or struct with Go's field names. `Region`, `Namespace`
    /// and `AuthToken` are added unless it has them. Durations are integer nanoseconds.
    ///
    /// In `T`, any list or map may be nil. Times, IP addresses and hashes are strings that are
    /// not UTF-8: leave them out, or use [`call_json`](Self::call_json).
    ///
    /// `Status.*` and methods that begin with `Get`, `List` or `Read` are retried as reads. Any
    /// other is sent again only if it provably was not processed.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        arguments: &(impl Serialize + ?Sized),
    ) -> Result<T, Error> {
        self.invoke(
            method,
            &Fields::of(arguments)?,
            Call { repeatable: is_read(method), ..Call::READ },
        )
        .await
    }

    /// As [`call`](Self::call), for a reply of any form. Times become RFC 3339, IP addresses
    /// text, and other bytes that are not UTF-8 base64.
    pub async fn call_json(
        &self,
        method: &str,
        arguments: &(impl Serialize + ?Sized),
    ) -> Result<serde_json::Value, Error> {
        self.call(method, arguments).await.map(to_json)
    }

    pub(super) async fn invoke<T: DeserializeOwned>(
        &self,
        method: &str,
        fields: &Fields,
        call: Call,
    ) -> Result<T, Error> {
        self.invoke_and(method, fields, call, Ok).await
    }

    /// `read` runs within the call, so that its errors name the call and the server too.
    pub(super) async fn invoke_and<R: DeserializeOwned, T>(
        &self,
        method: &str,
        fields: &Fields,
        call: Call,
        read: impl Fn(R) -> Result<T, Error> + Copy,
    ) -> Result<T, Error> {
        let call = Call { wait: fields.wait(), ..call };
        let token = self.token.as_ref().filter(|_| fields.get("AuthToken").is_none());
        let attempt = |secret: Option<Secret>| async move {
            self.send(method, fields, call, secret.as_ref(), read).await
        };
        let outcome = self.servers.within(call, self.authorized(token, attempt)).await;
        outcome.map_err(|error| error.in_call(fields.call_name(method)))
    }

    /// Runs `attempt` with the token's secret, and again where a denial may not be the last word.
    pub(super) async fn authorized<T, F: Future<Output = Result<T, Error>>>(
        &self,
        token: Option<&Token>,
        attempt: impl Fn(Option<Secret>) -> F,
    ) -> Result<T, Error> {
        let mut caught_up = false;
        let mut looked_again = false;
        loop {
            let secret = token.map(Token::secret);
            let error = match attempt(secret.clone()).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let denied = matches!(error.kind(), ErrorKind::TokenTooWeak | ErrorKind::TokenDead);
            if denied && !std::mem::replace(&mut caught_up, true) {
                // A server that has just started denies everyone until it has replayed its log.
                // It names a leader only once that leader has done so.
                let no_fields = Fields::default();
                let call = aside(LEADER_TIMEOUT);
                let leader =
                    self.send("Status.Leader", &no_fields, call, None, Ok::<IgnoredAny, _>);
                match Box::pin(leader).await {
                    Ok(_) => continue,
                    Err(why) if why.kind() == ErrorKind::Leaderless => return Err(why),
                    Err(_) => {}
                }
            }
            let error = Box::pin(self.explain_denial(error, secret.as_ref())).await;
            if !Token::earns_retry(token, secret.as_ref(), &error, &mut looked_again).await {
                return Err(error);
            }
        }
    }

    async fn send<R: DeserializeOwned, T>(
        &self,
        method: &str,
        fields: &Fields,
        call: Call,
        secret: Option<&Secret>,
        read: impl Fn(R) -> Result<T, Error> + Copy,
    ) -> Result<T, Error> {
        let limit = self.servers.options().max_reply_bytes;
        let attempt = |checkout, resend: Resend| async move {
            let shortened = resend.wait_left(|| call.wait).map(|left| fields.with_wait(left));
            let sent = shortened.as_ref().unwrap_or(fields);
            let request = sent.encode(&header(method), &self.scope.common(secret));
            let reply =
                exchange(checkout, &request, call.repeatable, limit).await?.map_err(|text| {
                    let callers = fields
                        .get("AuthToken")
                        .and_then(|token| token.as_str())
                        .filter(|token| !token.is_empty());
                    server_error(
                        method,
                        &text,
                        callers.map(|token| Secret::new(token.into())).as_ref().or(secret),
                    )
                });
            read(reply?)
        };
        self.servers.run(call, ("RPC", method), attempt).await
    }

    /// Nomad says "Permission denied" for dead and weak tokens alike, but only a live one can
    /// ask who it is. That reply holds the secret, so it is not even decoded.
    async fn explain_denial(&self, mut error: Error, secret: Option<&Secret>) -> Error {
        if error.kind() == ErrorKind::TokenTooWeak && secret.is_some() {
            let call = aside(WHO_AM_I_TIMEOUT);
            let known = self
                .send("ACL.WhoAmI", &Fields::default(), call, secret, Ok::<IgnoredAny, _>)
                .await;
            if known.is_err_and(|why| {
                matches!(
                    why.kind(),
                    ErrorKind::TokenTooWeak | ErrorKind::TokenDead | ErrorKind::Rejected
                )
            }) {
                error = error.with_kind(ErrorKind::TokenDead);
            }
        }
        let advice = advice(error.kind(), self.token.as_ref());
        error.adding(&advice)
    }
}

/// Sets up a [`Nomad`] client.
#[derive(Clone, Debug)]
#[must_use]
pub struct NomadBuilder {
    keys: Keyloader,
    addresses: Unparsed,
    region: String,
    server_name: Redacted<Option<String>>,
    token: Option<Token>,
    options: Options,
    discovery: Option<Finder>,
}

impl NomadBuilder {
    /// Adds a server: `host`, `host:port` or an IPv6 address. The default port is 4647. With
    /// discovery, these are the fallback.
    pub fn address(mut self, address: impl Into<String>) -> Self {
        self.addresses.push(address.into());
        self
    }

    /// Finds servers in Consul, as the service `nomad` with the tag `rpc`, and looks again when
    /// none answers. Consul's token needs `service:read` and `node:read`; no Nomad token is used.
    #[cfg(feature = "consul")]
    pub fn discover(self, consul: &crate::hashicorp::consul::client::Consul) -> Self {
        self.discover_service(consul, "nomad")
    }

    /// As [`discover`](Self::discover), where the servers have another `server_service_name`.
    #[cfg(feature = "consul")]
    pub fn discover_service(
        self,
        consul: &crate::hashicorp::consul::client::Consul,
        service: impl Into<String>,
    ) -> Self {
        Self { discovery: Some(in_consul(consul.clone(), service.into())), ..self }
    }

    /// Finds servers with your own function, which gives addresses as for
    /// [`address`](Self::address). It runs before the first call and again when no server answers,
    /// one run at a time and for at most a minute. The first 32 addresses are tried in order.
    ///
    /// ```no_run
    /// # fn run(keys: freshtls::Keyloader) -> Result<(), freshtls::Error> {
    /// let nomad = freshtls::Nomad::builder(&keys)
    ///     .discover_with(|| async { Ok::<_, std::io::Error>(["10.0.0.5", "10.0.0.6:4647"]) })
    ///     .build()?;
    /// # Ok(()) }
    /// ```
    pub fn discover_with<F, I, E>(self, find: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<I, E>> + Send + 'static,
        I: IntoIterator<Item: AsRef<str>>,
        E: std::fmt::Display,
    {
        Self { discovery: Some(by_function(find)), ..self }
    }

    /// The servers' region. Default: `global`.
    pub fn region(self, region: impl Into<String>) -> Self {
        Self { region: region.into(), ..self }
    }

    /// The name to verify servers as. Default: `server.<region>.nomad`.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Redacted(Some(name.into())), ..self }
    }

    /// The ACL token. Default: none.
    pub fn token(self, token: Token) -> Self {
        Self { token: Some(token), ..self }
    }

    /// Timeouts and limits.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Makes the client. It connects at its first call.
    ///
    /// # Errors
    /// When an address or name is not valid, or there is neither an address nor discovery.
    pub fn build(self) -> Result<Nomad, Error> {
        if self.addresses.is_empty() && self.discovery.is_none() {
            return Err(Error::invalid(
                "no Nomad server is named; give an address (`address`) or use Consul (`discover`)",
            ));
        }
        let addresses =
            self.addresses.iter().map(|text| parse_address(text)).collect::<Result<_, _>>()?;
        let server_name =
            self.server_name.0.unwrap_or_else(|| format!("server.{}.nomad", self.region));
        let connector = Connector::new(&self.keys)
            .handshake_timeout(self.options.handshake_timeout)
            .with_rules(RpcRules { region: self.region.clone() });
        let servers = Servers::new(
            &self.keys,
            TlsSettings { connector, server_name: Some(server_name), preamble: &[TLS_FOLLOWS] },
            addresses,
            self.discovery,
            self.options,
        )?;
        let scope = Scope { region: self.region, namespace: "default".into() };
        Ok(Nomad { servers, token: self.token, scope: Arc::new(scope) })
    }
}

/// A read of our own, made to understand the outcome of the user's call.
fn aside(timeout: Duration) -> Call {
    Call { timeout: Some(timeout), ..Call::READ }
}

const WHO_AM_I_TIMEOUT: Duration = Duration::from_secs(2);
/// A server waits about 5 s for a leader before it says that there is none.
const LEADER_TIMEOUT: Duration = Duration::from_secs(15);
