//! Takes the keys, certificates and revocation lists out of PKCS#12 and PKCS#7.

use cms::cert::CertificateChoices;
use cms::content_info::ContentInfo;
use cms::revocation::RevocationInfoChoice;
use cms::signed_data::SignedData;
use p12_keystore::Pkcs12Archive;
use p12_keystore::error::Error as ArchiveError;
use pkcs8::der::{Decode, Encode};
use zeroize::Zeroizing;

use super::item::{Item, Kind};
use super::password::first_line;
use crate::error::finding::{Fault, Finding};
use crate::error::printable::shell_word;
use crate::util::named_bytes::NamedBytes;

/// What is inside `item`, or else `item` itself if it is no archive.
pub(super) fn unpack(
    item: Item,
    source: &NamedBytes,
    password: Option<&NamedBytes>,
) -> Result<Vec<Item>, Finding> {
    let contents = match item.kind {
        Kind::Pkcs12 => pkcs12(&item.der, source, password)?,
        Kind::Pkcs7 => pkcs7(&item.der).map_err(|_| {
            let fix = format!(
                "convert it with `openssl pkcs7 -in {} -print_certs -out certs.pem` (add `-inform DER` if it is binary)",
                shell_word(&source.path)
            );
            source.fault(Fault::Unsupported, "the PKCS#7 bundle is damaged, or is not in strict DER", fix)
        })?,
        _ => return Ok(vec![item]),
    };
    if contents.is_empty() {
        let cause = format!("holds {item} with no key or certificate in it");
        return Err(source.fault(Fault::Empty, cause, "export it again"));
    }
    Ok(contents
        .into_iter()
        .map(|(kind, der)| Item { kind, der: Zeroizing::new(der), line: None })
        .collect())
}

fn pkcs12(
    der: &[u8],
    source: &NamedBytes,
    password: Option<&NamedBytes>,
) -> Result<Vec<(Kind, Vec<u8>)>, Finding> {
    let text = password.map(first_line).unwrap_or_default();
    // A store of CAs often has no password, though the key beside it has one.
    let opened = Pkcs12Archive::from_pkcs12(der, &String::from_utf8_lossy(&text))
        .or_else(|error| Pkcs12Archive::from_pkcs12(der, "").map_err(|_| error));
    let archive = opened.map_err(|error| explain(&error, source, password))?;
    let keys = archive.keys.iter().map(|bag| (Kind::Key, bag.key.as_der().to_vec()));
    let certificates =
        archive.certs.iter().map(|bag| (Kind::Certificate, bag.cert.as_der().to_vec()));
    Ok(certificates.chain(keys).collect())
}

fn explain(error: &ArchiveError, source: &NamedBytes, password: Option<&NamedBytes>) -> Finding {
    let is_locked = matches!(
        error,
        ArchiveError::MacError(_) | ArchiveError::UnpadError | ArchiveError::Pkcs5Error(_)
    );
    let cause = match (error, password) {
        (_, None) if is_locked => {
            let fix = "name a file that holds it (`key_password_file`)";
            return source.fault(Fault::KeyPassword, "the PKCS#12 archive has a password", fix);
        }
        (_, Some(password)) if is_locked => {
            let cause = format!(
                "the password in {} does not open the PKCS#12 archive",
                password.path.display()
            );
            return source.fault(
                Fault::KeyPassword,
                cause,
                "put its password on the first line of that file",
            );
        }
        (ArchiveError::UnsupportedMacAlgorithm | ArchiveError::UnsupportedEncryptionScheme, _) => {
            "the PKCS#12 archive is protected by a scheme that freshtls lacks, such as PBMAC1 or RC4"
        }
        (ArchiveError::InvalidParameters, _) => {
            "the PKCS#12 archive's key derivation costs more than freshtls allows"
        }
        _ => "the PKCS#12 archive is damaged, or is not in strict DER",
    };
    let fix = format!(
        "convert it with `openssl pkcs12 -legacy -in {} -nodes -out identity.pem`, and use that file",
        shell_word(&source.path)
    );
    source.fault(Fault::Unsupported, cause, fix)
}

fn pkcs7(der: &[u8]) -> pkcs8::der::Result<Vec<(Kind, Vec<u8>)>> {
    let bundle: SignedData = ContentInfo::from_der(der)?.content.decode_as()?;
    let mut contents = Vec::new();
    for choice in bundle.certificates.iter().flat_map(|set| set.0.iter()) {
        if let CertificateChoices::Certificate(certificate) = choice {
            contents.push((Kind::Certificate, certificate.to_der()?));
        }
    }
    for choice in bundle.crls.iter().flat_map(|set| set.0.iter()) {
        if let RevocationInfoChoice::Crl(list) = choice {
            contents.push((Kind::Crl, list.to_der()?));
        }
    }
    Ok(contents)
}
