//! A site: one proxy with its files, its servers and the credentials of its clients.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use freshtls::Timestamp;
use freshtls::testing::{Answer, Authority, CertDir, Issued, Leaf, Speaks, StandIn, Writer};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::proxy::Proxy;
use super::request::{Failure, WAYS, Way};
use super::run::{Bug, Plan};
use super::server::{Server, Servers};
use crate::oracle::{Oracle, Tag, Tally, Violation, clock_ms, serial_of};

pub(super) struct Site {
    pub(super) plan: Plan,
    pub(super) oracle: Arc<Oracle>,
    pub(super) servers: Arc<Servers>,
    pub(super) layout: Layout,
    pub(super) proxy: Proxy,
    /// It issues the certificates of the proxy and the upstreams.
    pub(super) ca: Authority,
    /// The version of the certificate that both routes are known to use.
    pub(super) certificate: AtomicU64,
    /// What well-behaved inbound clients present.
    pub(super) credentials: Mutex<Arc<Issued>>,
    /// What is being done to the site, for the report.
    pub(super) doing: Mutex<String>,
    /// How many tags each way has had.
    tags: [AtomicU64; WAYS.len()],
}

/// What goes into the route file.
pub(super) struct Layout {
    pub(super) dir: CertDir,
    /// The outbound route listens here, or else on its port.
    pub(super) socket: Option<PathBuf>,
    /// For the outbound and the inbound route: the two servers that it changes between.
    pub(super) targets: [[Server; 2]; 2],
    /// It is revoked, or left to expire, again and again.
    pub(super) doomed: StandIn,
    /// Bound but not listening, which keeps the routes' ports from other processes.
    ports: [TcpSocket; 2],
}

pub(super) const OUTBOUND: usize = 0;
pub(super) const INBOUND: usize = 1;
/// The name and the scheme of each route to the doomed server.
pub(super) const DOOMED_ROUTES: [(&str, &str); 2] = [("requests", "https"), ("tunnel", "tls")];

impl Site {
    pub(super) async fn start(
        number: usize,
        plan: Plan,
        clients_ca: &Authority,
        tally: Arc<Tally>,
    ) -> Self {
        let oracle = Arc::new(Oracle::new(&format!("site {number}"), tally));
        let ca = Authority::new("servers");
        let first = ca.issue(Leaf::server());
        oracle.issued(&serial_of(first.certificate().der()));
        let servers = Servers::new(oracle.clone(), plan.bug);
        let upstreams = [servers.start(Some(&ca)).await, servers.start(Some(&ca)).await];
        let backends = [servers.start(None).await, servers.start(None).await];

        let writer = Writer::ALL[(plan.seed as usize + number) % Writer::ALL.len()];
        let dir = CertDir::new(writer, &first, &(ca.root_pem() + &clients_ca.root_pem()));
        let socket = (number % 2 == 1).then(|| dir.path().join("out.sock"));
        let ports = [reserve_port(), reserve_port()];
        let doomed = StandIn::builder(Speaks::Http2, &ca).handler(async |_| Answer::error(204, ""));
        let doomed = doomed.start().await;
        let layout = Layout { dir, socket, targets: [upstreams, backends], doomed, ports };
        layout.write_crl(clients_ca, &[]);
        layout.write_routes(0);
        let proxy = Proxy::start(&layout.route_file());
        Self {
            plan,
            oracle,
            servers,
            layout,
            proxy,
            ca,
            certificate: AtomicU64::new(1),
            credentials: Mutex::new(Arc::new(clients_ca.issue(Leaf::client()))),
            doing: Mutex::default(),
            tags: Default::default(),
        }
    }

    pub(super) fn new_tag(&self, way: Way, write: bool, hold_ms: u64) -> Tag {
        // Each way has its own places in the oracle's ring, so one that is blocked is not overrun.
        let number = self.tags[way as usize].fetch_add(1, SeqCst) + 1;
        Tag {
            id: number * 4 + way as u64,
            write,
            certificate: self.certificate.load(SeqCst),
            token: 0,
            overdue: 0,
            answer_at: clock_ms() + hold_ms,
        }
    }

    pub(super) fn credentials(&self) -> Arc<Issued> {
        self.credentials.lock().unwrap().clone()
    }

    /// The number of the step under way.
    pub(super) fn step(&self) -> u64 {
        *self.servers.step.borrow()
    }

