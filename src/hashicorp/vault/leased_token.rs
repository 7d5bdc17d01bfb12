//! A token that is leased from Vault.

use hyper::Method;
use serde_json::Value;

use super::client::Vault;
use super::lease::{Fetch, Holder, Lease};
use super::secret::Secret;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::api::escape_name;
use crate::refresh::health::HealthRecord;
use crate::refresh::requests::Reload;
use crate::token::value::{Secret as TokenSecret, Token, TokenSender, validate};
use crate::util::time::Timestamp;

impl Vault {
    /// Leases the secret at `path` as [`lease`](Self::lease) does, and gives one `field` of its data
    /// as a token for a client. That is `secret_id` for Nomad, and `token` for Consul. The path is
    /// its name in logs and metrics.
    ///
    /// The lease is kept alive for as long as a clone of the token exists. A new one is also
    /// fetched when a server calls the token dead.
    ///
    /// ```no_run
    /// # async fn run(vault: freshtls::Vault) -> Result<(), freshtls::Error> {
    /// let for_nomad = vault.lease_token("nomad/creds/agent", "secret_id").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// When the first lease cannot be fetched, or that field holds no token.
    pub async fn lease_token(&self, path: &str, field: &str) -> Result<Token, Error> {
        let request = self.escaped(Method::GET, escape_name(path));
        let lease = Lease::fetch(self, Fetch::Read(request)).await?;
        let sender = TokenSender::new(path, token_in(&lease.secret, field)?, lease.end());
        let holder = TokenField { sender: sender.clone(), field: field.into() };
        Ok(sender.token(Some(lease.keep(holder))))
    }
}

struct TokenField {
    sender: TokenSender,
    field: String,
}

impl Holder for TokenField {
    fn record(&self) -> &HealthRecord {
        self.sender.record()
    }

    fn replace(&self, secret: &Secret<Value>, end: Option<Timestamp>) -> Result<Reload, Error> {
        Ok(self.sender.publish(token_in(secret, &self.field)?, end))
    }
}

fn token_in(secret: &Secret<Value>, field: &str) -> Result<TokenSecret, Error> {
    let text = secret.data.get(field).and_then(Value::as_str).unwrap_or_default();
    validate(text).map_err(|_| {
        let why = format!(
            "Vault's reply holds no token in the field \"{field}\". Fix: check the field's name and the mount's type"
        );
        Error::new(ErrorKind::InvalidReply, why)
    })
}
