//! Finds the PEM blocks in a file, however an editor or a template has laid them out.
//!
//! Strict readers pass over a block that they do not recognise, so a byte order mark can turn two
//! roots into one without a word. Here a block is read, reported as left out, or an error.
//! Messages give line numbers and never quote the file, which may be a key.

use rustls::pki_types::pem::{PemObject, SectionKind};
use zeroize::Zeroizing;

use super::der;
use super::item::{CHECK_THE_WRITER, Item, Kind};
use crate::error::finding::{Fault, Finding};
use crate::util::encoding::to_utf8;

pub(crate) fn items(bytes: &[u8], notes: &mut Vec<Finding>) -> Result<Vec<Item>, Finding> {
    if der::looks_binary(bytes) {
        return der::items(bytes);
    }
    if let [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..] = bytes {
        let fix = "convert it with `keytool -importkeystore -srckeystore FILE -destkeystore new.p12 -deststoretype pkcs12`, \
            and use that file";
        return Err(Finding::critical(
            Fault::Unsupported,
            "the file is a Java keystore (JKS or JCEKS)",
            fix,
        ));
    }
    let text = to_utf8(bytes);
    let items = blocks(&text, notes)?;
    if !items.is_empty() {
        return Ok(items);
    }
    let bare = strip_layout(&text);
    if bare.is_empty() {
        return Err(Finding::critical(Fault::Empty, "the file is empty", CHECK_THE_WRITER));
    }
    // Secret stores hand out base64 of the DER, or of the whole PEM file.
    let unwrapped = match decode(&bare) {
        Some(inner) if der::looks_binary(&inner) => der::items(&inner)?,
        Some(inner) => blocks(&to_utf8(&inner), notes)?,
        None => Vec::new(),
    };
    if unwrapped.is_empty() {
        let (cause, fix) = if !notes.is_empty() {
            ("every block is commented out", "remove the comment marks")
        } else if text.iter().all(|byte| *byte == 0) {
            ("the file is neither PEM nor DER: it holds only zero bytes", CHECK_THE_WRITER)
        } else if text.contains(&0) {
            (
                "the file is neither PEM nor DER: it holds zero bytes, as do other binary formats and UTF-16 with no byte order mark",
                "if it is text, save it as UTF-8; if it is compressed or encrypted, name what is inside",
            )
        } else {
            (
                "the file is neither PEM nor DER",
                "check the path, and what its template or writer puts there",
            )
        };
        return Err(Finding::critical(Fault::Malformed, cause, fix));
    }
    Ok(unwrapped)
}

fn blocks(text: &[u8], notes: &mut Vec<Finding>) -> Result<Vec<Item>, Finding> {
    let mut items = Vec::new();
    let mut rest = text;
    let mut line = 1;
    while let Some((gap, after_begin)) = split(rest, BEGIN) {
        check_gap(gap, line)?;
        line += newlines(gap);
        let (label, body, after_end) = block(after_begin, line)?;
        if is_commented_out(gap) {
            let cause = format!("left out the block at line {line}: it is commented out");
            notes.push(Finding::skipped(cause, "remove it from this file"));
        } else {
            items.push(item(&label, body, line)?);
        }
        line += newlines(body);
        rest = after_end;
    }
    check_gap(rest, line)?;
    let last_line = last_line(rest).trim_ascii_start();
    if !last_line.is_empty() && BEGIN.starts_with(last_line) {
        return Err(truncated(line + newlines(rest)));
    }
    Ok(items)
}

/// Splits what follows `-----BEGIN` into the label, the body and the text after the block.
fn block(text: &[u8], line: usize) -> Result<(String, &[u8], &[u8]), Finding> {
    let (label, after_label) = split(text, DASHES).ok_or_else(|| truncated(line))?;
    let label = plain_label(label).ok_or_else(|| malformed(line, "has a damaged BEGIN line"))?;
    let (body, after_body) = split(after_label, END).ok_or_else(|| truncated(line))?;
    if split(body, BEGIN).is_some() {
        return Err(malformed(line, "has no END line"));
    }
    let (end_label, rest) = split(after_body, DASHES).ok_or_else(|| truncated(line))?;
    if plain_label(end_label).as_ref() != Some(&label) {
        return Err(malformed(line, "has an END line that does not match its BEGIN line"));
    }
    Ok((label, body, rest))
}

/// A copy from a web page has no-break spaces, and a mail program wraps a line at any space.
fn plain_label(label: &[u8]) -> Option<String> {
    let words: Vec<_> =
        str::from_utf8(label).ok().filter(|label| label.len() <= 48)?.split_whitespace().collect();
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b" #.".contains(&byte);
    Some(words.join(" ")).filter(|label| label.bytes().all(plain))
}