    /// Connects to the inbound route with plain rustls, and judges the certificate that it serves.
    pub(super) async fn dial_inbound(
        &self,
        credentials: &Issued,
        protocol: &str,
    ) -> Result<TlsStream<TcpStream>, Failure> {
        let current = self.certificate.load(SeqCst);
        let mut config = credentials.client_config(&self.ca.root_pem());
        config.alpn_protocols = vec![protocol.into()];
        let tcp = self.layout.dial(INBOUND).await?;
        let connector = TlsConnector::from(Arc::new(config));
        let tls = connector.connect("localhost".try_into()?, tcp).await?;
        let leaf = &tls.get_ref().1.peer_certificates().unwrap()[0];
        self.oracle.judge_certificate(current, &serial_of(leaf));
        Ok(tls)
    }

    pub(super) fn count(&self, what: &'static str) {
        self.oracle.tally.count(what);
    }

    pub(super) fn report(&self, violation: Violation, way: Way, what: &str) {
        let setting = format!("{way:?} during {}", self.doing.lock().unwrap());
        self.oracle.report_in(&setting, violation, what);
    }

    /// How long a call may go unanswered. Only the bug that must exhaust it gets a short one.
    pub(super) fn call_bound(&self) -> Duration {
        if self.plan.bug == Some(Bug::SharesHandlers) { PLANTED_BOUND } else { BOUND }
    }

    /// How long a client may stay connected once it is no longer trusted.
    pub(super) fn cut_bound(&self) -> Duration {
        if self.plan.bug == Some(Bug::MissesRevocation) { PLANTED_BOUND } else { BOUND }
    }

    pub(super) async fn until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        let give_up = Instant::now() + PATIENCE;
        while !holds() {
            if Instant::now() > give_up {
                let doing = self.doing.lock().unwrap().clone();
                let refusal = self.proxy.status()["file_error"].take();
                panic!("gave up on {what} during {doing} ({refusal})\n{}", self.oracle.tally);
            }
            tokio::time::sleep(Duration::from_millis(4)).await;
        }
    }
}

impl Layout {
    pub(super) async fn dial(&self, route: usize) -> Result<TcpStream, Failure> {
        let tcp = TcpStream::connect(self.address(route)).await?;
        tcp.set_nodelay(true)?;
        // A client that vanishes sends a reset, which the proxy cannot take for a half-close.
        tcp.set_zero_linger()?;
        Ok(tcp)
    }

    pub(super) fn write_crl(&self, issuer: &Authority, revoked: &[&Issued]) {
        let next_update = Timestamp::from_unix(Timestamp::now().unix() + 86_400);
        CertDir::replace(self.crl(), issuer.crl(revoked, next_update));
    }

    /// Each edition sends both routes to their other server, and every second one has a further route.
    pub(super) fn write_routes(&self, edition: usize) {
        let outbound = match &self.socket {
            Some(path) => format!("unix:{}", path.display()),
            None => self.address(OUTBOUND).to_string(),
        };
        let inbound = format!("https://{}", self.address(INBOUND));
        let upstream = &self.targets[OUTBOUND][edition % 2].url;
        let backend = &self.targets[INBOUND][edition % 2].url;
        let mut text = self.route("outbound", &outbound, upstream);
        text += &self.route("inbound", &inbound, backend);
        text += "allow_peer = 'client.global.nomad'\n";
        for (name, scheme) in DOOMED_ROUTES {
            let listen = format!("unix:{}", self.dir.path().join(name).display());
            text += &self.route(name, &listen, &format!("{scheme}://{}", self.doomed.address()));
        }
        if edition % 2 == 1 {
            let spare = format!("unix:{}", self.dir.path().join("spare.sock").display());
            text += &self.route("spare", &spare, upstream);
        }
        CertDir::replace(self.route_file(), &text);
    }

    fn route(&self, name: &str, listen: &str, to: &str) -> String {
        let line = |key: &str, path: &Path| format!("{key} = '{}'\n", path.display());
        format!("[[route]]\nname = '{name}'\nlisten = '{listen}'\nto = '{to}'\n")
            + &line("cert", &self.dir.cert())
            + &line("key", &self.dir.key())
            + &line("ca", &self.dir.ca())
            + &line("crl", &self.crl())
    }

    fn address(&self, route: usize) -> SocketAddr {
        self.ports[route].local_addr().unwrap()
    }

    fn crl(&self) -> PathBuf {
        self.dir.path().join("crl.pem")
    }

    fn route_file(&self) -> PathBuf {
        self.dir.path().join("routes.toml")
    }
}

fn reserve_port() -> TcpSocket {
    let port = TcpSocket::new_v4().unwrap();
    port.set_reuseaddr(true).unwrap();
    port.bind(([127, 0, 0, 1], 0).into()).unwrap();
    port
}

/// Wide enough for a debug build on a busy machine. The report has the real figure.
const BOUND: Duration = Duration::from_secs(10);
const PLANTED_BOUND: Duration = Duration::from_secs(1);
/// Below the 30 s after which a drain cuts its connections anyway.
const PATIENCE: Duration = Duration::from_secs(25);
