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
use crate::refresh::follow::{Followed, Judgement};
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

    fn apply(&self, content: &Content, judgement: Judgement) -> Result<Reload, Finding> {
        let (mut material, mut crl_fault) = (content.material.clone(), None);
        for (path, read) in self.files.crls().iter().zip(&content.crls) {
            material.crls.push(self.crls.or_last_good(path, read, &mut crl_fault)?);
        }
        let next = Generation::parse(&material, self.provider.clone(), Timestamp::now())?;
        let Some(store) = self.store.get() else {
            if let Some(fault) = crl_fault {
                return Err(fault);
            }
            let store = Store::open(&self.name, next)?;
            self.store.get_or_init(|| store);
            return Ok(Reload::Changed);
        };
        let has_same_roots = next.roots().eq(store.current().roots());
        let next = store.admit(next, judgement)?;
        let Some(fault) = crl_fault else { return Ok(store.publish(next, SourceHealth::Sound)) };
        // A new CA's list may be on its way, and the old lists would not cover its peers.
        if judgement == Judgement::Final || has_same_roots {
            store.publish(next, SourceHealth::Faulty);
        }
        Err(fault
            .adding("its last good lists stay in force, and the other files are still followed"))
    }

    fn record(&self) -> Option<&HealthRecord> {
        self.store.get().map(|store| store.record())
    }
}
