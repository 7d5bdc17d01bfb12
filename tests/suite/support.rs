//! What every test needs: certificates on disk, a server, a client for any wire, and patience.

use std::fmt::Display;
use std::future::IntoFuture;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use freshtls::http::Method;
use freshtls::metrics::Collector;
use freshtls::testing::{Authority, CertDir, Issued, Leaf, Writer};
use freshtls::{Consul, Error, Keyloader, KeyloaderBuilder, Nomad, Options, Timestamp};
#[cfg(feature = "aws-lc-rs")]
pub(crate) use rustls::crypto::aws_lc_rs as backend;
#[cfg(not(feature = "aws-lc-rs"))]
pub(crate) use rustls::crypto::ring as backend;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoClientAuth, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};
use serde_json::json;
use tokio::net::TcpSocket;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Dispatch;
use tracing::subscriber::DefaultGuard;

use crate::server::{Reply, Server, Wire};

/// Makes three tests of each `async fn(Wire)`.
macro_rules! on_every_wire {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::server::Wire;

            #[tokio::test]
            async fn http1() {
                super::$test(Wire::Http1).await;
            }

            #[tokio::test]
            async fn http2() {
                super::$test(Wire::Http2).await;
            }

            #[tokio::test]
            async fn rpc() {
                super::$test(Wire::Rpc).await;
            }
        }
    )*};
}

pub(crate) use on_every_wire;

/// A keyloader on files from an intermediate CA, and a server that trusts that CA's root.
pub(crate) struct World {
    pub(crate) wire: Wire,
    pub(crate) ca: Authority,
    pub(crate) keys: Keyloader,
    pub(crate) dir: CertDir,
    pub(crate) server: Server,
    /// The serial that was loaded first.
    pub(crate) first: String,
}

impl World {
    /// The keyloader does not poll, so that nothing hides a missed file event.
    pub(crate) async fn new(wire: Wire) -> Self {
        Self::with(wire, |keys| keys).await
    }

    pub(crate) async fn with(
        wire: Wire,
        set_up: impl FnOnce(KeyloaderBuilder) -> KeyloaderBuilder,
    ) -> Self {
        Self::written_by(Writer::Rename, wire, set_up).await
    }

    pub(crate) async fn written_by(
        writer: Writer,
        wire: Wire,
        set_up: impl FnOnce(KeyloaderBuilder) -> KeyloaderBuilder,
    ) -> Self {
        let ca = Authority::new("root").intermediate("issuer");
        let first = ca.issue(Leaf::client());
        let dir = CertDir::new(writer, &first, &ca.root_pem());
        let builder = set_up(Keyloader::builder(dir.files()).poll_interval(NEVER));
        let keys = builder.start().await.unwrap();
        let server = Server::start(wire, serving(&ca, Leaf::server(), &[&ca]), "127.0.0.1:0").await;
        Self { wire, ca, keys, dir, server, first: first.serial().into() }
    }

    pub(crate) async fn another_server(&self, bind: &str) -> Server {
        Server::start(self.wire, self.server_config(), bind).await
    }

    pub(crate) fn server_config(&self) -> ServerConfig {
        serving(&self.ca, Leaf::server(), &[&self.ca])
    }

    pub(crate) fn url(&self) -> String {
        format!("https://{}", self.server.address)
    }

    pub(crate) fn caller(&self) -> Caller {
        self.caller_with(Options::new())
    }

    pub(crate) fn caller_with(&self, options: Options) -> Caller {
        Caller::new(self.wire, &self.keys, &[self.server.address], options)
    }

    pub(crate) fn issue(&self) -> Issued {
        self.ca.issue(Leaf::client())
    }

    /// Valid between these seconds from now.
    pub(crate) fn issue_valid(&self, from: i64, until: i64) -> Issued {
        let at = |seconds| Timestamp::from_unix(Timestamp::now().unix() + seconds);
        self.ca.issue(Leaf::client().valid(at(from), at(until)))
    }

