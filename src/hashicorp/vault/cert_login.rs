//! A Vault token from the client's own certificate.

use super::client::Vault;
use super::login::Login;
use crate::error::call::Error;
use crate::token::value::Token;

impl Vault {
    /// Begins a login with this client's certificate.
    ///
    /// ```no_run
    /// # async fn run(vault: freshtls::Vault) -> Result<(), freshtls::Error> {
    /// let vault = vault.with_token(vault.cert_login().role("agent").start().await?);
    /// # Ok(()) }
    /// ```
    pub fn cert_login(&self) -> CertLogin {
        CertLogin(Login { is_by_certificate: true, ..self.login("cert") })
    }
}

/// A [`Login`] by Vault's certificate auth method. `Login` is the general form, and describes
/// the token's life.
#[derive(Clone, Debug)]
#[must_use]
pub struct CertLogin(pub(crate) Login);

impl CertLogin {
    /// Where the method is mounted, below `auth/`. Default: `cert`.
    pub fn mount(self, mount: &str) -> Self {
        Self(self.0.mount(mount))
    }

    /// The role. Default: any that matches the certificate.
    pub fn role(self, role: &str) -> Self {
        Self(self.0.field("name", role))
    }

    /// The token's name in logs and metrics. Default: `vault-login`.
    pub fn name(self, name: &str) -> Self {
        Self(self.0.name(name))
    }

    /// As [`Login::start`]. A new login also follows each rotation, since Vault will not renew a
    /// token under another key.
    ///
    /// # Errors
    /// When the first login fails.
    pub async fn start(self) -> Result<Token, Error> {
        self.0.start().await
    }
}
