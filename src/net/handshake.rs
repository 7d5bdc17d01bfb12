//! Opens a TLS connection to one server, with the certificate that it is given.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use super::address::Address;
use super::options::Options;
use super::silence::WatchedTcp;
use super::tcp::connect_tcp;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::generation::Generation;
use crate::tls::connector::Connector;
use crate::tls::stream::{ClientStream, Observer};
use crate::util::sync::lock;

/// How a client begins TLS with each of its servers.
pub(crate) struct TlsSettings {
    pub(crate) connector: Connector,
    /// `None` verifies each server as its host.
    pub(crate) server_name: Option<String>,
    /// Sent in the clear before the handshake.
    pub(crate) preamble: &'static [u8],
}

pub(super) struct Handshaker {
    pub(super) address: Address,
    pub(super) options: Arc<Options>,
    pub(super) tls: Arc<TlsSettings>,
    /// The shortest that a handshake has shown of late, since load only adds to it, and when that was.
    round_trip: Mutex<Option<(Duration, Instant)>>,
}

impl Handshaker {
    pub(super) fn new(address: Address, options: Arc<Options>, tls: Arc<TlsSettings>) -> Self {
        Self { address, options, tls, round_trip: Mutex::default() }
    }

    #[cfg(feature = "http")]
    pub(super) fn round_trip(&self) -> Duration {
        lock(&self.round_trip).map_or(Duration::ZERO, |(shortest, _)| shortest)
    }

    /// `only_protocol` replaces the client's ALPN protocols.
    pub(super) async fn connect(
        &self,
        generation: Arc<Generation>,
        only_protocol: Option<&str>,
        observer: Weak<dyn Observer>,
    ) -> Result<ClientStream<WatchedTcp>, Error> {
        let mut tcp = connect_tcp(&self.address, &self.options).await?;
        let peer = tcp.peer();
        tcp.write_all(self.tls.preamble).await.map_err(|error| {
            Error::new(ErrorKind::ConnectionLost, format!("the connection was lost: {error}"))
                .unprocessed()
        })?;
        let name = self.tls.server_name.as_deref().unwrap_or(self.address.host());
        let narrowed = only_protocol.map(|protocol| self.tls.connector.clone().alpn([protocol]));
        let connector = narrowed.as_ref().unwrap_or(&self.tls.connector);
        let mut handshake = pin!(connector.connect_as(generation, Some(observer), name, tcp));
        let mut hello_sent = None;
        let tls = poll_fn(|cx| {
            let step = handshake.as_mut().poll(cx);
            // Only now, since aws-lc takes up to 60 ms to seed itself for the first one.
            hello_sent.get_or_insert_with(Instant::now);
            step
        })
        .await
        .inspect_err(|_| self.address.note_failure_of(peer))?;
        if let Some(sent) = hello_sent {
            self.note_round_trip(sent.elapsed().saturating_sub(HANDSHAKE_WORK));
        }
        Ok(tls)
    }

    fn note_round_trip(&self, measured: Duration) {
        let mut known = lock(&self.round_trip);
        if known.is_none_or(|(shortest, at)| measured < shortest || at.elapsed() > ROUND_TRIP_LIFE)
        {
            *known = Some((measured, Instant::now()));
        }
    }
}

/// What both sides may need for a handshake's cryptography, even with large RSA keys.
const HANDSHAKE_WORK: Duration = Duration::from_millis(15);
/// The name may lead somewhere else by then.
const ROUND_TRIP_LIFE: Duration = Duration::from_secs(600);
