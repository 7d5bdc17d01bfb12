//! Takes the private keys out of a file, decrypting them where needed.

use pkcs8::EncryptedPrivateKeyInfoRef;
use pkcs8::pkcs5::pbes2::Kdf;
use rustls::pki_types::PrivateKeyDer;
use zeroize::Zeroizing;

use super::item::{Item, Kind};
use super::password::first_line;
use crate::error::finding::{Fault, Finding};
use crate::error::printable::shell_word;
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

fn decrypt(
    source: &NamedBytes,
    item: &Item,
    password: Option<&NamedBytes>,
) -> Result<Zeroizing<Vec<u8>>, Finding> {
    let encrypted = EncryptedPrivateKeyInfoRef::try_from(item.der.as_slice()).ok();
    let Some((encrypted, scheme)) =
        encrypted.as_ref().and_then(|key| Some((key, key.encryption_algorithm.pbes2()?)))
    else {
        return Err(old_encryption(source, "a scheme other than PBES2 with AES or triple DES"));
    };
    // The file chooses the work of deriving its key, which could otherwise take hours or all memory.
    let affordable = match &scheme.kdf {
        Kdf::Pbkdf2(kdf) => kdf.iteration_count <= MAX_PBKDF2_ROUNDS,
        Kdf::Scrypt(kdf) => {
            let factors = [kdf.block_size, kdf.parallelization].map(u64::from);
            factors.into_iter().fold(kdf.cost_parameter, u64::saturating_mul) <= MAX_SCRYPT_WORK
        }
        _ => false,
    };
    if !affordable {
        return Err(old_encryption(
            source,
            "a key derivation that costs more than freshtls allows",
        ));
    }
    let Some(password) = password else {
        let fix = "name a file that holds its password (`key_password_file`)";
        return Err(source.fault(Fault::KeyPassword, "the key is encrypted", fix));
    };
    encrypted
        .decrypt(&*first_line(password))
        .map(|key| Zeroizing::new(key.as_bytes().to_vec()))
        .map_err(|_| {
            let cause =
                format!("the password in {} does not decrypt the key", password.path.display());
            source.fault(
                Fault::KeyPassword,
                cause,
                "put the key's password on the first line of that file",
            )
        })
}

fn old_encryption(source: &NamedBytes, how: &str) -> Finding {
    let file = shell_word(&source.path);
    let fix = format!(
        "convert it with `openssl pkcs8 -topk8 -v2 aes-256-cbc -in {file} -out new-key.pem`"
    );
    source.fault(Fault::Unsupported, format!("the key is encrypted with {how}"), fix)
}

const MAX_KEYS: usize = 4;
const MAX_PBKDF2_ROUNDS: u32 = 5_000_000;
/// N × r × p. At 128 bytes each, this is 256 MiB.
const MAX_SCRYPT_WORK: u64 = 1 << 21;
