//! An identity's files as something to follow.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustls::crypto::CryptoProvider;

use super::crls::CrlCache;
use super::paths::Files;
use crate::error::finding::Finding;
use crate::identity::admission::Merge;
use crate::identity::generation::Generation;
use crate::identity::material::Material;
use crate::identity::store::Store;
use crate::identity::update::Update;
use crate::refresh::follow::{Faults, Followed, Judgement, Snapshot};
use crate::refresh::health::HealthRecord;
use crate::refresh::part::Part;
use crate::refresh::requests::Reload;
use crate::util::time::Timestamp;

pub(super) struct IdentityFiles {
    files: Files,
    /// Each file of revocation lists is an input of its own.
    inputs: Vec<(Part, Vec<PathBuf>)>,
    name: String,
    provider: Arc<CryptoProvider>,
    crls: CrlCache,
    /// Set by the first load, unless the certificate has another source.
    pub(super) store: OnceLock<Arc<Store>>,
}

impl IdentityFiles {
    pub(super) fn new(files: Files, name: String, provider: Arc<CryptoProvider>) -> Self {
        let inputs = files.paths_by_part();
        Self { files, inputs, name, provider, crls: CrlCache::default(), store: OnceLock::new() }
    }

    fn update(&self, snapshot: &Snapshot<'_, Material>) -> Update {
        let mut all = Material::default();
        let mut faults = Vec::new();
        let mut unknown = Vec::new();
        for ((part, paths), reading) in self.inputs.iter().zip(snapshot.readings) {
            match reading.as_deref().map(|read| self.usable(read)) {
                Some(Ok(read)) => {
                    all.add(read.clone());
                    continue;
                }
                Some(Err(fault)) => faults.push((*part, fault)),
                None => unknown.push(*part),
            }
            if *part == Part::Crls {
                all.crls.extend(self.crls.last_good(&paths[0]));
            }
        }
        let mut update = Update::parse(&all, &self.provider, Timestamp::now());
        for (part, fault) in faults {
            update.add_fault(part, fault);
        }
        let mut inputs = self.inputs.iter().zip(snapshot.renamed);
        update.is_ca_whole = inputs.any(|((part, _), renamed)| *part == Part::Ca && *renamed);
        update.is_ca_unknown = unknown.contains(&Part::Ca);
        update
    }

    /// A bad file of lists must not take the good ones with it, so each is parsed by itself.
    fn usable<'a>(&self, read: &'a Result<Material, Finding>) -> Result<&'a Material, Finding> {
        let material = read.as_ref().map_err(Finding::clone)?;
        for file in &material.crls {
            self.crls.keep_if_good(file)?;
        }
        Ok(material)
    }
}

impl Followed for IdentityFiles {
    type Content = Material;

    fn subject(&self) -> String {
        Store::subject(&self.name)
    }

    fn inputs(&self) -> Vec<Vec<PathBuf>> {
        self.inputs.iter().map(|(_, paths)| paths.clone()).collect()
    }

    fn read(&self, input: usize) -> Result<Material, Finding> {
        match &self.inputs[input] {
            (Part::Certificate, _) => self.files.read_certificate(),
            (Part::Ca, _) => self.files.read_ca(),
            (Part::Crls, paths) => {
                Ok(Material { crls: vec![self.crls.read(&paths[0])?], ..Material::default() })
            }
        }
    }

    fn apply(&self, snapshot: &Snapshot<'_, Material>) -> Result<Reload, Faults> {
        let update = self.update(snapshot);
        let Some(store) = self.store.get() else {
            let first = Generation::empty(self.provider.clone());
            let store = Store::open(&self.name, first.with(&update.whole()?, Timestamp::now()))?;
            self.store.get_or_init(|| store);
            return Ok(Reload::Changed);
        };
        let merge = match snapshot.judgement {
            Judgement::Provisional => Merge::Provisional,
            Judgement::Final => Merge::GoodParts,
        };
        store.apply(update, snapshot.number, merge)
    }

    fn record(&self) -> Option<&HealthRecord> {
        None
    }

    fn stopped(&self) {
        self.store.get().inspect(|store| store.record().stopped());
    }
}
