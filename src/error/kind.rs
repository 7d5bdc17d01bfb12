/// The kind of an [`Error`](crate::Error).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The peer refused our certificate.
    CertificateRefused,
    /// We refused the server's certificate.
    ServerUntrusted,
    /// We refused a client: it had no certificate, or one that is not trusted or not allowed.
    ClientUntrusted,
    /// The server does not know our token: it has expired, was revoked, or never existed.
    TokenDead,
    /// The token is missing, or its policies do not allow the call.
    TokenTooWeak,
    /// No connection could be made.
    Unreachable,
    /// Discovery found no server.
    NoServers,
    /// The connection broke during the call.
    ConnectionLost,
    /// The call took longer than its timeout.
    TimedOut,
    /// Vault is sealed.
    Sealed,
    /// The cluster has no leader, or Vault no active node.
    Leaderless,
    /// The server asks us to slow down.
    RateLimited,
    /// The server cannot serve the call just now, for another reason.
    Unavailable,
    /// The server has no such path or object.
    NotFound,
    /// The server answered with another error.
    Rejected,
    /// The server sent us to an origin that is neither listed nor allowed.
    RedirectRefused,
    /// The reply is larger or deeper than the limits.
    ReplyTooLarge,
    /// The reply cannot be understood.
    InvalidReply,
    /// An address, name or argument that was given to freshtls is not valid.
    InvalidInput,
    /// An identity, a token or a setting could not be loaded. See [`Error::finding`](crate::Error::finding).
    Load,
    /// A local address cannot be listened on, or a local file cannot be written.
    Io,
    /// Something that must be known for certain could not be found out.
    Unconfirmed,
}
