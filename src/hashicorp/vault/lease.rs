//! A Consul token that is leased from Vault.

use std::sync::Arc;

use hyper::Method;
use serde_json::json;
use tokio::sync::watch;

use super::client::Vault;
use super::grant::{CALL_TIMEOUT, Term, issued};
use crate::error::call::Error;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::wire::record;
use crate::refresh::health::HealthRecord;
use crate::refresh::renewal::{Renewal, Renewed, keep_renewing};
use crate::refresh::requests::Reloader;
use crate::token::value::{Secret, Token, TokenSender};

impl Vault {
    /// Leases a Consul token from `<mount>/creds/<role>`, and keeps it alive for as long as a
    /// clone of it exists. That path is its name in logs and metrics.
    ///
    /// A lease dies with the Vault token that fetched it, whatever its own TTL. So a new one is
    /// fetched as soon as this client's token changes, while the old one still works; and also
    /// at its maximum TTL, and when Consul calls it dead.
    ///
    /// # Errors
    /// When the first lease cannot be fetched.
    pub async fn lease_consul_token(&self, mount: &str, role: &str) -> Result<Token, Error> {
        let path = format!("{}/creds/{role}", mount.trim_matches('/'));
        let parent_changes = self.token().map(Token::subscribe);
        let (secret, lease) = fetch(self, &path).await?;
        let term = lease.term.within(self.token());
        let sender = TokenSender::new(&path, secret, term.end());
        let renewal = LeaseRenewal {
            vault: self.clone(),
            path,
            sender: sender.clone(),
            parent_changes,
            lease,
        };
        let (reloader, requests) = Reloader::channel();
        keep_renewing(renewal, term.length(), requests);
        Ok(sender.token(Some(reloader)))
    }
}

struct LeaseRenewal {
    vault: Vault,
    path: String,
    sender: TokenSender,
    parent_changes: Option<watch::Receiver<Secret>>,
    lease: Lease,
}

struct Lease {
    id: String,
    term: Term,
    /// The Vault token that fetched it.
    parent: Option<Secret>,
}

impl LeaseRenewal {
    fn has_new_parent(&self) -> bool {
        self.vault
            .token()
            .zip(self.lease.parent.as_ref())
            .is_some_and(|(token, parent)| !Arc::ptr_eq(&token.secret(), parent))
    }
}

impl Renewal for LeaseRenewal {
    const IS_ASKED_BY_REFUSALS: bool = true;

    fn record(&self) -> &HealthRecord {
        self.sender.record()
    }

    async fn renew(&mut self, replace: bool) -> Result<Renewed, Error> {
        if !replace && self.lease.term.renewable && !self.has_new_parent() {
            let request = self
                .vault
                .request(Method::PUT, "sys/leases/renew")
                .json(&json!({"lease_id": self.lease.id}));
            let granted = request
                .repeatable()
                .timeout(CALL_TIMEOUT)
                .send()
                .await
                .and_then(|reply| reply.json::<Granted>());
            match granted.map(|granted| Term::new(granted.lease_duration, granted.renewable)) {
                Ok(term) if !term.is_capped(self.lease.term) => {
                    return Ok(term
                        .within(self.vault.token())
                        .publish(&self.sender, self.sender.token(None).secret()));
                }
                Err(error) if error.is_passing() => return Err(error),
                _ => {}
            }
        }
        let secret;
        (secret, self.lease) = fetch(&self.vault, &self.path).await?;
        Ok(self.lease.term.within(self.vault.token()).publish(&self.sender, secret))
    }

    async fn outdated(&mut self) {
        loop {
            Token::changed(self.parent_changes.as_mut()).await;
            if self.has_new_parent() {
                return;
            }
        }
    }
}

async fn fetch(vault: &Vault, path: &str) -> Result<(Secret, Lease), Error> {
    let parent = vault.token().map(Token::secret);
    let granted: Granted =
        vault.escaped(Method::GET, escape_name(path)).timeout(CALL_TIMEOUT).send().await?.json()?;
    let term = Term::new(granted.lease_duration, granted.renewable);
    Ok((issued(&granted.data.token)?, Lease { id: granted.lease_id, term, parent }))
}

record! {
    struct Granted {
        "lease_id" lease_id: String,
        "lease_duration" lease_duration: u64,
        "renewable" renewable: bool,
        "data" data: Leased,
    }

    struct Leased {
        "token" token: String,
    }
}
