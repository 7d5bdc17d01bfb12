//! A Consul token that is leased from Vault.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::json;
use tokio::sync::watch;

use super::Vault;
use super::login::CALL_TIMEOUT;
use crate::health::Ledger;
use crate::http::Method;
use crate::http::api::escape_name;
use crate::renewal::{self, Renewal, Renewed};
use crate::token::{Secret, validate};
use crate::wire::record;
use crate::{Error, ErrorKind, Timestamp, Token, TokenSender};

impl Vault {
    /// Leases a Consul token from `<mount>/creds/<role>`, and keeps it alive for as long as a
    /// clone of it exists. That path is its name in logs and metrics.
    ///
    /// A lease dies with the Vault token that fetched it, whatever its own TTL. So a new one is
    /// fetched as soon as this client's token changes, while the old one still works; and also
    /// at its maximum TTL, and when Consul calls it dead.
    ///
    /// # Errors
    /// When the first lease cannot be fetched.
    pub async fn lease_consul_token(&self, mount: &str, role: &str) -> Result<Token, Error> {
        let path = format!("{}/creds/{role}", mount.trim_matches('/'));
        let parent_changes = self.token().map(Token::subscribe);
        let (secret, lease) = fetch(self, &path).await?;
        let term = lease.term.within(self.token());
        let sender = TokenSender::new(&path, secret, term.end());
        let holder =
            Holder { vault: self.clone(), path, sender: sender.clone(), parent_changes, lease };
        Ok(sender.token(Some(renewal::spawn(holder, term.length()))))
    }
}

struct Holder {
    vault: Vault,
    path: String,
    sender: TokenSender,
    parent_changes: Option<watch::Receiver<Secret>>,
    lease: Lease,
}

struct Lease {
    id: String,
    term: Term,
    /// The Vault token that fetched it.
    parent: Option<Secret>,
}

impl Holder {
    fn has_new_parent(&self) -> bool {
        self.vault
            .token()
            .zip(self.lease.parent.as_ref())
            .is_some_and(|(token, parent)| !Arc::ptr_eq(&token.secret(), parent))
    }
}

impl Renewal for Holder {
    fn ledger(&self) -> &Ledger {
        self.sender.ledger()
    }

    async fn renew(&mut self, replace: bool) -> Result<Renewed, Error> {
        if !replace && self.lease.term.renewable && !self.has_new_parent() {
            let request = self
                .vault
                .request(Method::PUT, "sys/leases/renew")
                .json(&json!({"lease_id": self.lease.id}));
            let granted = request
                .repeatable()
                .timeout(CALL_TIMEOUT)
                .send()
                .await
                .and_then(|reply| reply.json::<Granted>());
            match granted.map(|granted| Term::new(granted.lease_duration, granted.renewable)) {
                Ok(term) if !term.is_capped(self.lease.term) => {
                    return Ok(term
                        .within(self.vault.token())
                        .publish(&self.sender, self.sender.token(None).secret()));
                }
                Err(error) if error.is_passing() => return Err(error),
                _ => {}
            }
        }
        let secret;
        (secret, self.lease) = fetch(&self.vault, &self.path).await?;
        Ok(self.lease.term.within(self.vault.token()).publish(&self.sender, secret))
    }

    async fn outdated(&mut self) {
        loop {
            Token::changed(self.parent_changes.as_mut()).await;
            if self.has_new_parent() {
                return;
            }
        }
    }
}

async fn fetch(vault: &Vault, path: &str) -> Result<(Secret, Lease), Error> {
    let parent = vault.token().map(Token::secret);
    let granted: Granted =
        vault.escaped(Method::GET, escape_name(path)).timeout(CALL_TIMEOUT).send().await?.json()?;
    let term = Term::new(granted.lease_duration, granted.renewable);
    Ok((issued(&granted.data.token)?, Lease { id: granted.lease_id, term, parent }))
}

record! {
    struct Granted {
        "lease_id" lease_id: String,
        "lease_duration" lease_duration: u64,
        "renewable" renewable: bool,
        "data" data: Credentials,
    }

    struct Credentials {
        "token" token: String,
    }
}

/// How long Vault has granted a token or a lease for.
#[derive(Clone, Copy)]
pub(super) struct Term {
    /// Zero is for ever.
    seconds: u64,
    pub(super) renewable: bool,
}

impl Term {
    pub(super) fn new(seconds: u64, renewable: bool) -> Self {
        Self { seconds: seconds.min(u32::MAX.into()), renewable }
    }

    pub(super) fn length(self) -> Option<Duration> {
        (self.seconds > 0).then(|| Duration::from_secs(self.seconds))
    }

    pub(super) fn end(self) -> Option<Timestamp> {
        self.length().map(|length| (SystemTime::now() + length).into())
    }

    /// A renewal that is shorter than the first grant has met the maximum TTL.
    pub(super) fn is_capped(self, first: Self) -> bool {
        self.seconds < first.seconds
    }

    pub(super) fn publish(self, sender: &TokenSender, secret: Secret) -> Renewed {
        Renewed { outcome: sender.publish(secret, self.end()), lifetime: self.length() }
    }

    /// Cut to what is left of the token that the lease depends on.
    fn within(self, parent: Option<&Token>) -> Self {
        let left = parent.and_then(|parent| parent.health().expires_at()?.remaining());
        let shorter = left.filter(|left| self.length().is_none_or(|own| *left < own));
        shorter.map_or(self, |left| Self { seconds: left.as_secs().max(1), ..self })
    }
}

pub(super) fn issued(token: &str) -> Result<Secret, Error> {
    validate(token).map_err(|_| {
        Error::new(
            ErrorKind::InvalidReply,
            "Vault's reply holds no token. Fix: check the mount's type",
        )
    })
}
