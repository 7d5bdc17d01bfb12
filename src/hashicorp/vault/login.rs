//! A Vault token from a login, by any method.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use hyper::Method;
use secrecy::{ExposeSecret, SecretString};
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use tokio::time::timeout_at;

use super::client::Vault;
use super::grant::{CALL_TIMEOUT, Term, authenticated};
use super::kept_token::KeptToken;
use super::secret::{log_warnings, secret};
use crate::error::call::Error;
use crate::error::finding::{Finding, LoadError};
use crate::error::kind::ErrorKind;
use crate::error::redact::Redacted;
use crate::hashicorp::api::escape_name;
use crate::hashicorp::shutdown::Shutdown;
use crate::identity::certificate::Certificate;
use crate::identity::keyloader::Changes;
use crate::identity::parse::password::first_line;
use crate::refresh::deadline::ReadDeadline;
use crate::refresh::health::HealthRecord;
use crate::refresh::read::read_file;
use crate::refresh::renewal::{Renewal, Renewed, keep_renewing};
use crate::refresh::requests::{Reload, Reloader};
use crate::token::value::{Secret, Token, TokenSender, validate};
use crate::util::digest::Digest;
use crate::util::encoding::to_utf8;
use crate::util::task::blocking;

impl Vault {
    /// Begins a login at `auth/<mount>/login`, with the fields that you add. For the certificate
    /// method use [`cert_login`](Self::cert_login), which also follows rotations.
    ///
    /// A field `username` goes at the end of that path, where userpass, LDAP, Okta and RADIUS want it.
    ///
    /// ```no_run
    /// # async fn run(vault: freshtls::Vault) -> Result<(), freshtls::Error> {
    /// let login = vault.login("ldap").field("username", "alice").field_file("password", "password.txt");
    /// let vault = vault.with_token(login.start().await?);
    /// # Ok(()) }
    /// ```
    pub fn login(&self, mount: &str) -> Login {
        let (vault, name) = (self.with_optional_token(None), "vault-login".into());
        Login {
            vault,
            mount: mount.trim_matches('/').into(),
            name,
            fields: Vec::new(),
            is_by_certificate: false,
            kept: None,
        }
    }

    /// Begins a login with this client's certificate. A new login follows each rotation, since Vault
    /// will not renew a token under another key.
    ///
    /// ```no_run
    /// # async fn run(vault: freshtls::Vault) -> Result<(), freshtls::Error> {
    /// let vault = vault.with_token(vault.cert_login().role("agent").start().await?);
    /// # Ok(()) }
    /// ```
    pub fn cert_login(&self) -> Login {
        Login { is_by_certificate: true, ..self.login("cert") }
    }

    /// Begins an AppRole login.
    ///
    /// ```no_run
    /// # async fn run(vault: freshtls::Vault) -> Result<(), freshtls::Error> {
    /// let vault = vault.with_token(vault.approle_login("role-id", "secret-id").start().await?);
    /// # Ok(()) }
    /// ```
    pub fn approle_login(
        &self,
        role_id_file: impl Into<PathBuf>,
        secret_id_file: impl Into<PathBuf>,
    ) -> Login {
        self.login("approle")
            .field_file("role_id", role_id_file)
            .field_file("secret_id", secret_id_file)
    }

    /// Begins a JWT login. For Nomad's workload identity, the mount is usually `jwt-nomad`.
    pub fn jwt_login(&self, role: &str, jwt_file: impl Into<PathBuf>) -> Login {
        self.login("jwt").role(role).field_file("jwt", jwt_file)
    }

    /// Begins a login with the pod's service account.
    pub fn kubernetes_login(&self, role: &str) -> Login {
        self.jwt_login(role, "/var/run/secrets/kubernetes.io/serviceaccount/token")
            .mount("kubernetes")
    }

    /// Revokes this client's token, and with it the leases that it has fetched. If the token is
    /// from a login, no other login follows. Tokens that it has replaced are left to expire, and so
    /// is a batch token with its leases, since Vault cannot revoke one.
    ///
    /// It takes 5 s at most, whatever is down.
    ///
    /// # Errors
    /// When there is no token, or Vault cannot be told. A token that is dead already is no error.
    pub async fn log_out(&self) -> Result<(), Error> {
        let token =
            self.token().ok_or_else(|| Error::invalid("this client has no token to revoke"))?;
        let shutdown = Shutdown::begin();
        // A login that is under way would bring a token that nobody revokes.
        let _ = timeout_at(shutdown.at_percent(40), token.end()).await;
        let request = self.request(Method::POST, "auth/token/revoke-self").repeatable();
        let Err(error) = request.timeout(shutdown.time_left()).send().await else { return Ok(()) };
        if error.kind() == ErrorKind::TokenDead {
            return Ok(());
        }
        if error.kind() == ErrorKind::Rejected
            && let Ok(Ok(own)) =
                timeout_at(shutdown.at_percent(100), self.look_up_own_token()).await
            && own.kind == "batch"
        {
            return Ok(());
        }
        Err(error)
    }
}

