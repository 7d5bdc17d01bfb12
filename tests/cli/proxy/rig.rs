//! A CA, an identity on disk, upstreams, and the proxy itself.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use freshtls::testing::{Authority, CertDir, Issued, Leaf, Speaks, StandIn, Writer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::{TcpListener, TcpSocket};
use tokio::process::Command;
use tokio_rustls::TlsAcceptor;

use super::wire::{Wire, soon};
use crate::support::{Running, after, with_files};

pub(super) const TCP: &str = "127.0.0.1:0";
pub(super) const BOTH: [Speaks; 2] = [Speaks::Http1, Speaks::Http2];

pub(super) struct Rig {
    pub(super) ca: Authority,
    pub(super) dir: CertDir,
    pub(super) first: Issued,
}

impl Rig {
    pub(super) fn new() -> Self {
        let ca = Authority::new("ca");
        let first = ca.issue(Leaf::client());
        Self { dir: CertDir::new(Writer::Rename, &first, &ca.root_pem()), ca, first }
    }

    /// Returns the new serial.
    pub(super) fn rotate(&self) -> String {
        let next = self.ca.issue(Leaf::client());
        self.dir.rotate(&next);
        next.serial().into()
    }

    pub(super) fn path(&self, name: &str) -> String {
        self.dir.path().join(name).to_str().unwrap().into()
    }

    pub(super) fn socket(&self) -> String {
        format!("unix:{}", self.path("proxy.sock"))
    }

    /// It answers with the client's serial.
    pub(super) async fn server(&self, speaks: Speaks) -> StandIn {
        StandIn::builder(speaks, &self.ca).start().await
    }

    pub(super) fn command(&self, listen: &str, to: &str, more: &[&str]) -> Command {
        with_files(&[&["proxy", "--listen", listen, "--to", to], more].concat(), &self.dir)
    }

    pub(super) async fn proxy(&self, listen: &str, to: &str, more: &[&str]) -> Proxy {
        Proxy::start(&mut self.command(listen, to, more)).await
    }

    /// The `cert`, `key` and `ca` lines of a route.
    pub(super) fn toml(&self) -> String {
        let dir = &self.dir;
        format!("cert = {:?}\nkey = {:?}\nca = {:?}\n", dir.cert(), dir.key(), dir.ca())
    }

    pub(super) async fn scripted(&self, alpn: &[&str]) -> Scripted {
        self.scripted_as(Leaf::server(), alpn).await
    }

    pub(super) async fn scripted_as(&self, leaf: Leaf, alpn: &[&str]) -> Scripted {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.ca.root_pem().as_bytes()).unwrap()).unwrap();
        let issued = self.ca.issue(leaf);
        let leaf = CertificateDer::from_pem_slice(issued.leaf_pem().as_bytes()).unwrap();
        let key = PrivateKeyDer::from_pem_slice(issued.key_pem().as_bytes()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let config =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config.unwrap().with_client_cert_verifier(verifier.build().unwrap());
        let mut config = config.with_single_cert(vec![leaf], key).unwrap();
        config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().into()).collect();
        Scripted { listener: TcpListener::bind(TCP).await.unwrap(), tls: Arc::new(config).into() }
    }
}

/// An upstream whose every byte the test reads and writes itself.
pub(super) struct Scripted {
    listener: TcpListener,
    tls: TlsAcceptor,
}

impl Scripted {
    pub(super) fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.listener.local_addr().unwrap())
    }

    pub(super) async fn accept(&self) -> Wire {
        self.accept_with_alpn().await.0
    }

    pub(super) async fn accept_with_alpn(&self) -> (Wire, Option<Vec<u8>>) {
        let tcp = soon(self.listener.accept()).await.unwrap().0;
        let tls = soon(self.tls.accept(tcp)).await.unwrap();
        let alpn = tls.get_ref().1.alpn_protocol().map(Vec::from);
        (Wire::new(tls), alpn)
    }
}

pub(super) struct Proxy {
    pub(super) running: Running,
    pub(super) address: String,
}

impl Proxy {
    pub(super) async fn start(command: &mut Command) -> Self {
        let mut running = Running::start(command);
        Self { address: running.logged_word(" listens on ").await, running }
    }

    pub(super) async fn connect(&self) -> Wire {
        Wire::connect(&self.address).await
    }

    /// A line of `/proc/PID/status`, in kilobytes.
    pub(super) fn memory(&self, field: &str) -> u64 {
        let path = format!("/proc/{}/status", self.running.child.id().unwrap());
        let status = std::fs::read_to_string(path).unwrap();
        status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

/// An address that refuses connections, and stays ours for as long as the socket is kept.
pub(super) fn dead_end() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(TCP.parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

/// The command, with `socket` passed as systemd passes it.
pub(super) fn with_socket(command: &Command, socket: &OwnedFd) -> Command {
    let mut command = after("exec 3<&0 </dev/null; export LISTEN_FDS=1 LISTEN_PID=$$", command);
    command.stdin(socket.try_clone().unwrap());
    command
}

/// Routes start independently, and so in any order.
pub(super) async fn until_listening(running: &mut Running, routes: usize) {
    for _ in 0..routes {
        running.logged_line(" listens on ").await;
    }
}
