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
    /// The server cannot serve the call just now, for another reason, such as that Vault cannot
    /// reach its storage or the server behind a secrets engine.
    Unavailable,
    /// The server has no such path or object.
    NotFound,
    /// The server answered with another error.
    Rejected,
    /// The server sent us to an origin that is neither listed nor allowed. That may pass: Vault's
    /// standby does it between the death of the active node and the election of the next.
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
    /// A check-and-set found that somebody else has written meanwhile, and wrote nothing.
    Conflict,
}

impl ErrorKind {
    /// A name for logs and metrics, which does not change between releases.
    pub fn name(self) -> &'static str {
        match self {
            Self::CertificateRefused => "certificate_refused",
            Self::ServerUntrusted => "server_untrusted",
            Self::ClientUntrusted => "client_untrusted",
            Self::TokenDead => "token_dead",
            Self::TokenTooWeak => "token_too_weak",
            Self::Unreachable => "unreachable",
            Self::NoServers => "no_servers",
            Self::ConnectionLost => "connection_lost",
            Self::TimedOut => "timed_out",
            Self::Sealed => "sealed",
            Self::Leaderless => "leaderless",
            Self::RateLimited => "rate_limited",
            Self::Unavailable => "unavailable",
            Self::NotFound => "not_found",
            Self::Rejected => "rejected",
            Self::RedirectRefused => "redirect_refused",
            Self::ReplyTooLarge => "reply_too_large",
            Self::InvalidReply => "invalid_reply",
            Self::InvalidInput => "invalid_input",
            Self::Load => "load",
            Self::Io => "io",
            Self::Unconfirmed => "unconfirmed",
            Self::Conflict => "conflict",
        }
    }
}
