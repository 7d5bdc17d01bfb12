//! One value for each generation, such as another library's client with its pool.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use rustls::ClientConfig;
use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::verify::{ClientSide, Identity};
use crate::error::call::Error;
use crate::identity::keyloader::Keyloader;
use crate::identity::roots::Purpose;
use crate::identity::store::Store;
use crate::util::sync::lock;

impl Keyloader {
    /// Keeps one value for each generation. Use it for any client that has a connection pool: a
    /// kept-alive connection keeps its certificate, so a rotation needs a new pool.
    ///
    /// `build` gets a rustls config with the certificate, CAs and revocation lists of one
    /// generation. It verifies a server as the name that your client dials, and has no ALPN
    /// protocols. Leave its `resumption` off. Its connections are not counted in the metrics.
    ///
    /// ```no_run
    /// # async fn run(keys: freshtls::Keyloader) -> Result<(), Box<dyn std::error::Error>> {
    /// use hyper_rustls::HttpsConnectorBuilder;
    /// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
    ///
    /// let client = keys.per_generation(|tls| {
    ///     let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_all_versions();
    ///     Ok(Client::builder(TokioExecutor::new()).build::<_, String>(https.build()))
    /// })?;
    /// let reply = client.current()?.get("https://api.internal/health".parse()?).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// When `build` fails for the present generation.
    pub fn per_generation<T: Send + Sync + 'static>(
        &self,
        build: impl Fn(ClientConfig) -> Result<T, BoxError> + Send + Sync + 'static,
    ) -> Result<PerGeneration<T>, Error> {
        self.store().note_use(Purpose::Clients);
        let dropped = CancellationToken::new();
        let values = PerGeneration(Arc::new(Shared {
            keys: self.clone(),
            build: Box::new(build),
            latest: Mutex::new(None),
            _ends_task: dropped.clone().drop_guard(),
        }));
        values.current()?;
        // With no runtime, the next call of `current` lets go of the old value.
        if let Ok(runtime) = Handle::try_current() {
            let release = release_old_values(Arc::downgrade(&values.0), self.store().clone());
            runtime.spawn(dropped.run_until_cancelled_owned(release));
        }
        Ok(values)
    }
}

/// The value for the present generation, from [`Keyloader::per_generation`].
///
/// An old value is dropped when its last caller is done, which closes its pool. Clones share their
/// values, and keep the keyloader running.
pub struct PerGeneration<T>(Arc<Shared<T>>);

struct Shared<T> {
    keys: Keyloader,
    build: Box<dyn Fn(ClientConfig) -> Result<T, BoxError> + Send + Sync>,
    latest: Mutex<Option<Built<T>>>,
    _ends_task: DropGuard,
}

struct Built<T> {
    generation: u64,
    handshakes: Arc<ClientSide>,
    value: Arc<T>,
}

type BoxError = Box<dyn std::error::Error + Send + Sync>;

impl<T> PerGeneration<T> {
    /// The value for one request. Do not keep it, since it stays with its generation.
    ///
    /// The first call after a rotation runs `build`, and other calls wait for that. So does the first
    /// after the certificate of a server in the pool has expired.
    ///
    /// # Errors
    /// When `build` fails. An older value never stands in, and the next call tries again.
    pub fn current(&self) -> Result<Arc<T>, Error> {
        let Shared { keys, build, latest, .. } = &*self.0;
        let mut latest = lock(latest);
        let generation = keys.current();
        let number = generation.number();
        if let Some(built) = &*latest
            && built.generation == number
            && !built.handshakes.has_expired_server()
        {
            return Ok(built.value.clone());
        }
        *latest = None;
        let handshakes = ClientSide::new(Identity::Pool(generation), None);
        let tls = handshakes.config()?;
        let value = Arc::new(build(tls).map_err(|cause| {
            let message = format!("cannot build a client for generation {number}: {cause}");
            Error::invalid(message).caused_by_boxed(cause).of(keys.store().name())
        })?);
        *latest = Some(Built { generation: number, handshakes, value: value.clone() });
        Ok(value)
    }
}

impl<T> Clone for PerGeneration<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for PerGeneration<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let identity = self.0.keys.name();
        f.debug_struct("PerGeneration").field("identity", &identity).finish_non_exhaustive()
    }
}

/// A program that makes no further call would otherwise keep the old pool open.
async fn release_old_values<T>(shared: Weak<Shared<T>>, store: Arc<Store>) {
    loop {
        let number = store.current_number();
        let Some(values) = shared.upgrade() else { return };
        lock(&values.latest).take_if(|built| built.generation < number);
        drop(values);
        store.superseded(number).await;
    }
}
