//! Finds and revokes the tokens that no live task owns.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::{Duration, SystemTime};

use hyper::Method;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::manager::ServiceIdentities;
use super::mark::Mark;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::consul::dialect::Complaint;
use crate::hashicorp::wire::record;
use crate::util::time::after;

impl ServiceIdentities {
    /// Begins a sweep for this cluster's orphaned tokens.
    pub fn sweep(&self) -> Sweep {
        Sweep { identities: self.clone(), grace: Duration::from_secs(600), dry_run: false }
    }
}

/// Sets up one reconciliation of tokens with tasks.
#[derive(Clone, Debug)]
#[must_use = "a sweep does nothing until it is run"]
pub struct Sweep {
    identities: ServiceIdentities,
    grace: Duration,
    dry_run: bool,
}

/// A token of ours that no live task owns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Orphan {
    /// The service that it was derived for.
    pub service: String,
    /// The task that it was derived for.
    pub task: String,
    /// Its public ID.
    pub accessor_id: String,
    /// Whether Consul confirmed its revocation in time. If not, and this was no dry run,
    /// retries go on in the background.
    pub revoked: bool,
}

impl Sweep {
    /// Spares tokens younger than this, whose tasks may not be listed yet. Default: 10 min.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Only reports.
    pub fn dry_run(self) -> Self {
        Self { dry_run: true, ..self }
    }

    /// Revokes the tokens that carry this cluster's mark and whose task is not among
    /// `live_tasks`, which must list the whole cluster's. It is called after the tokens were
    /// listed, so that a task which starts meanwhile is safe. Cancel safe.
    ///
    /// # Errors
    /// When the tokens or the live tasks cannot be listed. Nothing is revoked then.
    pub async fn run<I, E, F>(self, live_tasks: impl FnOnce() -> F) -> Result<Vec<Orphan>, Error>
    where
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item: Into<String>>,
        E: Display,
    {
        let identities = &self.identities;
        let reply = match identities.consul.request(Method::GET, "acl/tokens").send().await {
            Err(error) if Complaint::of(&error) == Some(Complaint::AclsOff) => {
                return Ok(Vec::new());
            }
            reply => reply?,
        };
        let unknown = |error: E| {
            Error::new(
                ErrorKind::Unconfirmed,
                format!("nothing was revoked, as the live tasks are unknown: {error}"),
            )
        };
        let live: HashSet<String> =
            live_tasks().await.map_err(unknown)?.into_iter().map(Into::into).collect();
        // Ages go by Consul's clock, so that ours being fast cannot cut the grace short.
        let date = reply
            .headers()
            .get("date")
            .and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let now = date.unwrap_or_else(SystemTime::now);
        let orphan = |token: Listed| {
            let mark = Mark::of_token(&token.accessor, &token.description)?;
            let age = now
                .duration_since(OffsetDateTime::parse(&token.created, &Rfc3339).ok()?.into())
                .unwrap_or_default();
            let orphaned = mark.cluster == *identities.cluster
                && !live.contains(&mark.task)
                && age >= self.grace;
            orphaned.then_some(Orphan {
                service: mark.service,
                task: mark.task,
                accessor_id: token.accessor,
                revoked: false,
            })
        };
        let mut orphans: Vec<_> =
            reply.json::<Option<Vec<Listed>>>()?.into_iter().flatten().filter_map(orphan).collect();
        if !self.dry_run {
            let started: Vec<_> = orphans
                .iter()
                .map(|orphan| identities.revoker.start(orphan.accessor_id.clone()).ok())
                .collect();
            let deadline = after(identities.timeout);
            for (orphan, revocation) in orphans.iter_mut().zip(started) {
                let Some(revocation) = revocation else { continue };
                orphan.revoked =
                    tokio::time::timeout_at(deadline, revocation.confirmed()).await.is_ok();
            }
        }
        Ok(orphans)
    }
}

record! {
    struct Listed {
        "AccessorID" accessor: String,
        "Description" description: String,
        "CreateTime" created: String,
    }
}
