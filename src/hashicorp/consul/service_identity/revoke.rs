//! Revokes tokens in the background, until Consul confirms.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::Retryable;
use hyper::Method;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::consul::client::Consul;
use crate::hashicorp::consul::dialect::Complaint;
use crate::refresh::health::{FailedAttempt, HealthRecord};
use crate::token::value::{Secret, Token};
use crate::util::backoff::Backoff;
use crate::util::sync::lock;
use crate::util::task::spawn_logged;

/// A revocation that is under way. Dropping it does not stop it.
#[derive(Clone, Debug)]
pub struct Revocation {
    done: CancellationToken,
    _running: Arc<Revoker>,
}

impl Revocation {
    /// Waits until Consul has confirmed that the token is gone, for however long. Cancel safe.
    pub async fn confirmed(&self) {
        self.done.cancelled().await
    }

    /// Whether it has.
    pub fn is_confirmed(&self) -> bool {
        self.done.is_cancelled()
    }
}

#[derive(Debug)]
pub(super) struct Revoker {
    work: Arc<Work>,
    _stop: DropGuard,
}

#[derive(Debug)]
struct Work {
    consul: Consul,
    record: Arc<HealthRecord>,
    /// By accessor, each with the signal of its end.
    pending: Mutex<HashMap<String, CancellationToken>>,
    running: Semaphore,
    gap: Duration,
    next_turn: Mutex<Instant>,
    stop: CancellationToken,
}

impl Revoker {
    pub(super) fn new(consul: Consul, record: Arc<HealthRecord>, per_second: u32) -> Self {
        let stop = CancellationToken::new();
        let work = Work {
            consul,
            record,
            pending: Mutex::default(),
            running: Semaphore::new(MAX_RUNNING),
            gap: Duration::from_secs(1) / per_second,
            next_turn: Mutex::new(Instant::now()),
            stop: stop.clone(),
        };
        Self { work: Arc::new(work), _stop: stop.drop_guard() }
    }

    pub(super) fn start(self: &Arc<Self>, accessor: String) -> Result<Revocation, Error> {
        let mut pending = lock(&self.work.pending);
        if pending.len() >= MAX_PENDING && !pending.contains_key(&accessor) {
            return Err(Error::new(
                ErrorKind::RateLimited,
                "too many revocations are waiting for Consul; a later sweep will find this one",
            ));
        }
        let done = pending.entry(accessor.clone()).or_insert_with(|| {
            let work = self.work.clone();
            spawn_logged(
                async move { work.stop.run_until_cancelled(work.revoke(&accessor)).await },
            );
            CancellationToken::new()
        });
        Ok(Revocation { done: done.clone(), _running: self.clone() })
    }

    pub(super) fn pending(&self) -> usize {
        lock(&self.work.pending).len()
    }

    /// Waits until no revocation of `accessor` is under way.
    pub(super) async fn settled(&self, accessor: &str) {
        let pending = lock(&self.work.pending).get(accessor).cloned();
        if let Some(done) = pending {
            done.cancelled().await;
        }
    }
}

impl Work {
    async fn revoke(&self, accessor: &str) {
        // It is tried until it works.
        let _ = (|| self.delete(accessor))
            .retry(Backoff::patient_pauses())
            .sleep(sleep)
            .notify(|error, _| {
                self.record.failed(FailedAttempt::new("revoke a task's token", error))
            })
            .await;
        self.record.changed(None);
        lock(&self.pending).remove(accessor).inspect(|done| done.cancel());
    }

    async fn delete(&self, accessor: &str) -> Result<(), Error> {
        let _running = self.running.acquire().await;
        let turn = {
            let mut next = lock(&self.next_turn);
            *next = (*next + self.gap).max(Instant::now());
            *next
        };
        sleep_until(turn).await;
        let sent = self.consul.token().map(Token::secret);
        // One attempt a turn, or the client's own retries would escape the rate limit.
        let request = self.consul.request(Method::DELETE, &format!("acl/token/{accessor}"));
        match request.once(true).send().await {
            Ok(_) => Ok(()),
            Err(error) if Complaint::of(&error) == Some(Complaint::AclsOff) => Ok(()),
            Err(error) if Complaint::of(&error) == Some(Complaint::NoSuchToken) => {
                self.confirm_alive(sent).await
            }
            Err(error) => Err(error),
        }
    }

    /// A recent Consul also says that it cannot find the token when it is our own that is dead.
    async fn confirm_alive(&self, sent: Option<Secret>) -> Result<(), Error> {
        self.consul.request(Method::GET, "acl/token/self").once(true).send().await?;
        match self.consul.token().zip(sent) {
            Some((token, sent)) if !Arc::ptr_eq(&token.secret(), &sent) => {
                Err(Error::new(ErrorKind::Unconfirmed, "our own token changed meanwhile"))
            }
            _ => Ok(()),
        }
    }
}

const MAX_RUNNING: usize = 8;
const MAX_PENDING: usize = 100_000;
