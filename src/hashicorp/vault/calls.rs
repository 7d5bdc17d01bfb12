//! Vault's typed calls.

use std::fmt;
use std::time::Duration;

use hyper::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::client::Vault;
use super::dialect::message;
use crate::error::call::Error;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::reply::ApiReply;
use crate::hashicorp::request::ApiRequest;
use crate::hashicorp::wire::{nullable, record};

impl Vault {
    /// The state of the first server that answers. Standby and sealed are answers here, not
    /// errors. Needs no token.
    pub async fn health(&self) -> Result<ServerHealth, Error> {
        self.request(Method::GET, "sys/health").send().await?.json()
    }

    /// Reads a path, such as `database/creds/app`. `None` if nothing is there.
    ///
    /// It is retried as any read is. Where each read makes new credentials, a lost reply can leave
    /// a spare lease to expire; [`ApiRequest::at_most_once`] avoids that.
    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<Option<Secret<T>>, Error> {
        self.optional(self.escaped(Method::GET, escape_name(path))).await
    }

    /// Writes `body` to a path. `None` if Vault sends no data back.
    pub async fn write<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &(impl Serialize + ?Sized),
    ) -> Result<Option<Secret<T>>, Error> {
        secret(&self.escaped(Method::POST, escape_name(path)).json(body).send().await?)
    }

    /// The names under a path. Folders end in `/`.
    pub async fn list(&self, path: &str) -> Result<Vec<String>, Error> {
        let listing = self
            .optional::<Listing>(self.escaped(Method::GET, escape_name(path)).query("list", true))
            .await?;
        Ok(listing.map(|listing| listing.data.keys).unwrap_or_default())
    }

    /// Deletes a path.
    pub async fn delete(&self, path: &str) -> Result<(), Error> {
        self.escaped(Method::DELETE, escape_name(path)).send().await.map(drop)
    }

    /// A 404 with no words means "nothing there". One with words is a mistake, such as a wrong mount.
    pub(super) async fn optional<T: DeserializeOwned>(
        &self,
        request: ApiRequest,
    ) -> Result<Option<Secret<T>>, Error> {
        let reply = request.accept(&[404]).send().await?;
        match reply.status() {
            StatusCode::NOT_FOUND if message(reply.bytes()).is_empty() => Ok(None),
            StatusCode::NOT_FOUND => Err(self.api.judge(&reply, None)),
            _ => secret(&reply),
        }
    }
}

fn secret<T: DeserializeOwned>(reply: &ApiReply) -> Result<Option<Secret<T>>, Error> {
    Ok(reply.json::<Option<Envelope<T>>>()?.and_then(|envelope| {
        Some(Secret {
            data: envelope.data?,
            lease_id: envelope.lease_id,
            lease_duration: Duration::from_secs(envelope.lease_duration),
            renewable: envelope.renewable,
            warnings: envelope.warnings,
        })
    }))
}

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
}

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret")
            .field("lease_duration", &self.lease_duration)
            .finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
struct Envelope<T> {
    data: Option<T>,
    #[serde(default, deserialize_with = "nullable")]
    lease_id: String,
    #[serde(default, deserialize_with = "nullable")]
    lease_duration: u64,
    #[serde(default, deserialize_with = "nullable")]
    renewable: bool,
    #[serde(default, deserialize_with = "nullable")]
    warnings: Vec<String>,
}

record! {
    /// The reply of `sys/health`.
    #[derive(Debug)]
    pub struct ServerHealth {
        /// Whether Vault has been initialised.
        "initialized" initialized: bool,
        /// Whether this server is sealed.
        "sealed" sealed: bool,
        /// Whether this server is not the active one.
        "standby" standby: bool,
        /// Vault's version.
        "version" version: String,
        /// Empty while sealed.
        "cluster_name" cluster_name: String,
    }

    struct Listing {
        "keys" keys: Vec<String>,
    }
}
