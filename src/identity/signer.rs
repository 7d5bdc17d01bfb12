//! Finds the certificates that a key belongs to, even if the key cannot tell its public half.

use std::fmt;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::sign::SigningKey;

use super::certificate::Certificate;
use crate::error::finding::{Fault, Finding};

/// A key that the program holds, as in a hardware module. Two are equal if they are one object.
#[derive(Clone)]
pub(crate) struct ExternalKey(pub(crate) Arc<dyn SigningKey>);

impl PartialEq for ExternalKey {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// The key's own `Debug` is not ours to vouch for.
impl fmt::Debug for ExternalKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExternalKey").finish_non_exhaustive()
    }
}

/// Those of `certificates` that are for `key`. It may block, as the key may have to sign.
pub(super) fn owners<'a>(
    key: &dyn SigningKey,
    certificates: &'a [Certificate],
    provider: &CryptoProvider,
) -> Result<Vec<&'a Certificate>, Finding> {
    if let Some(public) = key.public_key() {
        return Ok(certificates
            .iter()
            .filter(|each| each.raw_public_key() == public.as_ref())
            .collect());
    }
    let algorithms = &provider.signature_verification_algorithms;
    let Some(signer) = key.choose_scheme(&algorithms.supported_schemes()) else {
        let cause = "the signing key offers no signature scheme that the crypto provider has";
        return Err(Finding::critical(
            Fault::Unsupported,
            cause,
            "use an ECDSA, Ed25519 or RSA key",
        ));
    };
    let signature = signer.sign(PROBE).map_err(|error| {
        let cause = format!("the signing key cannot sign ({error})");
        Finding::critical(Fault::Unreadable, cause, "check the device or service that holds it")
    })?;
    let verifies = |each: &&Certificate| {
        let Ok(certificate) = webpki::EndEntityCert::try_from(each.der()) else { return false };
        let mut all = algorithms.all.iter();
        all.any(|algorithm| certificate.verify_signature(*algorithm, PROBE, &signature).is_ok())
    };
    Ok(certificates.iter().filter(verifies).collect())
}

/// It has the form of nothing that TLS or X.509 signs.
const PROBE: &[u8] = b"freshtls: which certificate is this key for?";
