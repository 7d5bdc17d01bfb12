//! The servers of one client: those that are listed, those that were discovered, and which of
//! them to try first.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::address::Address;
use super::dialer::Dialer;
use super::handshake::TlsSettings;
use super::options::Options;
use super::pool::Pool;
use super::protocol::Protocol;
use super::retry::{Call, timed_out};
use crate::error::call::Error;
use crate::error::kind::ErrorKind;
use crate::identity::keyloader::Keyloader;
use crate::identity::roots::Purpose;
use crate::tls::names::server_name;
use crate::util::single_flight::SingleFlight;
use crate::util::time::after;

/// Looks for servers. An empty result is an error that says where it looked.
#[derive(Clone)]
pub(crate) struct Finder(Arc<dyn Fn() -> BoxFuture<'static, Found> + Send + Sync>);

type Found = Result<Vec<Address>, Error>;

impl Finder {
    #[cfg(feature = "nomad")]
    pub(crate) fn new<F>(find: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Found> + Send + 'static,
    {
        Self(Arc::new(move || Box::pin(find())))
    }
}

impl std::fmt::Debug for Finder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Finder").finish_non_exhaustive()
    }
}

pub(crate) struct Servers<P: Protocol> {
    keys: Keyloader,
    tls: Arc<TlsSettings>,
    options: Arc<Options>,
    /// Discovered servers, then the listed ones.
    pools: ArcSwap<Vec<Arc<Pool<P>>>>,
    listed: Vec<Address>,
    /// The index of the server to try first. It moves on when that one fails.
    preferred: AtomicUsize,
    discovery: Option<Discovery>,
}

struct Discovery {
    finder: Finder,
    search: SingleFlight<Option<Error>>,
    /// When the latest search ended, and why it found nothing.
    latest: ArcSwapOption<(Instant, Option<Error>)>,
    /// A search has ended, or outlasted a call. Later ones wait until no server answers.
    tried: AtomicBool,
}

impl<P: Protocol> Servers<P> {
    pub(crate) fn new(
        keys: &Keyloader,
        tls: TlsSettings,
        listed: Vec<Address>,
        finder: Option<Finder>,
        options: Options,
    ) -> Result<Arc<Self>, Error> {
        tls.server_name.as_deref().map(server_name).transpose()?;
        let needs_tls = finder.is_some() || listed.iter().any(|address| address.tls);
        if needs_tls && keys.current().roots().next().is_none() {
            return Err(Error::invalid(
                "a TLS address needs a CA, and this keyloader has none. Fix: give it one, or use an \
                 http:// or unix:// address",
            ));
        }
        if needs_tls {
            keys.store().note_use(Purpose::Clients);
        }
        let discovery = finder.map(|finder| Discovery {
            finder,
            search: SingleFlight::default(),
            latest: ArcSwapOption::empty(),
            tried: AtomicBool::new(false),
        });
        let servers = Self {
            keys: keys.clone(),
            tls: Arc::new(tls),
            options: Arc::new(options),
            pools: ArcSwap::default(),
            listed,
            preferred: AtomicUsize::new(0),
            discovery,
        };
        servers.set_discovered(Vec::new());
        Ok(Arc::new(servers))
    }

