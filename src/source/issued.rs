//! An identity that a server issues, and that is fetched again on the shared schedule.

use std::sync::Arc;
use std::time::Duration;

use super::credentials::Credentials;
use super::pushed::CredentialsSender;
use crate::error::call::Error;
use crate::error::finding::LoadError;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::store::Store;
use crate::refresh::health::{FailedAttempt, HealthRecord};
use crate::refresh::part::Part;
use crate::refresh::renewal::{Renewal, Renewed, keep_renewing};
use crate::refresh::requests::{Reload, Reloader};
use crate::util::time::Timestamp;

pub(crate) trait Issuer: Send + 'static {
    fn fetch(
        &mut self,
        current: &Generation,
    ) -> impl Future<Output = Result<Credentials, Error>> + Send;

    /// Waits until the server has something new, if it can tell. Cancel safe.
    fn outdated(&mut self) -> impl Future<Output = ()> + Send;

    /// When what was fetched last stops working, if that is known and may come before it expires.
    fn revoked_at(&self) -> Option<Timestamp> {
        None
    }
}

/// Begins with `first`, and keeps asking `issuer` for as long as the keyloader exists.
pub(crate) async fn keep_issued(
    name: &str,
    first: Credentials,
    issuer: impl Issuer,
    sighup: bool,
) -> Result<Keyloader, LoadError> {
    let (reloader, requests) = Reloader::with_sighup(sighup)
        .map_err(|finding| LoadError::new(Store::subject(name), finding))?;
    let (keys, sender) = Keyloader::pushed(name, first).await?;
    let renewal = Reissue { issuer, sender, store: keys.store().clone() };
    let lifetime = renewal.lifetime();
    keep_renewing(renewal, lifetime, requests);
    Ok(keys.with_source(reloader))
}

struct Reissue<I> {
    issuer: I,
    sender: CredentialsSender,
    store: Arc<Store>,
}

impl<I: Issuer> Renewal for Reissue<I> {
    const RECORDS_FAILURES: bool = true;

    fn record(&self) -> &HealthRecord {
        self.store.record()
    }

    async fn renew(&mut self, _replace: bool) -> Result<Renewed, Error> {
        let next = self.issuer.fetch(&self.store.current()).await.inspect_err(|error| {
            let failure =
                FailedAttempt::new(format_args!("renew {}", self.record().subject()), error);
            self.sender.record_failure(Part::Certificate, failure);
        })?;
        let outcome = self.sender.set(next).await?;
        // An issuer that keeps giving the same certificate must not be asked ever faster.
        let shortest =
            if outcome == Reload::Unchanged { MIN_UNCHANGED_LIFETIME } else { Duration::ZERO };
        Ok(Renewed { outcome, lifetime: self.lifetime().map(|left| left.max(shortest)) })
    }

    async fn outdated(&mut self) {
        self.issuer.outdated().await;
    }
}

impl<I: Issuer> Reissue<I> {
    /// From now rather than from NotBefore, which issuers backdate. Its chain may end before the leaf.
    fn lifetime(&self) -> Option<Duration> {
        let current = self.store.current();
        current.leaf()?;
        let end = current.not_after().min(self.issuer.revoked_at().unwrap_or(Timestamp::MAX));
        Some(end.remaining().unwrap_or_default())
    }
}

const MIN_UNCHANGED_LIFETIME: Duration = Duration::from_secs(15);
