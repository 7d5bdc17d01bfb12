//! The password in a file.

use zeroize::Zeroizing;

use crate::util::encoding::to_utf8;
use crate::util::named_bytes::NamedBytes;

/// As in `openssl -passin file:`, the password is the first line.
pub(super) fn first_line(file: &NamedBytes) -> Zeroizing<Vec<u8>> {
    let text = to_utf8(&file.bytes);
    Zeroizing::new(
        text.split(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default().to_vec(),
    )
}
