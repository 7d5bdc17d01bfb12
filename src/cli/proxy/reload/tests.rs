//! Starting with one file and reloading another changes nothing, or equals starting with the other.

use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use super::*;
use crate::cli::proxy::supervisor::Supervisor;
use crate::proxy::ingress::limits::Shutdown;
use crate::proxy::{Monitor, Proxy};
use crate::testing::{Authority, CertDir, Issued, Leaf, Speaks, StandIn, Writer};

const SOCKETS: [&str; 4] = ["0.sock", "1.sock", "2.sock", "3.sock"];

/// One generated route.
#[derive(Clone, Debug)]
struct Plan {
    name: &'static str,
    /// `None` is a port that is taken.
    socket: Option<&'static str>,
    through_link: bool,
    mode: Option<&'static str>,
    max_connections: Option<u32>,
    upstream: usize,
    has_key: bool,
    falls_back: bool,
    mistake: Option<&'static str>,
}

impl Plan {
    fn new(name: &'static str, socket: &'static str, rng: &mut Rng) -> Self {
        let mut plan = Self {
            name,
            socket: Some(socket),
            through_link: false,
            mode: None,
            max_connections: None,
            upstream: 0,
            has_key: name == "a" || rng.bool(),
            falls_back: rng.u8(..4) > 0,
            mistake: None,
        };
        for _ in 0..3 {
            plan.vary(rng);
        }
        plan
    }

    /// A change that no start refuses.
    fn vary(&mut self, rng: &mut Rng) {
        match rng.u8(..4) {
            0 => self.through_link ^= true,
            1 => self.mode = [None, Some("0660"), Some("0666")][rng.usize(..3)],
            2 => self.max_connections = [None, Some(1), Some(3)][rng.usize(..3)],
            _ => self.upstream ^= 1,
        }
    }
}

fn generate(rng: &mut Rng) -> (Vec<Plan>, Vec<Plan>) {
    let mut first = Vec::new();
    for (name, socket) in ["a", "b", "c"].into_iter().zip(SOCKETS).take(rng.usize(1..=3)) {
        first.push(Plan::new(name, socket, rng));
    }
    let mut second = first.clone();
    for _ in 0..rng.usize(1..=4) {
        let one = rng.usize(..second.len());
        let other = rng.usize(..second.len());
        let socket = SOCKETS[rng.usize(..SOCKETS.len())];
        match rng.u8(..16) {
            0 => second.push(Plan::new("d", SOCKETS[3], rng)),
            1 if second.len() > 1 => drop(second.remove(one)),
            2 => second[one].name = "renamed",
            3 => second[one].socket = Some(socket),
            4 => {
                (second[one].socket, second[other].socket) =
                    (second[other].socket, second[one].socket)
            }
            5 => (second[one].socket, second[one].mode, second[one].has_key) = (None, None, true),
            6 | 7 => second[one].has_key ^= true,
            8 => second[one].falls_back ^= true,
            9 => second[one].mistake = rng.choice(["allow_peer = \"any\"", "alpn = \"h2\""]),
            _ => second[one].vary(rng),
        }
    }
    // A route that the reload starts has never held the earlier certificate.
    for plan in &mut second {
        plan.falls_back &=
            first.iter().any(|it| it.name == plan.name && it.has_key && it.falls_back);
    }
    (first, second)
}

struct World {
    dir: CertDir,
    accepted: Issued,
    refused: Issued,
    upstreams: [StandIn; 2],
    taken: TcpListener,
}

impl World {
    async fn new() -> Self {
        let ca = Authority::new("ca");
        let accepted = ca.issue(Leaf::client());
        let dir = CertDir::new(Writer::Rename, &accepted, &ca.root_pem());
        symlink(".", dir.path().join("link")).unwrap();
        let upstreams = [
            StandIn::builder(Speaks::Http1, &ca).start().await,
            StandIn::builder(Speaks::Http2, &ca).start().await,
        ];
        let refused = Authority::new("other").issue(Leaf::client());
        Self { dir, accepted, refused, upstreams, taken: TcpListener::bind("127.0.0.1:0").unwrap() }
    }

    fn file(&self, plans: &[Plan]) -> Result<RouteFile, Error> {
        let mut lines = Vec::new();
        for plan in plans {
            let directory = self.dir.path().join(if plan.through_link { "link" } else { "" });
            let listen = match plan.socket {
                Some(socket) => format!("unix:{}", directory.join(socket).display()),
                None => self.taken.local_addr().unwrap().to_string(),
            };
            let key = if plan.has_key { self.dir.key() } else { "missing.pem".into() };
            let cert = self.dir.cert();
            let ca = self.dir.ca();
            lines.push(format!("[[route]]\nname = {:?}\nlisten = {listen:?}", plan.name));
            lines.push(format!("to = {:?}", self.upstreams[plan.upstream].url()));
            lines.push(format!("cert = {cert:?}\nkey = {key:?}\nca = {ca:?}"));
            lines.extend(plan.mode.map(|mode| format!("socket_mode = {mode:?}")));
            lines.extend(plan.max_connections.map(|limit| format!("max_connections = {limit}")));
            lines.extend(plan.falls_back.then(|| "fall_back = \"1h\"".into()));
            lines.extend(plan.mistake.map(String::from));
        }
        RouteFile::parse(lines.join("\n").as_bytes(), &self.dir.path().join("routes.toml"))
    }

