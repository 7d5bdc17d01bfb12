//! Renews a token that somebody else has made.

use super::client::Vault;
use super::grant::Term;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::refresh::health::HealthRecord;
use crate::refresh::renewal::{Renewal, Renewed, keep_renewing};
use crate::refresh::requests::Reloader;
use crate::token::value::{Token, TokenChanges, TokenSender};

impl Vault {
    /// Keeps this client's token renewed, for as long as a clone of the result exists. The result
    /// has the same secret, also after the token's file has changed, and knows its expiry.
    ///
    /// A periodic token lives on for ever. Any other reaches its maximum TTL, which then shows as a
    /// failed renewal before it dies.
    ///
    /// # Errors
    /// When there is no token, or Vault does not know it.
    pub async fn keep_token_renewed(&self) -> Result<Token, Error> {
        let source = self
            .token()
            .cloned()
            .ok_or_else(|| Error::invalid("there is no token to renew. Fix: give one"))?;
        let changes = source.subscribe();
        let term = self.look_up_and_renew().await?.0;
        let sender = TokenSender::new(source.name(), source.secret(), term.end());
        let (reloader, requests) = Reloader::channel();
        keep_renewing(
            TokenRenewal { vault: self.clone(), source, changes, sender: sender.clone() },
            term.length(),
            requests,
        );
        Ok(sender.token(Some(reloader)))
    }

    /// Also whether the token's end is in sight.
    async fn look_up_and_renew(&self) -> Result<(Term, bool), Error> {
        let found = self.look_up_own_token().await?;
        let left = Term::new(found.ttl, false);
        if !found.renewable {
            return Ok((left, left.length().is_some()));
        }
        let term = self.renew_own_token().await?;
        // Vault caps each period at the maximum TTL, as it did the first, but shows it in full.
        let full = match found.period {
            0 => found.creation_ttl,
            period => period.min(found.creation_ttl),
        };
        Ok((term, term.is_capped(Term::new(full, true))))
    }
}

struct TokenRenewal {
    vault: Vault,
    source: Token,
    changes: TokenChanges,
    sender: TokenSender,
}

impl Renewal for TokenRenewal {
    const IS_ASKED_BY_REFUSALS: bool = true;

    fn record(&self) -> &HealthRecord {
        self.sender.record()
    }

    async fn renew(&mut self, _replace: bool) -> Result<Renewed, Error> {
        // If the secret is dead, this call has its source look again.
        let outcome = self.vault.look_up_and_renew().await;
        let is_new =
            !std::sync::Arc::ptr_eq(&self.source.secret(), &self.sender.token(None).secret());
        match outcome {
            Ok((term, is_ending)) if is_new || !is_ending => {
                Ok(term.publish(&self.sender, self.source.secret()))
            }
            Ok(_) => Err(Error::new(
                ErrorKind::Rejected,
                "Vault will not extend it any further. Fix: replace it, best with a periodic token",
            )),
            Err(error) => {
                if is_new {
                    self.sender.publish(self.source.secret(), None);
                }
                Err(error)
            }
        }
    }

    async fn outdated(&mut self) {
        self.changes.changed().await;
    }
}
