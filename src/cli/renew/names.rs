//! What a certificate's files are called in `out`. In a set, they always have the usual names.

use std::path::{Path, PathBuf};

use super::set::FILE_NAMES;
use crate::error::call::Error;

#[derive(Clone, PartialEq)]
pub(super) struct Names {
    /// In the order of [`FILE_NAMES`]. All but the certificate's may lead out of `out`.
    pub(super) files: [String; 3],
    pub(super) bundle: Option<String>,
    pub(super) keystore: Option<String>,
    pub(super) keystore_password: Option<PathBuf>,
    pub(super) shares_ca_file: bool,
}

impl Names {
    /// Each file of a set, with its name in `out`.
    pub(super) fn all(&self) -> Vec<(&'static str, &str)> {
        let mut all: Vec<_> =
            FILE_NAMES.into_iter().zip(self.files.iter().map(String::as_str)).collect();
        all.extend(self.bundle.as_deref().map(|name| (BUNDLE, name)));
        all.extend(self.keystore.as_deref().map(|name| (KEYSTORE, name)));
        all
    }

    pub(super) fn of_file(&self, file: &str) -> Option<&str> {
        self.all().into_iter().find(|(own, _)| *own == file).map(|(_, name)| name)
    }

    pub(super) fn cert_in(&self, out: &Path) -> PathBuf {
        out.join(&self.files[0])
    }

    /// Where its sets, their links, the locks and the memory are. It has the name of the certificate.
    pub(super) fn home_in(&self, out: &Path) -> PathBuf {
        out.join(HOMES).join(&self.files[0])
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let all = self.all();
        for (index, (_, name)) in all.iter().enumerate() {
            let last = name.rsplit('/').next().unwrap_or_default();
            let problem = if ["", ".", ".."].contains(&last.trim())
                || name.split('/').any(|it| it == HOMES)
            {
                "is not the name of a file"
            } else if index == 0 && name.contains('/') {
                "must be a name in `out`, with no directory"
            } else if all[..index].iter().any(|(_, other)| other == name) {
                "is the name of two files. For one that holds the key and the chain, use `bundle_name`"
            } else {
                continue;
            };
            return Err(Error::invalid(format!("{name:?} {problem}")));
        }
        Ok(())
    }

    /// Whether two certificates have the same CA file, which is the only one that they may share.
    pub(super) fn share_with(
        &self,
        out: &Path,
        other: &Self,
        others_out: &Path,
    ) -> Result<bool, String> {
        let mut shares_ca_file = false;
        for (file, name) in self.all() {
            for (others_file, others_name) in other.all() {
                if out.join(name) != others_out.join(others_name) {
                    continue;
                } else if [file, others_file] != [FILE_NAMES[2]; 2] {
                    return Err(format!(
                        "an earlier certificate writes {name:?} too. Give each a directory of its own, or names of its own (`cert_name`, `key_name`)"
                    ));
                }
                shares_ca_file = true;
            }
        }
        Ok(shares_ca_file)
    }
}

pub(super) const HOMES: &str = ".freshtls";
pub(super) const BUNDLE: &str = "bundle.pem";
pub(super) const KEYSTORE: &str = "keystore.p12";