    /// Has the routes call their upstreams, and then renews to a certificate that those refuse.
    async fn begin_fall_back(&self, monitor: &Monitor) {
        self.observe(monitor).await;
        self.dir.rotate(&self.refused);
        for route in monitor.in_order().0 {
            route.keys.reload().await.unwrap();
        }
    }

    /// The routes, their limits, and what a client of each socket meets.
    async fn observe(&self, monitor: &Monitor) -> Vec<String> {
        until("each route has tried", || {
            monitor.waiting_routes().iter().all(|(_, why)| !why.contains("first attempt"))
        })
        .await;
        let (serving, waiting) = monitor.in_order();
        self.until_sockets_are(serving.len()).await;
        let mut facts = Vec::from_iter(waiting.iter().map(|(name, _)| format!("{name} waits")));
        for route in &serving {
            let shutdown = Shutdown::default();
            let mut permits = Vec::new();
            for _ in 0..5 {
                permits.extend(route.limits.acquire(&shutdown).now_or_never());
            }
            facts.push(format!("{} takes {} connections", route.spec.name(), permits.len()));
        }
        for socket in SOCKETS {
            let path = self.dir.path().join(socket);
            let Ok(file) = path.metadata() else { continue };
            let mut client = UnixStream::connect(path).await.unwrap();
            let request = "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
            client.write_all(request.as_bytes()).await.unwrap();
            let mut reply = String::new();
            client.read_to_string(&mut reply).await.unwrap();
            let seen = self.upstreams.each_ref().map(|it| it.take_seen().pop().map(|it| it.serial));
            let mode = file.permissions().mode();
            facts.push(format!("{socket} {mode:o} {} {seen:?}", &reply[..12]));
        }
        until("the clients are gone", || serving.iter().all(|it| it.limits.open() == 0)).await;
        facts
    }

    async fn until_sockets_are(&self, count: usize) {
        let exists = |socket: &&&str| self.dir.path().join(socket).exists();
        until("no socket is left over", || SOCKETS.iter().filter(exists).count() == count).await;
    }

    /// What a start with `plans` ends in, unless it refuses them.
    async fn start(&self, plans: &[Plan], is_renewed: bool) -> Result<Vec<String>, Error> {
        self.until_sockets_are(0).await;
        self.dir.rotate(&self.accepted);
        let proxy = Supervisor::new(settings()).start(self.file(plans)?).await?;
        if is_renewed {
            self.begin_fall_back(&proxy.monitor()).await;
        }
        let facts = self.observe(&proxy.monitor()).await;
        proxy.serve(std::future::ready(()), Duration::ZERO).await;
        Ok(facts)
    }
}

fn settings() -> Settings {
    Settings::from_vars([("", ""); 0])
}

async fn until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(40);
    while !condition() {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        sleep(Duration::from_millis(2)).await;
    }
}

#[tokio::test]
async fn a_reload_changes_nothing_or_ends_where_a_start_would() {
    let world = World::new().await;
    let mut taken = 0;
    let mut refused = 0;
    let mut fell_back = 0;
    for seed in 0..60 {
        let (first, second) = generate(&mut Rng::with_seed(seed));
        let case = format!("seed {seed}: from {first:#?} to {second:#?}");
        let is_renewed = seed % 3 == 0;
        let started = world.start(&second, is_renewed).await;

        world.until_sockets_are(0).await;
        world.dir.rotate(&world.accepted);
        let table = Arc::new(Table::new(Vec::new(), Monitor::new()));
        table.serve(None);
        let proxy = Proxy { table: table.clone(), _supervision: None };
        let mut supervision = Supervision::new(table, settings(), None, false);
        supervision.start(world.file(&first).unwrap(), mpsc::unbounded_channel().0).await.unwrap();
        if is_renewed {
            world.begin_fall_back(&proxy.monitor()).await;
        }
        let before = world.observe(&proxy.monitor()).await;
        let reloaded = match world.file(&second) {
            Ok(file) => supervision.apply(file).await,
            Err(error) => Err(error),
        };
        let after = world.observe(&proxy.monitor()).await;
        match (reloaded, started) {
            (Ok(()), Ok(started)) => {
                assert_eq!(after, started, "{case}");
                taken += 1;
                if is_renewed && after.concat().contains(world.accepted.serial()) {
                    fell_back += 1;
                }
            }
            (Ok(()), Err(error)) => panic!("{case}\nonly a start refuses it: {error}"),
            (Err(error), started) => {
                assert_eq!(after, before, "{case}\n{error}");
                // A start lets any route wait, and a reload only one that was waiting.
                assert!(started.is_err() || second.iter().any(|it| !it.has_key), "{case}\n{error}");
                refused += 1;
            }
        }
        proxy.serve(std::future::ready(()), Duration::ZERO).await;
    }
    assert!(taken >= 15 && refused >= 10 && fell_back >= 3, "{taken}, {refused}, {fell_back}");
}
