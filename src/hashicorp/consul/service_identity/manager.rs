use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use hyper::Method;
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::file::TokenFile;
use super::mark::Mark;
use super::proposal::Proposals;
use super::revoke::{Revocation, Revoker};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::error::printable::printable;
use crate::hashicorp::consul::client::Consul;
use crate::hashicorp::consul::dialect::Complaint;
use crate::hashicorp::wire::record;
use crate::refresh::health::{FailedAttempt, Health, HealthRecord};
use crate::token::value::validate;
use crate::util::backoff::Backoff;
use crate::util::task::blocking;

impl Consul {
    /// Begins a manager of tasks' tokens. `cluster_id` marks them as ours, so it must differ
    /// between clusters that share a Consul. This client's token needs `acl:write`.
    pub fn service_identities(&self, cluster_id: &str) -> ServiceIdentitiesBuilder {
        ServiceIdentitiesBuilder {
            consul: self.clone(),
            cluster: cluster_id.into(),
            timeout: Duration::from_secs(30),
            revocations_per_second: 20,
        }
    }
}

/// Sets up [`ServiceIdentities`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServiceIdentitiesBuilder {
    consul: Consul,
    cluster: String,
    timeout: Duration,
    revocations_per_second: u32,
}

impl ServiceIdentitiesBuilder {
    /// How long deriving keeps trying, and a sweep waits for its revocations. Default: 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The limit on revocation requests, retries included. Default: 20. Up to 8 run at once.
    pub fn revocations_per_second(self, rate: u32) -> Self {
        Self { revocations_per_second: rate.max(1), ..self }
    }

    /// Makes the manager.
    pub fn build(self) -> ServiceIdentities {
        let record = Arc::new(HealthRecord::new(
            format!("service identities of \"{}\"", printable(&self.cluster)),
            None,
        ));
        let revoker = Arc::new(Revoker::new(
            self.consul.clone(),
            record.clone(),
            self.revocations_per_second,
        ));
        ServiceIdentities {
            consul: self.consul,
            cluster: self.cluster.into(),
            timeout: self.timeout,
            proposals: Arc::default(),
            revoker,
            record,
        }
    }
}

/// Derives, revokes and sweeps the Consul tokens of Connect tasks.
///
/// A token belongs to a service and a task. The task is any text that is unique in the cluster,
/// such as an allocation's ID with the task's name.
#[derive(Clone, Debug)]
pub struct ServiceIdentities {
    pub(super) consul: Consul,
    pub(crate) cluster: Arc<str>,
    pub(super) timeout: Duration,
    proposals: Arc<Proposals>,
    pub(super) revoker: Arc<Revoker>,
    pub(crate) record: Arc<HealthRecord>,
}

/// A task's token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskToken {
    /// Its public ID.
    pub accessor_id: String,
    /// What the task presents.
    pub secret: SecretString,
}

impl ServiceIdentities {
    /// The task's token: the one that it has if that is still live, or else a new one. `None`
    /// if Consul's ACLs are off, so that the task needs none.
    ///
    /// Cancel safe: however often it is tried, and across restarts, a task never gets two. Only
    /// separate managers must not derive for one task at the same moment; clones may.
    ///
    /// # Errors
    /// At once if Consul refuses, and after the timeout if it cannot be reached.
    pub async fn derive(&self, service: &str, task: &str) -> Result<Option<TaskToken>, Error> {
        let mark = Mark::new(&self.cluster, service, task)?;
        let mut last_error = None;
        let attempts = async {
            // A revocation that is still under way would take the new token with it.
            self.revoker.settled(&mark.accessor()).await;
            let made = (|| self.create_or_read(&mark))
                .retry(Backoff::patient_pauses())
                .sleep(sleep)
                .when(Error::is_transient)
                .notify(|error, _| last_error = Some(error.clone()));
            match made.await {
                Err(error) if Complaint::of(&error) == Some(Complaint::AclsOff) => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        let outcome = timeout(self.timeout, attempts).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(self.timeout);
            Err(last_error.unwrap_or_else(|| {
                Error::new(ErrorKind::TimedOut, format!("Consul gave no token in {limit}"))
            }))
        });
        match &outcome {
            Ok(_) => self.record.changed(None),
            Err(error) => self.record.failed(FailedAttempt::new(
                format_args!("derive a token for service \"{service}\""),
                error,
            )),
        }
        outcome
    }

    /// As [`derive`](Self::derive), and writes the token where `consul connect envoy -token-file`
    /// can read it. With ACLs off the file is empty. After a restart, call it again to take the
    /// token up.
    ///
    /// # Errors
    /// Also when the file cannot be written. A missing directory is found before a token is made.
    pub async fn provide(
        &self,
        service: &str,
        task: &str,
        file: &TokenFile,
    ) -> Result<Option<TaskToken>, Error> {
        let file = file.clone();
        let staged = blocking(move || file.stage()).await?;
        let token = self.derive(service, task).await?;
        let secret = token.as_ref().map(|token| token.secret.clone()).unwrap_or_default();
        blocking(move || staged.commit(&secret)).await?;
        Ok(token)
    }

    /// Starts to revoke a task's token, if it has one, and returns at once. Retries go on for as
    /// long as this manager or the returned handle exists. What a crash leaves undone, a
    /// [sweep](Self::sweep) finds.
    ///
    /// # Errors
    /// When a name is not valid, or 100,000 revocations are waiting already.
    pub fn revoke(&self, service: &str, task: &str) -> Result<Revocation, Error> {
        self.revoker.start(Mark::new(&self.cluster, service, task)?.accessor())
    }

    /// How many revocations Consul has not yet confirmed.
    pub fn pending_revocations(&self) -> usize {
        self.revoker.pending()
    }

    /// How deriving and revoking have gone.
    pub fn health(&self) -> Health {
        self.record.health()
    }

    async fn create_or_read(&self, mark: &Mark) -> Result<TaskToken, Error> {
        let accessor_id = mark.accessor();
        let proposed = self.proposals.secret(&accessor_id)?;
        let body = json!({
            "SecretID": proposed.expose_secret(),
            "AccessorID": accessor_id, "Description": mark.description(), "Local": true,
            "ServiceIdentities": [{"ServiceName": mark.service}],
        });
        // Single attempts, or a timeout during the client's own retries would hide their cause.
        let request = |method, path: &str| self.consul.request(method, path).once(true);
        let reply = match request(Method::PUT, "acl/token").json(&body).send().await {
            Err(error) if Complaint::of(&error) == Some(Complaint::AccessorInUse) => {
                request(Method::GET, &format!("acl/token/{accessor_id}")).send().await
            }
            created => created,
        };
        let token: Stored = reply?.json()?;
        self.proposals.exists(&accessor_id);
        if token.description != mark.description()
            || validate(&token.secret).is_err()
            || token.secret == "<hidden>"
        {
            let message = format!(
                "token {accessor_id} is not ours, or its secret is hidden. Fix: give our token acl:write, or delete that one"
            );
            return Err(Error::new(ErrorKind::Rejected, message));
        }
        Ok(TaskToken { accessor_id, secret: token.secret.into() })
    }
}

record! {
    struct Stored {
        "SecretID" secret: String,
        "Description" description: String,
    }
}
