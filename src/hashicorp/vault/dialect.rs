//! What Vault's errors mean. Only this file reads their words.

use std::borrow::Cow;

use hyper::StatusCode;
use hyper::header::HeaderName;

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::Dialect;
use crate::hashicorp::consul_outage::{CONSUL_INTERRUPTED, CONSUL_LEADERLESS};
use crate::hashicorp::wire::record;
use crate::util::time::Timestamp;

/// A refusal that a caller acts on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Complaint {
    /// Check-and-set has found another version.
    VersionMismatch,
    /// A PKI role wants this type of key.
    WantsKey(KeyType),
    /// The lifetime would reach beyond the issuer's, which ends at this time.
    IssuerEnds(Timestamp),
    /// The login counts towards a lockout.
    WrongCredentials,
}

#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(
    feature = "commands",
    derive(Debug, clap::ValueEnum, serde::Deserialize),
    serde(rename_all = "lowercase")
)]
pub(crate) enum KeyType {
    P256,
    P384,
    P521,
    Ed25519,
    Rsa2048,
    Rsa3072,
    Rsa4096,
}

#[cfg(feature = "commands")]
impl KeyType {
    /// `None` for a key that we could not make.
    pub(crate) fn of(leaf: &crate::identity::certificate::Certificate) -> Option<Self> {
        use crate::identity::key_kind::KeyKind;

        Some(match leaf.key_kind() {
            KeyKind::Ecdsa(256) => Self::P256,
            KeyKind::Ecdsa(384) => Self::P384,
            KeyKind::Ecdsa(521) => Self::P521,
            KeyKind::Ed25519 => Self::Ed25519,
            KeyKind::Rsa(2048) => Self::Rsa2048,
            KeyKind::Rsa(3072) => Self::Rsa3072,
            KeyKind::Rsa(4096) => Self::Rsa4096,
            _ => return None,
        })
    }
}

impl Complaint {
    pub(super) fn of(error: &Error) -> Option<Self> {
        error.typed_cause()
    }

    fn from_words(words: &str) -> Option<Self> {
        if let Some((_, rest)) = words.split_once("beyond the expiration of the CA certificate at ")
        {
            let end = humantime::parse_rfc3339(rest.split_inclusive('Z').next()?).ok()?;
            return Some(Self::IssuerEnds(end.into()));
        }
        let phrases = [
            ("invalid role or secret ID", Self::WrongCredentials),
            // An older Vault says one of these two.
            ("invalid secret id", Self::WrongCredentials),
            ("invalid secret_id", Self::WrongCredentials),
            ("invalid username or password", Self::WrongCredentials),
            ("failed to bind as user", Self::WrongCredentials),
            ("did not match the current version", Self::VersionMismatch),
            ("keys of type rsa", Self::WantsKey(KeyType::Rsa2048)),
            ("keys of type ec", Self::WantsKey(KeyType::P256)),
            ("keys of type ed25519", Self::WantsKey(KeyType::Ed25519)),
            ("minimum of a 384-bit", Self::WantsKey(KeyType::P384)),
            ("minimum of a 521-bit", Self::WantsKey(KeyType::P521)),
            ("minimum of a 3072-bit", Self::WantsKey(KeyType::Rsa3072)),
            ("minimum of a 4096-bit", Self::WantsKey(KeyType::Rsa4096)),
        ];
        phrases.into_iter().find(|(phrase, _)| words.contains(phrase)).map(|(_, meaning)| meaning)
    }
}

/// We send a certificate's names in both places that a role may read, and Vault warns of the unused one.
#[cfg(feature = "vault-pki")]
pub(super) fn is_about_unused_names(warning: &str) -> bool {
    warning.contains("use_csr_")
}

pub(super) static DIALECT: Dialect = Dialect {
    product: "Vault",
    token_header: HeaderName::from_static("x-vault-token"),
    message,
    judge,
    add_cause: |error, words| error.with_cause(Complaint::from_words(words)),
    own_token: "/v1/auth/token/lookup-self",
    // OpenBao and Vault before 1.17 say just this for a dead token. A policy's denial is a list of errors.
    is_doubtful: |_, error| {
        error.kind() == ErrorKind::TokenTooWeak
            && error.server_message() == Some("permission denied")
    },
};

record! {
    struct Complaints {
        "errors" errors: Vec<String>,
        "warnings" warnings: Vec<String>,
        "sealed" sealed: bool,
    }
}

pub(super) fn message(body: &[u8]) -> Cow<'_, str> {
    match serde_json::from_slice::<Complaints>(body) {
        Ok(complaints) if complaints.sealed => SEALED.into(),
        Ok(complaints) => [complaints.errors, complaints.warnings].concat().join("; ").into(),
        Err(_) => String::from_utf8_lossy(body),
    }
}

fn judge(status: StatusCode, words: &str) -> Option<ErrorKind> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
    Some(match status.as_u16() {
        403 if words.contains("invalid token") => ErrorKind::TokenDead,
        503 if words.contains(SEALED) => ErrorKind::Sealed,
        500 | 503
            if words.contains("active cluster node not found")
                || words.contains("no active Vault instance") =>
        {
            ErrorKind::Leaderless
        }
        500 if words.contains("forwarding request") || words.contains("leadership lost") => {
            ErrorKind::Unavailable
        }
        // The Consul secrets engine says it with 400, and the others and the storage with 500.
        400 | 500
            if says(&BACKEND_DOWN) || says(&CONSUL_LEADERLESS) || says(&CONSUL_INTERRUPTED) =>
        {
            ErrorKind::Unavailable
        }
        // All that it tells when its storage fails while it checks a token or prepares a write.
        500 if words.ends_with("internal error") => ErrorKind::Unavailable,
        412 => ErrorKind::Unavailable,
        _ => return None,
    })
}

const SEALED: &str = "Vault is sealed";
/// Vault passes on the words of Go's network code.
const BACKEND_DOWN: [&str; 7] = [
    "dial tcp",
    "connection refused",
    "connection reset by peer",
    "i/o timeout",
    "broken pipe",
    // After a quoted URL. Without one, it may be about a body of ours that is cut short.
    "\": EOF",
    "\": unexpected EOF",
];
