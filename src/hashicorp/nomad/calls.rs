//! Nomad's typed calls.

use serde::de::IgnoredAny;

use super::client::Nomad;
use super::query::Query;
use super::types::{Job, Member, NamespaceServices, Node, ServiceRegistration, Variable};
use crate::error::call::Error;
use crate::hashicorp::wire::record;

impl Nomad {
    /// Whether a server accepts us and answers. Needs neither a token nor a leader.
    pub async fn ping(&self) -> Result<(), Error> {
        self.call::<IgnoredAny>("Status.Ping", &()).await.map(drop)
    }

    /// The Raft address of the leader. Needs no token.
    pub async fn leader(&self) -> Result<String, Error> {
        self.call("Status.Leader", &()).await
    }

    /// The Raft addresses of the servers. Needs no token.
    pub async fn peers(&self) -> Result<Vec<String>, Error> {
        self.call::<Option<_>>("Status.Peers", &()).await.map(Option::unwrap_or_default)
    }

    /// The known regions. Needs no token.
    pub async fn regions(&self) -> Result<Vec<String>, Error> {
        self.call::<Option<_>>("Region.List", &()).await.map(Option::unwrap_or_default)
    }

    /// The servers of all regions. Needs `node:read`.
    pub async fn members(&self) -> Result<Vec<Member>, Error> {
        Ok(self.call::<Members>("Status.Members", &()).await?.members)
    }

    /// The client nodes. Needs `node:read`.
    pub fn nodes(&self) -> Query<Vec<Node>> {
        Query::new(self, "Node.List")
    }

    /// The namespace's jobs.
    pub fn jobs(&self) -> Query<Vec<Job>> {
        Query::new(self, "Job.List")
    }

    /// One job, or `None` if it does not exist.
    pub fn job(&self, id: &str) -> Query<Option<Job>> {
        Query::new(self, "Job.GetJob").with("JobID", id)
    }

    /// The names in Nomad's own service registry, by namespace.
    pub fn services(&self) -> Query<Vec<NamespaceServices>> {
        Query::new(self, "ServiceRegistration.List")
    }

    /// The instances of one service in Nomad's own registry.
    pub fn service(&self, name: &str) -> Query<Vec<ServiceRegistration>> {
        Query::new(self, "ServiceRegistration.GetService").with("ServiceName", name)
    }

    /// The namespace's variables, without their items.
    pub fn variables(&self) -> Query<Vec<Variable>> {
        Query::new(self, "Variables.List")
    }

    /// One variable, or `None` if it does not exist.
    pub fn variable(&self, path: &str) -> Query<Option<Variable>> {
        Query::new(self, "Variables.Read").with("Path", path)
    }
}

record! {
    struct Members {
        "Members" members: Vec<Member>,
    }
}
