//! What Consul's errors mean.

use hyper::StatusCode;
use hyper::header::HeaderName;

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::Dialect;
use crate::hashicorp::consul_outage::{CONSUL_INTERRUPTED, CONSUL_LEADERLESS};

/// A refusal that a caller acts on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Complaint {
    AclsOff,
    AccessorInUse,
    NoSuchToken,
    ConnectOff,
    NoWarningThreshold,
}

impl Complaint {
    pub(super) fn of(error: &Error) -> Option<Self> {
        error.typed_cause()
    }

    fn from_words(words: &str) -> Option<Self> {
        let phrases = [
            ("ACL support disabled", Self::AclsOff),
            ("already in use", Self::AccessorInUse),
            ("Cannot find token", Self::NoSuchToken),
            ("Connect must be enabled", Self::ConnectOff),
            ("unknown field \"FailuresBeforeWarning\"", Self::NoWarningThreshold),
        ];
        phrases.into_iter().find(|(phrase, _)| words.contains(phrase)).map(|(_, meaning)| meaning)
    }
}

pub(super) static DIALECT: Dialect = Dialect {
    product: "Consul",
    token_header: HeaderName::from_static("x-consul-token"),
    message: String::from_utf8_lossy,
    judge,
    add_cause: |error, words| error.with_cause(Complaint::from_words(words)),
    own_token: "/v1/acl/token/self",
    // Below `acl/`, the servers have answered themselves, and maybe about another token.
    is_doubtful: |path, error| {
        error.kind() == ErrorKind::TokenDead && !path.starts_with("/v1/acl/")
    },
};

/// Consul answers 500 for almost anything, and prefixes what it forwards, so the words decide.
fn judge(status: StatusCode, words: &str) -> Option<ErrorKind> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
    Some(match status.as_u16() {
        403 | 500 if words.ends_with("ACL not found") => ErrorKind::TokenDead,
        500 | 503 if CONSUL_LEADERLESS.iter().any(|phrase| words.ends_with(phrase)) => {
            ErrorKind::Leaderless
        }
        // The limiters run before the handler.
        429 | 503 if says(&["rate limit exceeded", "too many concurrent connections"]) => {
            ErrorKind::RateLimited
        }
        500 if words.ends_with("Permission denied") => ErrorKind::TokenTooWeak,
        500 if says(&["Unknown service", "Unknown check", "does not have associated TTL"]) => {
            ErrorKind::NotFound
        }
        500 if says(&CONSUL_INTERRUPTED)
            || says(&["EOF", "connection re", "stream closed", "i/o timeout"]) =>
        {
            ErrorKind::Unavailable
        }
        _ => return None,
    })
}
