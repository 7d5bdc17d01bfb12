use std::time::Duration;

use crate::tls::handshake::HANDSHAKE_TIMEOUT;

/// Timeouts and limits, the same for every client.
///
/// | Setting | Default |
/// |---|---|
/// | [`timeout`](Self::timeout) | 60 s; 11 min for the plain HTTP client |
/// | [`connect_timeout`](Self::connect_timeout), [`handshake_timeout`](Self::handshake_timeout) | 5 s each |
/// | [`retry_window`](Self::retry_window) | 5 s; 1 s in the proxy |
/// | [`keepalive`](Self::keepalive) | 10 s |
/// | [`max_connection_age`](Self::max_connection_age) | 30 min |
/// | [`drain_deadline`](Self::drain_deadline) | none |
/// | [`fall_back`](Self::fall_back) | none |
/// | [`max_reply_bytes`](Self::max_reply_bytes) | 64 MiB |
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Option<Duration>,
    pub(crate) connect_timeout: Duration,
    pub(crate) handshake_timeout: Duration,
    pub(crate) retry_window: Option<Duration>,
    pub(crate) keepalive: Duration,
    pub(crate) max_connection_age: Duration,
    pub(crate) drain_deadline: Option<Duration>,
    pub(crate) fall_back: Duration,
    pub(crate) max_reply_bytes: usize,
    /// Takes in as little of an HTTP reply ahead of its reader as its speed allows.
    pub(crate) frugal: bool,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            timeout: None,
            connect_timeout: Duration::from_secs(5),
            handshake_timeout: HANDSHAKE_TIMEOUT,
            retry_window: None,
            keepalive: Duration::from_secs(10),
            max_connection_age: Duration::from_secs(30 * 60),
            drain_deadline: None,
            fall_back: Duration::ZERO,
            max_reply_bytes: 64 << 20,
            frugal: false,
        }
    }

    /// How long a call may take with all its attempts. A blocking query gets its wait on top.
    ///
    /// The plain HTTP client cannot tell a long poll from another request, so its default is
    /// above Consul's longest wait, and its time ends with the response's head.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long resolving a name and opening a TCP connection may take.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// How long a TLS handshake may take.
    pub fn handshake_timeout(self, handshake_timeout: Duration) -> Self {
        Self { handshake_timeout, ..self }
    }

    /// How long after its first failure a call may begin another round of the servers. With
    /// zero, each server is tried once.
    pub fn retry_window(self, retry_window: Duration) -> Self {
        Self { retry_window: Some(retry_window), ..self }
    }

    /// How long a connection may be silent before the peer is probed, and then how long it has
    /// to answer. HTTP/2 and RPC send pings, which also find a process that is frozen. HTTP/1.1 and
    /// tunnels have only TCP's acknowledgements, and take at least 4 s. From 100 ms to 1 h.
    pub fn keepalive(self, interval: Duration) -> Self {
        Self {
            keepalive: interval.clamp(Duration::from_millis(100), Duration::from_secs(3600)),
            ..self
        }
    }

    /// When a connection stops taking new calls, less up to a fifth at random, so that names
    /// are resolved again and load spreads.
    pub fn max_connection_age(self, max_connection_age: Duration) -> Self {
        Self { max_connection_age, ..self }
    }

    /// Cuts connections that still use an old certificate this long after a rotation. Without
    /// it their calls run to their end, except that blocking queries move to a new connection. An
    /// upgraded connection, such as a WebSocket, belongs to its caller and is not cut.
    pub fn drain_deadline(self, deadline: Duration) -> Self {
        Self { drain_deadline: Some(deadline), ..self }
    }

    /// Calls a server that refuses the current certificate with the last one that it accepted, for
    /// at most `limit` after that one was replaced. Zero is off.
    ///
    /// The old certificate and key go with the current roots and revocation lists, and are never
    /// used once they have expired or are revoked. The current certificate is tried again at least
    /// every 5 s, beside the calls, and takes over once it is accepted. Each new certificate costs
    /// one more handshake with each server. Only certificates that are replaced after the client
    /// was built can be fallen back to.
    pub fn fall_back(self, limit: Duration) -> Self {
        Self { fall_back: limit, ..self }
    }

    /// The largest reply that is read into memory. Bodies of the plain HTTP client stream, and
    /// have no limit.
    pub fn max_reply_bytes(self, max_reply_bytes: usize) -> Self {
        Self { max_reply_bytes, ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
