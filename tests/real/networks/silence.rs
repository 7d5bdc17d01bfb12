//! With the default settings, a silent peer is noticed, and one that is only slow is not cut.

use freshtls::Keyloader;
use freshtls::testing::{Answer, Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use freshtls::tls::{Acceptor, Connector, Listener, Peers};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::support::*;

const FOR_A_SERVER: Duration = Duration::from_secs(30);
const FOR_A_CLIENT: Duration = Duration::from_secs(90);
/// An address of the namespace that the proxy takes for another host's.
const REMOTE: &str = "192.0.2.1";

/// The cases run side by side, since each mostly waits.
#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn silent_peers_are_noticed_and_slow_ones_are_not_cut() {
    if !in_namespace("networks::silence::silent_peers_are_noticed_and_slow_ones_are_not_cut").await
    {
        return;
    }
    shell(&format!("ip address add {REMOTE}/32 dev lo")).await;
    let ca = Authority::new("ca");
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::server()), &ca.root_pem());
    let keys = Keyloader::builder(dir.files()).start().await.unwrap();
    let world = World { firewall: Firewall::new().await, ca, keys, over: CancellationToken::new() };
    let silences = async {
        let noticed = tokio::join!(
            world.a_read_moves_on_from_a_silent_nomad(),
            world.both_ends_of_a_tunnel_notice(0),
            world.both_ends_of_a_tunnel_notice(1),
            world.both_ends_of_a_tunnel_notice(64 << 20),
            world.a_listener_notices(),
        );
        world.over.cancel();
        noticed
    };
    let (noticed, ..) =
        tokio::join!(silences, world.slow_readers_stay(), world.a_long_poll_stays());
    let all = [true; 2];
    assert_eq!(noticed, (true, all, all, all, true));
}

struct World {
    firewall: Firewall,
    ca: Authority,
    keys: Keyloader,
    /// Cancelled when the last silence has been noticed, which is after a minute.
    over: CancellationToken,
}

/// An outbound tunnel that leads to an inbound one.
struct Tunnel {
    client: TcpStream,
    link: SocketAddr,
    backend: TcpStream,
}

impl World {
    async fn a_read_moves_on_from_a_silent_nomad(&self) -> bool {
        let pki = Pki::new();
        let mut servers = Vec::new();
        for _ in 0..2 {
            servers.push(NomadServer::start(&pki, Release::Current).await);
        }
        let [first, second] =
            [0, 1].map(|index| SocketAddr::from(([127, 0, 0, 1], servers[index].http_port)));
        let keys = pki.keys("cli.global.nomad").await;
        let route = Route::new("nomad", &keys, "127.0.0.1:0", format!("https://{first}"));
        let route = serve(route.upstream(format!("https://{second}"))).await;
        // Several pooled connections, none of which may cost the read another wait.
        let leader = async || ask(route, "GET", "/v1/status/leader").await.1;
        for said in futures_util::future::join_all([(); 8].map(|()| leader())).await {
            assert!(said.contains(&servers[0].address()), "{said}");
        }
        self.firewall.set_silent(first, true).await;
        timeout(FOR_A_SERVER, leader()).await.is_ok_and(|it| it.contains(&servers[1].address()))
    }

    /// Each end sends this many `bytes` into the silence.
    async fn both_ends_of_a_tunnel_notice(&self, bytes: usize) -> [bool; 2] {
        let Tunnel { client, link, backend } = self.tunnel().await;
        self.firewall.set_silent(link, true).await;
        let notices = async |mut end: TcpStream, limit| {
            let ended =
                async { end.write_all(&vec![0; bytes]).await.is_err() || breaks(end).await };
            timeout(limit, ended).await == Ok(true)
        };
        tokio::join!(notices(client, FOR_A_SERVER), notices(backend, FOR_A_CLIENT)).into()
    }

    async fn a_listener_notices(&self) -> bool {
        let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut listener = Listener::new(tcp, Acceptor::new(&self.keys, Peers::any()));
        let address = listener.local_addr().unwrap();
        let connector = Connector::new(&self.keys);
        let connect = connector.connect("localhost", TcpStream::connect(address).await.unwrap());
        let (client, (accepted, _)) = tokio::join!(connect, listener.accept());
        let _client = client.unwrap();
        // Only keepalive watches such a connection, so all must have been acknowledged.
        let is_settled = format!("ss -Htn sport = :{} | awk '$3 != 0 {{exit 1}}'", address.port());
        shell(&format!("until {is_settled}; do sleep 0.1; done")).await;
        self.firewall.set_silent(address, true).await;
        timeout(FOR_A_CLIENT, breaks(accepted)).await == Ok(true)
    }

    async fn slow_readers_stay(&self) {
        const BYTES: u64 = 32 << 20;
        let Tunnel { client, backend, .. } = self.tunnel().await;
        let exchange = async |end: TcpStream| {
            let (reader, mut writer) = end.into_split();
            let write =
                async { tokio::io::copy(&mut tokio::io::repeat(0).take(BYTES), &mut writer).await };
            let read = async {
                self.over.cancelled().await;
                tokio::io::copy(&mut reader.take(BYTES), &mut tokio::io::sink()).await
            };
            assert_eq!(tokio::try_join!(write, read).unwrap(), (BYTES, BYTES));
        };
        tokio::join!(exchange(client), exchange(backend));
    }

    async fn a_long_poll_stays(&self) {
        let over = self.over.clone();
        let server = StandIn::builder(Speaks::Http1, &self.ca).handler(move |_| {
            let over = over.clone();
            async move {
                over.cancelled().await;
                Answer::json("late")
            }
        });
        let server = server.start().await;
        let route = serve(Route::new("poll", &self.keys, "127.0.0.1:0", server.url())).await;
        assert_eq!(ask(route, "GET", "/?index=1&wait=5m").await, (200, "\"late\"".into()));
        assert_eq!(server.seen().len(), 1);
    }

    async fn tunnel(&self) -> Tunnel {
        let backend = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let to = format!("tcp://{}", backend.local_addr().unwrap());
        let inbound = Route::new("in", &self.keys, format!("tls://{REMOTE}:0"), to);
        let link = serve(inbound.allow_peer("any")).await;
        let outbound = Route::new("out", &self.keys, "127.0.0.1:0", format!("tls://{link}"));
        let mut client =
            TcpStream::connect(serve(outbound.server_name("localhost")).await).await.unwrap();
        let mut backend = soon("the tunnel", backend.accept()).await.unwrap().0;
        backend.write_u8(1).await.unwrap();
        client.read_u8().await.unwrap();
        Tunnel { client, link, backend }
    }
}

async fn breaks(mut stream: impl AsyncRead + Unpin) -> bool {
    stream.read_u8().await.is_err()
}
