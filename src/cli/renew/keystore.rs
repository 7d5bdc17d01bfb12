//! Packs a key and its chain as PKCS#12, for Java and others that read no PEM.

use std::path::Path;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{self, EcdsaKeyPair, RsaKeyPair};
use p12_keystore::{Certificate, KeyStore, KeyStoreEntry, PrivateKey, PrivateKeyChain};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use zeroize::Zeroizing;

use crate::identity::parse::password::first_line;
use crate::refresh::read::read_file;

/// `cert` and `key` are in PEM. Blocks.
pub(super) fn pack(cert: &[u8], key: &[u8], password_file: &Path) -> Result<Vec<u8>, String> {
    let password = read_file(password_file).map_err(|finding| finding.to_string())?;
    let password = Zeroizing::new(String::from_utf8_lossy(&first_line(&password)).into_owned());
    if password.is_empty() {
        return Err(format!("{password_file:?} holds no password for the keystore"));
    }
    let key = PrivateKeyDer::from_pem_slice(key).ok().and_then(as_pkcs8);
    let key = key.ok_or("the key is in no form that a keystore can take")?;
    let failed = |error: p12_keystore::error::Error| format!("cannot make the keystore: {error}");
    let mut chain = Vec::new();
    for certificate in CertificateDer::pem_slice_iter(cert) {
        let certificate =
            certificate.map_err(|error| format!("the chain is not in PEM: {error}"))?;
        chain.push(Certificate::from_der(&certificate).map_err(failed)?);
    }
    let entry = PrivateKeyChain::new(
        ALIAS.as_bytes().to_vec(),
        PrivateKey::from_der(&key).map_err(failed)?,
        chain,
    );
    let mut store = KeyStore::new();
    store.add_entry(ALIAS, KeyStoreEntry::PrivateKeyChain(entry));
    store.writer(&password).write().map_err(failed)
}

/// A key that Vault has made for another writer is in SEC1 or PKCS#1.
fn as_pkcs8(key: PrivateKeyDer<'_>) -> Option<Zeroizing<Vec<u8>>> {
    let der = key.secret_der();
    let converted = match key {
        PrivateKeyDer::Pkcs1(_) => RsaKeyPair::from_der(der).ok()?.as_der().ok()?.as_ref().to_vec(),
        PrivateKeyDer::Sec1(_) => {
            let curves = [
                &signature::ECDSA_P256_SHA256_ASN1_SIGNING,
                &signature::ECDSA_P384_SHA384_ASN1_SIGNING,
                &signature::ECDSA_P521_SHA512_ASN1_SIGNING,
            ];
            let pair = curves
                .into_iter()
                .find_map(|it| EcdsaKeyPair::from_private_key_der(it, der).ok())?;
            pair.to_pkcs8v1().ok()?.as_ref().to_vec()
        }
        _ => der.to_vec(),
    };
    Some(Zeroizing::new(converted))
}

const ALIAS: &str = "freshtls";