    pub(crate) fn keys(&self) -> &Keyloader {
        &self.keys
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    pub(crate) fn pools(&self) -> Arc<Vec<Arc<Pool<P>>>> {
        self.pools.load_full()
    }

    /// A pool outside the rounds, such as for the target of a redirect.
    pub(crate) fn new_pool(&self, address: Address) -> Arc<Pool<P>> {
        let store = self.keys.store().clone();
        Arc::new(Pool::new(Dialer::new(address, self.options.clone(), store, self.tls.clone())))
    }

    pub(super) fn preferred(&self) -> usize {
        self.preferred.load(Relaxed)
    }

    /// Sends later calls to `address` first, if it is one of ours.
    #[cfg(feature = "http")]
    pub(crate) fn prefer(&self, address: &Address) {
        if let Some(index) = self.pools().iter().position(|pool| pool.address() == address) {
            self.preferred.store(index, Relaxed);
        }
    }

    /// Sends later calls to the next server first, if `address` was the preferred one.
    pub(crate) fn move_on_from(&self, address: &Address) {
        let pools = self.pools();
        if let Some(index) = pools.iter().position(|pool| pool.address() == address) {
            let next = (index + 1) % pools.len();
            let _ = self.preferred.compare_exchange(index, next, Relaxed, Relaxed);
        }
    }

    /// Holds `steps`, which may be several runs, to the time of one call.
    #[cfg_attr(
        not(any(feature = "consul", feature = "nomad", feature = "vault")),
        expect(dead_code, reason = "only their calls have steps")
    )]
    pub(crate) async fn within<T>(
        &self,
        call: Call,
        steps: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let limit = self.limit(call);
        // A single run that times out says more, so it gets to end first.
        let outcome = timeout_at(after(limit) + Duration::from_millis(50), steps).await;
        outcome.map_err(|_| timed_out("no complete reply", limit).of(self.keys.store().name()))?
    }

    pub(super) fn limit(&self, call: Call) -> Duration {
        call.timeout.unwrap_or_else(|| {
            self.options.timeout.unwrap_or(DEFAULT_TIMEOUT).saturating_add(call.hold())
        })
    }

    pub(super) fn awaits_first_search(&self) -> bool {
        self.discovery.as_ref().is_some_and(|discovery| !discovery.tried.load(Relaxed))
    }

    /// Looks for servers, if the client can, and returns why none was found. The search goes on
    /// after `until`, for later calls.
    pub(super) async fn discover(self: &Arc<Self>, until: Instant) -> Option<Error> {
        let discovery = self.discovery.as_ref()?;
        if let Some((ended, error)) = discovery.latest.load().as_deref()
            && ended.elapsed() < MIN_SEARCH_GAP
        {
            return error.clone();
        }
        let search = discovery.search.join(|| {
            let servers = Arc::downgrade(self);
            let finding = (discovery.finder.0)();
            async move {
                let found = finding.await;
                servers.upgrade()?.end_search(found)
            }
        });
        let outcome = timeout_at(until, search).await.ok().flatten();
        discovery.tried.store(true, Relaxed);
        outcome.unwrap_or_else(|| {
            Some(Error::new(ErrorKind::NoServers, "discovery did not finish in time"))
        })
    }

    fn end_search(&self, found: Found) -> Option<Error> {
        let discovery = self.discovery.as_ref()?;
        let error = found.map(|found| self.set_discovered(found)).err();
        discovery.latest.store(Some(Arc::new((Instant::now(), error.clone()))));
        discovery.tried.store(true, Relaxed);
        error
    }

    fn set_discovered(&self, found: Vec<Address>) {
        let known = self.pools();
        let mut pools: Vec<Arc<Pool<P>>> = Vec::new();
        for address in found.into_iter().chain(self.listed.iter().cloned()) {
            if !pools.iter().any(|pool| *pool.address() == address) {
                let kept = known.iter().find(|pool| *pool.address() == address).cloned();
                pools.push(kept.unwrap_or_else(|| self.new_pool(address)));
            }
        }
        self.pools.store(Arc::new(pools));
        self.preferred.store(0, Relaxed);
    }

    pub(crate) fn attribute(&self, error: Error, address: &Address) -> Error {
        let error = error.at_server(address);
        if address.tls { error.of(self.keys.store().name()) } else { error }
    }
}

impl<P: Protocol> std::fmt::Debug for Servers<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let addresses: Vec<_> =
            self.pools().iter().map(|pool| pool.address().to_string()).collect();
        f.debug_struct("Client")
            .field("identity", &self.keys.name())
            .field("servers", &addresses)
            .finish()
    }
}

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MIN_SEARCH_GAP: Duration = Duration::from_millis(500);
