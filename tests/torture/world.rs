//! A lane: one identity with its files, token, clients and servers. Lanes run side by side.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use freshtls::consul::ConsulBuilder;
use freshtls::nomad::NomadBuilder;
use freshtls::proxy::{Monitor, Proxy, Route};
use freshtls::testing::{Authority, CertDir, Leaf, Speaks, Writer};
use freshtls::vault::VaultBuilder;
use freshtls::{Consul, Keyloader, Nomad, Options, Token, TokenSender, Vault};

use crate::cluster::Cluster;
use crate::network::{KEEPALIVE, NETWORK};
use crate::oracle::{Oracle, ROTATION_BOUND, Tally};
use crate::run::Bug;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Client {
    Nomad,
    Consul,
    Vault,
    Proxy,
    Tunnel,
}

pub(crate) const CLIENTS: [Client; 5] =
    [Client::Nomad, Client::Consul, Client::Vault, Client::Proxy, Client::Tunnel];
/// Two callers for each client, so that they share connections and dials.
pub(crate) const CALLERS: usize = 2 * CLIENTS.len();

/// How a lane learns of new files. None polls, since that would hide a trigger that was lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Trigger {
    FileEvent,
    Reload,
    Sighup,
}

const TRIGGERS: [Trigger; 3] = [Trigger::FileEvent, Trigger::Reload, Trigger::Sighup];
/// Every writer with every trigger, as their numbers have no common factor.
pub(crate) const LANES: usize = Writer::ALL.len() * TRIGGERS.len();

pub(crate) struct Lane {
    pub(crate) name: String,
    pub(crate) bug: Option<Bug>,
    pub(crate) trigger: Trigger,
    pub(crate) falls_back: bool,
    pub(crate) dir: CertDir,
    pub(crate) keys: Keyloader,
    pub(crate) token: Token,
    /// `None` where the token is in a file.
    pub(crate) token_sender: Option<TokenSender>,
    pub(crate) token_version: AtomicU64,
    pub(crate) nomad: Nomad,
    pub(crate) consul: Consul,
    pub(crate) vault: Vault,
    pub(crate) proxy: Monitor,
    /// In the order of `CLIENTS`.
    pub(crate) clusters: Vec<Cluster>,
    pub(crate) oracle: Arc<Oracle>,
    pub(crate) last_id: AtomicU64,
    /// How many calls each caller has ended.
    pub(crate) progress: [AtomicU64; CALLERS],
}

