//! The one test of whether the peer of an open connection is still trusted.
//!
//! The streams of both directions make it at each read and write.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustls::pki_types::{CertificateDer, UnixTime};
use tokio::time::Instant;

use crate::error::call::Error;
use crate::error::finding::{Fault, Finding};
use crate::error::kind::ErrorKind;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::roots::Purpose;
use crate::identity::standing::{Presented, Standing};
use crate::identity::store::Store;
use crate::identity::trust::Trust;
use crate::util::sync::lock;
use crate::util::time::Timestamp;

#[derive(Debug)]
pub(crate) struct PeerTrust {
    store: Arc<Store>,
    leaf: CertificateDer<'static>,
    intermediates: Vec<CertificateDer<'static>>,
    purpose: Purpose,
    verified_at: UnixTime,
    /// No date speaks against the peer up to this second.
    pub(crate) first_expiry: Timestamp,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    standing: Standing,
    /// What it was last judged by. A connection must not keep large revocation lists alive.
    generation: u64,
    trust: Weak<Trust>,
    carries: Carries,
    distrusted_at: Option<Instant>,
}

/// What the owner of a connection sees of its traffic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Carries {
    /// Any byte may begin a new request, so the connection ends with the trust.
    Bytes,
    /// The owner starts no request unless the peer [is trusted](PeerTrust::is_trusted). The peer may
    /// have a new certificate long since, so those in flight outlast an expiry.
    Requests,
}

impl PeerTrust {
    /// For the `chain` of a handshake that `began` with `generation`, and has just passed.
    pub(super) fn new(
        store: &Arc<Store>,
        generation: &Generation,
        chain: Option<&[CertificateDer<'static>]>,
        purpose: Purpose,
        began: Timestamp,
    ) -> Arc<Self> {
        let mut chain = chain.unwrap_or_default().iter().cloned();
        let leaf = chain.next().unwrap_or_else(|| Vec::new().into());
        let intermediates: Vec<_> = chain.collect();
        let presented = Presented { leaf: &leaf, intermediates: &intermediates, purpose };
        let first_expiry = generation.trust().first_expiry(presented, began);
        let state = Mutex::new(State {
            standing: Standing::TrustedUntil(first_expiry),
            generation: generation.number(),
            trust: Arc::downgrade(generation.trust()),
            carries: Carries::Bytes,
            distrusted_at: None,
        });
        let (store, verified_at) = (store.clone(), UnixTime::now());
        Arc::new(Self { store, leaf, intermediates, purpose, verified_at, first_expiry, state })
    }

    pub(super) fn certificate(&self) -> Option<Certificate> {
        Some(Certificate::parse(&self.leaf)?.0)
    }

    /// Whether bytes may pass. The error wraps an [`Error`].
    pub(super) fn check(&self) -> io::Result<()> {
        match self.refusal() {
            None => Ok(()),
            Some(error) => Err(io::Error::new(io::ErrorKind::PermissionDenied, error)),
        }
    }

    /// A task that also waits to read is woken, since it may take only a failed read for the end.
    pub(super) fn check_write(&self, cx: &std::task::Context<'_>) -> io::Result<()> {
        self.check().inspect_err(|_| cx.waker().wake_by_ref())
    }

    fn refusal(&self) -> Option<Error> {
        let mut state = lock(&self.state);
        let sees_requests = state.carries == Carries::Requests;
        let (fault, what) = match self.judge(&mut state) {
            Standing::TrustedUntil(_) => return None,
            Standing::Expired if sees_requests => return None,
            Standing::Expired => (Fault::Expired, "or one of its issuers has expired"),
            Standing::Distrusted => {
                let since = *state.distrusted_at.get_or_insert_with(Instant::now);
                if sees_requests
                    && self.purpose == Purpose::Servers
                    && since.elapsed() < REPLY_GRACE
                {
                    return None;
                }
                (Fault::Revoked, "is no longer trusted: it is revoked, or its CA is gone")
            }
        };
        let (kind, peer) = match self.purpose {
            Purpose::Servers => (ErrorKind::ServerUntrusted, "server"),
            Purpose::Clients => (ErrorKind::ClientUntrusted, "client"),
        };
        let serial = self.certificate().map(|it| it.serial().to_owned()).unwrap_or_default();
        let cause = format!("the {peer}'s certificate (serial {serial}) {what}");
        let finding = Finding::critical(fault, cause, "connect again, once it has a valid one");
        Some(Error::diagnosed(kind, "we ended the connection", finding).of(self.store.name()))
    }

    /// Verifies the chain again, if the trust has changed or a date has passed.
    fn judge(&self, state: &mut State) -> Standing {
        let is_due = match state.standing {
            Standing::TrustedUntil(end) => Timestamp::now() > end,
            Standing::Expired => false,
            Standing::Distrusted => return Standing::Distrusted,
        };
        if !is_due && state.generation == self.store.current_number() {
            return state.standing;
        }
        let current = self.store.current();
        let trust = Arc::downgrade(current.trust());
        if is_due || !trust.ptr_eq(&state.trust) {
            let Self { leaf, intermediates, purpose, verified_at, .. } = self;
            let chain = Presented { leaf, intermediates, purpose: *purpose };
            state.standing = current.trust().standing_of(chain, *verified_at, UnixTime::now());
        }
        (state.generation, state.trust) = (current.number(), trust);
        state.standing
    }
}

#[cfg(any(feature = "http", feature = "nomad", feature = "server"))]
impl PeerTrust {
    pub(crate) fn set_carries(&self, carries: Carries) {
        lock(&self.state).carries = carries;
    }

    /// Whether a new request may start.
    pub(crate) fn is_trusted(&self) -> bool {
        matches!(self.judge(&mut lock(&self.state)), Standing::TrustedUntil(_))
    }

    /// Ends when bytes may no longer pass, even if none are on their way.
    #[cfg(feature = "proxy")]
    pub(crate) async fn refused(self: Arc<Self>) -> Error {
        loop {
            let generation = self.store.current_number();
            if let Some(error) = self.refusal() {
                return error;
            }
            let wait = match lock(&self.state).standing {
                Standing::TrustedUntil(end) => end.remaining_through(),
                Standing::Expired | Standing::Distrusted => Duration::MAX,
            };
            let changed = self.store.superseded(generation);
            let _ = tokio::time::timeout_at(crate::util::time::after(wait), changed).await;
        }
    }
}

/// How long a server that is no longer trusted may go on answering the calls that it has. The last
/// step of a CA rotation meets old connections to sound servers, and must fail none of their calls.
const REPLY_GRACE: Duration = Duration::from_secs(5);
