//! Tells what a binary file holds, since DER carries no label.

use rustls::pki_types::PrivateKeyDer;
use x509_parser::asn1_rs::{Any, FromDer, OctetString, Tag};
use x509_parser::prelude::{
    AlgorithmIdentifier, CertificateRevocationList, X509Certificate, X509CertificationRequest,
};
use zeroize::Zeroizing;

use super::item::{CHECK_THE_WRITER, Item, Kind};
use crate::error::finding::{Fault, Finding};

/// Whether the bytes open a DER sequence. Text may begin with `0` too, but not go on like this.
pub(crate) fn looks_binary(bytes: &[u8]) -> bool {
    matches!(bytes, [0x30, 0x80..=0x84, ..] | [0x30, _, 0x02, 0x01, ..])
}

pub(crate) fn items(mut bytes: &[u8]) -> Result<Vec<Item>, Finding> {
    let mut items = Vec::new();
    // Editors and `echo` add a newline even to binary files.
    while !bytes.trim_ascii().is_empty() {
        // Windows and Java write archives with lengths left open, which a DER parser refuses.
        if let [0x30, 0x80, first, ..] = bytes {
            let kind = if *first == 2 { Kind::Pkcs12 } else { Kind::Pkcs7 };
            items.push(Item { kind, der: Zeroizing::new(bytes.to_vec()), line: None });
            break;
        }
        let (rest, value) = Any::from_der(bytes).map_err(|_| {
            Finding::critical(Fault::Truncated, "the DER content is cut short", CHECK_THE_WRITER)
        })?;
        let der = &bytes[..bytes.len() - rest.len()];
        let kind = kind(der, &value).ok_or_else(|| {
            Finding::critical(
                Fault::Malformed,
                "the DER content is no certificate, key or CRL",
                "name a file that holds one of those",
            )
        })?;
        items.push(Item { kind, der: Zeroizing::new(der.to_vec()), line: None });
        bytes = rest;
    }
    Ok(items)
}

fn kind(der: &[u8], value: &Any<'_>) -> Option<Kind> {
    Some(if X509Certificate::from_der(der).is_ok() {
        Kind::Certificate
    } else if CertificateRevocationList::from_der(der).is_ok() {
        Kind::Crl
    } else if X509CertificationRequest::from_der(der).is_ok() {
        Kind::SigningRequest
    } else if value.data.starts_with(&[2, 1, 3, 0x30]) {
        Kind::Pkcs12
    } else if PrivateKeyDer::try_from(der).is_ok() {
        Kind::Key
    } else if is_encrypted_key(value) {
        Kind::EncryptedKey
    } else if Any::from_der(value.data).ok()?.1.tag() == Tag::Oid {
        Kind::Pkcs7
    } else {
        return None;
    })
}

/// An algorithm and an octet string, as PKCS#8 has it.
fn is_encrypted_key(value: &Any<'_>) -> bool {
    let Ok((rest, _)) = AlgorithmIdentifier::from_der(value.data) else { return false };
    OctetString::from_der(rest).is_ok_and(|(rest, _)| rest.is_empty())
}
