//! A Vault token from the client's own certificate.

use hyper::Method;
use serde_json::json;

use super::client::Vault;
use super::grant::{CALL_TIMEOUT, Term, issued};
use crate::error::call::Error;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::request::ApiRequest;
use crate::hashicorp::wire::record;
use crate::identity::certificate::Certificate;
use crate::identity::keyloader::Changes;
use crate::refresh::health::HealthRecord;
use crate::refresh::renewal::{Renewal, Renewed, keep_renewing};
use crate::refresh::requests::Reloader;
use crate::token::value::{Secret, Token, TokenSender};

impl Vault {
    /// Begins a login with this client's certificate.
    ///
    /// ```no_run
    /// # async fn run(vault: freshtls::Vault) -> Result<(), freshtls::Error> {
    /// let vault = vault.with_token(vault.cert_login().role("agent").start().await?);
    /// # Ok(()) }
    /// ```
    pub fn cert_login(&self) -> CertLogin {
        CertLogin {
            vault: self.with_optional_token(None),
            mount: "cert".into(),
            role: None,
            name: "vault-login".into(),
        }
    }
}

/// Sets up a token from Vault's certificate auth method.
#[derive(Clone, Debug)]
#[must_use]
pub struct CertLogin {
    vault: Vault,
    mount: String,
    role: Option<String>,
    name: String,
}

impl CertLogin {
    /// Where the method is mounted, below `auth/`. Default: `cert`.
    pub fn mount(self, mount: &str) -> Self {
        Self { mount: mount.trim_matches('/').into(), ..self }
    }

    /// The role. Default: any that matches the certificate.
    pub fn role(self, role: &str) -> Self {
        Self { role: Some(role.into()), ..self }
    }

    /// The token's name in logs and metrics. Default: `vault-login`.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Logs in, and keeps the token alive for as long as a clone of it exists.
    ///
    /// It is renewed at about two thirds of its TTL. A new login replaces it at its maximum TTL,
    /// when Vault calls it dead, and after a rotation, since Vault will not renew a token under
    /// another key. The old token is left to expire, so that its leases have time to move.
    ///
    /// # Errors
    /// When the first login fails.
    pub async fn start(self) -> Result<Token, Error> {
        let changes = self.vault.keyloader().subscribe();
        let (secret, term, leaf) = self.log_in().await?;
        let sender = TokenSender::new(&self.name, secret, term.end());
        let renewal = LoginRenewal { login: self, sender: sender.clone(), changes, term, leaf };
        let (reloader, requests) = Reloader::channel();
        keep_renewing(renewal, term.length(), requests);
        Ok(sender.token(Some(reloader)))
    }

    async fn log_in(&self) -> Result<(Secret, Term, Option<Certificate>), Error> {
        let leaf = self.vault.keyloader().current().leaf().cloned();
        let path = escape_name(&self.mount).map(|mount| format!("auth/{mount}/login"));
        let body = self.role.as_ref().map_or_else(|| json!({}), |role| json!({"name": role}));
        let (secret, term) =
            authenticate(self.vault.escaped(Method::POST, path).json(&body)).await?;
        Ok((secret, term, leaf))
    }
}

struct LoginRenewal {
    login: CertLogin,
    sender: TokenSender,
    changes: Changes,
    /// As it was at the login.
    term: Term,
    leaf: Option<Certificate>,
}

impl LoginRenewal {
    fn has_rotated(&self) -> bool {
        self.login.vault.keyloader().current().leaf() != self.leaf.as_ref()
    }
}

impl Renewal for LoginRenewal {
    const IS_ASKED_BY_REFUSALS: bool = true;

    fn record(&self) -> &HealthRecord {
        self.sender.record()
    }

    async fn renew(&mut self, replace: bool) -> Result<Renewed, Error> {
        if !replace && self.term.renewable && !self.has_rotated() {
            let token = self.sender.token(None);
            let request = self
                .login
                .vault
                .with_token(token.clone())
                .request(Method::POST, "auth/token/renew-self");
            match authenticate(request.json(&json!({}))).await {
                Ok((_, term)) if !term.is_capped(self.term) => {
                    return Ok(term.publish(&self.sender, token.secret()));
                }
                Err(error) if error.is_passing() => return Err(error),
                _ => {}
            }
        }
        let secret;
        (secret, self.term, self.leaf) = self.login.log_in().await?;
        Ok(self.term.publish(&self.sender, secret))
    }

    async fn outdated(&mut self) {
        // A change of the CA alone does not matter.
        while self.changes.changed().await.leaf() == self.leaf.as_ref() {}
    }
}

/// A spare token only expires, so these calls are safe to repeat.
async fn authenticate(request: ApiRequest) -> Result<(Secret, Term), Error> {
    let Authenticated { auth } = request.repeatable().timeout(CALL_TIMEOUT).send().await?.json()?;
    Ok((issued(&auth.client_token)?, Term::new(auth.lease_duration, auth.renewable)))
}

record! {
    struct Authenticated {
        "auth" auth: Auth,
    }

    struct Auth {
        "client_token" client_token: String,
        "lease_duration" lease_duration: u64,
        "renewable" renewable: bool,
    }
}