    /// Writes and loads a new certificate, and returns its serial.
    pub(crate) async fn rotate(&self) -> String {
        let next = self.issue();
        self.dir.rotate(&next);
        soon(self.keys.reload()).await.unwrap();
        next.serial().into()
    }

    /// Starts a write, which nothing may repeat, and returns once the server has it.
    pub(crate) async fn begin(&self, caller: &Caller, reply: Reply) -> JoinHandle<Answer> {
        let (caller, before) = (caller.clone(), self.server.seen().len());
        self.server.script([reply]);
        let call = tokio::spawn(async move { caller.write().await });
        self.server.until_seen(before + 1).await;
        call
    }

    pub(crate) fn spare_file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}

/// The serial that the server saw.
pub(crate) type Answer = Result<String, Error>;

#[derive(Clone)]
pub(crate) enum Caller {
    Http(Consul),
    Rpc(Nomad),
}

impl Caller {
    pub(crate) fn new(wire: Wire, keys: &Keyloader, to: &[impl Display], options: Options) -> Self {
        if wire == Wire::Rpc {
            let nomad = to.iter().fold(Nomad::builder(keys), |all, to| all.address(to.to_string()));
            return Self::Rpc(nomad.options(options).build().unwrap());
        }
        let mut urls = to.iter().map(|address| format!("https://{address}"));
        let consul = Consul::builder(keys, urls.next().unwrap()).options(options);
        Self::Http(urls.fold(consul, |all, url| all.address(url)).build().unwrap())
    }

    pub(crate) async fn read(&self) -> Answer {
        self.call(Method::GET, "Job.GetJob").await
    }

    pub(crate) async fn write(&self) -> Answer {
        self.call(Method::PUT, "Job.Register").await
    }

    /// A blocking query.
    pub(crate) async fn poll(&self, wait: Duration) -> Answer {
        match self {
            Self::Http(consul) => {
                let path = format!("kv/a?index=7&wait={}s", wait.as_secs());
                consul.request(Method::GET, &path).send().await?.json()
            }
            Self::Rpc(nomad) => {
                let arguments = json!({"MinQueryIndex": 7, "MaxQueryTime": wait.as_nanos() as u64});
                nomad.call("Job.GetJob", &arguments).await
            }
        }
    }

    /// A read that makes the server close its connection.
    pub(crate) async fn poison(&self) -> Answer {
        match self {
            Self::Http(consul) => soon(consul.request(Method::GET, "Poison").send()).await?.json(),
            Self::Rpc(nomad) => soon(nomad.call("Job.GetPoison", &())).await,
        }
    }

    /// Calls until the server sees `serial`. None of the calls may fail.
    pub(crate) async fn until_served(&self, serial: &str) {
        soon(async {
            while self.write().await.unwrap() != serial {
                sleep(ms(10)).await;
            }
        })
        .await;
    }

    async fn call(&self, http: Method, rpc: &str) -> Answer {
        match self {
            Self::Http(consul) => soon(consul.request(http, "kv/a").send()).await?.json(),
            Self::Rpc(nomad) => soon(nomad.call(rpc, &())).await,
        }
    }
}

/// Calls in the background. They are writes, so that no retry hides a dropped one.
pub(crate) struct Load {
    stop: CancellationToken,
    workers: Vec<JoinHandle<()>>,
}

impl Load {
    pub(crate) fn start(caller: &Caller) -> Self {
        let stop = CancellationToken::new();
        let work = |caller: Caller, stop: CancellationToken| async move {
            caller.write().await.unwrap();
            while stop.run_until_cancelled(sleep(ms(5))).await.is_some() {
                caller.write().await.unwrap();
            }
        };
        let workers = (0..3).map(|_| tokio::spawn(work(caller.clone(), stop.clone()))).collect();
        Self { stop, workers }
    }

