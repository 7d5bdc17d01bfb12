use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::body::Body;
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode, Uri};
use tokio::time::Instant;

use super::connection::Http;
use super::exchange::exchange;
use super::grpc;
use super::long_poll::{blocking_wait, with_wait_left};
use super::request_body::{BoxError, Payload};
use super::response_body::ResponseBody;
use super::semantics::{is_health_report, is_read, other_server};
use super::sharing::sharing_for;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::redact::Redacted;
use crate::identity::keyloader::Keyloader;
use crate::net::address::{Address, Unparsed};
use crate::net::failover::MAX_NODES_LEFT;
use crate::net::handshake::TlsSettings;
use crate::net::options::Options;
use crate::net::pool::{Checkout, Pool};
use crate::net::retry::{Call, Resend};
use crate::net::servers::Servers;
use crate::net::sharing::Sharing;
use crate::tls::connector::Connector;
use crate::util::time::after;

/// An HTTP client for one service, which may have several servers. It is a tower `Service`.
///
/// After a rotation, new requests take new connections while those in flight finish. Clones
/// share their connections.
///
/// ```no_run
/// # async fn run(keys: freshtls::Keyloader) -> Result<(), freshtls::Error> {
/// let client = freshtls::http::Client::builder(&keys, "https://api.internal:8443").build()?;
/// let body = client.get("/health").await?.into_body().bytes(1 << 20).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    servers: Arc<Servers<Http>>,
    /// `None` hands every redirect to the caller.
    redirect_targets: Option<Vec<Arc<Pool<Http>>>>,
    streamed_bodies: Sharing,
}

impl Client {
    /// Begins a client for `address`: `https://host[:port][/prefix]`. For a local agent or
    /// proxy, `http://` and `unix:///path` send requests without TLS.
    pub fn builder(keys: &Keyloader, address: impl Into<String>) -> ClientBuilder {
        ClientBuilder {
            keys: keys.clone(),
            addresses: Unparsed(vec![address.into()]),
            redirect_origins: Unparsed::default(),
            server_name: Redacted(None),
            alpn: &["h2", "http/1.1"],
            follows_redirects: true,
            streamed_bodies: Sharing::Shared,
            options: Options::new(),
        }
    }

    /// Sends a GET for `path`, which may have a query. See [`send`](Self::send).
    pub async fn get(&self, path: &str) -> Result<Response<ResponseBody>, Error> {
        let request = Request::get(path).body(String::new());
        self.send(
            request.map_err(|error| Error::invalid(format!("the path is not valid: {error}")))?,
        )
        .await
    }

