//! The envelope of Vault's replies.

use std::fmt;
use std::time::Duration;

use secrecy::SecretString;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::hashicorp::reply::ApiReply;
use crate::hashicorp::wire::{record, undecodable};

/// Data from Vault, with its lease. `Debug` leaves out the data.
#[derive(Clone)]
#[non_exhaustive]
pub struct Secret<T> {
    /// The reply's `data`.
    pub data: T,
    /// Empty if there is no lease.
    pub lease_id: String,
    /// How long the lease lasts.
    pub lease_duration: Duration,
    /// Whether the lease can be extended.
    pub renewable: bool,
    /// What Vault remarked, such as that it shortened a TTL.
    pub warnings: Vec<String>,
    /// The token that a login or a renewal has given.
    pub auth: Option<IssuedToken>,
    /// The token that stands for the real reply, if wrapping was asked for.
    pub wrapping: Option<IssuedToken>,
}

/// A token in a reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IssuedToken {
    /// The secret.
    pub token: SecretString,
    /// A name for it that is no secret.
    pub accessor: String,
    /// How long it lasts. Zero is for ever.
    pub ttl: Duration,
    /// Whether it can be extended.
    pub renewable: bool,
    /// Its policies.
    pub policies: Vec<String>,
    /// How many calls it is good for. Zero is any number.
    pub(super) uses: u64,
}

impl<T> Secret<T> {
    /// For calls that have no place for the rest. Warnings are logged.
    pub(super) fn into_data(self) -> Result<T, Error> {
        if self.wrapping.is_some() {
            let why = "Vault has wrapped the reply, which this call cannot return. Fix: use `read` or `write`";
            return Err(Error::new(ErrorKind::InvalidReply, why));
        }
        log_warnings(&self.warnings);
        Ok(self.data)
    }
}

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret")
            .field("lease_duration", &self.lease_duration)
            .finish_non_exhaustive()
    }
}

pub(super) fn secret<T: DeserializeOwned>(reply: &ApiReply) -> Result<Option<Secret<T>>, Error> {
    #[derive(serde::Deserialize)]
    struct Data<T> {
        data: Option<T>,
    }
    let envelope = reply.json::<Option<Envelope>>()?.unwrap_or_default();
    let has_more =
        envelope.auth.is_some() || envelope.wrap_info.is_some() || !envelope.lease_id.is_empty();
    let data = match reply.json::<Option<Data<T>>>()?.and_then(|it| it.data) {
        Some(data) => data,
        None if has_more => T::deserialize(Value::Null)
            .or_else(|_| T::deserialize(Value::Object(Map::new())))
            .map_err(|error| {
                let advice = ". It holds a token or a lease, and no data. Fix: ask for it as `()`";
                reply.origin.attribute(undecodable(error).adding(advice))
            })?,
        None => {
            log_warnings(&envelope.warnings);
            return Ok(None);
        }
    };
    let issued = |grant: Grant| IssuedToken {
        token: (grant.client_token + &grant.token).into(),
        accessor: grant.accessor,
        ttl: Duration::from_secs(grant.lease_duration.max(grant.ttl)),
        renewable: grant.renewable,
        policies: grant.policies,
        uses: grant.num_uses,
    };
    Ok(Some(Secret {
        data,
        lease_id: envelope.lease_id,
        lease_duration: Duration::from_secs(envelope.lease_duration),
        renewable: envelope.renewable,
        warnings: envelope.warnings,
        auth: envelope.auth.map(issued),
        wrapping: envelope.wrap_info.map(issued),
    }))
}

pub(super) fn log_warnings(warnings: &[String]) {
    for warning in warnings {
        tracing::warn!("Vault warns: {}", printable(warning));
    }
}

record! {
    struct Envelope {
        "lease_id" lease_id: String,
        "lease_duration" lease_duration: u64,
        "renewable" renewable: bool,
        "warnings" warnings: Vec<String>,
        "auth" auth: Option<Grant>,
        "wrap_info" wrap_info: Option<Grant>,
    }

    /// A login has `client_token` and `lease_duration`, where a wrapping has `token` and `ttl`.
    struct Grant {
        "client_token" client_token: String,
        "token" token: String,
        "accessor" accessor: String,
        "lease_duration" lease_duration: u64,
        "ttl" ttl: u64,
        "renewable" renewable: bool,
        "policies" policies: Vec<String>,
        "num_uses" num_uses: u64,
    }
}
