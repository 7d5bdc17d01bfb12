//! Decrypts a PKCS#8 key.

use pkcs8::EncryptedPrivateKeyInfoRef;
use pkcs8::pkcs5::pbes2::Kdf;
use zeroize::Zeroizing;

use super::item::Item;
use super::password::{first_line, old_encryption};
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;

pub(super) fn decrypt(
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

const MAX_PBKDF2_ROUNDS: u32 = 5_000_000;
/// N × r × p. At 128 bytes each, this is 256 MiB.
const MAX_SCRYPT_WORK: u64 = 1 << 21;
