//! A Consul token that is leased from Vault.

use hyper::Method;
use serde_json::Value;

use super::client::Vault;
use super::grant::issued;
use super::lease::{Holder, Lease};
use super::secret::Secret;
use crate::error::call::Error;
use crate::hashicorp::api::escape_name;
use crate::refresh::health::HealthRecord;
use crate::refresh::requests::Reload;
use crate::token::value::{Token, TokenSender};
use crate::util::time::Timestamp;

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
        let lease = Lease::fetch(self, self.escaped(Method::GET, escape_name(&path))).await?;
        let sender = TokenSender::new(&path, issued(token_in(&lease.secret))?, lease.end());
        Ok(sender.token(Some(lease.keep(sender.clone()))))
    }
}

impl Holder for TokenSender {
    fn record(&self) -> &HealthRecord {
        self.record()
    }

    fn replace(&self, secret: &Secret<Value>, end: Option<Timestamp>) -> Result<Reload, Error> {
        Ok(self.publish(issued(token_in(secret))?, end))
    }
}

fn token_in(secret: &Secret<Value>) -> &str {
    secret.data.get("token").and_then(Value::as_str).unwrap_or_default()
}
