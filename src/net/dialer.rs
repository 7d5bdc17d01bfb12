//! Opens TLS connections to one server, and chooses the certificate for them.
//!
//! That is the current one, unless the server refuses it and the user has asked for a fall-back. A
//! new certificate, and any that we fall back to, is then first tried on a connection of its own.
//! That spares the refusal to a tunnel or a streamed body, which cannot be sent again.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout_at};

use super::address::Address;
use super::options::Options;
use super::tcp::connect_tcp;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::acceptance::Earlier;
use crate::identity::certificate::Certificate;
use crate::identity::generation::Generation;
use crate::identity::standing::Standing;
use crate::identity::store::Store;
use crate::identity::traffic::CallCounter;
use crate::tls::connector::Connector;
use crate::tls::stream::{ClientStream, Observer};
use crate::util::backoff::Backoff;
use crate::util::single_flight::SingleFlight;
use crate::util::sync::lock;
use crate::util::task::{blocking, spawn_logged};
use crate::util::time::{Timestamp, after};

/// How a client begins TLS with each of its servers.
pub(crate) struct TlsSettings {
    pub(crate) connector: Connector,
    /// `None` verifies each server as its host.
    pub(crate) server_name: Option<String>,
    /// Sent in the clear before the handshake.
    pub(crate) preamble: &'static [u8],
}

pub(crate) struct Dialer {
    pub(crate) address: Address,
    pub(crate) options: Arc<Options>,
    pub(super) store: Arc<Store>,
    pub(super) calls: Arc<CallCounter>,
    tls: Arc<TlsSettings>,
    standing: Arc<Standing>,
    choosing: SingleFlight<Result<Arc<Generation>, Error>>,
    /// Alive while a task keeps trying the current certificate.
    retrying: Mutex<Weak<()>>,
    /// Bounds the threads that a dead mount under a Unix socket can hold.
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only HTTP has URLs"))]
    unix_turns: Arc<Semaphore>,
}

impl Dialer {
    pub(super) fn new(
        address: Address,
        options: Arc<Options>,
        store: Arc<Store>,
        tls: Arc<TlsSettings>,
    ) -> Arc<Self> {
        let standing = store.acceptance().standing(address.to_string(), options.fall_back);
        let (choosing, retrying) = Default::default();
        let calls = store.call_counter(address.to_string());
        let unix_turns = Arc::new(Semaphore::new(4));
        Arc::new(Self {
            address,
            options,
            store,
            calls,
            tls,
            standing,
            choosing,
            retrying,
            unix_turns,
        })
    }

    #[cfg(feature = "http")]
    pub(crate) async fn connect_unix(
        &self,
        path: &std::path::Path,
    ) -> Result<tokio::net::UnixStream, Error> {
        super::tcp::connect_unix(path, &self.unix_turns, &self.options).await
    }

    pub(crate) async fn connect_tls(self: &Arc<Self>) -> Result<ClientStream<TcpStream>, Error> {
        self.connect_with(&self.tls.connector).await
    }

    /// Offers only `protocol`, in place of the client's ALPN protocols.
    #[cfg(feature = "http")]
    pub(crate) async fn connect_tls_offering(
        self: &Arc<Self>,
        protocol: &str,
    ) -> Result<ClientStream<TcpStream>, Error> {
        self.connect_with(&self.tls.connector.clone().alpn([protocol])).await
    }

    async fn connect_with(
        self: &Arc<Self>,
        connector: &Connector,
    ) -> Result<ClientStream<TcpStream>, Error> {
        let current = self.store.current();
        if self.standing.has_accepted(&current) || self.earlier(&current).is_empty() {
            return self.handshake(connector, current).await;
        }
        loop {
            let chosen = self.choosing.join(|| self.clone().choose()).await;
            let stopped = || {
                Error::new(ErrorKind::Unreachable, "the runtime that was connecting has stopped")
            };
            let chosen = chosen.ok_or_else(stopped)??;
            // A choice that was under way before a rotation does not count after it.
            if chosen.number() >= current.number() {
                return self.handshake(connector, chosen).await;
            }
        }
    }

    /// Whether another connection may get past `error` with an earlier certificate.
    pub(super) fn may_fall_back_from(&self, error: &Error) -> bool {
        let current = self.store.current();
        error.kind() == ErrorKind::CertificateRefused
            && !error.was_last_attempt()
            && self.standing.refusal_of(&current).is_some()
            && !self.earlier(&current).is_empty()
    }

    fn earlier(&self, current: &Generation) -> Vec<Earlier> {
        self.store.acceptance().earlier(current, &self.standing, self.options.fall_back)
    }

    async fn choose(self: Arc<Self>) -> Result<Arc<Generation>, Error> {
        let current = self.store.current();
        if self.standing.refusal_of(&current).is_none() && !self.standing.has_accepted(&current) {
            self.try_out(&current).await?;
        }
        let Some(refusal) = self.standing.refusal_of(&current) else { return Ok(current) };
        if let Some(fall_back) = refusal.fall_back() {
            return Ok(fall_back.clone());
        }
        for earlier in self.earlier(&current) {
            let (replaced, trust) = (earlier.replaced, current.clone());
            let Some(candidate) = blocking(move || earlier.under(&trust).map(Arc::new)).await
            else {
                continue;
            };
            let until_expiry =
                candidate.not_after().remaining().unwrap_or_default().saturating_sub(EXPIRY_MARGIN);
            let left = until_expiry.min(self.options.fall_back.saturating_sub(replaced.elapsed()));
            if left.is_zero() || self.standing.has_refused_within(&candidate, RECENT) {
                continue;
            }
            let end = after(left);
            // Even one that it has accepted: that may have been before it dropped the CA.
            self.try_out(&candidate).await?;
            if self.standing.has_accepted(&candidate)
                && self.standing.begin_fall_back(&candidate, &current)
            {
                self.end_fall_back_at(end, candidate.clone());
                return Ok(candidate);
            }
        }
        // The caller gets the server's own refusal.
        Ok(current)
    }

