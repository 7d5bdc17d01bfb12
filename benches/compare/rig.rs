//! The certificates, and the nginx that every HTTP measurement calls.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use freshtls::testing::{Authority, CertDir, Issued, Leaf, Writer};
use rustix::process::{Pid, Signal, kill_process};

pub(crate) struct Rig {
    /// First, so that it stops before its directory goes.
    _upstream: Option<Server>,
    pub(crate) ca: Authority,
    pub(crate) issued: Issued,
    pub(crate) client: CertDir,
    pub(crate) server: CertDir,
    pub(crate) port: u16,
    /// The same server, offering HTTP/2 too.
    pub(crate) http2_port: u16,
    /// And without TLS.
    pub(crate) plain_port: u16,
}

impl Rig {
    pub(crate) async fn start() -> Self {
        let ca = Authority::new("bench");
        let issued = ca.issue(Leaf::client());
        let [client, server] = [&issued, &ca.issue(Leaf::server())]
            .map(|leaf| CertDir::new(Writer::Rename, leaf, &ca.root_pem()));
        let mut rig = Self {
            ca,
            issued,
            client,
            server,
            port: free_port(),
            http2_port: free_port(),
            plain_port: free_port(),
            _upstream: None,
        };
        let (cert, key, ca, port) =
            (rig.server.cert(), rig.server.key(), rig.server.ca(), rig.port);
        let large = rig.server.path().join("large");
        std::fs::File::create(&large).unwrap().set_len(64 << 20).unwrap();
        let (http2, plain) = (rig.http2_port, rig.plain_port);
        let site = format!(
            "server {{ listen 127.0.0.1:{port} ssl backlog=4096; listen 127.0.0.1:{http2} ssl http2; ssl_protocols TLSv1.3; ssl_ecdh_curve X25519; ssl_session_tickets off;
               ssl_certificate {cert:?}; ssl_certificate_key {key:?}; ssl_client_certificate {ca:?}; ssl_verify_client on;
               location / {{ return 200 '\"127.0.0.1:8300\"'; }} location /serial {{ return 200 $ssl_client_serial; }}
               location /large {{ alias {large:?}; }} }}
             server {{ listen 127.0.0.1:{plain}; return 200 '\"127.0.0.1:8300\"'; }}"
        );
        rig._upstream = Some(rig.nginx(port, &site).await);
        rig
    }

    pub(crate) fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    pub(crate) fn file(&self, name: &str, content: &str) -> PathBuf {
        let path = self.server.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// One worker, as the proxy has one thread.
    pub(crate) async fn nginx(&self, port: u16, http: &str) -> Server {
        let home = self.server.path();
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {home:?};"))
            .concat();
        // Its worker must be able to enter our directory.
        let user = if rustix::process::geteuid().is_root() { "user root;" } else { "" };
        let config = format!(
            "{user} daemon off; pid {port}.pid; error_log stderr; events {{ worker_connections 8192; }}
             http {{ access_log off; keepalive_requests 100000000; {temporary} {http} }}"
        );
        let config = self.file(&format!("{port}.conf"), &config);
        Server::start(
            Command::new("nginx").args(["-e", "stderr", "-p"]).arg(home).arg("-c").arg(config),
            port,
        )
        .await
    }

    pub(crate) async fn freshtls_proxy(&self) -> Server {
        let port = free_port();
        let mut command =
            Build::best().proxy(&format!("127.0.0.1:{port}"), &self.url(), &self.client);
        Server::start(&mut command, port).await
    }
}

/// One of our binaries.
pub(crate) struct Build {
    pub(crate) name: &'static str,
    path: PathBuf,
}

impl Build {
    /// Cargo's, and the packaged one if `FRESHTLS_BINARY` names it.
    pub(crate) fn all() -> Vec<Self> {
        let own = Self { name: "freshtls", path: env!("CARGO_BIN_EXE_freshtls").into() };
        let packaged = std::env::var_os("FRESHTLS_BINARY");
        let packaged = packaged.map(|path| Self { name: "freshtls, packaged", path: path.into() });
        [own].into_iter().chain(packaged).collect()
    }

    fn best() -> Self {
        Self::all().pop().unwrap()
    }

    pub(crate) fn proxy(&self, listen: &str, to: &str, dir: &CertDir) -> Command {
        let mut command = Command::new(&self.path);
        command.args(["proxy", "--log-level", "warn", "--max-connections", "20000"]);
        command.args(["--listen", listen, "--to", to]);
        command.arg("--cert").arg(dir.cert()).arg("--key").arg(dir.key()).arg("--ca").arg(dir.ca());
        command
    }
}

pub(crate) struct Server {
    child: Child,
    pub(crate) port: u16,
}

impl Server {
    pub(crate) async fn start(command: &mut Command, port: u16) -> Self {
        let socket = socket_path(port);
        let child = command.stdout(Stdio::null()).spawn();
        let child = child.unwrap_or_else(|error| {
            panic!("cannot run {:?} ({error}); scripts/bench installs it", command.get_program())
        });
        let server = Self { child, port };
        for _ in 0..1000 {
            if tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok() || socket.exists()
            {
                return server;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        panic!("{command:?} never listened");
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SIGKILL would leave nginx's worker behind.
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self.child.wait().unwrap();
        let _ = std::fs::remove_file(socket_path(self.port));
    }
}

/// Where a server listens that has a Unix socket in place of `port`.
pub(crate) fn socket_path(port: u16) -> PathBuf {
    std::env::temp_dir().join(format!("freshtls-bench-{}-{port}.sock", std::process::id()))
}

pub(crate) fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
