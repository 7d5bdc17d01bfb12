//! A certificate with its key and roots, as the three files have them.

use std::path::Path;
use std::time::{Duration, SystemTime};

use pem::{EncodeConfig, LineEnding, Pem};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::error::finding::Finding;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::keyloader::Keyloader;
use crate::identity::material::Material;
use crate::identity::provider::default_provider;
use crate::refresh::renewal::due_with;
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

pub(super) const FILE_NAMES: [&str; 3] = ["cert.pem", "key.pem", "ca.pem"];

/// It has loaded as a keyloader would load it, though it may have expired.
#[derive(Clone)]
pub(super) struct Set {
    /// In the order of [`FILE_NAMES`].
    pub(super) files: [Zeroizing<Vec<u8>>; 3],
    pub(super) keys: Keyloader,
    pub(super) leaf: Certificate,
    pub(super) record: Record,
}

/// What the certificates do not tell. It is stored beside them, and all of it may be missing.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Record {
    /// In seconds since 1970. NotBefore does not tell, as Vault backdates it.
    pub(super) issued_at: Option<i64>,
    /// The fingerprint of the issuer that was expected then.
    pub(super) expected_issuer: Option<String>,
    /// The fingerprints of the roots that we have put there, and so may take out.
    pub(super) own_roots: Vec<String>,
    pub(super) roots_changed_at: Option<i64>,
}

impl Set {
    /// Blocks. `directory` is for messages.
    pub(super) fn parse(
        files: [Zeroizing<Vec<u8>>; 3],
        record: Record,
        directory: &Path,
    ) -> Result<Self, Finding> {
        let [cert, key, ca] = [0, 1, 2].map(|index| NamedBytes {
            path: directory.join(FILE_NAMES[index]),
            bytes: files[index].clone(),
        });
        let material = Material {
            cert: Some(cert.clone()),
            key: Some(key),
            roots: vec![ca],
            ..Material::default()
        };
        let generation = Generation::parse(&material, default_provider(), Timestamp::now())?;
        let leaf = generation.leaf().cloned().ok_or_else(|| cert.lacks("certificate", &[]))?;
        Ok(Self { files, keys: Keyloader::fixed("renew", generation), leaf, record })
    }

    pub(super) fn is_valid(&self) -> bool {
        self.keys.current().date_faults(Timestamp::now()).is_empty()
    }

    pub(super) fn roots(&self) -> Vec<Certificate> {
        self.keys.current().roots().cloned().collect()
    }

    fn issued_at(&self) -> SystemTime {
        self.record.issued_at.map_or(self.leaf.not_before(), Timestamp::from_unix).into()
    }

    pub(super) fn lifetime(&self) -> Duration {
        SystemTime::from(self.leaf.not_after()).duration_since(self.issued_at()).unwrap_or_default()
    }

    pub(super) fn time_left(&self) -> Duration {
        self.leaf.not_after().remaining().unwrap_or_default()
    }

    /// The spread comes from the signature, so that each run finds the same time.
    pub(super) fn due(&self) -> SystemTime {
        let spread = f64::from(self.leaf.der().last().copied().unwrap_or(0)) / 255.0;
        self.issued_at() + due_with(self.lifetime(), spread)
    }
}

pub(super) fn to_pem<'a>(
    certificates: impl IntoIterator<Item = &'a Certificate>,
) -> Zeroizing<Vec<u8>> {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let blocks = certificates
        .into_iter()
        .map(|it| pem::encode_config(&Pem::new("CERTIFICATE", it.der().to_vec()), config));
    blocks.collect::<String>().into_bytes().into()
}