    fn end_fall_back_at(&self, end: Instant, fall_back: Arc<Generation>) {
        let (store, standing, server) =
            (self.store.clone(), Arc::downgrade(&self.standing), self.address.to_string());
        spawn_logged(async move {
            let (identity, serial) = (&**store.name(), serial(&fall_back));
            let until = Timestamp::from(SystemTime::now() + end.duration_since(Instant::now()));
            tracing::warn!(
                identity,
                "calling {server} with the earlier certificate (serial {serial}), until {until} at most"
            );
            if timeout_at(end, store.retired(&fall_back)).await.is_err() {
                tracing::error!(
                    identity,
                    "the fall-back to serial {serial} for {server} has run out, so calls to it fail. \
                     Fix: have that server accept the current certificate"
                );
            }
            if let Some(standing) = standing.upgrade() {
                standing.end_fall_back(&fall_back);
            }
        });
    }

    /// Has the server judge `generation`, on a connection that carries nothing.
    async fn try_out(self: &Arc<Self>, generation: &Arc<Generation>) -> Result<(), Error> {
        let began = Instant::now();
        match self.handshake(&self.tls.connector, generation.clone()).await {
            Ok(stream) => stream.await_verdict(VERDICT_PATIENCE + began.elapsed()).await,
            // The standing has the refusal, if the server was verified.
            Err(_) if self.standing.has_refused_within(generation, began.elapsed()) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn handshake(
        self: &Arc<Self>,
        connector: &Connector,
        generation: Arc<Generation>,
    ) -> Result<ClientStream<TcpStream>, Error> {
        let mut tcp = connect_tcp(&self.address, &self.options).await?;
        tcp.write_all(self.tls.preamble).await.map_err(|error| {
            Error::new(ErrorKind::ConnectionLost, format!("the connection was lost: {error}"))
                .unprocessed()
        })?;
        let name = self.tls.server_name.as_deref().unwrap_or(self.address.host());
        connector.connect_as(generation, Some(Arc::downgrade(self) as _), name, tcp).await
    }

    /// Tries the current certificate until the server accepts it, or has been silent for long.
    /// Without this, a refusal would stand for ever at a server that gets no more calls.
    async fn keep_trying(dialer: Weak<Self>, mut pauses: Backoff, _running: Arc<()>) {
        loop {
            sleep(pauses.next_pause()).await;
            let Some(dialer) = dialer.upgrade() else { return };
            let current = dialer.store.current();
            if !dialer.standing.has_accepted(&current) {
                let _ = dialer.try_out(&current).await;
            }
            // Under the lock, so that a refusal at this moment starts another task.
            let mut retrying = lock(&dialer.retrying);
            let latest = dialer.store.current();
            if latest.number() == current.number()
                && !dialer.standing.has_refused_within(&latest, FORGET_AFTER)
            {
                dialer.standing.forget_refusals();
                *retrying = Weak::new();
                return;
            }
        }
    }
}

impl Observer for Dialer {
    fn accepted(&self, generation: &Generation) {
        if self.standing.record_acceptance(generation) {
            let (identity, serial) = (&**self.store.name(), serial(generation));
            tracing::info!(
                identity,
                "{} now accepts our certificate (serial {serial})",
                self.address
            );
        }
    }

    fn refused(self: Arc<Self>, generation: &Generation, error: &Error) {
        if generation.leaf().is_none() {
            return;
        }
        let (current, acceptance, server) =
            (self.store.current(), self.store.acceptance(), self.address.to_string());
        let mut retrying = lock(&self.retrying);
        let was_known = acceptance.refusals(&current).iter().any(|known| known.server() == server);
        self.standing.record_refusal(generation, error);
        if self.standing.refusal_of(&current).is_none() {
            return;
        }
        if retrying.strong_count() == 0 {
            // Without a fall-back, the calls themselves try the current certificate.
            let first = if self.options.fall_back.is_zero() { LONGEST_PAUSE } else { FIRST_PAUSE };
            let running = Arc::new(());
            *retrying = Arc::downgrade(&running);
            spawn_logged(Self::keep_trying(
                Arc::downgrade(&self),
                Backoff::between(first, LONGEST_PAUSE),
                running,
            ));
        }
        drop(retrying);
        if !was_known {
            let cause = error.finding().map_or_else(|| error.to_string(), ToString::to_string);
            tracing::error!(
                target: "freshtls::refusals",
                identity = &**self.store.name(),
                "{server} refuses the current certificate (serial {}; {}): {cause}",
                serial(&current),
                acceptance.history(&self.standing)
            );
        }
    }
}

fn serial(generation: &Generation) -> &str {
    generation.leaf().map_or("none", Certificate::serial)
}

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// Jitter adds up to as much again, which stays under 5 s.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// For this long, an earlier certificate that was refused is not tried again.
const RECENT: Duration = Duration::from_secs(5);
const FORGET_AFTER: Duration = Duration::from_secs(60);
const VERDICT_PATIENCE: Duration = Duration::from_secs(1);
const EXPIRY_MARGIN: Duration = Duration::from_secs(1);
