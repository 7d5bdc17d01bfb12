//! A SHA-256 value that stands for some bytes, so that they can be compared without being kept.

use std::fmt;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::crypto::backend::digest::{Context, SHA256};

/// It is stored in lower-case hex. That of a certificate is its fingerprint.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Digest(u128, u128);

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
            context.update(&Self::of(part.as_ref()).to_bytes());
        }
        Self::finish(context)
    }

    /// Stands for nothing but `number`, which is all that a simulation needs.
    #[cfg(all(test, feature = "commands"))]
    pub(crate) fn numbered(number: u64) -> Self {
        Self(number.into(), 0)
    }

    fn finish(context: Context) -> Self {
        let sum = context.finish();
        let number = |half: &[u8]| half.iter().fold(0, |all, byte| all << 8 | u128::from(*byte));
        let (high, low) = sum.as_ref().split_at(16);
        Self(number(high), number(low))
    }

    fn to_bytes(self) -> Vec<u8> {
        [self.0.to_be_bytes(), self.1.to_be_bytes()].concat()
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{:x}", self.0 as u32)
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&format_args!("{:032x}{:032x}", self.0, self.1))
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        let (high, low) = text.split_at_checked(32).ok_or(D::Error::custom("not a SHA-256"))?;
        let half = |hex| u128::from_str_radix(hex, 16).map_err(D::Error::custom);
        Ok(Self(half(high)?, half(low)?))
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
