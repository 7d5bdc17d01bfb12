//! What logins, leases and certificates share: Vault's grants, and the wait for one.

use std::time::{Duration, SystemTime};

use hyper::Method;
use secrecy::ExposeSecret;
use serde::de::IgnoredAny;
use serde_json::json;

use super::client::Vault;
use super::secret::secret;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::wire::record;
use crate::refresh::renewal::Renewed;
use crate::token::value::{Secret, Token, TokenSender, validate};
use crate::util::time::Timestamp;

/// How long Vault has granted a token or a lease for.
#[derive(Clone, Copy)]
pub(super) struct Term {
    /// Zero is for ever.
    seconds: u64,
    pub(super) renewable: bool,
    /// How many calls a token is good for. Zero is any number.
    pub(super) uses: u64,
}

impl Term {
    pub(super) fn new(seconds: u64, renewable: bool) -> Self {
        Self { seconds: seconds.min(u32::MAX.into()), renewable, uses: 0 }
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
    pub(super) fn within(self, parent: Option<&Token>) -> Self {
        let left = parent.and_then(|parent| parent.health().expires_at()?.remaining());
        let shorter = left.filter(|left| self.length().is_none_or(|own| *left < own));
        shorter.map_or(self, |left| Self { seconds: left.as_secs().max(1), ..self })
    }
}

record! {
    /// What a token learns of itself.
    pub(crate) struct OwnToken {
        /// The seconds that it has left. Zero is for ever.
        "ttl" ttl: u64,
        "creation_ttl" creation_ttl: u64,
        "period" period: u64,
        "renewable" renewable: bool,
        /// `service` or `batch`.
        "type" kind: String,
        /// The calls that it has left. Zero is any number, and this call may have been the last.
        "num_uses" num_uses: i64,
    }
}

impl Vault {
    pub(crate) async fn look_up_own_token(&self) -> Result<OwnToken, Error> {
        let request = self.request(Method::GET, "auth/token/lookup-self").timeout(CALL_TIMEOUT);
        let found = secret::<OwnToken>(&request.send().await?)?;
        let empty = || Error::new(ErrorKind::InvalidReply, "Vault has told nothing of the token");
        Ok(found.ok_or_else(empty)?.data)
    }

    /// Renews the token, and returns its new end. `None` is never.
    #[cfg(feature = "commands")]
    pub(crate) async fn extend_own_token(&self) -> Result<Option<Timestamp>, Error> {
        Ok(self.renew_own_token().await?.end())
    }

    pub(super) async fn renew_own_token(&self) -> Result<Term, Error> {
        let request = self.request(Method::POST, "auth/token/renew-self").json(&json!({}));
        // Its only warning is of a TTL that was cut short, which the caller sees.
        Ok(authenticated(secret(&request.repeatable().timeout(CALL_TIMEOUT).send().await?)?)?.1)
    }
}

pub(super) fn authenticated(
    reply: Option<super::secret::Secret<IgnoredAny>>,
) -> Result<(Secret, Term), Error> {
    let auth = reply.and_then(|reply| reply.auth);
    let secret = issued(auth.as_ref().map_or("", |auth| auth.token.expose_secret()))?;
    // A renewal is a call too, and would take the only one.
    let term = auth.map_or(Term::new(0, false), |auth| Term {
        uses: auth.uses,
        ..Term::new(auth.ttl.as_secs(), auth.renewable && auth.uses != 1)
    });
    Ok((secret, term))
}

fn issued(token: &str) -> Result<Secret, Error> {
    validate(token).map_err(|_| {
        Error::new(
            ErrorKind::InvalidReply,
            "Vault's reply holds no token. Fix: check the mount's type",
        )
    })
}

/// A silent server must not use up the time that is left for renewing.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(15);
