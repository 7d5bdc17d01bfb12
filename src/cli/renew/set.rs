//! A certificate with its key and roots, as the three files have them.

use std::sync::Arc;

use pem::{EncodeConfig, LineEnding, Pem};
use serde::{Deserialize, Serialize};

use super::plan::facts::FileState;
use crate::error::finding::{Fault, Finding};
use crate::identity::certificate::Certificate;
use crate::identity::chain::certificates_in;
use crate::identity::generation::Generation;
use crate::identity::material::Material;
use crate::identity::provider::default_provider;
use crate::identity::update::Update;
use crate::util::digest::Digest;
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

pub(super) const FILE_NAMES: [&str; 3] = ["cert.pem", "key.pem", "ca.pem"];

/// A set as it was read.
#[derive(Clone, PartialEq)]
pub(super) struct SetFiles {
    /// In the order of [`FILE_NAMES`].
    pub(super) files: [Result<NamedBytes, Finding>; 3],
    pub(super) metadata: SetMetadata,
}

/// What the certificates do not tell. It is stored beside them, and all of it may be missing.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct SetMetadata {
    #[serde(flatten)]
    pub(super) leaf: LeafMetadata,
    /// The roots that we have put there, and so may take out.
    pub(super) own_roots: Vec<Digest>,
    /// The intermediates that are there only because Vault did not have their roots.
    pub(super) stand_ins: Vec<Digest>,
    /// In seconds since 1970.
    pub(super) roots_changed_at: Option<i64>,
    /// A copy of the roots, from which a damaged CA file is mended.
    pub(super) roots: Option<String>,
    /// Of the three files, which shows a write through their links.
    pub(super) digest: Option<Digest>,
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct LeafMetadata {
    /// The leaf that the rest is about.
    pub(super) fingerprint: Option<Digest>,
    /// How many came with it. A file that is cut between two of them still parses.
    pub(super) intermediates: usize,
    /// In seconds since 1970. NotBefore does not tell, as Vault backdates it.
    pub(super) issued_at: Option<i64>,
    /// When Vault revokes it with its lease.
    pub(super) lease_ends_at: Option<i64>,
    /// By how many seconds our clock was behind Vault's then.
    pub(super) clock_lag: u32,
    /// The issuer that was expected then.
    pub(super) expected_issuer: Option<Digest>,
    /// The mount's default issuer then.
    pub(super) default_issuer: Option<Digest>,
}

/// Each half is judged by itself, so that damage to one loses nothing of the other.
#[derive(Clone)]
pub(super) struct CertificateSet {
    pub(super) id: Digest,
    /// The leaf and its key as a keyloader would load them, with the roots if those are good.
    /// It may have expired.
    pub(super) keys: Result<Arc<Generation>, Finding>,
    /// If the CA file is not good, these are the ones that it is known to have had.
    pub(super) roots: Vec<Certificate>,
    pub(super) ca_fault: Option<Finding>,
    pub(super) metadata: SetMetadata,
    /// Empty for a file that could not be read, and for another writer's.
    pub(super) files: [NamedBytes; 3],
}

impl CertificateSet {
    /// Blocks.
    pub(super) fn parse(read: &SetFiles) -> Self {
        let [cert, key, ca] = read.files.clone();
        let files = read.files.clone().map(|file| file.unwrap_or(NamedBytes::new("", [])));
        let mut metadata = read.metadata.clone();
        let provider = default_provider();
        let now = Timestamp::now();
        let trust = ca.and_then(|ca| {
            let material = Material { roots: vec![ca], ..Material::default() };
            Generation::parse(&material, provider.clone(), now)
        });
        let (trust, ca_fault) = match trust {
            Ok(trust) => (trust, None),
            Err(finding) => (Generation::empty(provider.clone()), Some(finding)),
        };
        let keys = cert.and_then(|cert| {
            let material = Material { cert: Some(cert), key: Some(key?), ..Material::default() };
            let keys = trust.with(&Update::parse(&material, &provider, now).whole()?, now);
            metadata.leaf.check(&keys)?;
            Ok(Arc::new(keys))
        });
        let mut roots: Vec<_> = trust.roots().cloned().collect();
        if ca_fault.is_some() {
            roots = whole_certificates(metadata.roots.as_deref().unwrap_or_default().as_bytes());
            roots.extend(whole_certificates(&files[2].bytes));
        }
        let id = Digest::of_parts(files.iter().map(|file| &*file.bytes));
        Self { id, keys, roots, ca_fault, metadata, files }
    }

    /// Files that a keyloader follows.
    pub(super) fn of_another_writer(keys: Result<Arc<Generation>, Finding>) -> Self {
        let number = keys.as_ref().map_or(0, |keys| keys.number());
        Self {
            id: Digest::of(&number.to_be_bytes()),
            roots: keys.iter().flat_map(|keys| keys.roots()).cloned().collect(),
            keys,
            ca_fault: None,
            metadata: SetMetadata::default(),
            files: FILE_NAMES.map(|name| NamedBytes::new(name, [])),
        }
    }

    pub(super) fn generation(&self) -> Option<&Arc<Generation>> {
        self.keys.as_ref().ok()
    }

    pub(super) fn leaf(&self) -> Option<&Certificate> {
        self.generation()?.leaf()
    }

    pub(super) fn ca_file(&self) -> FileState {
        match &self.ca_fault {
            None => FileState::Good,
            Some(finding) if finding.fault() == Fault::Missing => FileState::Missing,
            Some(_) => FileState::Unusable,
        }
    }

    /// Somebody has written through the links, and has left whole files.
    pub(super) fn was_edited(&self) -> bool {
        let is_whole = self.keys.is_ok() && self.ca_fault.is_none();
        is_whole && self.metadata.digest.is_some_and(|written| written != self.id)
    }
}

impl LeafMetadata {
    /// Forgets what is about another leaf than that of `keys`.
    fn check(&mut self, keys: &Generation) -> Result<(), Finding> {
        let leaf = keys.leaf().map(|leaf| Digest::of(leaf.der()));
        if self.fingerprint.is_some() && self.fingerprint != leaf {
            *self = Self::default();
        }
        if keys.intermediates().len() < self.intermediates && keys.anchor().is_none() {
            let cause = "the chain has lost an intermediate";
            let fix = "leave the file to `renew`";
            return Err(keys.in_cert(Finding::critical(Fault::MissingIntermediate, cause, fix)));
        }
        Ok(())
    }
}

pub(super) fn to_pem<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> String {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let mut text = String::new();
    for certificate in certificates {
        text += &pem::encode_config(&Pem::new("CERTIFICATE", certificate.der().to_vec()), config);
    }
    text
}

/// What is left of a file that does not parse as a whole.
fn whole_certificates(bytes: &[u8]) -> Vec<Certificate> {
    let mut whole = Vec::new();
    for block in String::from_utf8_lossy(bytes).split_inclusive("-----END CERTIFICATE-----") {
        let block = block.rfind("-----BEGIN").map_or(block, |start| &block[start..]);
        if let Ok(certificates) = certificates_in(&NamedBytes::new("", block), None) {
            whole.extend(certificates);
        }
    }
    whole
}