    /// Sends a request, and returns with the head of the response, whatever its status.
    ///
    /// A path goes to any of the client's servers, after its address's prefix. An absolute URI must
    /// name one of them, and goes only there, as it is written.
    ///
    /// GET, HEAD, OPTIONS and LIST are tried again after a passing fault, and on another server
    /// after a 503, unless that is what Consul's `agent/health` or Vault's `sys/health` reports. Other
    /// methods are sent again only if the server provably did not act on them. A body is kept
    /// for that if its length is known and at most 64 KiB. Dropping the future cancels the
    /// request. The server may still be working on it, so an HTTP/2 connection is replaced after 50
    /// such requests, while its other calls finish.
    ///
    /// # Errors
    /// When no server gives a response.
    pub async fn send<B>(&self, request: Request<B>) -> Result<Response<ResponseBody>, Error>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        self.send_within(request, self.timeout()).await
    }

    fn timeout(&self) -> Duration {
        self.0.servers.options().timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// The same, with a `limit` in place of the client's timeout.
    pub(crate) async fn send_within<B>(
        &self,
        request: Request<B>,
        limit: Duration,
    ) -> Result<Response<ResponseBody>, Error>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (head, body) = request.into_parts();
        let server = self.server_named_by(&head.uri)?;
        let servers = &self.0.servers;
        let payload = Payload::new(body, limit).await?;
        let call = Call {
            repeatable: is_read(&head.method),
            once: false,
            server,
            sharing: self.sharing(&head, &payload),
            wait: blocking_wait(&head.uri),
            timeout: Some(limit),
        };
        // These count the 503s that were passed over, so that the last one is returned.
        let (nodes_passed, servers_passed) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let attempt = async |checkout: Checkout<Http>, resend: Resend| {
            let (pool, node) = (checkout.pool().clone(), checkout.node().cloned());
            let response = self.attempt(checkout, &head, &payload, resend).await?;
            let status = response.status();
            // The query that was to be moved is still waiting, so the caller need not see this.
            let failed_move = resend.is_move()
                && (status.is_client_error() || status.is_server_error())
                && status != StatusCode::NOT_FOUND;
            let mut has_other = false;
            if status == StatusCode::SERVICE_UNAVAILABLE
                && server.is_none()
                && !is_health_report(head.uri.path())
            {
                // Also after a write, which is not sent again.
                servers.move_on_from(pool.address());
                if let Some(node) = &node {
                    has_other = Box::pin(node.leave()).await
                        && nodes_passed.fetch_add(1, Relaxed) < MAX_NODES_LEFT;
                }
                has_other =
                    has_other || servers_passed.fetch_add(1, Relaxed) + 1 < servers.pools().len();
            }
            if failed_move || (has_other && call.repeatable && !payload.is_spent()) {
                let message = format!("answered {}", status.as_u16());
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            Ok(response)
        };
        servers.run(call, (head.method.as_str(), ""), &attempt).await
    }

    #[cfg(any(feature = "consul", feature = "vault"))]
    pub(crate) fn servers(&self) -> &Arc<Servers<Http>> {
        &self.0.servers
    }

    pub(crate) fn sharing(&self, head: &Parts, payload: &Payload) -> Sharing {
        sharing_for(head, payload, self.0.streamed_bodies)
    }

    /// One exchange, and a second if a standby points at the active server.
    pub(crate) async fn attempt(
        &self,
        checkout: Checkout<Http>,
        head: &Parts,
        payload: &Payload,
        resend: Resend,
    ) -> Result<Response<ResponseBody>, Error> {
        let shortened = with_wait_left(&head.uri, resend);
        let uri = shortened.as_ref().unwrap_or(&head.uri);
        let response = exchange(checkout, head, uri, payload).await?;
        match other_server(&response, &head.uri).filter(|_| self.0.redirect_targets.is_some()) {
            Some(origin) => Box::pin(self.follow(origin, head, uri, payload)).await,
            None => Ok(response),
        }
    }

    async fn follow(
        &self,
        origin: Address,
        head: &Parts,
        uri: &Uri,
        payload: &Payload,
    ) -> Result<Response<ResponseBody>, Error> {
        let pools = self.0.servers.pools();
        let Some(target) = pools
            .iter()
            .chain(self.0.redirect_targets.iter().flatten())
            .find(|pool| pool.address().same_origin(&origin))
        else {
            let origin = format!("{}://{origin}", if origin.tls { "https" } else { "http" });
            let message = format!(
                "the server redirects to {origin}, which is not one of our addresses, so nothing was sent there. \
                 A standby does this for some seconds after the active node has died. \
                 Fix: if it lasts and that server is alive, add it as an address, or allow it (`allow_redirect`)"
            );
            return Err(Error::new(ErrorKind::RedirectRefused, message));
        };
        if payload.is_spent() {
            self.0.servers.prefer(target.address());
            let message = format!(
                "the server redirects to {origin}, but the request's body was a stream. Fix: send it there directly"
            );
            return Err(Error::new(ErrorKind::RedirectRefused, message).last_attempt());
        }
        let sharing = self.sharing(head, payload);
        let redirected = async {
            let checkout = target.acquire_for(sharing).await?;
            let pool = checkout.pool().clone();
            Ok((pool, exchange(checkout, head, uri, payload).await?))
        };
        let (pool, response) =
            redirected.await.map_err(|error| self.0.servers.attribute(error, target.address()))?;
        if other_server(&response, &head.uri).is_some() {
            return Err(Error::new(ErrorKind::Leaderless, "the servers redirect to each other"));
        }
        pool.note_answer();
        self.0.servers.prefer(target.address());
        Ok(response)
    }

    /// The index of the server of an absolute URI.
    fn server_named_by(&self, uri: &Uri) -> Result<Option<usize>, Error> {
        let Some(authority) = uri.authority() else { return Ok(None) };
        let origin =
            Address::url(&format!("{}://{authority}", uri.scheme_str().unwrap_or("https")))?;
        let pools = self.0.servers.pools();
        if let Some(index) = pools.iter().position(|pool| pool.address().same_origin(&origin)) {
            return Ok(Some(index));
        }
        Err(Error::invalid(format!(
            "{origin} is not one of this client's servers; give a path, or build a client for it"
        )))
    }
}

