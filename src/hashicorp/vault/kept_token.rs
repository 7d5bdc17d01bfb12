//! Keeps a login's token for the next run, since its secret ID may have been good for one login.
//!
//! The file lies beside the secret ID, whose reader could get such a token anyway. It blocks.

use std::io;
use std::path::PathBuf;

use secrecy::ExposeSecret;
use zeroize::Zeroizing;

use crate::refresh::read::read_file;
use crate::token::value::{Secret, validate};
use crate::util::digest::Digest;
use crate::util::replacement::Replacement;

#[derive(Clone, Debug)]
pub(crate) struct KeptToken(PathBuf);

impl KeptToken {
    #[cfg(feature = "config")]
    pub(crate) fn beside(secret_id: &std::path::Path) -> Self {
        let mut name = secret_id.as_os_str().to_owned();
        name.push(".token");
        Self(name.into())
    }

    /// `None` unless it came from this very `login`, so a new secret ID is used at once.
    pub(super) fn read(&self, login: Digest) -> Option<Secret> {
        let file = read_file(&self.0).ok()?;
        let (from, token): (Digest, &str) = serde_json::from_slice(&file.bytes).ok()?;
        validate(token).ok().filter(|_| from == login)
    }

    pub(super) fn write(&self, login: Digest, token: &Secret) {
        let write = || -> io::Result<()> {
            let content = Zeroizing::new(serde_json::to_vec(&(login, token.expose_secret()))?);
            Replacement::of(&self.0)?.commit(&content)
        };
        if let Err(error) = write() {
            tracing::info!(
                "cannot keep the token in {:?}, so the next run logs in again: {error}",
                self.0
            );
        }
    }
}
