//! Any dynamic secret, kept alive.

use std::fmt;
use std::sync::{Arc, Mutex};

use hyper::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

use super::client::Vault;
use super::lease::{Fetch, Holder, Lease, without_countdown};
use super::secret::Secret;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::error::printable::printable;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::wire::undecodable;
use crate::refresh::health::{Health, HealthRecord};
use crate::refresh::requests::{Reload, Reloader};
use crate::util::sync::lock;
use crate::util::time::Timestamp;

impl Vault {
    /// Reads a dynamic secret, such as `database/creds/app`, and keeps it alive for as long as a
    /// clone of the result exists.
    ///
    /// Its lease is renewed at about two thirds of its TTL. A new secret is fetched at the maximum
    /// TTL, and as soon as this client's token changes, since a lease dies with the token that
    /// fetched it. The old one is left to expire, so the program has time to move.
    ///
    /// A secret that has no lease, such as a static role's, is read again about every 10 s, and
    /// more often as its rotation nears. For KV, [`Kv::watch`](super::kv::Kv::watch) is the better fit.
    /// For a secret that a client should send, use [`lease_token`](Self::lease_token).
    ///
    /// # Errors
    /// When the first secret cannot be fetched, or does not fit `T`.
    pub async fn lease<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        path: &str,
    ) -> Result<Leased<T>, Error> {
        Leased::start(self, path, Fetch::Read(self.escaped(Method::GET, escape_name(path)))).await
    }

    /// The same for a secret that is asked for by a write, such as `aws/sts/app`.
    ///
    /// # Errors
    /// As for [`lease`](Self::lease).
    pub async fn lease_with<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        path: &str,
        body: &(impl Serialize + ?Sized),
    ) -> Result<Leased<T>, Error> {
        let request = self.escaped(Method::POST, escape_name(path)).json(body);
        Leased::start(self, path, Fetch::Write(request)).await
    }
}

/// A dynamic secret that stays valid. `Debug` leaves it out.
pub struct Leased<T> {
    path: String,
    secrets: watch::Receiver<Arc<Secret<T>>>,
    record: Arc<HealthRecord>,
    reloader: Reloader,
}

impl<T: DeserializeOwned + Send + Sync + 'static> Leased<T> {
    async fn start(vault: &Vault, path: &str, fetch: Fetch) -> Result<Self, Error> {
        let lease = Lease::fetch(vault, fetch).await?;
        let path = printable(path);
        let record = Arc::new(HealthRecord::new(format!("lease \"{path}\""), lease.end()));
        let first = typed(&lease.secret).map_err(|error| error.within(record.subject()))?;
        let (sender, secrets) = watch::channel(first);
        let holder = Publisher {
            sender,
            record: record.clone(),
            latest: Mutex::new(without_countdown(&lease.secret.data)),
        };
        Ok(Self { path, secrets, record, reloader: lease.keep(holder) })
    }
}

impl<T> Leased<T> {
    /// The secret in use.
    pub fn current(&self) -> Arc<Secret<T>> {
        self.secrets.borrow().clone()
    }

    /// Waits for a secret that this clone has not seen, and returns the latest. Cancel safe.
    pub async fn changed(&mut self) -> Arc<Secret<T>> {
        if self.secrets.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        self.secrets.borrow_and_update().clone()
    }

    /// Fetches another, for when this one has been refused. If that keeps happening, Vault is asked
    /// ever less often, and the result is `Unchanged` in between.
    ///
    /// # Errors
    /// When Vault does not give one. Retries go on.
    pub async fn reload(&self) -> Result<Reload, LoadError> {
        self.reloader.reload(self.record.subject()).await
    }

    /// How its renewals have gone, and when it expires.
    pub fn health(&self) -> Health {
        self.record.health()
    }
}

impl<T> Clone for Leased<T> {
    fn clone(&self) -> Self {
        Self {
            path: self.path.clone(),
            secrets: self.secrets.clone(),
            record: self.record.clone(),
            reloader: self.reloader.clone(),
        }
    }
}

impl<T> fmt::Debug for Leased<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leased").field("path", &self.path).finish_non_exhaustive()
    }
}

#[cfg(feature = "prometheus")]
impl crate::metrics::collector::Collector {
    /// Adds a dynamic secret, under its path.
    pub fn lease<T>(self, leased: &Leased<T>) -> Self {
        self.other("lease", &leased.path, &leased.record)
    }
}

struct Publisher<T> {
    sender: watch::Sender<Arc<Secret<T>>>,
    record: Arc<HealthRecord>,
    latest: Mutex<Value>,
}

impl<T: DeserializeOwned + Send + Sync + 'static> Holder for Publisher<T> {
    fn record(&self) -> &HealthRecord {
        &self.record
    }

    fn replace(&self, secret: &Secret<Value>, end: Option<Timestamp>) -> Result<Reload, Error> {
        let next = typed(secret)?;
        let data = without_countdown(&secret.data);
        // A secret with no lease is read again and again, and is often the same.
        let is_same = secret.lease_id.is_empty() && *lock(&self.latest) == data;
        if is_same && end == self.record.health().expires_at() {
            self.record.unchanged();
        } else {
            self.record.changed(end);
        }
        if is_same {
            return Ok(Reload::Unchanged);
        }
        *lock(&self.latest) = data;
        self.sender.send_replace(next);
        tracing::info!("{} has a new secret", self.record.subject());
        Ok(Reload::Changed)
    }
}

fn typed<T: DeserializeOwned>(secret: &Secret<Value>) -> Result<Arc<Secret<T>>, Error> {
    let Secret { data, lease_id, lease_duration, renewable, warnings, auth, wrapping } =
        secret.clone();
    let data = T::deserialize(data).map_err(undecodable)?;
    Ok(Arc::new(Secret { data, lease_id, lease_duration, renewable, warnings, auth, wrapping }))
}
