use std::time::Duration;

use crate::error::printable::printable;
use crate::error::redact::Redacted;
use crate::identity::keyloader::Keyloader;
use crate::net::address::Unparsed;
use crate::net::options::Options;

/// One local address, and the servers that it leads to.
#[derive(Clone, Debug)]
#[must_use]
pub struct Route {
    pub(crate) config: RouteConfig,
    pub(crate) keys: Keyloader,
}

/// All of a route but its identity, not yet checked.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RouteConfig {
    pub(crate) name: String,
    pub(crate) listen: String,
    pub(crate) upstreams: Unparsed,
    pub(crate) server_name: Redacted<Option<String>>,
    pub(crate) alpn: Vec<String>,
    pub(crate) http1_only: bool,
    pub(crate) max_age: Option<Duration>,
    pub(crate) socket: SocketAccess,
    pub(crate) allow_remote: bool,
    pub(crate) users: Vec<u32>,
    pub(crate) allows_any_user: bool,
    pub(crate) hosts: Vec<String>,
    pub(crate) origins: Vec<String>,
    pub(crate) redirects: Unparsed,
    pub(crate) peers: Vec<String>,
    pub(crate) requests: Vec<String>,
    pub(crate) access_log: bool,
    pub(crate) max_connections: u32,
    pub(crate) header_timeout: Duration,
    pub(crate) options: Options,
}

/// Who may connect to a Unix socket.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct SocketAccess {
    pub(crate) mode: Option<u32>,
    pub(crate) owner: Option<u32>,
    pub(crate) group: Option<u32>,
}

impl Route {
    /// A route from `listen`, which is `unix:PATH` or `HOST:PORT`, to `upstream`.
    ///
    /// An `https://` upstream sees requests, so each goes out under the current certificate.
    /// `tls://HOST:PORT` is a byte tunnel, which keeps its certificate until it ends.
    ///
    /// A route is inbound if `listen` is `https://HOST:PORT` or `tls://HOST:PORT`. It then serves
    /// with this identity, and leads to a plain `http://`, `tcp://` or `unix:` backend. It needs
    /// [`allow_peer`](Self::allow_peer).
    pub fn new(
        name: &str,
        keys: &Keyloader,
        listen: impl Into<String>,
        upstream: impl Into<String>,
    ) -> Self {
        let config = RouteConfig::new(name, listen.into(), upstream.into());
        Self { config, keys: keys.clone() }
    }

    /// Adds a server to fail over to, with the same scheme.
    pub fn upstream(mut self, upstream: impl Into<String>) -> Self {
        self.config.upstreams.push(upstream.into());
        self
    }

