//! A SHA-256 value that stands for some bytes, so that they can be compared without being kept.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::crypto::backend::digest::{Context, SHA256};

/// It is stored in lower-case hex. That of a certificate is its fingerprint.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct Digest(#[serde(with = "hex")] [u8; 32]);

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let mut context = Context::new(&SHA256);
        context.update(bytes);
        Self::finish(context)
    }

    /// The lengths count too, so that no byte can move from one part to the next.
    pub(crate) fn of_parts(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut context = Context::new(&SHA256);
        for part in parts {
            context.update(&Self::of(part.as_ref()).0);
        }
        Self::finish(context)
    }

    /// Stands for nothing but `number`, which is all that a simulation needs.
    #[cfg(all(test, feature = "commands"))]
    pub(crate) fn numbered(number: u64) -> Self {
        let mut bytes = [0; 32];
        bytes[24..].copy_from_slice(&number.to_be_bytes());
        Self(bytes)
    }

    fn finish(context: Context) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(context.finish().as_ref());
        Self(bytes)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", hex::encode(&self.0[28..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_stored_as_a_fingerprint_is_written() {
        let stored = "\"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad\"";
        assert_eq!(serde_json::to_string(&Digest::of(b"abc")).unwrap(), stored);
        assert_eq!(serde_json::from_str::<Digest>(stored).unwrap(), Digest::of(b"abc"));
        assert_ne!(Digest::of_parts(["ab", "c"]), Digest::of_parts(["a", "bc"]));
    }
}
