//! The items in a file, and what to say when the wanted one is not among them.

use std::fmt;

use super::item::{Item, Kind};
use crate::error::finding::{Fault, Finding};
use crate::util::named_bytes::NamedBytes;

impl NamedBytes {
    /// Every item in the file, whether it is PEM, DER or an archive. There is at least one.
    #[cfg_attr(
        not(feature = "archives"),
        expect(unused_variables, reason = "only they are opened here")
    )]
    pub(crate) fn items(
        &self,
        password: Option<&Self>,
        notes: &mut Vec<Finding>,
    ) -> Result<Vec<Item>, Finding> {
        let mut skipped = Vec::new();
        let items = crate::identity::parse::pem::items(&self.bytes, &mut skipped)
            .map_err(|finding| finding.at(&self.path))?;
        notes.extend(skipped.into_iter().map(|note| note.at(&self.path)));
        let mut unpacked = Vec::new();
        for item in items {
            #[cfg(feature = "archives")]
            unpacked.extend(super::archive::unpack(item, self, password)?);
            #[cfg(not(feature = "archives"))]
            unpacked.push(item);
        }
        Ok(unpacked)
    }

    pub(crate) fn fault(
        &self,
        fault: Fault,
        cause: impl fmt::Display,
        fix: impl fmt::Display,
    ) -> Finding {
        Finding::critical(fault, cause, fix).at(&self.path)
    }

    pub(crate) fn skipped(&self, what: impl fmt::Display, why: &str) -> Finding {
        Finding::skipped(format!("left out {what}: {why}"), "remove it from this file")
            .at(&self.path)
    }

    /// Explains a file that holds `items`, but not the `wanted` thing.
    pub(crate) fn lacks(&self, wanted: &str, items: &[Item]) -> Finding {
        let kind =
            items.iter().map(|item| &item.kind).find(|kind| !matches!(kind, Kind::EcParameters));
        let (fault, fix) = match kind {
            Some(Kind::SigningRequest) => (
                Fault::WrongContent,
                "have your CA sign the request, and use the certificate that it returns".into(),
            ),
            Some(Kind::Pkcs12 | Kind::Pkcs7) => (
                Fault::Unsupported,
                "convert it to PEM, or build freshtls with its `archives` feature".into(),
            ),
            Some(Kind::Other(label)) if label == "OPENSSH PRIVATE KEY" => (
                Fault::Unsupported,
                "this is an SSH key; name the key that the certificate was issued for".into(),
            ),
            Some(Kind::Certificate | Kind::TrustedCertificate) if wanted == "private key" => (
                Fault::WrongContent,
                "name the key's file; if you did, the certificate and key arguments may be swapped"
                    .into(),
            ),
            _ => (
                Fault::WrongContent,
                format!("name the file that holds the {wanted}; the arguments may be swapped"),
            ),
        };
        let found = kind.unwrap_or(&Kind::EcParameters);
        self.fault(fault, format!("holds {found}, but no {wanted}"), fix)
    }
}
