//! Makes text from files, peers and users safe for a log or an error.

use std::fmt::{Display, Write};
use std::path::Path;

use super::redact::redact;

/// Escapes control characters, so that the text cannot forge a log line or move the cursor, and
/// leaves out what looks like a secret.
pub(crate) fn printable(text: impl Display) -> String {
    let mut out = String::new();
    for character in redact(&text.to_string()).chars() {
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
    let text = path.to_string_lossy();
    // It fails only at a NUL, which no path has.
    shlex::try_quote(&text).unwrap_or_default().into_owned()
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
        assert_eq!(shell_word(Path::new("it's; x")), r#""it's; x""#);
    }
}