/// A gRPC request is treated as tonic's `Channel` treats it. It ends as `Cancelled` at its
/// `grpc-timeout`, and as `Unavailable` if no server can be reached.
impl<B> tower_service::Service<Request<B>> for Client
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let client = self.clone();
        if !grpc::is_grpc(request.headers()) {
            return Box::pin(async move { client.send(request).await });
        }
        let limit = self.timeout().min(grpc::timeout(request.headers()).unwrap_or(Duration::MAX));
        Box::pin(async move {
            let deadline = after(limit);
            let outcome = client.send_within(request, limit).await;
            outcome.or_else(|error| grpc::failure_as_reply(error, Instant::now() >= deadline))
        })
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.servers.fmt(f)
    }
}

/// Sets up a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    keys: Keyloader,
    addresses: Unparsed,
    redirect_origins: Unparsed,
    server_name: Redacted<Option<String>>,
    alpn: &'static [&'static str],
    pub(crate) follows_redirects: bool,
    /// Shared by default, since every gRPC call has one.
    pub(crate) streamed_bodies: Sharing,
    options: Options,
}

impl ClientBuilder {
    /// Adds a server to fail over to.
    pub fn address(mut self, address: impl Into<String>) -> Self {
        self.addresses.push(address.into());
        self
    }

    /// The name to verify servers as, and to send as SNI. Default: each address's host.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Redacted(Some(name.into())), ..self }
    }

    /// Lets a 307 or 308 for the same path send the request, with its token, to `origin`. The
    /// client's own addresses are always allowed.
    pub fn allow_redirect(mut self, origin: impl Into<String>) -> Self {
        self.redirect_origins.push(origin.into());
        self
    }

    /// Does not offer HTTP/2. Upgrades such as WebSocket need this. Each request in flight then
    /// has a connection of its own.
    pub fn http1_only(self) -> Self {
        Self { alpn: &["http/1.1"], ..self }
    }

    /// Timeouts and limits.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Makes the client. It connects at its first request.
    ///
    /// # Errors
    /// When an address or the server name is not valid, or `https://` is mixed with `http://` on
    /// another host.
    pub fn build(self) -> Result<Client, Error> {
        let parse = |list: &[String]| {
            list.iter().map(|text| Address::url(text)).collect::<Result<Vec<_>, _>>()
        };
        let connector = Connector::new(&self.keys)
            .alpn(self.alpn.iter().copied())
            .handshake_timeout(self.options.handshake_timeout);
        let tls = TlsSettings { connector, server_name: self.server_name.0, preamble: &[] };
        let (addresses, origins) = (parse(&self.addresses)?, parse(&self.redirect_origins)?);
        if addresses.iter().any(|address| address.tls)
            && let Some(plain) = addresses.iter().chain(&origins).find(|it| it.is_exposed())
        {
            let cause =
                format!("other addresses use TLS, but {plain} would get tokens in the clear");
            return Err(
                Error::invalid(cause).with_fix(format!("use https://{plain}, or leave it out"))
            );
        }
        let servers = Servers::new(&self.keys, tls, addresses, None, self.options)?;
        let redirect_targets = origins.into_iter().map(|origin| servers.new_pool(origin)).collect();
        Ok(Client(Arc::new(Shared {
            servers,
            redirect_targets: self.follows_redirects.then_some(redirect_targets),
            streamed_bodies: self.streamed_bodies,
        })))
    }
}

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(11 * 60);
