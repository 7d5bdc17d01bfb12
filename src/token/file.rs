//! A token that follows a file, by the same mechanism as certificates.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use secrecy::ExposeSecret;

use super::value::{Token, TokenSender, validate};
use crate::error::finding::{Fault, Finding, LoadError};
use crate::refresh::follow::{Faults, FollowOptions, Followed, Follower, Snapshot};
use crate::refresh::health::HealthRecord;
use crate::refresh::read::read_file;
use crate::refresh::requests::Reload;
use crate::util::encoding::to_utf8;
use crate::util::named_bytes::NamedBytes;

impl Token {
    /// A token that follows a file, by events and by a poll every second. White space around it
    /// is dropped. An empty, unreadable or half-written file keeps the last good token.
    ///
    /// # Errors
    /// When the file cannot be read now, or holds no token.
    pub async fn from_file(path: impl Into<PathBuf>) -> Result<Self, LoadError> {
        Self::follow(path.into(), FollowOptions::default()).await
    }

    pub(crate) async fn follow(path: PathBuf, following: FollowOptions) -> Result<Self, LoadError> {
        let file = Arc::new(TokenFile { path, sender: OnceLock::new() });
        let reloader = Follower::start(file.clone(), following).await?;
        Ok(file.sender.wait().token(Some(reloader)))
    }
}

struct TokenFile {
    path: PathBuf,
    /// Set by the first load.
    sender: OnceLock<TokenSender>,
}

impl Followed for TokenFile {
    type Content = NamedBytes;

    fn subject(&self) -> String {
        "the token".into()
    }

    fn inputs(&self) -> Vec<Vec<PathBuf>> {
        vec![vec![self.path.clone()]]
    }

    fn read(&self, _: usize) -> Result<NamedBytes, Finding> {
        read_file(&self.path)
    }

    fn apply(&self, snapshot: &Snapshot<'_, NamedBytes>) -> Result<Reload, Faults> {
        let Some(source) = snapshot.only_content()? else { return Ok(Reload::Unchanged) };
        let secret = validate(&String::from_utf8_lossy(&to_utf8(&source.bytes)))
            .map_err(|finding| finding.at(&self.path))?;
        let Some(sender) = self.sender.get() else {
            self.sender
                .get_or_init(|| TokenSender::new(&self.path.display().to_string(), secret, None));
            return Ok(Reload::Changed);
        };
        // A writer that got as far as the final newline has finished.
        if !source.bytes.ends_with(b"\n")
            && is_cut(secret.expose_secret(), sender.token(None).secret().expose_secret())
        {
            let fix = "check its writer; if the token is complete, end the file with a newline";
            return Err(source.fault(Fault::Truncated, "the token looks cut short", fix).into());
        }
        Ok(sender.publish(secret, None))
    }

    fn record(&self) -> Option<&HealthRecord> {
        self.sender.get().map(TokenSender::record)
    }
}

/// Whether `new` is only the start of a token of the same kind as `current`.
fn is_cut(new: &str, current: &str) -> bool {
    let starts_uuid = |text: &str| {
        text.bytes().enumerate().all(|(at, byte)| {
            if [8, 13, 18, 23].contains(&at) { byte == b'-' } else { byte.is_ascii_hexdigit() }
        })
    };
    let same_kind = match current.split_once('.') {
        // Vault's tokens of one type differ in length by a few characters at most.
        Some((kind @ ("hvs" | "s"), _)) => {
            new.split('.').next() == Some(kind)
                && new.len() + 8 < current.len()
                && new.len() != kind.len() + 25
        }
        _ => current.len() == 36 && starts_uuid(current) && starts_uuid(new),
    };
    new.len() < current.len() && (same_kind || current.starts_with(new))
}

#[cfg(test)]
mod tests {
    use super::is_cut;

    #[test]
    fn the_start_of_a_token_is_told_from_a_whole_one() {
        let uuid = "8f3c0a52-1d0e-4f6b-9a57-3c2f1b7d9e10";
        assert!(is_cut("11111111-2222-33", uuid));
        assert!(!is_cut("11111111-2222-3333-4444-555555555555", uuid));
        assert!(!is_cut("root-token", uuid));
        let vault = format!("hvs.{}", "A".repeat(91));
        assert!(is_cut("hvs.BBBBBBBB", &vault));
        assert!(!is_cut("secret", &format!("s.{}", "A".repeat(24))));
        assert!(!is_cut(&format!("hvs.{}", "B".repeat(24)), &vault), "a root token is short");
        assert!(!is_cut(&format!("hvs.{}", "B".repeat(89)), &vault));
    }
}