impl Lane {
    pub(crate) async fn start(
        number: usize,
        ca: &Authority,
        bug: Option<Bug>,
        tally: Arc<Tally>,
    ) -> Self {
        let writer = Writer::ALL[number % Writer::ALL.len()];
        let trigger = match bug {
            Some(Bug::MissesFileEvents) => Trigger::FileEvent,
            _ => TRIGGERS[number % TRIGGERS.len()],
        };
        let name = format!("{writer:?} by {trigger:?}");
        let (oracle, first) = (Arc::new(Oracle::new(&name, tally)), ca.issue(Leaf::client()));
        oracle.issued(first.serial());
        let dir = CertDir::new(writer, &first, &ca.root_pem());
        let builder = Keyloader::builder(dir.files()).name(&name).poll_interval(Duration::MAX);
        let keys = match trigger {
            _ if bug == Some(Bug::MissesFileEvents) => {
                builder.clone().without_file_events().poll_interval(ROTATION_BOUND * 3 / 2)
            }
            Trigger::FileEvent => builder.clone(),
            _ => builder.clone().without_file_events().reload_on_sighup(),
        };
        let keys = keys.start().await.unwrap();
        let used = match bug {
            Some(Bug::LoadsOnce) => builder.without_file_events().start().await.unwrap(),
            _ => keys.clone(),
        };

        let (token, token_sender) = if number.is_multiple_of(2) {
            CertDir::replace(dir.path().join("token"), "token-0\n");
            (Token::from_file(dir.path().join("token")).await.unwrap(), None)
        } else {
            Token::pushed(&name, "token-0").map(|(token, sender)| (token, Some(sender))).unwrap()
        };

        // Each HTTP client meets both versions, in different lanes.
        let http = |turn: usize| [Speaks::Http1, Speaks::Http2][(number / 2 + turn) % 2];
        let mut clusters = Vec::new();
        for speaks in [Speaks::NomadRpc, http(0), http(1), http(0), Speaks::Http1] {
            let is_named = NETWORK.initialized() && !number.is_multiple_of(3);
            let name = is_named.then(|| format!("servers-{number}-{}.test", clusters.len()));
            clusters.push(Cluster::start(speaks, ca, &oracle, name).await);
        }
        let falls_back = bug == Some(Bug::FallsBackUnrecorded) || (bug.is_none() && number % 4 < 2);
        let mut options = match bug {
            Some(Bug::CutsAtRotation) => Options::new().drain_deadline(Duration::ZERO),
            _ if falls_back => Options::new().fall_back(Duration::from_secs(3600)),
            _ => Options::new(),
        };
        if NETWORK.initialized() {
            let keepalive = if bug == Some(Bug::NeverProbes) { Duration::MAX } else { KEEPALIVE };
            options = options.keepalive(keepalive).connect_timeout(KEEPALIVE);
        }
        let urls = |client: Client, scheme| {
            let (first, second) = clusters[client as usize].urls(scheme);
            (first, second.filter(|_| bug != Some(Bug::NeverFailsOver)).into_iter())
        };
        let (a, b) = urls(Client::Nomad, "");
        let nomad = b.fold(Nomad::builder(&used).address(a), NomadBuilder::address);
        let (a, b) = urls(Client::Consul, "https://");
        let consul = b.fold(Consul::builder(&used, a), ConsulBuilder::address);
        let (a, b) = urls(Client::Vault, "https://");
        let vault = b.fold(Vault::builder(&used, a), VaultBuilder::address);
        let (a, b) = urls(Client::Proxy, "https://");
        let route = b.fold(Route::new(&name, &used, "127.0.0.1:0", a), Route::upstream);
        let (a, b) = urls(Client::Tunnel, "tls://");
        let tunnel = b.fold(Route::new("tunnel", &used, "127.0.0.1:0", a), Route::upstream);
        let routes = [route, tunnel].map(|it| it.server_name("localhost").options(options.clone()));
        let (consul, vault) = (consul.server_name("localhost"), vault.server_name("localhost"));
        let server = Proxy::bind(routes).await.unwrap();
        let proxy = server.monitor();
        tokio::spawn(server.serve(std::future::pending(), Duration::ZERO));

        Self {
            nomad: nomad.token(token.clone()).options(options.clone()).build().unwrap(),
            consul: consul.token(token.clone()).options(options.clone()).build().unwrap(),
            vault: vault.token(token.clone()).options(options.clone()).build().unwrap(),
            token_version: AtomicU64::new(0),
            last_id: AtomicU64::new(0),
            progress: Default::default(),
            name,
            bug,
            trigger,
            falls_back,
            dir,
            keys,
            token,
            token_sender,
            proxy,
            clusters,
            oracle,
        }
    }

    pub(crate) fn progress(&self) -> [u64; CALLERS] {
        self.progress.each_ref().map(|calls| calls.load(SeqCst))
    }

    pub(crate) fn forget_records(&self) {
        for server in self.clusters.iter().flat_map(|cluster| &cluster.servers) {
            server.forget_records();
        }
    }

    /// Connections to the servers, as either side counts them.
    pub(crate) fn has_connections(&self) -> bool {
        let status = self.keys.status();
        let mut servers = self.clusters.iter().flat_map(|cluster| &cluster.servers);
        status.current_connections() + status.draining_connections() > 0
            || servers.any(|server| server.has_connections())
    }

    pub(crate) async fn until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        let held = tokio::time::timeout(PATIENCE, async {
            while !holds() {
                tokio::time::sleep(Duration::from_millis(4)).await;
            }
        });
        let (name, tally) = (&self.name, &self.oracle.tally);
        assert!(held.await.is_ok(), "{name}: gave up on {what}: {:?}\n{tally}", self.keys.status());
    }
}

/// Below the 30 s after which an idle connection closes anyway.
const PATIENCE: Duration = Duration::from_secs(25);
