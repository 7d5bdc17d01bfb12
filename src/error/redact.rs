//! Secrets in the wrong place, such as a key given where the name of its file belongs.
//!
//! Messages quote what users give us, so they pass through here first.

use std::fmt::{self, Debug};

/// `text` without anything that has the form of PEM, a key in base64, a JWT or a Vault token.
pub(crate) fn redact(text: &str) -> String {
    replace(text, secret_length)
}

/// The same for a value that may be a token itself. Those of Consul and Nomad are UUIDs, which
/// elsewhere are harmless IDs.
pub(crate) fn redact_value(text: &str) -> String {
    replace(text, |rest| secret_length(rest).or_else(|| uuid_length(rest)))
}

/// Whether `text` holds anything that [`redact`] would remove.
pub(crate) fn holds_secret(text: &str) -> bool {
    redact(text) != text
}

/// Shows a setting in `Debug` output, but not a secret that was given in its place.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Redacted<T>(pub(crate) T);

impl<T: Debug> Debug for Redacted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&redact_value(&format!("{:?}", self.0)))
    }
}

/// `length` tells how long the secret at the start of its argument is, if one starts there.
fn replace(mut text: &str, length: impl Fn(&str) -> Option<usize>) -> String {
    let mut out = String::new();
    let mut within_word = false;
    while let Some(character) = text.chars().next() {
        let may_begin = !within_word || character == '-';
        if may_begin && let Some(length) = length(text) {
            out.push_str(WITHHELD);
            text = &text[length..];
        } else {
            out.push(character);
            text = &text[character.len_utf8()..];
            within_word = character.is_ascii_alphanumeric() || "-_".contains(character);
        }
    }
    out
}

fn secret_length(text: &str) -> Option<usize> {
    if text.starts_with("-----BEGIN ") {
        // A marker with no data after it is advice about PEM.
        let has_data = text.split(|c| !is_base64(c)).take(32).any(|word| word.len() >= 20);
        let end = text.find("-----END ").unwrap_or(text.len());
        let closing = text[end..].match_indices("-----").nth(1);
        return has_data
            .then(|| closing.map_or(text.len(), |(at, dashes)| end + at + dashes.len()));
    }
    let (prefix, shortest) = FORMS.iter().find(|(prefix, _)| text.starts_with(prefix))?;
    let rest = &text[prefix.len()..];
    let first_word = &rest[..span(rest, |c| is_base64(c) || "-_".contains(c))];
    // Names are seldom in mixed case, and random data always is.
    let is_random = first_word.contains(|c: char| c.is_ascii_uppercase())
        && first_word.contains(|c: char| c.is_ascii_lowercase());
    let length = prefix.len() + span(rest, |c| is_base64(c) || "-_.\\\r\n".contains(c));
    (is_random && first_word.len() >= *shortest).then_some(length)
}

/// A UUID within a path is a directory's name, as in Nomad's allocations.
fn uuid_length(text: &str) -> Option<usize> {
    let word = &text[..span(text, |c| c.is_ascii_alphanumeric() || "-_./".contains(c))];
    let is_uuid = word.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && word.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    is_uuid.then_some(word.len())
}

fn span(text: &str, belongs: impl Fn(char) -> bool) -> usize {
    text.find(|character| !belongs(character)).unwrap_or(text.len())
}

fn is_base64(character: char) -> bool {
    character.is_ascii_alphanumeric() || "+/=".contains(character)
}

/// How each kind of secret begins, and the least that follows.
const FORMS: [(&str, usize); 11] = [
    // Vault's tokens, now and before 1.10.
    ("hvs.", 24),
    ("hvb.", 24),
    ("hvr.", 24),
    ("s.", 24),
    ("b.", 64),
    // In base64: a JWT, PEM, and DER of any length.
    ("eyJ", 16),
    ("LS0tLS1", 40),
    ("MC", 60),
    ("ME", 60),
    ("MH", 60),
    ("MI", 60),
];
pub(crate) const WITHHELD: &str = "[REDACTED]";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_and_their_surroundings_stay() {
        let data = "MIGHAgEAMBMGByqGSM49".repeat(4);
        for secret in [
            format!("-----BEGIN PRIVATE KEY-----\n{data}\nabc=\n-----END PRIVATE KEY-----"),
            format!("-----BEGIN EC PRIVATE KEY----- {data} abc= -----END EC PRIVATE KEY-----"),
            format!("{data}\nabc="),
            format!("hvs.{data}"),
            "s.Aa0Aa0Aa0Aa0Aa0Aa0Aa0Aa0".into(),
            format!("eyJhbGciOiJSUzI1NiJ9.{data}.{data}"),
        ] {
            assert_eq!(redact(&format!("é /etc/{secret}: gone")), "é /etc/[REDACTED]: gone");
        }
    }

    #[test]
    fn names_and_advice_stay() {
        for text in [
            "it has no -----BEGIN CERTIFICATE----- line",
            "s.a-very-long-name-of-some-service.example",
            "/alloc/8f3c0a52-1d0e-4f6b-9a57-3c2f1b7d9e10/secrets/token",
            "/etc/MIXED/certs/of/a/host/with/a/long/path/cert.pem",
        ] {
            assert_eq!(redact_value(text), text);
        }
    }
}
