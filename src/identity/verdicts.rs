//! What servers have said of an identity, as its clients report it.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use super::generation::Generation;
use crate::error::call::Error;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

/// A server that refuses the current certificate.
#[derive(Clone, Debug)]
pub struct ServerRefusal {
    pub(crate) server: String,
    pub(crate) error: Error,
    pub(crate) since: Timestamp,
    pub(crate) fall_back: Option<Arc<Generation>>,
}

impl ServerRefusal {
    /// Its address.
    pub fn server(&self) -> &str {
        &self.server
    }

    /// Its latest refusal, with the likely cause.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// When it first refused this certificate.
    pub fn since(&self) -> Timestamp {
        self.since
    }

    /// The earlier certificate that it is being called with, under the current trust roots.
    pub fn fall_back(&self) -> Option<&Arc<Generation>> {
        self.fall_back.as_ref()
    }
}

/// One client's record of one server.
pub(crate) trait ServerVerdicts: Send + Sync {
    #[cfg(any(feature = "http", feature = "nomad"))]
    fn server(&self) -> &str;

    fn refusal_of(&self, current: &Generation) -> Option<ServerRefusal>;

    fn proven(&self) -> Option<Proven>;
}

/// The certificate that a server has last accepted.
#[derive(Clone)]
pub(crate) struct Proven {
    pub(crate) chain: u64,
    #[cfg(any(feature = "http", feature = "nomad"))]
    pub(crate) serial: String,
}

/// The records of all of an identity's clients. A record's lock is never taken under this one.
#[derive(Default)]
pub(crate) struct KnownServers(Mutex<Vec<Weak<dyn ServerVerdicts>>>);

impl KnownServers {
    /// Each server once, by its address.
    pub(crate) fn refusals(&self, current: &Generation) -> Vec<ServerRefusal> {
        let mut all: Vec<_> = self.live().iter().filter_map(|it| it.refusal_of(current)).collect();
        all.sort_by_key(|refusal| (refusal.server.clone(), refusal.fall_back.is_none()));
        all.dedup_by(|a, b| a.server == b.server);
        all
    }

    pub(super) fn proven_chains(&self) -> Vec<u64> {
        self.live().iter().filter_map(|record| Some(record.proven()?.chain)).collect()
    }

    fn live(&self) -> Vec<Arc<dyn ServerVerdicts>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}

#[cfg(any(feature = "http", feature = "nomad"))]
impl KnownServers {
    pub(crate) fn add(&self, record: Weak<dyn ServerVerdicts>) {
        let mut records = lock(&self.0);
        records.retain(|record| record.strong_count() > 0);
        records.push(record);
    }

    pub(crate) fn is_refused_by(&self, server: &str, current: &Generation) -> bool {
        self.live().iter().any(|it| it.server() == server && it.refusal_of(current).is_some())
    }

    pub(crate) fn proven_at(&self, server: &str) -> Option<Proven> {
        let records = self.live();
        let of_server = records.iter().filter(|record| record.server() == server);
        of_server.filter_map(|record| record.proven()).max_by_key(|proven| proven.chain)
    }
}

impl fmt::Debug for KnownServers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KnownServers").finish_non_exhaustive()
    }
}