fn item(label: &str, body: &[u8], line: usize) -> Result<Item, Finding> {
    let kind = match label.to_ascii_uppercase().as_str() {
        "CERTIFICATE" | "X509 CERTIFICATE" | "X.509 CERTIFICATE" => Kind::Certificate,
        "TRUSTED CERTIFICATE" => Kind::TrustedCertificate,
        "PRIVATE KEY" | "RSA PRIVATE KEY" | "EC PRIVATE KEY"
            if split(body, b"Proc-Type").is_some() =>
        {
            Kind::LegacyEncryptedKey
        }
        "PRIVATE KEY" | "RSA PRIVATE KEY" | "EC PRIVATE KEY" => Kind::Key,
        "ENCRYPTED PRIVATE KEY" => Kind::EncryptedKey,
        "EC PARAMETERS" => Kind::EcParameters,
        "X509 CRL" => Kind::Crl,
        "CERTIFICATE REQUEST" | "NEW CERTIFICATE REQUEST" => Kind::SigningRequest,
        "PKCS7" | "CMS" | "PKCS #7 SIGNED DATA" => Kind::Pkcs7,
        "PKCS12" => Kind::Pkcs12,
        _ => Kind::Other(label.to_owned()),
    };
    let der = match kind {
        Kind::LegacyEncryptedKey | Kind::Other(_) => Zeroizing::default(),
        _ => decode(&strip_layout(body)).ok_or_else(|| malformed(line, "is not valid base64"))?,
    };
    Ok(Item { kind, der, line: Some(line) })
}

/// Text between blocks is free, unless it is what is left of a block.
fn check_gap(gap: &[u8], first_line: usize) -> Result<(), Finding> {
    const LABEL_ENDS: [&[u8]; 3] = [b"CERTIFICATE", b"PRIVATE KEY", b"X509 CRL"];
    for (offset, line) in gap.split(|byte| *byte == b'\n').enumerate() {
        let line = line.to_ascii_uppercase();
        let has_marker =
            split(&line, b"BEGIN").or_else(|| split(&line, b"END")).is_some_and(|(_, after)| {
                // Word processors turn hyphens into dashes, which begin with 0xe2 in UTF-8.
                let dash_follows =
                    |(_, tail): (_, &[u8])| matches!(tail.first(), Some(b'-' | 0xe2 | 0x96 | 0x97));
                LABEL_ENDS.iter().any(|label| split(after, label).is_some_and(dash_follows))
            });
        if has_marker {
            return Err(malformed(
                first_line + offset,
                "has a missing or damaged BEGIN line (five plain hyphens a side)",
            ));
        }
    }
    Ok(())
}

fn is_commented_out(before: &[u8]) -> bool {
    let prefix = last_line(before).trim_ascii();
    !prefix.is_empty() && prefix.iter().all(|byte| b"#/;".contains(byte))
}

/// Drops white space of every kind, and the escapes that a JSON string leaves behind.
fn strip_layout(mut text: &[u8]) -> Zeroizing<Vec<u8>> {
    let mut bare = Zeroizing::new(Vec::with_capacity(text.len()));
    loop {
        text = match text {
            [] => return bare,
            [b'\\', b'n' | b'r' | b't', rest @ ..]
            | [0xc2, 0xa0, rest @ ..]
            | [0xef, 0xbb, 0xbf, rest @ ..]
            | [0xe2, 0x80, 0x80..=0x8d | 0xa8 | 0xa9 | 0xaf, rest @ ..]
            | [b' ' | b'\t'..=b'\r' | 0xa0, rest @ ..] => rest,
            [b'\\', byte @ b'/', rest @ ..] | [byte, rest @ ..] => {
                bare.push(*byte);
                rest
            }
        };
    }
}

/// Decodes through rustls's reader, whose base64 takes constant time for keys.
fn decode(base64: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
    if base64.is_empty() || base64.contains(&b'-') {
        return None;
    }
    let pem = Zeroizing::new(
        [b"-----BEGIN PRIVATE KEY-----\n", base64, b"\n-----END PRIVATE KEY-----\n"].concat(),
    );
    <(SectionKind, Vec<u8>)>::from_pem_slice(&pem).ok().map(|(_, der)| Zeroizing::new(der))
}

fn split<'a>(text: &'a [u8], marker: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let start =
        text.windows(marker.len()).position(|window| window[0] == marker[0] && window == marker)?;
    Some((&text[..start], &text[start + marker.len()..]))
}

fn last_line(text: &[u8]) -> &[u8] {
    text.rsplit(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default()
}

fn newlines(text: &[u8]) -> usize {
    text.iter().filter(|byte| **byte == b'\n').count()
}

fn truncated(line: usize) -> Finding {
    let cause = format!("the file ends inside the block that begins at line {line}");
    Finding::critical(Fault::Truncated, cause, CHECK_THE_WRITER)
}

fn malformed(line: usize, problem: &str) -> Finding {
    let fix = "copy the block again from its source, from its BEGIN line to its END line";
    Finding::critical(Fault::Malformed, format!("the block at line {line} {problem}"), fix)
}

const BEGIN: &[u8] = b"-----BEGIN";
const END: &[u8] = b"-----END";
const DASHES: &[u8] = b"-----";

#[cfg(test)]
mod tests;
