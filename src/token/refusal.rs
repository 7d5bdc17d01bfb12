//! What happens when a server refuses a token.

use std::sync::Arc;

use secrecy::ExposeSecret;

use super::value::{Secret, Token};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;

impl Token {
    /// Whether a call that sent `sent` and failed with `error` should be made again: once, if
    /// the token was dead and a fresh look finds another.
    pub(crate) async fn earns_retry(
        token: Option<&Self>,
        sent: Option<&Secret>,
        error: &Error,
        used: &mut bool,
    ) -> bool {
        let (Some(token), Some(sent)) = (token, sent) else { return false };
        if error.kind() != ErrorKind::TokenDead || std::mem::replace(used, true) {
            return false;
        }
        // A failure is in the token's own health; the caller reports the dead token.
        let _ = tokio::time::timeout(LOOK_AGAIN_TIMEOUT, token.replace(sent)).await;
        !Arc::ptr_eq(&token.secret(), sent)
    }

    /// Asks the token's source for another secret than `dead`.
    pub(crate) async fn replace(&self, dead: &Secret) {
        let mut changes = self.subscribe();
        if !Arc::ptr_eq(&self.secret(), dead) {
            return;
        }
        if let Some(reloader) = &self.reloader {
            let _ = reloader.reload(self.subject()).await;
            return;
        }
        let has_listener = self.state.dead.receiver_count() > 0;
        self.state.dead.send_replace(Some(dead.clone()));
        if has_listener {
            changes.changed().await;
        }
    }

    /// Stops its logins, and waits for one that is under way.
    #[cfg(feature = "vault")]
    pub(crate) async fn end(&self) {
        self.state.is_ended.store(true, std::sync::atomic::Ordering::SeqCst);
        if let Some(reloader) = &self.reloader {
            let _ = reloader.reload(self.subject()).await;
        }
    }

    #[cfg(feature = "vault")]
    pub(crate) fn is_ended(&self) -> bool {
        self.state.is_ended.load(std::sync::atomic::Ordering::SeqCst)
    }
}

/// What to add to a server's error of this kind.
pub(crate) fn advice(kind: ErrorKind, token: Option<&Token>) -> String {
    match (kind, token) {
        (ErrorKind::TokenDead, Some(token)) => {
            format!(
                ". Fix: replace {}, which has expired, was revoked or is for another cluster",
                token.subject()
            )
        }
        (ErrorKind::TokenTooWeak, Some(token)) => {
            format!(". Fix: give {} a policy that allows this", token.subject())
        }
        (ErrorKind::TokenDead | ErrorKind::TokenTooWeak, None) => {
            ". Fix: send a token (`token_file`)".into()
        }
        _ => String::new(),
    }
}

/// What a server said, fit for an error: short, and without the token that it may have quoted.
pub(crate) fn scrub(text: &str, secret: Option<&Secret>) -> String {
    let text = secret
        .filter(|secret| !secret.expose_secret().is_empty())
        .map_or_else(|| text.to_owned(), |secret| text.replace(secret.expose_secret(), "<token>"));
    let mut short = text.split_whitespace().take(MAX_QUOTED_CHARS).collect::<Vec<_>>().join(" ");
    if let Some((end, _)) = short.char_indices().nth(MAX_QUOTED_CHARS) {
        short.replace_range(end.., "...");
    }
    short
}

const MAX_QUOTED_CHARS: usize = 400;
const LOOK_AGAIN_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);