/// Sets up a token from any of Vault's auth methods.
#[derive(Clone, Debug)]
#[must_use]
pub struct Login {
    vault: Vault,
    mount: String,
    name: String,
    fields: Vec<(String, Field)>,
    is_by_certificate: bool,
    pub(crate) kept: Option<KeptToken>,
}

#[derive(Clone, Debug)]
enum Field {
    Text(SecretString),
    File(Redacted<PathBuf>),
}

impl Login {
    /// Where the method is mounted, below `auth/`. Default: the method's name.
    pub fn mount(self, mount: &str) -> Self {
        Self { mount: mount.trim_matches('/').into(), ..self }
    }

    /// The token's name in logs and metrics. Default: `vault-login`.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The role to log in as. A certificate login without one takes any role that matches.
    pub fn role(self, role: &str) -> Self {
        let field = if self.is_by_certificate { "name" } else { "role" };
        self.field(field, role)
    }

    /// Sets a field of the request.
    pub fn field(self, name: &str, value: &str) -> Self {
        self.with(name, Field::Text(value.into()))
    }

    /// Sets a field to the one word in a file, which is read anew at each login. A `password` is
    /// the whole first line.
    pub fn field_file(self, name: &str, path: impl Into<PathBuf>) -> Self {
        self.with(name, Field::File(Redacted(path.into())))
    }

    /// Lets SIGHUP bring another try with a secret that Vault has refused. See
    /// [`KeyloaderBuilder::reload_on_sighup`](crate::KeyloaderBuilder::reload_on_sighup).
    pub fn reload_on_sighup(self) -> Self {
        self.vault.refused_logins.heed_sighup();
        self
    }

    /// Logs in, and keeps the token alive for as long as a clone of it exists.
    ///
    /// It is renewed at about two thirds of its TTL. A new login replaces it at its maximum TTL,
    /// and when Vault calls it dead. The old token is left to expire, so that its leases have time to move.
    ///
    /// Vault locks a user out after five failed logins. So this client and its clones do not send a
    /// refused secret again for 15 minutes, unless it changes. Certificates and JWTs are exempt.
    ///
    /// # Errors
    /// When the first login fails.
    pub async fn start(self) -> Result<Token, Error> {
        Ok(self.start_counted().await?.0)
    }

    /// Also returns how many calls the first token is good for, if that is limited.
    pub(crate) async fn start_counted(self) -> Result<(Token, Option<NonZeroU64>), Error> {
        let changes = self.vault.keyloader().subscribe();
        let mut deadline = ReadDeadline::default();
        let (secret, term, leaf) = self.log_in(&mut deadline, true).await?;
        let sender = TokenSender::new(&self.name, secret, term.end());
        let renewal =
            LoginRenewal { login: self, sender: sender.clone(), changes, deadline, term, leaf };
        let (reloader, requests) = Reloader::channel();
        keep_renewing(renewal, term.length(), requests);
        Ok((sender.token(Some(reloader)), NonZeroU64::new(term.uses)))
    }

    fn with(mut self, name: &str, field: Field) -> Self {
        self.fields.retain(|(known, _)| known != name);
        self.fields.push((name.into(), field));
        self
    }

    /// The certificate that the token is tied to, if any.
    fn leaf(&self) -> Option<Certificate> {
        self.vault.keyloader().current().leaf().filter(|_| self.is_by_certificate).cloned()
    }

    async fn log_in(
        &self,
        deadline: &mut ReadDeadline,
        is_first: bool,
    ) -> Result<(Secret, Term, Option<Certificate>), Error> {
        let leaf = self.leaf();
        let mut body = Map::new();
        let mut secrets = Vec::new();
        for (name, field) in &self.fields {
            let value = match field {
                Field::Text(text) => Secret::new(text.clone()),
                Field::File(Redacted(path)) => read_field(name, path.clone(), deadline)
                    .await
                    .map_err(|finding| LoadError::new(format!("the {name} for Vault"), finding))?,
            };
            body.insert(name.clone(), value.expose_secret().into());
            secrets.extend(Some(value).filter(|value| {
                !["role", "name", "username"].contains(&name.as_str())
                    && !value.expose_secret().is_empty()
            }));
        }
        let digest = self.digest(&body);
        if is_first && let Some((secret, term)) = self.resume(digest).await? {
            return Ok((secret, term, leaf));
        }
        let path = match body.get("username").and_then(Value::as_str) {
            Some(user) => {
                format!("auth/{}/login/{}", escape_name(&self.mount)?, escape_name(user)?)
            }
            None => format!("auth/{}/login", escape_name(&self.mount)?),
        };
        // A spare token only expires, so this is safe to repeat.
        let request = self
            .vault
            .escaped(Method::POST, Ok(path))
            .json(&body)
            .repeatable()
            .timeout(CALL_TIMEOUT);
        let send = async move {
            let mut reply = request.send().await;
            for secret in &secrets {
                reply = reply.map_err(|error| error.without(secret.expose_secret()));
            }
            reply
        };
        // Vault locks nobody out for these, and refuses a good JWT while it cannot fetch the keys.
        let reply = if self.is_by_certificate || body.contains_key("jwt") {
            send.await
        } else {
            self.vault.refused_logins.guard(digest, send).await
        };
        let granted = secret::<IgnoredAny>(&reply.map_err(|error| self.explain(error, &body))?)?;
        log_warnings(granted.as_ref().map_or(&[], |it| &it.warnings));
        let (secret, term) = authenticated(granted)?;
        // To ask whether it is still good would use up one that has few uses.
        if let Some(kept) = self.kept.clone().filter(|_| term.uses == 0) {
            let secret = secret.clone();
            blocking(move || kept.write(digest, &secret)).await;
        }
        Ok((secret, term, leaf))
    }