    /// Panics if any call has failed.
    pub(crate) async fn finish(self) {
        self.stop.cancel();
        for worker in self.workers {
            worker.await.unwrap();
        }
    }
}

/// Everything that is logged on this thread, and by the tasks that it starts.
pub(crate) struct Logs {
    bytes: Arc<Mutex<Vec<u8>>>,
    _scope: DefaultGuard,
}

struct LogWriter(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Logs {
    pub(crate) fn capture() -> Self {
        // With a single subscriber, tracing lets a thread that has none disable a call site.
        static SECOND: LazyLock<Dispatch> =
            LazyLock::new(|| Dispatch::new(tracing_subscriber::registry()));
        LazyLock::force(&SECOND);
        let bytes = Arc::new(Mutex::default());
        let shared = Arc::clone(&bytes);
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_writer(move || LogWriter(shared.clone()));
        Self { bytes, _scope: tracing::subscriber::set_default(subscriber.finish()) }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into()
    }

    pub(crate) fn count(&self, words: &str) -> usize {
        self.text().lines().filter(|line| line.contains(words)).count()
    }
}

/// A server's side of TLS. With nobody `trusted`, it asks for no certificate.
pub(crate) fn serving(issuer: &Authority, leaf: Leaf, trusted: &[&Authority]) -> ServerConfig {
    serving_under(&rustls::version::TLS13, issuer, leaf, trusted)
}

pub(crate) fn serving_under(
    version: &'static rustls::SupportedProtocolVersion,
    issuer: &Authority,
    leaf: Leaf,
    trusted: &[&Authority],
) -> ServerConfig {
    let provider = Arc::new(provider());
    let mut roots = RootCertStore::empty();
    for ca in trusted {
        roots.add(CertificateDer::from_pem_slice(ca.root_pem().as_bytes()).unwrap()).unwrap();
    }
    let verifier = match trusted {
        [] => Arc::new(NoClientAuth),
        _ => WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .build()
            .unwrap(),
    };
    let issued = issuer.issue(leaf);
    let chain = issued.chain_pem();
    ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_single_cert(
            CertificateDer::pem_slice_iter(chain.as_bytes()).map(Result::unwrap).collect(),
            PrivateKeyDer::from_pem_slice(issued.key_pem().as_bytes()).unwrap(),
        )
        .unwrap()
}

#[cfg_attr(not(feature = "aws-lc-rs"), expect(deprecated, reason = "rustls prefers aws-lc-rs"))]
pub(crate) fn provider() -> rustls::crypto::CryptoProvider {
    backend::default_provider()
}

pub(crate) fn serial_of(der: &[u8]) -> String {
    x509_parser::parse_x509_certificate(der).unwrap().1.raw_serial_as_string()
}

/// The value of the one series of `freshtls_<name>` with the label value `label`, if any is given.
pub(crate) fn metric(keys: &Keyloader, name: &str, label: &str) -> i64 {
    let text = Collector::new().keyloader(keys).text();
    let start = format!("freshtls_{name}{{identity=\"default\"");
    let wanted = |line: &&str| line.starts_with(&start) && line.contains(&format!("{label}\"}}"));
    let [line] = text.lines().filter(wanted).collect::<Vec<_>>()[..] else { panic!("{text}") };
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// Bound but not listening, so that no other test can take the port.
pub(crate) fn closed_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket
}

/// Turns a hang into a failure.
pub(crate) async fn soon<T>(work: impl IntoFuture<Output = T>) -> T {
    timeout(PATIENCE, work).await.expect("it ends in time")
}

pub(crate) async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            sleep(ms(5)).await;
        }
    };
    assert!(timeout(PATIENCE, wait).await.is_ok(), "gave up waiting until {what}");
}

pub(crate) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) const NEVER: Duration = secs(3600);
/// Shorter than the time after which the pool closes an idle connection.
const PATIENCE: Duration = secs(20);
