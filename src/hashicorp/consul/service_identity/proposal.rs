//! The secrets of tokens that are being made.
//!
//! Consul checks that an accessor is free before it writes, so requests that overlap all pass.
//! With different secrets they make several tokens, of which only one can ever be revoked. With
//! the same secret they write the same token.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::mark::uuid;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::token::value::Secret;
use crate::util::crypto::backend::rand::{SecureRandom, SystemRandom};
use crate::util::sync::lock;

/// By accessor, each with the time of its last use.
#[derive(Debug, Default)]
pub(super) struct Proposals(Mutex<HashMap<String, (Secret, Instant)>>);

impl Proposals {
    /// A random secret, which stays the same until the token is known to exist.
    pub(super) fn secret(&self, accessor: &str) -> Result<Secret, Error> {
        let mut random = [0; 16];
        SystemRandom::new()
            .fill(&mut random)
            .map_err(|_| Error::new(ErrorKind::Unavailable, "the system gave no random bytes"))?;
        let mut all = lock(&self.0);
        let now = Instant::now();
        all.retain(|_, (_, used)| now - *used < ABANDONED_AFTER);
        let (secret, used) =
            all.entry(accessor.into()).or_insert_with(|| (Secret::new(uuid(&random).into()), now));
        *used = now;
        Ok(secret.clone())
    }

    /// From now on, Consul itself refuses another.
    pub(super) fn exists(&self, accessor: &str) {
        lock(&self.0).remove(accessor);
    }
}

/// By then no request of a cancelled or failed try is still on its way.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