    /// The name to verify servers as. Default: each upstream's host.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.config.server_name = Redacted(Some(name.into()));
        self
    }

    /// Adds a protocol that a tunnel offers, such as `h2` for gRPC. Default: none, as a tunnel
    /// cannot know what its client speaks.
    pub fn alpn(mut self, protocol: impl Into<String>) -> Self {
        self.config.alpn.push(protocol.into());
        self
    }

    /// Does not offer HTTP/2 to an `https://` upstream. Each request in flight then has a
    /// connection of its own, so none can harm another.
    pub fn http1_only(mut self) -> Self {
        self.config.http1_only = true;
        self
    }

    /// Cuts each tunnel at this age, which bounds how long it keeps an old certificate.
    /// Default: never.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.config.max_age = Some(age);
        self
    }

    /// A Unix socket's permissions. Default: `0o600`.
    pub fn socket_mode(mut self, mode: u32) -> Self {
        self.config.socket.mode = Some(mode);
        self
    }

    /// A Unix socket's owner. Default: the process's user.
    pub fn socket_owner(mut self, uid: u32) -> Self {
        self.config.socket.owner = Some(uid);
        self
    }

    /// A Unix socket's group. Default: the process's group.
    pub fn socket_group(mut self, gid: u32) -> Self {
        self.config.socket.group = Some(gid);
        self
    }

    /// Allows a TCP address that is not loopback, and so lends the identity to the network. On an
    /// inbound route, it allows a backend that is not on this machine.
    pub fn allow_remote(mut self) -> Self {
        self.config.allow_remote = true;
        self
    }

    /// On loopback TCP, lets this user connect. Default: only root and the process's own user, unless
    /// the route [lists its requests](Self::allow_request) or [is remote](Self::allow_remote).
    pub fn allow_user(mut self, uid: u32) -> Self {
        self.config.users.push(uid);
        self
    }

    /// On loopback TCP, lends the identity to every local user. Only Linux can tell users apart, so
    /// elsewhere such a route needs this.
    pub fn allow_any_user(mut self) -> Self {
        self.config.allows_any_user = true;
        self
    }

    /// On TCP, allows this `Host` besides `localhost` and the listener's own address.
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.config.hosts.push(host.into());
        self
    }

    /// On TCP, allows requests from web pages of this origin, such as `https://ui.example`.
    pub fn allow_origin(mut self, origin: impl Into<String>) -> Self {
        self.config.origins.push(origin.into());
        self
    }

    /// Follows a standby's redirect to this origin. The upstreams are always allowed.
    pub fn allow_redirect(mut self, origin: impl Into<String>) -> Self {
        self.config.redirects.push(origin.into());
        self
    }

    /// On an inbound route, lets in clients with this DNS name or URI, such as a SPIFFE ID. `*` or
    /// `any` lets in every client with a valid chain.
    pub fn allow_peer(mut self, name: impl Into<String>) -> Self {
        self.config.peers.push(name.into());
        self
    }

    /// Passes only the requests that are listed, each as `GET /path`. A path that ends in `/*` stands
    /// for all below it. Default: every request passes.
    ///
    /// Such a rule passes no query, since a query can ask for more, as Consul's `?recurse` does. A rule
    /// that ends in `?*` passes any. One such as `GET /v1/kv/app?raw&index=*` passes just those
    /// parameters, of which each with the value `*` may have any value or be left out.
    pub fn allow_request(mut self, request: impl Into<String>) -> Self {
        self.config.requests.push(request.into());
        self
    }

    /// Logs a line for each request or tunnel, with no query, header or body.
    pub fn access_log(mut self) -> Self {
        self.config.access_log = true;
        self
    }

    /// How many local connections may be open. Further ones wait. Default: 10,000; at most a
    /// million. The limit on open files may allow fewer, and then idle ones make room.
    pub fn max_connections(mut self, limit: u32) -> Self {
        self.config.set_max_connections(limit);
        self
    }

    /// How long a local client may take over the head of a request. Default: 10 s.
    pub fn header_timeout(mut self, header_timeout: Duration) -> Self {
        self.config.header_timeout = header_timeout;
        self
    }

    /// Timeouts and limits towards the upstreams. A blocking query gets its wait on top of a timeout.
    pub fn options(mut self, options: Options) -> Self {
        self.config.set_options(options);
        self
    }
}

impl RouteConfig {
    pub(crate) fn new(name: &str, listen: String, upstream: String) -> Self {
        Self {
            name: printable(name),
            listen,
            upstreams: Unparsed(vec![upstream]),
            server_name: Redacted(None),
            alpn: Vec::new(),
            http1_only: false,
            max_age: None,
            socket: SocketAccess::default(),
            allow_remote: false,
            users: Vec::new(),
            allows_any_user: false,
            hosts: Vec::new(),
            origins: Vec::new(),
            redirects: Unparsed::default(),
            peers: Vec::new(),
            requests: Vec::new(),
            access_log: false,
            max_connections: 10_000,
            header_timeout: Duration::from_secs(10),
            options: Options::new().retry_window(RETRY_WINDOW),
        }
    }

    pub(crate) fn set_max_connections(&mut self, limit: u32) {
        self.max_connections = limit.clamp(1, 1_000_000);
    }

    pub(crate) fn set_options(&mut self, options: Options) {
        self.options =
            Options { retry_window: options.retry_window.or(Some(RETRY_WINDOW)), ..options };
    }
}

/// Local clients have short timeouts of their own, and should see the cause before those end.
const RETRY_WINDOW: Duration = Duration::from_secs(1);
