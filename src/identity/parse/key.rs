//! Takes the private keys out of a file, decrypting them where needed.

use rustls::pki_types::PrivateKeyDer;
use zeroize::Zeroizing;

#[cfg(feature = "encrypted-keys")]
use super::encrypted::decrypt;
use super::item::{Item, Kind};
use super::password::old_encryption;
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;

/// The keys in `items`, of which there is at least one.
pub(crate) fn private_keys(
    source: &NamedBytes,
    items: &[Item],
    password: Option<&NamedBytes>,
) -> Result<Vec<Zeroizing<PrivateKeyDer<'static>>>, Finding> {
    let keys: Vec<_> = items.iter().filter(|item| item.kind.is_key()).collect();
    match keys.len() {
        0 => Err(source.lacks("private key", items)),
        1..=MAX_KEYS => keys.into_iter().map(|item| private_key(source, item, password)).collect(),
        many => Err(source.fault(
            Fault::WrongContent,
            format!("holds {many} private keys"),
            "keep only one",
        )),
    }
}

fn private_key(
    source: &NamedBytes,
    item: &Item,
    password: Option<&NamedBytes>,
) -> Result<Zeroizing<PrivateKeyDer<'static>>, Finding> {
    let der = match item.kind {
        Kind::LegacyEncryptedKey => {
            return Err(old_encryption(source, "OpenSSL's legacy format (Proc-Type)"));
        }
        Kind::EncryptedKey => &decrypt(source, item, password)?,
        _ => &item.der,
    };
    // The content decides the format, as some tools put PKCS#8 under an "EC" or "RSA" label.
    PrivateKeyDer::try_from(der.as_slice()).map(|key| Zeroizing::new(key.clone_key())).map_err(
        |_| {
            let cause = format!("holds {item} that is not PKCS#1, SEC1 or PKCS#8");
            source.fault(
                Fault::Malformed,
                cause,
                "copy it again from its source; lines may be missing",
            )
        },
    )
}

#[cfg(not(feature = "encrypted-keys"))]
fn decrypt(
    source: &NamedBytes,
    _: &Item,
    _: Option<&NamedBytes>,
) -> Result<Zeroizing<Vec<u8>>, Finding> {
    let fix = "build the program with freshtls's feature `encrypted-keys`, or decrypt the key";
    Err(source.fault(Fault::Unsupported, "the key is encrypted", fix))
}

const MAX_KEYS: usize = 4;
