//! One way into Vault, which all certificates with the same login share.
//!
//! A secret ID or a token may be good for only a few uses, and those are for issuing.

use std::net::UdpSocket;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use secrecy::ExposeSecret;
use tokio::sync::OnceCell;

use super::mounts::Mounts;
use super::plan::facts::RoleAccess;
use super::settings::RenewSettings;
use crate::check::target::Target;
use crate::cli::logins::Logins;
use crate::config::client_settings::{ClientSettings, LoginMethod, Product};
use crate::config::login::log_in;
use crate::config::settings::Settings;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::hashicorp::vault::client::Vault;
use crate::identity::keyloader::Keyloader;
use crate::net::address::{Address, Endpoint};
use crate::token::value::Token;
use crate::util::digest::Digest;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

pub(super) type Sessions = Logins<Session>;

pub(super) struct Session {
    sources: Settings,
    settings: ClientSettings,
    /// It has no token.
    client: OnceCell<Vault>,
    /// Held for a login, so that there is one at a time.
    login: tokio::sync::Mutex<Option<Login>>,
    view: Mutex<LoginView>,
    pub(super) mounts: Mounts,
}

struct Login {
    vault: Vault,
    uses: Uses,
}

#[derive(Clone, Copy, PartialEq)]
enum Uses {
    Unlimited,
    Left(u64),
    /// It was given to us, and only a call would tell.
    Unknown,
}

/// How the login is doing.
#[derive(Clone, Default)]
pub(super) struct LoginView {
    pub(super) token: Option<Token>,
    /// Why the latest login failed.
    pub(super) error: Option<Error>,
    /// A given token whose uses are limited, or may be.
    pub(super) limited_token: Option<Digest>,
    /// A login has given such a token, so a poll has no use for another.
    gives_limited_tokens: bool,
}

impl Session {
    pub(super) fn find_or_add(
        sessions: &mut Sessions,
        certificate: &RenewSettings,
        sources: &Settings,
        is_once: bool,
    ) -> Result<Arc<Self>, Error> {
        let explicit = ClientSettings {
            addresses: certificate.vault_address.clone(),
            allow_redirects: certificate.allow_redirect.clone(),
            keeps_token: true,
            ..certificate.identity.bootstrap()
        };
        if let Some(session) = sessions.find(&explicit) {
            return Ok(session);
        }
        let mut sources = sources.clone().explicit(Product::Vault, explicit.clone());
        if !is_once {
            // The planner decides when to try again, for the sake of a Vault that a fleet calls.
            sources.options = sources.options.retry_window(Duration::ZERO);
        }
        let settings = sources.resolve(Product::Vault)?.or_cert_login();
        for address in settings.addresses.iter().chain(&settings.allow_redirects) {
            Address::url(address)?;
        }
        let session = Self {
            sources,
            settings,
            client: OnceCell::new(),
            login: tokio::sync::Mutex::default(),
            view: Mutex::default(),
            mounts: Mounts::default(),
        };
        Ok(sessions.add(explicit, session))
    }

    /// A client that sends no token.
    pub(super) async fn anonymous(&self) -> Result<&Vault, Error> {
        let connect = async {
            let keys = self.sources.vault_keys(&self.settings).await?;
            self.sources.vault_client(&self.settings, &keys)
        };
        self.client.get_or_try_init(|| connect).await
    }

    /// Has the client take up files that were just written. Its keyloader logs a failure.
    pub(super) async fn reload_keys(&self) {
        if let Some(vault) = self.client.get() {
            let _ = vault.keyloader().reload().await;
        }
    }

    /// A client for one call that matters.
    pub(super) async fn for_issuing(&self) -> Result<Vault, Error> {
        let mut held = self.login.lock().await;
        let mut login = match held.take() {
            Some(login) => login,
            None => self.log_in().await?,
        };
        let vault = login.vault.clone();
        if let Uses::Left(left) = &mut login.uses {
            *left -= 1;
        }
        if login.uses == Uses::Left(0) {
            lock(&self.view).token = None;
        } else {
            *held = Some(login);
        }
        Ok(vault)
    }

    /// Sees to it that the next leaf's lease outlasts one that ends at `lease_end`, which the
    /// token's own schedule may do only later. Returns the token's end, if it was extended for that.
    pub(super) async fn outlast(&self, lease_end: Timestamp) -> Result<Option<Timestamp>, Error> {
        // Both ends are rounded to seconds.
        let is_later = |end: Timestamp| end.unix() > lease_end.unix() + 1;
        let mut held = self.login.lock().await;
        let Some(login) = held.as_ref().filter(|login| login.uses == Uses::Unlimited) else {
            return Ok(None);
        };
        if login.vault.token().and_then(|token| token.health().expires_at()).is_none_or(is_later) {
            return Ok(None);
        }
        // A login comes second, since its secret may have been good for only one.
        match login.vault.extend_own_token().await {
            Ok(end) if end.is_none_or(is_later) => Ok(end),
            Err(error) if error.is_transient() => Err(error),
            Ok(_) | Err(_) => {
                *held = None;
                Ok(None)
            }
        }
    }

    /// Has the next call log in again, which says why the token could not be replaced.
    pub(super) async fn drop_dead_token(&self) {
        *self.login.lock().await = None;
        lock(&self.view).token = None;
    }

