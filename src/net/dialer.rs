//! Opens connections to one server.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::address::Address;
use super::fall_back::driver::FallBack;
use super::handshake::{Handshaker, TlsSettings};
use super::options::Options;
use super::silence::WatchedTcp;
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::store::Store;
use crate::identity::traffic::CallCounter;
use crate::tls::peer_trust::Carries;
use crate::tls::stream::ClientStream;

pub(crate) struct Dialer {
    pub(crate) address: Address,
    pub(crate) options: Arc<Options>,
    pub(super) store: Arc<Store>,
    pub(super) calls: Arc<CallCounter>,
    handshaker: Arc<Handshaker>,
    fall_back: Arc<FallBack>,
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
        let handshaker = Arc::new(Handshaker::new(address.clone(), options.clone(), tls));
        let fall_back = FallBack::new(store.clone(), handshaker.clone(), options.fall_back);
        let calls = store.call_counter(address.to_string());
        let unix_turns = Arc::new(Semaphore::new(4));
        Arc::new(Self { address, options, store, calls, handshaker, fall_back, unix_turns })
    }

    #[cfg(feature = "http")]
    pub(crate) async fn connect_unix(
        &self,
        path: &std::path::Path,
    ) -> Result<tokio::net::UnixStream, Error> {
        super::tcp::connect_unix(path, &self.unix_turns, &self.options).await
    }

    pub(crate) async fn connect_tls(&self) -> Result<ClientStream<WatchedTcp>, Error> {
        self.connect(None).await
    }

    /// Offers only `protocol`, in place of the client's ALPN protocols.
    #[cfg(feature = "http")]
    pub(crate) async fn connect_tls_offering(
        &self,
        protocol: &str,
    ) -> Result<ClientStream<WatchedTcp>, Error> {
        self.connect(Some(protocol)).await
    }

    /// The kernel's figure is exact, but ends at a relay such as a load balancer or an SSH tunnel.
    #[cfg(feature = "http")]
    pub(crate) fn round_trip(&self, tcp: &WatchedTcp) -> std::time::Duration {
        let measured = super::tcp_info::TcpInfo::of(&tcp.socket).map(|info| info.round_trip);
        measured.unwrap_or_default().max(self.handshaker.round_trip())
    }

    /// Whether another connection may get past `error` with an earlier certificate.
    pub(super) fn may_fall_back_from(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::CertificateRefused
            && !error.was_last_attempt()
            && self.fall_back.has_alternative()
    }

    async fn connect(
        &self,
        only_protocol: Option<&str>,
    ) -> Result<ClientStream<WatchedTcp>, Error> {
        let generation = self.fall_back.choose().await?;
        let observer = Arc::downgrade(&self.fall_back);
        let tls = self.handshaker.connect(generation, only_protocol, observer).await?;
        tls.trust.set_carries(Carries::Requests);
        Ok(tls)
    }
}
