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
    pub(crate) name: String,
    /// The file and line that it comes from.
    pub(crate) origin: Option<String>,
    pub(crate) keys: Keyloader,
    pub(crate) listen: String,
    pub(crate) upstreams: Unparsed,
    pub(crate) server_name: Redacted<Option<String>>,
    pub(crate) alpn: Vec<String>,
    pub(crate) http1_only: bool,
    pub(crate) max_age: Option<Duration>,
    pub(crate) socket_mode: Option<u32>,
    pub(crate) socket_owner: Option<u32>,
    pub(crate) socket_group: Option<u32>,
    pub(crate) allow_remote: bool,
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
        Self {
            name: printable(name),
            origin: None,
            keys: keys.clone(),
            listen: listen.into(),
            upstreams: Unparsed(vec![upstream.into()]),
            server_name: Redacted(None),
            alpn: Vec::new(),
            http1_only: false,
            max_age: None,
            socket_mode: None,
            socket_owner: None,
            socket_group: None,
            allow_remote: false,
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

    /// Adds a server to fail over to, with the same scheme.
    pub fn upstream(mut self, upstream: impl Into<String>) -> Self {
        self.upstreams.push(upstream.into());
        self
    }

    /// The name to verify servers as. Default: each upstream's host.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Redacted(Some(name.into())), ..self }
    }

    /// Adds a protocol that a tunnel offers, such as `h2` for gRPC. Default: none, as a tunnel
    /// cannot know what its client speaks.
    pub fn alpn(mut self, protocol: impl Into<String>) -> Self {
        self.alpn.push(protocol.into());
        self
    }

    /// Does not offer HTTP/2 to an `https://` upstream. Each request in flight then has a
    /// connection of its own, so none can harm another.
    pub fn http1_only(self) -> Self {
        Self { http1_only: true, ..self }
    }

    /// Cuts each tunnel at this age, which bounds how long it keeps an old certificate.
    /// Default: never.
    pub fn max_age(self, age: Duration) -> Self {
        Self { max_age: Some(age), ..self }
    }

    /// A Unix socket's permissions. Default: `0o600`.
    pub fn socket_mode(self, mode: u32) -> Self {
        Self { socket_mode: Some(mode), ..self }
    }

    /// A Unix socket's owner. Default: the process's user.
    pub fn socket_owner(self, uid: u32) -> Self {
        Self { socket_owner: Some(uid), ..self }
    }

    /// A Unix socket's group. Default: the process's group.
    pub fn socket_group(self, gid: u32) -> Self {
        Self { socket_group: Some(gid), ..self }
    }

    /// Allows a TCP address that is not loopback, and so lends the identity to the network. On an
    /// inbound route, it allows a backend that is not on this machine.
    pub fn allow_remote(self) -> Self {
        Self { allow_remote: true, ..self }
    }

    /// On TCP, allows this `Host` besides `localhost` and the listener's own address.
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// On TCP, allows requests from web pages of this origin, such as `https://ui.example`.
    pub fn allow_origin(mut self, origin: impl Into<String>) -> Self {
        self.origins.push(origin.into());
        self
    }

    /// Follows a standby's redirect to this origin. The upstreams are always allowed.
    pub fn allow_redirect(mut self, origin: impl Into<String>) -> Self {
        self.redirects.push(origin.into());
        self
    }

    /// On an inbound route, lets in clients with this DNS name or URI, such as a SPIFFE ID. `*` or
    /// `any` lets in every client with a valid chain.
    pub fn allow_peer(mut self, name: impl Into<String>) -> Self {
        self.peers.push(name.into());
        self
    }

    /// Passes only the requests that are listed, each as `GET /path`. A path that ends in `/*` stands
    /// for all below it. The query does not count. Default: every request passes.
    pub fn allow_request(mut self, request: impl Into<String>) -> Self {
        self.requests.push(request.into());
        self
    }

    /// Logs a line for each request or tunnel, with no query, header or body.
    pub fn access_log(self) -> Self {
        Self { access_log: true, ..self }
    }

    /// How many local connections may be open. Further ones wait. Default: 10,000; at most a
    /// million. The limit on open files may allow fewer, and then idle ones make room.
    pub fn max_connections(self, limit: u32) -> Self {
        Self { max_connections: limit.clamp(1, 1_000_000), ..self }
    }

    /// How long a local client may take over the head of a request. Default: 10 s.
    pub fn header_timeout(self, header_timeout: Duration) -> Self {
        Self { header_timeout, ..self }
    }

    /// Timeouts and limits towards the upstreams. A blocking query gets its wait on top of a timeout.
    pub fn options(self, options: Options) -> Self {
        Self {
            options: Options {
                retry_window: options.retry_window.or(Some(RETRY_WINDOW)),
                ..options
            },
            ..self
        }
    }
}

/// Local clients have short timeouts of their own, and should see the cause before those end.
const RETRY_WINDOW: Duration = Duration::from_secs(1);
