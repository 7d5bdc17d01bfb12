//! Text from files, peers and users: decoding it, and making it safe for a log or an error.

use std::fmt::{Display, Write};
use std::path::Path;

use zeroize::Zeroizing;

/// Escapes control characters, so that the text cannot forge a log line or move the cursor, and
/// leaves out what looks like a secret.
pub(crate) fn printable(text: impl Display) -> String {
    let mut out = String::new();
    for character in crate::redact::redact(&text.to_string()).chars() {
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            let _ = write!(out, "{}", character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

/// A path as one word of a shell command that we suggest.
pub(crate) fn shell_word(path: &Path) -> String {
    let text = path.display().to_string();
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+:@".contains(c)) {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// A file as UTF-8 with no byte order mark. Windows PowerShell writes UTF-16.
pub(crate) fn narrow(bytes: &[u8]) -> Zeroizing<Vec<u8>> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_cannot_start_a_new_line() {
        assert_eq!(printable("a\nb\u{1b}[2J é"), "a\\nb\\u{1b}[2J é");
    }

    #[test]
    fn suggested_commands_quote_odd_paths() {
        assert_eq!(shell_word(Path::new("/etc/a.pem")), "/etc/a.pem");
        assert_eq!(shell_word(Path::new("it's; x")), r"'it'\''s; x'");
    }
}
