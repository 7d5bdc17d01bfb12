//! An identity that the program supplies. Vault PKI and Consul Connect push through it too.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use tokio::time::{sleep, timeout};

use super::credentials::Credentials;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::identity::crl::CrlFile;
use crate::identity::generation::{Generation, Halves};
use crate::identity::keyloader::Keyloader;
use crate::identity::provider::default_provider;
use crate::identity::store::{SourceHealth, Store};
use crate::refresh::follow::Judgement;
use crate::refresh::requests::Reload;
use crate::util::sync::lock;
use crate::util::task::{blocking, spawn_logged};
use crate::util::time::Timestamp;

impl Keyloader {
    /// An identity that the program replaces through the returned sender, with nothing on disk.
    /// It has the same checks, status and metrics as one from files. `name` is for logs and metrics.
    ///
    /// ```no_run
    /// # async fn run(chain: String, key: String, ca: String) -> Result<(), freshtls::LoadError> {
    /// # let (next_chain, next_key) = (chain.clone(), key.clone());
    /// use freshtls::{Credentials, Keyloader};
    ///
    /// let first = Credentials::new().certificate(chain, key).ca(ca);
    /// let (keys, sender) = Keyloader::pushed("web", first).await?;
    /// sender.set(Credentials::new().certificate(next_chain, next_key)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// When `first` is not usable, or has no CA.
    pub async fn pushed(
        name: &str,
        mut first: Credentials,
    ) -> Result<(Self, CredentialsSender), LoadError> {
        let failed = |finding| LoadError::new(Store::subject(name), finding);
        let provider = first.provider.clone().unwrap_or_else(default_provider);
        let crls = first.inherit_crls(&[]);
        let halves = parse(first, provider.clone(), true).await.map_err(failed)?;
        let (name, first) =
            (name.to_owned(), Generation::empty(provider).with(&halves, Timestamp::now()));
        let store = blocking(move || Store::open(&name, first)).await.map_err(failed)?;
        store.log_expiries();
        let sender = CredentialsSender { store, order: Arc::default() };
        *lock(&sender.order.crls) = crls;
        Ok((Self::new(sender.store.clone(), None), sender))
    }
}

/// Replaces the credentials of a [`Keyloader::pushed`].
#[derive(Clone, Debug)]
pub struct CredentialsSender {
    store: Arc<Store>,
    order: Arc<Order>,
}

/// Keeps pushes in the order in which they began.
#[derive(Debug, Default)]
struct Order {
    begun: AtomicU64,
    /// The latest push that was not valid yet. Only that one is held.
    held: AtomicU64,
    /// Held from reading the current generation until the next is published.
    published: Mutex<Published>,
    /// The revocation lists in use.
    crls: Mutex<Vec<Arc<CrlFile>>>,
}

/// The number of the push that each half in use came from.
#[derive(Debug, Default)]
struct Published {
    chain: u64,
    trust: u64,
}

#[derive(Clone)]
struct Push {
    number: u64,
    halves: Halves,
    crls: Vec<Arc<CrlFile>>,
}

impl CredentialsSender {
    /// Checks `next` and puts it to use. Once this returns, no new request uses an older
    /// certificate. A push that is cancelled may still take effect, but never over a later one.
    ///
    /// # Errors
    /// When `next` is not usable. The last good generation stays in use, and the fault shows in
    /// the status, the metrics and the log. A certificate that is not valid yet is also held, and
    /// used from the second that it is valid, unless a later one is in use by then.
    pub async fn set(&self, next: Credentials) -> Result<Reload, LoadError> {
        self.offer(next).await.inspect_err(|error| self.store.record().failed(error))
    }

    /// Shows in the status, the metrics and the log that the program could not get new
    /// credentials. The next push that works clears it. `cause` must hold no secret.
    pub fn report_failure(&self, cause: impl Display) {
        self.store.record().renewal_failed(&cause);
    }

    /// As [`set`](Self::set), for a source that records its own failures.
    pub(crate) async fn offer(&self, mut next: Credentials) -> Result<Reload, LoadError> {
        let failed = |finding| LoadError::new(self.store.record().subject(), finding);
        let number = self.order.begun.fetch_add(1, Relaxed) + 1;
        let crls = next.inherit_crls(&lock(&self.order.crls));
        let halves =
            parse(next, self.store.current().provider().clone(), false).await.map_err(failed)?;
        let push = Push { number, halves, crls };
        let outcome = self.publish(push.clone()).await;
        if is_early(&outcome) {
            spawn_logged(hold(Arc::downgrade(&self.store), self.order.clone(), push));
        }
        outcome.map_err(failed)
    }

    async fn publish(&self, push: Push) -> Result<Reload, Finding> {
        let (Self { store, order }, Push { number, mut halves, crls }) = (self.clone(), push);
        blocking(move || {
            let mut published = lock(&order.published);
            halves.chain.take_if(|_| published.chain > number);
            halves.trust.take_if(|_| published.trust > number);
            if halves.chain.is_none() && halves.trust.is_none() {
                return Ok(Reload::Unchanged);
            }
            let admitted =
                store.admit(store.current().with(&halves, Timestamp::now()), Judgement::Final)?;
            if halves.chain.is_some() {
                published.chain = number;
            }
            if halves.trust.is_some() {
                published.trust = number;
                *lock(&order.crls) = crls;
            }
            Ok(store.publish(admitted, SourceHealth::Sound))
        })
        .await
    }
}

/// Outside any lock and with a deadline, since an external key may hang.
async fn parse(
    next: Credentials,
    provider: Arc<CryptoProvider>,
    is_first: bool,
) -> Result<Halves, Finding> {
    let parsed = timeout(PARSE_LIMIT, blocking(move || next.parse(&provider, is_first))).await;
    parsed.unwrap_or_else(|_| {
        let cause = "checking what was pushed has hung for 10 s";
        Err(Finding::critical(
            Fault::Unreadable,
            cause,
            "check the device or service that holds the key",
        ))
    })
}

/// Offers `push` each second until it is valid, or a later one has replaced it.
async fn hold(store: Weak<Store>, order: Arc<Order>, push: Push) {
    order.held.fetch_max(push.number, Relaxed);
    loop {
        sleep(Duration::from_secs(1)).await;
        let Some(store) = store.upgrade().filter(|_| order.held.load(Relaxed) == push.number)
        else {
            return;
        };
        if !is_early(&CredentialsSender { store, order: order.clone() }.publish(push.clone()).await)
        {
            return;
        }
    }
}

fn is_early(outcome: &Result<Reload, Finding>) -> bool {
    outcome.as_ref().is_err_and(|finding| finding.fault() == Fault::NotYetValid)
}

const PARSE_LIMIT: Duration = Duration::from_secs(10);
