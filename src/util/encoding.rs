//! Turns the bytes of a file into text.

use encoding_rs::Encoding;
use zeroize::Zeroizing;

/// A file without its byte order mark, and in UTF-8 if it had one. Windows PowerShell writes
/// UTF-16. Other bytes stay as they are, since a password need not be UTF-8.
pub(crate) fn to_utf8(bytes: &[u8]) -> Zeroizing<Vec<u8>> {
    Zeroizing::new(match Encoding::for_bom(bytes) {
        Some((encoding, _)) => encoding.decode(bytes).0.into_owned().into_bytes(),
        None => bytes.to_vec(),
    })
}
