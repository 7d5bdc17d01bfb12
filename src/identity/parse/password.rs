//! The password in a file, and encryption that no password helps with.

use crate::error::finding::{Fault, Finding};
use crate::error::printable::shell_word;
use crate::util::named_bytes::NamedBytes;

/// As in `openssl -passin file:`, the password is the first line.
#[cfg(any(feature = "encrypted-keys", feature = "vault"))]
pub(crate) fn first_line(file: &NamedBytes) -> zeroize::Zeroizing<Vec<u8>> {
    let text = crate::util::encoding::to_utf8(&file.bytes);
    zeroize::Zeroizing::new(
        text.split(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default().to_vec(),
    )
}

pub(super) fn old_encryption(source: &NamedBytes, how: &str) -> Finding {
    let file = shell_word(&source.path);
    let fix = format!(
        "convert it with `openssl pkcs8 -topk8 -v2 aes-256-cbc -in {file} -out new-key.pem`"
    );
    source.fault(Fault::Unsupported, format!("the key is encrypted with {how}"), fix)
}
