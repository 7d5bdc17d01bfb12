//! Turns the bytes of a file into text.

use zeroize::Zeroizing;

/// A file as UTF-8 with no byte order mark. Windows PowerShell writes UTF-16.
pub(crate) fn to_utf8(bytes: &[u8]) -> Zeroizing<Vec<u8>> {
    let from_pairs = |pairs: &[u8], unit: fn([u8; 2]) -> u16| {
        let mut text = Zeroizing::new(Vec::with_capacity(pairs.len() * 2));
        for character in char::decode_utf16(pairs.as_chunks().0.iter().copied().map(unit)) {
            let character = character.unwrap_or(char::REPLACEMENT_CHARACTER);
            text.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        }
        text
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => from_pairs(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_pairs(rest, u16::from_be_bytes),
        [1..=255, 0, 1..=255, 0, ..] => from_pairs(bytes, u16::from_le_bytes),
        [0, 1..=255, 0, 1..=255, ..] => from_pairs(bytes, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Zeroizing::new(rest.to_vec()),
    }
}
