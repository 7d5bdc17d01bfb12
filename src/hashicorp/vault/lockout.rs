//! Keeps a secret that Vault has refused from being sent again.
//!
//! After five failed logins Vault locks the user out, and it forgets failures only after 15 quiet
//! minutes. For AppRole the user is the role ID, which a whole fleet shares.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Waker};

use futures_core::Stream;
use serde::{Deserialize, Serialize};
use signal_hook_tokio::Signals;

use super::dialect::Complaint;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::util::digest::Digest;
use crate::util::sync::lock;
use crate::util::task::spawn_logged;
use crate::util::time::Timestamp;

/// Clones share one list.
#[derive(Clone, Default)]
pub(crate) struct RefusedLogins(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    refused: Vec<RefusedLogin>,
    /// Logins with one secret take turns, or a few at once would be enough for the lockout.
    turns: BTreeMap<Digest, Weak<tokio::sync::Mutex<()>>>,
    heeds_sighup: bool,
    /// Listens from the latest refusal on.
    hangups: Option<Signals>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct RefusedLogin {
    /// Of the whole request, so that any change of it is a new login.
    request: Digest,
    /// In seconds since 1970.
    at: i64,
    /// Vault's words.
    answer: String,
}

impl RefusedLogins {
    /// Runs `log_in`, unless Vault has lately refused the same `request`.
    pub(super) async fn guard<T: Send + 'static>(
        &self,
        request: Digest,
        log_in: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let logins = self.clone();
        // In a task, so that a caller who leaves neither holds the turn nor loses the refusal.
        let attempt = spawn_logged(async move {
            let turn = lock(&logins.0).turn_of(request);
            let _turn = turn.lock().await;
            if let Some(refusal) = lock(&logins.0).find(request, Timestamp::now()) {
                return Err(refusal.to_error());
            }
            match log_in.await {
                // Vault counts nothing else, not even the 403 of the lockout itself.
                Err(error) if Complaint::of(&error) == Some(Complaint::WrongCredentials) => {
                    let answer = error.server_message().unwrap_or_default().into();
                    let refusal = RefusedLogin { request, at: Timestamp::now().unix(), answer };
                    lock(&logins.0).add(refusal.clone());
                    Err(error.with_message(refusal.to_error().message()))
                }
                other => other,
            }
        });
        let stopped = |_| Error::new(ErrorKind::Unavailable, "the runtime is shutting down");
        attempt.await.map_err(stopped)?
    }

    /// From now on, SIGHUP lets each refused secret be sent once more.
    pub(crate) fn heed_sighup(&self) {
        lock(&self.0).heeds_sighup = true;
    }

    /// Those that still hold, for a command that keeps them from one run to the next.
    #[cfg(feature = "commands")]
    pub(crate) fn list(&self) -> Vec<RefusedLogin> {
        let mut state = lock(&self.0);
        state.forget_old(Timestamp::now());
        state.refused.clone()
    }

    #[cfg(feature = "commands")]
    pub(crate) fn restore(&self, earlier: &[RefusedLogin]) {
        let mut state = lock(&self.0);
        for refusal in earlier {
            if !state.refused.contains(refusal) {
                state.add(refusal.clone());
            }
        }
    }
}

impl fmt::Debug for RefusedLogins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RefusedLogins").finish_non_exhaustive()
    }
}

impl State {
    fn turn_of(&mut self, request: Digest) -> Arc<tokio::sync::Mutex<()>> {
        self.turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = self.turns.get(&request).and_then(Weak::upgrade).unwrap_or_default();
        self.turns.insert(request, Arc::downgrade(&turn));
        turn
    }

    fn find(&mut self, request: Digest, now: Timestamp) -> Option<&RefusedLogin> {
        self.forget_old(now);
        self.refused.iter().find(|refusal| refusal.request == request)
    }

    fn add(&mut self, refusal: RefusedLogin) {
        if self.heeds_sighup && self.hangups.is_none() {
            match Signals::new([rustix::process::Signal::HUP.as_raw()]) {
                Ok(hangups) => self.hangups = Some(hangups),
                Err(error) => tracing::warn!("SIGHUP will not bring another login: {error}"),
            }
        }
        if self.refused.len() == MAX_REFUSALS {
            self.refused.remove(0);
        }
        self.refused.push(refusal);
    }

    fn forget_old(&mut self, now: Timestamp) {
        let mut context = Context::from_waker(Waker::noop());
        let hangup = self.hangups.take_if(|it| Pin::new(it).poll_next(&mut context).is_ready());
        if hangup.is_some() {
            self.refused.clear();
        }
        for refusal in &mut self.refused {
            // The clock may have been set back.
            refusal.at = refusal.at.min(now.unix());
        }
        self.refused.retain(|refusal| now < refusal.until());
    }
}

impl RefusedLogin {
    fn until(&self) -> Timestamp {
        Timestamp::from_unix(self.at.saturating_add(QUIET_SECONDS))
    }

    fn to_error(&self) -> Error {
        let message = format!(
            "Vault has refused it: {}. More failures would lock out everybody with this role, so it \
             is not sent again before {}, unless it changes or we get SIGHUP",
            self.answer,
            self.until()
        );
        Error::new(ErrorKind::Rejected, message)
            .with_status(Some(400))
            .with_server_message(&self.answer)
            .unprocessed()
    }
}

/// A little over Vault's 15 minutes, which it counts in whole seconds on its own clock.
const QUIET_SECONDS: i64 = 15 * 60 + 5;
const MAX_REFUSALS: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_lasts_for_a_quarter_of_an_hour_even_if_the_clock_is_set_back() {
        let request = Digest::of(b"dead");
        let at = Timestamp::from_unix;
        let mut state = State::default();
        state.add(RefusedLogin { request, at: 100_000, answer: String::new() });
        assert!(state.find(Digest::of(b"another"), at(100_000)).is_none());
        assert!(state.find(request, at(100_000 + 15 * 60)).is_some());
        assert!(state.find(request, at(5_000)).is_some());
        assert!(state.find(request, at(5_000 + 15 * 60)).is_some());
        assert!(state.find(request, at(5_000 + 16 * 60)).is_none());
    }
}
