use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::sign::SigningKey;

use crate::error::finding::{Fault, Finding};
use crate::identity::crl::{CrlFile, MAX_CRL_MIB};
use crate::identity::material::Material;
use crate::identity::signer::ExternalKey;
use crate::identity::update::Update;
use crate::refresh::part::Part;
use crate::refresh::read::MAX_FILE_MIB;
use crate::util::named_bytes::NamedBytes;
use crate::util::time::Timestamp;

/// New values for some [parts](Part) of a [pushed](crate::Keyloader::pushed) identity. The parts
/// that you leave out stay as they are.
///
/// Bytes may be PEM or DER, in any form that a file may have and with the same limits. They are
/// wiped when this is dropped, and `Debug` does not show them.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Credentials {
    material: Material,
    drops_crls: bool,
    pub(super) provider: Option<Arc<CryptoProvider>>,
}

impl Credentials {
    /// Nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Our certificate with its intermediates, in any order, and its private key.
    pub fn certificate(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.material.cert = Some(NamedBytes::new(CERTIFICATE, chain));
        self.material.key = Some(NamedBytes::new("the pushed key", key));
        self.material.signer = None;
        self
    }

    /// The same, with a key that stays where it is, as in a hardware module.
    ///
    /// A key that cannot tell its public half signs one test message at each push, which shows
    /// the certificate that it belongs to. Another `key` object counts as a change. Handshakes
    /// call it on the runtime's threads, so it should answer quickly.
    pub fn certificate_with_signer(
        mut self,
        chain: impl Into<Vec<u8>>,
        key: Arc<dyn SigningKey>,
    ) -> Self {
        self.material.cert = Some(NamedBytes::new(CERTIFICATE, chain));
        self.material.key = None;
        self.material.signer = Some(ExternalKey(key));
        self
    }

    /// The password of an encrypted PKCS#8 key.
    pub fn key_password(mut self, password: impl Into<Vec<u8>>) -> Self {
        self.material.key_password = Some(NamedBytes::new("the pushed password", password));
        self
    }

    /// Adds CA certificates. Together they replace the roots in use.
    pub fn ca(mut self, certificates: impl Into<Vec<u8>>) -> Self {
        self.material.roots.push(NamedBytes::new("the pushed CA", certificates));
        self
    }

    /// Adds revocation lists. Each replaces an older one of its issuer, and the others stay in force.
    pub fn crl(mut self, lists: impl Into<Vec<u8>>) -> Self {
        let lists = NamedBytes::new("the pushed revocation list", lists);
        self.material.crls.push(Arc::new(CrlFile::new(lists)));
        self
    }

    /// Ends the use of the revocation lists that were pushed before.
    pub fn without_crls(self) -> Self {
        Self { drops_crls: true, ..self }
    }

    /// The identity's cryptography, as for [files](crate::KeyloaderBuilder::crypto_provider).
    /// Only the first push chooses it.
    pub fn crypto_provider(self, provider: Arc<CryptoProvider>) -> Self {
        Self { provider: Some(provider), ..self }
    }

    /// Has messages name the certificate and the roots by where they come from.
    #[cfg(any(feature = "consul", feature = "vault-pki"))]
    pub(crate) fn origin(mut self, origin: &str) -> Self {
        for part in self.material.cert.iter_mut().chain(&mut self.material.roots) {
            part.path = origin.into();
        }
        self
    }

    /// Has its roots stand beside those of a CA file, rather than replace them.
    #[cfg(feature = "vault-pki")]
    pub(crate) fn beside_ca_file(mut self) -> Self {
        self.material.issuers = std::mem::take(&mut self.material.roots);
        self
    }

    /// Adds parts that were read from files.
    #[cfg(feature = "vault-pki")]
    pub(crate) fn adding(mut self, read: Material) -> Self {
        self.material.add(read);
        self
    }

    pub(super) fn has_ca(&self) -> bool {
        !self.material.roots.is_empty() || !self.material.issuers.is_empty()
    }

    pub(super) fn first_part(&self) -> Option<Part> {
        if self.material.cert.is_some() {
            Some(Part::Certificate)
        } else if self.has_ca() {
            Some(Part::Ca)
        } else {
            (!self.material.crls.is_empty() || self.drops_crls).then_some(Part::Crls)
        }
    }

    /// Blocks.
    pub(super) fn parse(&self, provider: &CryptoProvider) -> Update {
        let Material { cert, key, issuers, roots, crls, .. } = &self.material;
        let own = cert.iter().chain(key).chain(issuers);
        let mut sizes: Vec<_> = own.map(|it| (Part::Certificate, it, MAX_FILE_MIB)).collect();
        sizes.extend(roots.iter().map(|it| (Part::Ca, it, MAX_FILE_MIB)));
        sizes.extend(crls.iter().map(|it| (Part::Crls, it.content(), MAX_CRL_MIB)));
        for (part, bytes, limit_mib) in sizes {
            if let Err(fault) = check_size(bytes, limit_mib) {
                return Update::failed(part, fault);
            }
        }
        let mut update = Update::parse(&self.material, provider, Timestamp::now());
        if self.drops_crls {
            update.drop_crls();
        }
        update
    }
}

fn check_size(part: &NamedBytes, limit_mib: u64) -> Result<(), Finding> {
    if part.bytes.len() as u64 <= limit_mib << 20 {
        return Ok(());
    }
    Err(part.fault(
        Fault::Unreadable,
        format!("it is larger than {limit_mib} MiB"),
        "check what was pushed",
    ))
}

const CERTIFICATE: &str = "the pushed certificate";
