use std::fmt;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use tokio::sync::watch;

use crate::error::finding::{Fault, Finding, LoadError};
use crate::error::printable::printable;
use crate::refresh::health::{FailedAttempt, Health, HealthRecord};
use crate::refresh::requests::{Reload, Reloader};
use crate::util::time::Timestamp;

/// An ACL token, which clients read anew for each request. A change retires no connection.
///
/// Clones share one value. It appears in no log, error, metric or `Debug` output.
#[derive(Clone)]
pub struct Token {
    pub(super) state: Arc<State>,
    /// Asks the token's source to look again, and keeps that source running.
    #[cfg_attr(
        not(any(feature = "consul", feature = "nomad", feature = "vault")),
        expect(dead_code, reason = "only clients ask")
    )]
    pub(super) reloader: Option<Reloader>,
}

pub(super) struct State {
    name: String,
    secret: watch::Sender<Secret>,
    record: HealthRecord,
    /// A secret that a server has called dead, until the token's owner hears of it.
    pub(super) dead: watch::Sender<Option<Secret>>,
    /// Its login has been ended.
    #[cfg(feature = "vault")]
    pub(super) is_ended: std::sync::atomic::AtomicBool,
}

pub(crate) type Secret = Arc<SecretString>;

impl Token {
    /// A token that never changes. White space around it is dropped.
    ///
    /// # Errors
    /// When it is empty, longer than 16 KiB, or not one word of printable ASCII.
    pub fn fixed(secret: impl Into<SecretString>) -> Result<Self, LoadError> {
        Ok(Self::pushed("fixed", secret)?.0)
    }

    /// A token that the program replaces through the returned sender. `name` is for logs and
    /// metrics.
    ///
    /// # Errors
    /// As for [`fixed`](Self::fixed).
    pub fn pushed(
        name: &str,
        first: impl Into<SecretString>,
    ) -> Result<(Self, TokenSender), LoadError> {
        let first = validate(first.into().expose_secret())
            .map_err(|finding| LoadError::new(subject(name), finding))?;
        let sender = TokenSender::new(name, first, None);
        Ok((sender.token(None), sender))
    }

    /// The name in logs and metrics. For a file, its path.
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// The secret in use, for a program that passes it on.
    pub fn current(&self) -> SecretString {
        SecretString::clone(&self.secret())
    }

    /// How its reloads or renewals have gone, and when it expires.
    pub fn health(&self) -> Health {
        self.state.record.health()
    }

    #[cfg(any(feature = "consul", feature = "nomad", feature = "vault"))]
    pub(super) fn subject(&self) -> &str {
        self.state.record.subject()
    }

    #[cfg(feature = "prometheus")]
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }

    pub(crate) fn secret(&self) -> Secret {
        self.state.secret.borrow().clone()
    }

    /// Tells of each secret after the present one.
    pub fn subscribe(&self) -> TokenChanges {
        TokenChanges { secrets: self.state.secret.subscribe(), _alive: self.clone() }
    }

    /// Waits for a change of the token, if there is one to watch. Cancel safe.
    #[cfg(any(feature = "consul", feature = "vault"))]
    pub(crate) async fn changed(changes: Option<&mut TokenChanges>) {
        match changes {
            Some(changes) => drop(changes.changed().await),
            None => std::future::pending().await,
        }
    }
}

/// A subscription to a [`Token`]. It keeps the token's source running.
#[derive(Debug)]
pub struct TokenChanges {
    secrets: watch::Receiver<Secret>,
    _alive: Token,
}

impl TokenChanges {
    /// Waits for a secret that this subscription has not seen, and returns the latest. Cancel safe.
    pub async fn changed(&mut self) -> SecretString {
        // The sender lives as long as the token that we hold.
        let _ = self.secrets.changed().await;
        SecretString::clone(&self.secrets.borrow_and_update())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("name", &self.name()).finish_non_exhaustive()
    }
}

/// Replaces the value of a [`Token::pushed`].
#[derive(Clone)]
pub struct TokenSender(Arc<State>);

impl TokenSender {
    /// Makes `secret` the token of every later request. `expires_at` is for the metrics.
    ///
    /// # Errors
    /// As for [`Token::fixed`]. The last good token stays in use.
    pub fn set(
        &self,
        secret: impl Into<SecretString>,
        expires_at: Option<Timestamp>,
    ) -> Result<Reload, LoadError> {
        let secret = validate(secret.into().expose_secret())
            .map_err(|finding| LoadError::new(self.record().subject(), finding));
        Ok(self.publish(secret.inspect_err(|error| self.record().failed(error))?, expires_at))
    }

    /// Records that the next secret could not be had. That shows in the token's health, the
    /// metrics and the log until the next [`set`](Self::set).
    pub fn report_failure(&self, cause: impl fmt::Display) {
        self.record().failed(FailedAttempt::reported(self.record().subject(), cause));
    }

    /// Waits until a server calls the present secret dead. Cancel safe.
    ///
    /// If this is being awaited, the refused call waits up to 5 s for a [`set`](Self::set), and is
    /// then made again.
    pub async fn refused(&self) {
        let mut marks = self.0.dead.subscribe();
        loop {
            let _ = marks.wait_for(Option::is_some).await;
            let dead = self.0.dead.send_replace(None);
            if dead.is_some_and(|dead| Arc::ptr_eq(&dead, &self.0.secret.borrow())) {
                return;
            }
        }
    }

    pub(crate) fn new(name: &str, first: Secret, expires_at: Option<Timestamp>) -> Self {
        let record = HealthRecord::new(subject(name), expires_at);
        Self(Arc::new(State {
            name: printable(name),
            secret: watch::Sender::new(first),
            record,
            dead: watch::Sender::new(None),
            #[cfg(feature = "vault")]
            is_ended: false.into(),
        }))
    }

    pub(crate) fn token(&self, reloader: Option<Reloader>) -> Token {
        Token { state: self.0.clone(), reloader }
    }

    pub(crate) fn record(&self) -> &HealthRecord {
        &self.0.record
    }

    pub(crate) fn publish(&self, secret: Secret, expires_at: Option<Timestamp>) -> Reload {
        let changed = self.0.secret.send_if_modified(|current| {
            let differs = current.expose_secret() != secret.expose_secret();
            if differs {
                *current = secret;
            }
            differs
        });
        if changed {
            tracing::info!("{} has changed", self.record().subject());
        }
        if changed || expires_at != self.record().health().expires_at() {
            self.record().changed(expires_at);
        } else {
            self.record().unchanged();
        }
        if changed { Reload::Changed } else { Reload::Unchanged }
    }
}

impl fmt::Debug for TokenSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenSender").field("name", &self.0.name).finish_non_exhaustive()
    }
}

fn subject(name: &str) -> String {
    format!("token \"{}\"", printable(name))
}

pub(crate) fn validate(text: &str) -> Result<Secret, Finding> {
    let text = text.trim();
    if text.is_empty() {
        return Err(Finding::critical(
            Fault::Empty,
            "the token is empty",
            "check whatever provides it",
        ));
    }
    if text.len() > MAX_TOKEN_BYTES || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        let cause = "a token is one word of printable ASCII, up to 16 KiB, and this is not";
        return Err(Finding::critical(
            Fault::Malformed,
            cause,
            "give the secret alone, with nothing around it",
        ));
    }
    Ok(Arc::new(text.into()))
}

const MAX_TOKEN_BYTES: usize = 16 << 10;
