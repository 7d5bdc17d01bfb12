//! An identity's files as something to follow.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustls::crypto::CryptoProvider;

use super::crls::CrlCache;
use super::paths::Files;
use crate::error::finding::Finding;
use crate::identity::crl::CrlFile;
use crate::identity::generation::Generation;
use crate::identity::material::Material;
use crate::identity::store::{SourceHealth, Store};
use crate::refresh::follow::Followed;
use crate::refresh::health::HealthRecord;
use crate::refresh::requests::Reload;
use crate::util::time::Timestamp;

pub(super) struct IdentityFiles {
    files: Files,
    name: String,
    provider: Arc<CryptoProvider>,
    crls: CrlCache,
    /// Set by the first load.
    store: OnceLock<Arc<Store>>,
}

/// A revocation list that cannot be read does not make the rest unreadable.
#[derive(PartialEq)]
pub(super) struct Content {
    material: Material,
    crls: Vec<Result<Arc<CrlFile>, Finding>>,
}

impl IdentityFiles {
    pub(super) fn new(files: Files, name: String, provider: Arc<CryptoProvider>) -> Self {
        Self { files, name, provider, crls: CrlCache::default(), store: OnceLock::new() }
    }

    /// Only after the first load.
    pub(super) fn loaded_store(&self) -> Arc<Store> {
        self.store.wait().clone()
    }
}

impl Followed for IdentityFiles {
    type Content = Content;

    fn subject(&self) -> String {
        Store::subject(&self.name)
    }

    fn paths(&self) -> Vec<PathBuf> {
        self.files.paths()
    }

    fn read(&self) -> Result<Content, Finding> {
        let material = self.files.read_without_crls()?;
        let crls = self.files.crls().iter().map(|path| self.crls.read(path)).collect();
        Ok(Content { material, crls })
    }

    fn apply(&self, content: &Content, patient: bool) -> Result<Reload, Finding> {
        let (mut material, mut crl_fault) = (content.material.clone(), None);
        for (path, read) in self.files.crls().iter().zip(&content.crls) {
            material.crls.push(self.crls.or_last_good(path, read, &mut crl_fault)?);
        }
        let now = Timestamp::now();
        let next = Generation::new(&material, self.provider.clone(), now)?;
        let Some(store) = self.store.get() else {
            if let Some(fault) = crl_fault {
                return Err(fault);
            }
            self.store.get_or_init(|| Store::new(&self.name, next));
            return Ok(Reload::Changed);
        };
        let current = store.current();
        // Once ours has expired, anything that loads is better.
        if let Some(finding) =
            next.lost_intermediate(&current).filter(|_| now < current.not_after())
        {
            return Err(finding);
        }
        // A leaf from a new intermediate, whose chain may be appended in a moment.
        let shorter = next.intermediates().len() < current.intermediates().len();
        if let Some(finding) = next.unanchored().filter(|_| patient && shorter) {
            return Err(finding);
        }
        let Some(fault) = crl_fault else { return Ok(store.publish(next, SourceHealth::Sound)) };
        // A new CA's list may be on its way, and the old lists would not cover its peers.
        if !patient || next.roots().eq(current.roots()) {
            store.publish(next, SourceHealth::Faulty);
        }
        Err(fault
            .adding("its last good lists stay in force, and the other files are still followed"))
    }

    fn record(&self) -> Option<&HealthRecord> {
        self.store.get().map(|store| store.record())
    }
}
