//! What one server has said of our certificates.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::generation::Generation;
use crate::error::call::Error;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

/// A server that refuses the current certificate.
#[derive(Clone, Debug)]
pub struct ServerRefusal {
    server: String,
    error: Error,
    since: Timestamp,
    fall_back: Option<Arc<Generation>>,
}

impl ServerRefusal {
    /// Its address.
    pub fn server(&self) -> &str {
        &self.server
    }

    /// Its latest refusal, with the likely cause.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// When it first refused this certificate.
    pub fn since(&self) -> Timestamp {
        self.since
    }

    /// The earlier certificate that it is being called with, under the current trust roots.
    pub fn fall_back(&self) -> Option<&Arc<Generation>> {
        self.fall_back.as_ref()
    }
}

/// One client's record of one server.
#[derive(Debug)]
pub(crate) struct Standing {
    server: String,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// By the number of the chain.
    verdicts: BTreeMap<u64, Verdict>,
    fall_back: Option<Arc<Generation>>,
}

#[derive(Debug)]
#[cfg_attr(not(any(feature = "http", feature = "nomad")), expect(dead_code, reason = "no client"))]
enum Verdict {
    Accepted { serial: String },
    Refused { error: Error, since: Timestamp, latest: Instant },
}

impl Standing {
    pub(crate) fn refusal_of(&self, current: &Generation) -> Option<ServerRefusal> {
        let state = lock(&self.state);
        let Some(Verdict::Refused { error, since, .. }) = state.verdicts.get(&current.chain_number)
        else {
            return None;
        };
        let fall_back =
            state.fall_back.clone().filter(|it| it.number == current.number && !it.is_withdrawn());
        Some(ServerRefusal {
            server: self.server.clone(),
            error: error.clone(),
            since: *since,
            fall_back,
        })
    }

    /// The number and the serial of the newest chain that it has accepted.
    pub(super) fn last_accepted(&self) -> Option<(u64, String)> {
        lock(&self.state).last_accepted().map(|(number, serial)| (number, serial.into()))
    }
}

#[cfg(any(feature = "http", feature = "nomad"))]
impl Standing {
    pub(super) fn new(server: String) -> Self {
        Self { server, state: Mutex::default() }
    }

    pub(crate) fn has_accepted(&self, generation: &Generation) -> bool {
        matches!(
            lock(&self.state).verdicts.get(&generation.chain_number),
            Some(Verdict::Accepted { .. })
        )
    }

    pub(crate) fn has_refused_within(
        &self,
        generation: &Generation,
        span: std::time::Duration,
    ) -> bool {
        let state = lock(&self.state);
        let verdict = state.verdicts.get(&generation.chain_number);
        matches!(verdict, Some(Verdict::Refused { latest, .. }) if latest.elapsed() < span)
    }

    /// Returns whether it had refused that certificate before.
    pub(crate) fn record_acceptance(&self, generation: &Generation) -> bool {
        let Some(leaf) = generation.leaf() else { return false };
        let mut state = lock(&self.state);
        state.withdraw_if(|fall_back| {
            fall_back.chain_number < generation.chain_number && generation.withdrawn.is_none()
        });
        let previous = state.insert(generation, Verdict::Accepted { serial: leaf.serial().into() });
        matches!(previous, Some(Verdict::Refused { .. }))
    }

    pub(crate) fn record_refusal(&self, generation: &Generation, error: &Error) {
        let mut state = lock(&self.state);
        state.withdraw_if(|fall_back| fall_back.chain_number == generation.chain_number);
        let since = match state.verdicts.get(&generation.chain_number) {
            Some(Verdict::Refused { since, .. }) => *since,
            _ => Timestamp::now(),
        };
        state.insert(
            generation,
            Verdict::Refused { error: error.clone(), since, latest: Instant::now() },
        );
    }

    /// Drops the refusals, and with them the fall-back.
    pub(crate) fn forget_refusals(&self) {
        let mut state = lock(&self.state);
        state.verdicts.retain(|_, verdict| matches!(verdict, Verdict::Accepted { .. }));
        state.withdraw_if(|_| true);
    }

    /// Returns false if the server has accepted `current` meanwhile.
    pub(crate) fn begin_fall_back(
        &self,
        fall_back: &Arc<Generation>,
        current: &Generation,
    ) -> bool {
        let mut state = lock(&self.state);
        let is_needed =
            matches!(state.verdicts.get(&current.chain_number), Some(Verdict::Refused { .. }));
        if is_needed {
            state.withdraw_if(|_| true);
            state.fall_back = Some(fall_back.clone());
        }
        is_needed
    }

    pub(crate) fn end_fall_back(&self, ended: &Arc<Generation>) {
        lock(&self.state).withdraw_if(|fall_back| std::ptr::eq(fall_back, &**ended));
    }
}

impl State {
    fn last_accepted(&self) -> Option<(u64, &str)> {
        self.verdicts.iter().rev().find_map(|(number, verdict)| match verdict {
            Verdict::Accepted { serial } => Some((*number, serial.as_str())),
            Verdict::Refused { .. } => None,
        })
    }

    #[cfg(any(feature = "http", feature = "nomad"))]
    fn insert(&mut self, generation: &Generation, verdict: Verdict) -> Option<Verdict> {
        let previous = self.verdicts.insert(generation.chain_number, verdict);
        if self.verdicts.len() > MAX_VERDICTS {
            let needed = self.last_accepted().map(|(number, _)| number);
            let oldest = self.verdicts.keys().copied().find(|number| Some(*number) != needed);
            self.verdicts.retain(|number, _| Some(*number) != oldest);
        }
        previous
    }

    fn withdraw_if(&mut self, applies: impl FnOnce(&Generation) -> bool) {
        if let Some(fall_back) = self.fall_back.take_if(|fall_back| applies(fall_back))
            && let Some(withdrawn) = &fall_back.withdrawn
        {
            withdrawn.cancel();
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.withdraw_if(|_| true);
    }
}

#[cfg(any(feature = "http", feature = "nomad"))]
const MAX_VERDICTS: usize = 8;
