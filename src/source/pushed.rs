//! An identity that the program supplies. Vault PKI and Consul Connect push through it too.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use tokio::time::{sleep, timeout};

use super::credentials::Credentials;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::identity::admission::Merge;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::provider::default_provider;
use crate::identity::store::Store;
use crate::identity::update::Update;
use crate::refresh::health::FailedAttempt;
use crate::refresh::part::Part;
use crate::refresh::requests::Reload;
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
        first: Credentials,
    ) -> Result<(Self, CredentialsSender), LoadError> {
        let failed = |finding| LoadError::new(Store::subject(name), finding);
        if !first.has_ca() {
            let fix = "add them to the first push";
            let cause = "no CA certificates were pushed";
            return Err(failed(Finding::critical(Fault::Empty, cause, fix)));
        }
        let provider = first.provider.clone().unwrap_or_else(default_provider);
        let update =
            parse(first, provider.clone()).await.and_then(Update::whole).map_err(failed)?;
        let first = Generation::empty(provider).with(&update, Timestamp::now());
        let name = name.to_owned();
        let store = blocking(move || Store::open(&name, first)).await.map_err(failed)?;
        store.log_expiries();
        let sender = CredentialsSender { store, sequence: Arc::default() };
        Ok((Self::new(sender.store.clone()), sender))
    }
}

/// Replaces the credentials of a [`Keyloader::pushed`].
#[derive(Clone, Debug)]
pub struct CredentialsSender {
    store: Arc<Store>,
    sequence: Arc<PushSequence>,
}

/// Numbers the pushes as they begin.
#[derive(Debug, Default)]
struct PushSequence {
    begun: AtomicU64,
    /// The latest push that was not valid yet. Only that one is held.
    held: AtomicU64,
}

impl CredentialsSender {
    /// Checks `next` and puts all of it to use, or none. Once this returns, no new request uses an
    /// older certificate. A push that is cancelled may still take effect, but never over a later one.
    ///
    /// # Errors
    /// When `next` is not usable. The last good generation stays in use, and the fault shows in
    /// the status, the metrics and the log until a good push names that [`Part`]. A certificate that
    /// is not valid yet is also held, and used from the second that it is valid, unless a later one
    /// is in use by then.
    pub async fn set(&self, next: Credentials) -> Result<Reload, LoadError> {
        let failed = |finding| LoadError::new(self.store.record().subject(), finding);
        let number = self.next_number();
        let parsed = parse(next, self.store.current().provider().clone()).await;
        let update =
            parsed.map_err(failed).inspect_err(|error| self.store.record().failed(error))?;
        let outcome = apply(self.store.clone(), update.clone(), number).await;
        if is_early(&outcome) {
            spawn_logged(hold(Arc::downgrade(&self.store), self.sequence.clone(), update, number));
        }
        outcome.map_err(failed)
    }

    /// Shows in the status, the metrics and the log that the program could not get this part. That
    /// stands until a good push names the part. `cause` must hold no secret.
    pub fn report_failure_of(&self, part: Part, cause: impl Display) {
        self.record_failure(part, FailedAttempt::reported(self.store.record().subject(), cause));
    }

    pub(super) fn record_failure(&self, part: Part, failure: FailedAttempt) {
        self.store.record().record_attempt(self.next_number(), &[], vec![failure.of(part)]);
    }

    fn next_number(&self) -> u64 {
        self.sequence.begun.fetch_add(1, Relaxed) + 1
    }
}

/// Outside any lock and with a deadline, since an external key may hang.
async fn parse(next: Credentials, provider: Arc<CryptoProvider>) -> Result<Update, Finding> {
    let Some(first_part) = next.first_part() else {
        let fix = "push a certificate, CA certificates or revocation lists";
        return Err(Finding::critical(Fault::Empty, "nothing was pushed", fix));
    };
    let parsed = timeout(PARSE_LIMIT, blocking(move || next.parse(&provider))).await;
    Ok(parsed.unwrap_or_else(|_| {
        let cause = "checking what was pushed has hung for 10 s";
        let fix = "check the device or service that holds the key";
        Update::failed(first_part, Finding::critical(Fault::Unreadable, cause, fix))
    }))
}

async fn apply(store: Arc<Store>, update: Update, number: u64) -> Result<Reload, Finding> {
    let outcome = blocking(move || store.apply(update, number, Merge::AllOrNothing)).await;
    outcome.map_err(|faults| faults.first)
}

/// Offers a push each second until it is valid, or a later one has replaced it.
async fn hold(store: Weak<Store>, sequence: Arc<PushSequence>, update: Update, number: u64) {
    sequence.held.fetch_max(number, Relaxed);
    loop {
        sleep(Duration::from_secs(1)).await;
        let Some(store) = store.upgrade().filter(|_| sequence.held.load(Relaxed) == number) else {
            return;
        };
        if !is_early(&apply(store, update.clone(), number).await) {
            return;
        }
    }
}

fn is_early(outcome: &Result<Reload, Finding>) -> bool {
    outcome.as_ref().is_err_and(|finding| finding.fault() == Fault::NotYetValid)
}

const PARSE_LIMIT: Duration = Duration::from_secs(10);