    /// Vault is away. A token that fails to renew would ask it every few seconds, so it is let go,
    /// and the next poll that Vault answers logs in again.
    pub(super) async fn pause_failing_token(&self) {
        let is_failing = |login: &mut Login| {
            login.uses == Uses::Unlimited
                && login.vault.token().is_some_and(|it| it.health().last_error().is_some())
        };
        if self.login.lock().await.take_if(is_failing).is_some() {
            lock(&self.view).token = None;
        }
    }

    /// A client for a call that we can do without, if it takes nothing from an issuance.
    pub(super) async fn for_polling(
        &self,
        access: RoleAccess,
        is_once: bool,
    ) -> Result<Option<Vault>, Error> {
        let mut held = self.login.lock().await;
        // A running `renew` keeps its token. A short run would use up a secret ID for nothing.
        let is_costly = is_once && self.settings.vault_login == Some(LoginMethod::Approle);
        let may_log_in = match access {
            RoleAccess::None => false,
            RoleAccess::Free => !is_costly,
            RoleAccess::LogIn => true,
        };
        if held.is_none() && may_log_in && !lock(&self.view).gives_limited_tokens {
            *held = Some(self.log_in().await?);
        }
        let Some(login) = held.as_mut() else { return Ok(None) };
        let is_unlimited = match login.uses {
            Uses::Unlimited => true,
            Uses::Unknown if access != RoleAccess::None => self.has_no_limit(&login.vault).await?,
            Uses::Unknown | Uses::Left(_) => false,
        };
        Ok(is_unlimited.then(|| login.vault.clone()))
    }

    /// Whether `keys` can log in, if a certificate is what we log in with. Vault's handshake may
    /// accept one that its login does not.
    pub(super) async fn try_login(&self, keys: &Keyloader) -> Result<(), Error> {
        if self.settings.vault_login != Some(LoginMethod::Cert) {
            return Ok(());
        }
        let vault = self.sources.vault_client(&self.settings, keys)?;
        // A token that cannot be revoked only expires.
        let _ = log_in(vault, &self.settings).await?.vault.log_out().await;
        Ok(())
    }

    /// Vault's addresses that speak TLS.
    pub(super) fn targets(&self) -> Vec<Target> {
        let mut targets = Vec::new();
        for address in self.addresses().filter(|address| address.tls) {
            targets.push(Target::https(address, self.settings.server_name.clone()));
        }
        targets
    }

    pub(super) fn has_client_certificate(&self) -> bool {
        self.settings.cert.is_some()
    }

    /// Whether we call Vault with the certificate at `own`. Blocks.
    pub(super) fn presents_certificate_of(&self, own: &Path) -> bool {
        let Some(cert) = self.settings.cert.as_deref().filter(|_| self.settings.uses_tls()) else {
            return false;
        };
        // A path that does not exist yet has only its spelling.
        let real = |path: &Path| {
            path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or(path.into())
        };
        real(cert) == real(own)
    }

    /// Whether each of Vault's addresses is one of this host. Blocks.
    pub(super) fn is_vault_local(&self) -> bool {
        self.addresses().all(|address| match address.endpoint {
            Endpoint::Unix(_) => true,
            // Only an address of our own can be bound.
            Endpoint::Tcp { .. } => UdpSocket::bind((address.host(), 0)).is_ok(),
        })
    }

    pub(super) fn view(&self) -> LoginView {
        lock(&self.view).clone()
    }

    /// Takes over what an earlier run has learnt.
    pub(super) fn restore(&self, limited_token: Option<Digest>) {
        let mut view = lock(&self.view);
        view.limited_token = view.limited_token.or(limited_token);
    }

    fn addresses(&self) -> impl Iterator<Item = Address> {
        // They were checked when the session was made.
        self.settings.addresses.iter().flat_map(|address| Address::url(address))
    }

    async fn log_in(&self) -> Result<Login, Error> {
        let attempt = async {
            let token = self.sources.token(Product::Vault.name(), &self.settings).await?;
            log_in(self.anonymous().await?.with_optional_token(token), &self.settings).await
        };
        let outcome = attempt.await;
        let mut view = lock(&self.view);
        view.error = outcome.as_ref().err().cloned();
        let logged_in = outcome?;
        view.token = logged_in.vault.token().cloned();
        view.gives_limited_tokens = logged_in.uses.is_some();
        let uses = match (logged_in.uses, self.settings.vault_login) {
            (Some(uses), _) => Uses::Left(uses.get()),
            (None, None) if self.settings.logs_in() => Uses::Unlimited,
            (None, None | Some(LoginMethod::Token)) => Uses::Unknown,
            (None, Some(_)) => Uses::Unlimited,
        };
        Ok(Login { vault: logged_in.vault, uses })
    }

    /// Asking is a use too, so a token that has a limit is asked only once.
    async fn has_no_limit(&self, vault: &Vault) -> Result<bool, Error> {
        let Some(token) = vault.token() else { return Ok(false) };
        let digest = Some(Digest::of(token.secret().expose_secret().as_bytes()));
        if lock(&self.view).limited_token == digest {
            return Ok(false);
        }
        let has_no_limit = match vault.look_up_own_token().await {
            Ok(own) => own.num_uses == 0,
            Err(error) if error.kind() == ErrorKind::TokenTooWeak => false,
            Err(error) => return Err(error),
        };
        lock(&self.view).limited_token = digest.filter(|_| !has_no_limit);
        Ok(has_no_limit)
    }
}
