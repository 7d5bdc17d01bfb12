//! Keeps a lease alive, and fetches another before it ends.

use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::client::Vault;
use super::grant::{CALL_TIMEOUT, Term};
use super::secret::{Secret, log_warnings, secret};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::request::ApiRequest;
use crate::refresh::health::HealthRecord;
use crate::refresh::renewal::{Renewal, Renewed, keep_renewing};
use crate::refresh::requests::{Reload, Reloader};
use crate::token::value::{Token, TokenChanges};
use crate::util::time::Timestamp;

/// Where a lease's secret goes.
pub(super) trait Holder: Send + Sync + 'static {
    fn record(&self) -> &HealthRecord;

    fn replace(&self, secret: &Secret<Value>, end: Option<Timestamp>) -> Result<Reload, Error>;
}

/// How a secret is asked for.
#[derive(Clone)]
pub(super) enum Fetch {
    Read(ApiRequest),
    /// Each one makes a new secret.
    Write(ApiRequest),
}

pub(super) struct Lease {
    vault: Vault,
    fetch: Fetch,
    parent_changes: Option<TokenChanges>,
    /// The Vault token that fetched it.
    parent: Option<crate::token::value::Secret>,
    pub(super) secret: Secret<Value>,
}

impl Lease {
    pub(super) async fn fetch(vault: &Vault, fetch: Fetch) -> Result<Self, Error> {
        let (Fetch::Read(request) | Fetch::Write(request)) = &fetch;
        let parent_changes = vault.token().map(Token::subscribe);
        let parent = vault.token().map(Token::secret);
        let found = secret(&request.clone().timeout(CALL_TIMEOUT).send().await?)?;
        let secret: Secret<Value> = found.ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidReply,
                "Vault's reply holds no secret. Fix: check the path",
            )
        })?;
        log_warnings(&secret.warnings);
        Ok(Self { vault: vault.clone(), fetch, parent_changes, parent, secret })
    }

    /// When it ends, by its own TTL or with the token behind it.
    pub(super) fn end(&self) -> Option<Timestamp> {
        if self.is_stored() { None } else { self.term().within(self.vault.token()).end() }
    }

    /// Keeps `holder` supplied, until the result is dropped.
    pub(super) fn keep(self, holder: impl Holder) -> Reloader {
        let lifetime = self.lifetime();
        let (reloader, requests) = Reloader::channel();
        keep_renewing(LeaseRenewal { lease: self, holder }, lifetime, requests);
        reloader
    }

    /// Whether it is read and has no lease, as in KV and for a static role. Vault may replace such
    /// a secret at any time, and only another read shows that.
    fn is_stored(&self) -> bool {
        matches!(self.fetch, Fetch::Read(_)) && self.secret.lease_id.is_empty()
    }

    /// How long it may go without a call to Vault. `None` is for ever.
    fn lifetime(&self) -> Option<Duration> {
        if !self.is_stored() {
            return self.term().within(self.vault.token()).length();
        }
        let hint = until_rotation(&self.secret.data).or(self.term().length());
        Some(hint.unwrap_or(STORED_LIFETIME).clamp(MIN_STORED_LIFETIME, STORED_LIFETIME))
    }

    /// As it was granted at first.
    fn term(&self) -> Term {
        Term::new(self.secret.lease_duration.as_secs(), self.secret.renewable)
    }

    fn has_new_parent(&self) -> bool {
        let both = self.vault.token().zip(self.parent.as_ref());
        both.is_some_and(|(token, parent)| !Arc::ptr_eq(&token.secret(), parent))
    }

    async fn extend(&self) -> Result<Option<Term>, Error> {
        let request = self
            .vault
            .request(Method::PUT, "sys/leases/renew")
            .json(&json!({"lease_id": self.secret.lease_id}));
        let granted =
            secret::<IgnoredAny>(&request.repeatable().timeout(CALL_TIMEOUT).send().await?)?;
        Ok(granted.map(|granted| Term::new(granted.lease_duration.as_secs(), granted.renewable)))
    }
}

struct LeaseRenewal<H> {
    lease: Lease,
    holder: H,
}

impl<H: Holder> Renewal for LeaseRenewal<H> {
    const IS_ASKED_BY_REFUSALS: bool = true;

    fn record(&self) -> &HealthRecord {
        self.holder.record()
    }

    async fn renew(&mut self, replace: bool) -> Result<Renewed, Error> {
        let lease = &self.lease;
        let parent = self.lease.vault.token();
        if !replace && lease.term().renewable && !lease.is_stored() && !lease.has_new_parent() {
            match lease.extend().await {
                Ok(Some(term)) if !term.is_capped(lease.term()) && !lease.has_new_parent() => {
                    let term = term.within(parent);
                    self.holder.record().changed(term.end());
                    return Ok(Renewed { outcome: Reload::Unchanged, lifetime: term.length() });
                }
                Err(error) if error.is_transient() => return Err(error),
                _ => {}
            }
        }
        let next = Lease::fetch(&lease.vault, lease.fetch.clone()).await?;
        let outcome = self.holder.replace(&next.secret, next.end())?;
        let lifetime = next.lifetime();
        self.lease = next;
        Ok(Renewed { outcome, lifetime })
    }

    async fn outdated(&mut self) {
        loop {
            Token::changed(self.lease.parent_changes.as_mut()).await;
            if self.lease.has_new_parent() {
                return;
            }
        }
    }
}

/// What a static role's credentials have left. It counts down from one read to the next.
fn until_rotation(data: &Value) -> Option<Duration> {
    data.get("last_vault_rotation")?;
    // It is negative while a rotation is overdue.
    Some(Duration::from_secs(data.get("ttl")?.as_i64()?.max(0).unsigned_abs()))
}

/// The part of a secret's data that changes only when the secret does.
pub(super) fn without_countdown(data: &Value) -> Value {
    let mut data = data.clone();
    if until_rotation(&data).is_some()
        && let Some(fields) = data.as_object_mut()
    {
        fields.remove("ttl");
    }
    data
}

/// As a lifetime, so a stored secret is read about every ten seconds.
const STORED_LIFETIME: Duration = Duration::from_secs(15);
const MIN_STORED_LIFETIME: Duration = Duration::from_secs(2);
