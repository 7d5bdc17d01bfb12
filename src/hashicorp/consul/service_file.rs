//! Follows a file of services, by the same mechanism as certificates.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

use super::definition::ServiceDefinition;
use crate::error::finding::{Fault, Finding, LoadError};
use crate::refresh::follow::{Faults, FollowOptions, Followed, Follower, Judgement, Snapshot};
use crate::refresh::health::HealthRecord;
use crate::refresh::read::read_config;
use crate::refresh::requests::{Reload, Reloader};
use crate::util::named_bytes::NamedBytes;

/// The services that should be registered.
#[derive(Clone, Debug)]
pub(super) struct WantedServices {
    pub(super) services: watch::Receiver<Vec<ServiceDefinition>>,
    /// How the reloads of their file go, and what keeps those running.
    pub(super) file: Option<(Arc<HealthRecord>, Reloader)>,
}

impl WantedServices {
    pub(super) fn fixed(services: Vec<ServiceDefinition>) -> Self {
        Self { services: watch::channel(services).1, file: None }
    }

    pub(super) async fn in_file(
        path: PathBuf,
        following: FollowOptions,
    ) -> Result<Self, LoadError> {
        let (sender, services) = watch::channel(Vec::new());
        let record = Arc::new(HealthRecord::new(SUBJECT.into(), None));
        let reloader = Follower::start(
            Arc::new(ServiceFile { path, sender, record: record.clone() }),
            following,
        )
        .await?;
        Ok(Self { services, file: Some((record, reloader)) })
    }

    /// Cancel safe.
    pub(super) async fn changed(&mut self) {
        if self.services.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

struct ServiceFile {
    path: PathBuf,
    sender: watch::Sender<Vec<ServiceDefinition>>,
    record: Arc<HealthRecord>,
}

impl Followed for ServiceFile {
    type Content = NamedBytes;

    fn subject(&self) -> String {
        SUBJECT.into()
    }

    fn inputs(&self) -> Vec<Vec<PathBuf>> {
        vec![vec![self.path.clone()]]
    }

    fn read(&self, _: usize) -> Result<NamedBytes, Finding> {
        read_config(&self.path)
    }

    fn apply(&self, snapshot: &Snapshot<'_, NamedBytes>) -> Result<Reload, Faults> {
        let Some(file) = snapshot.only_content()? else { return Ok(Reload::Unchanged) };
        let services = ServiceDefinition::parse_all(&file.bytes)
            .map_err(|error| file.fault(Fault::Setting, error, "correct the file"))?;
        // HCL that is cut off after a block is valid, and would take the later services out of DNS.
        if snapshot.judgement == Judgement::Provisional
            && services.len() < self.sender.borrow().len()
        {
            let cause = "it has fewer services than before";
            return Err(file.fault(Fault::Truncated, cause, "wait for its writer").into());
        }
        self.record.unchanged();
        if *self.sender.borrow() == services {
            return Ok(Reload::Unchanged);
        }
        self.sender.send_replace(services);
        Ok(Reload::Changed)
    }

    fn record(&self) -> Option<&HealthRecord> {
        (!self.sender.borrow().is_empty()).then_some(&*self.record)
    }
}

const SUBJECT: &str = "service file";