    /// The token that an earlier run has kept, if Vault still knows it.
    async fn resume(&self, login: Digest) -> Result<Option<(Secret, Term)>, Error> {
        let Some(kept) = self.kept.clone() else { return Ok(None) };
        let Some(secret) = blocking(move || kept.read(login)).await else { return Ok(None) };
        let token = TokenSender::new(&self.name, secret.clone(), None).token(None);
        let vault = self.vault.with_token(token);
        // A run may end at once, so it is now that a periodic token must be renewed.
        match vault.renew_own_token().await {
            Ok(term) if term.length().is_none_or(|left| left >= LEAST_TO_RESUME) => {
                Ok(Some((secret, term)))
            }
            Err(error) if error.is_transient() => Err(error),
            Ok(_) | Err(_) => Ok(None),
        }
    }

    fn digest(&self, body: &Map<String, Value>) -> Digest {
        let mut parts = vec![self.vault.namespace.as_deref().unwrap_or_default(), &self.mount];
        parts.extend(body.values().filter_map(Value::as_str));
        Digest::of_parts(parts)
    }

    fn explain(&self, mut error: Error, body: &Map<String, Value>) -> Error {
        let secret_id = body.get("secret_id").and_then(Value::as_str);
        let is_wrapped = secret_id.is_some_and(|it| it.starts_with("hvs.") || it.starts_with("s."));
        if error.kind() == ErrorKind::Rejected && is_wrapped {
            error = error.adding(
                ". Fix: the secret ID has the form of a token, so it is probably wrapped. Put the \
                 output of `vault unwrap -field=secret_id` into its file",
            );
        } else if error.kind() == ErrorKind::TokenTooWeak && secret_id.is_some() {
            error = error.adding(
                ". Fix: check the mount, and whether failed logins of any host have locked the role \
                 out (`vault read sys/locked-users`)",
            );
        } else if body.contains_key("password")
            && !body.contains_key("username")
            && !error.is_transient()
        {
            error = error.adding(". Fix: give the user's name in the field `username`");
        } else if matches!(
            error.kind(),
            ErrorKind::TokenTooWeak | ErrorKind::NotFound | ErrorKind::Rejected
        ) {
            error = error.adding(
                ". Fix: check the mount and the role, and that what we log in with is still valid",
            );
        }
        error.within(format!("cannot log in at auth/{}", self.mount))
    }
}

async fn read_field(
    name: &str,
    path: PathBuf,
    deadline: &mut ReadDeadline,
) -> Result<Secret, Finding> {
    let paths = [path.clone()];
    let is_password = name == "password";
    let read = move || {
        let file = read_file(&path)?;
        let line = first_line(&file);
        if is_password && !line.is_empty() {
            return Ok(Secret::new(String::from_utf8_lossy(&line).as_ref().into()));
        }
        validate(&String::from_utf8_lossy(&to_utf8(&file.bytes)))
            .map_err(|finding| finding.at(&path))
    };
    deadline.run(&paths, read).await.flatten()
}

struct LoginRenewal {
    login: Login,
    sender: TokenSender,
    changes: Changes,
    deadline: ReadDeadline,
    /// As it was at the login.
    term: Term,
    leaf: Option<Certificate>,
}

impl Renewal for LoginRenewal {
    const IS_ASKED_BY_REFUSALS: bool = true;

    fn record(&self) -> &HealthRecord {
        self.sender.record()
    }

    async fn renew(&mut self, replace: bool) -> Result<Renewed, Error> {
        let token = self.sender.token(None);
        if token.is_ended() {
            return Ok(Renewed { outcome: Reload::Unchanged, lifetime: None });
        }
        if !replace && self.term.renewable && self.login.leaf() == self.leaf {
            match self.login.vault.with_token(token.clone()).renew_own_token().await {
                Ok(term) if !term.is_capped(self.term) => {
                    return Ok(term.publish(&self.sender, token.secret()));
                }
                Err(error) if error.is_transient() => return Err(error),
                _ => {}
            }
        }
        let secret;
        (secret, self.term, self.leaf) = self.login.log_in(&mut self.deadline, false).await?;
        Ok(self.term.publish(&self.sender, secret))
    }

    async fn outdated(&mut self) {
        loop {
            self.changes.changed().await;
            // A change of the CA alone does not matter.
            if self.login.leaf() != self.leaf {
                return;
            }
        }
    }
}

/// A token with less left could end in the middle of a renewal.
const LEAST_TO_RESUME: Duration = Duration::from_secs(30);
