//! An inbound route, its clients and its backend.

use std::sync::Arc;

use bytes::Bytes;
use freshtls::Timestamp;
use freshtls::testing::{CertDir, Issued, Leaf};
use h2::client::{ResponseFuture, SendRequest};
use rustls::ClientConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::rig::{Proxy, Rig, TCP};
use super::wire::{Wire, soon};
use crate::support::after;

pub(super) struct Inbound {
    pub(super) rig: Rig,
    backend: TcpListener,
    pub(super) proxy: Proxy,
}

impl Inbound {
    pub(super) async fn start(front: &str, flags: &[&str]) -> Self {
        Self::start_after("true", front, flags).await
    }

    /// After a line of shell, such as a `ulimit`.
    pub(super) async fn start_after(shell: &str, front: &str, flags: &[&str]) -> Self {
        let rig = Rig::new();
        let backend = TcpListener::bind(TCP).await.unwrap();
        rig.dir.rotate(&rig.ca.issue(Leaf::server()));
        let back = if front == "https" { "http" } else { "tcp" };
        let to = format!("{back}://{}", backend.local_addr().unwrap());
        revoke(&rig, &[]);
        let mut command = rig.command(&format!("{front}://{TCP}"), &to, flags);
        command.args(["--crl", &rig.path("crl.pem")]);
        let proxy = Proxy::start(&mut after(shell, &command)).await;
        Self { rig, backend, proxy }
    }

    /// Also the certificate that the proxy has presented.
    pub(super) async fn connect(&self, client: &Issued) -> (Wire, Vec<u8>) {
        let config = client.client_config(&self.rig.ca.root_pem());
        let tls = shake_hands(&self.proxy.address, config).await;
        let presented = tls.get_ref().1.peer_certificates().unwrap()[0].to_vec();
        (Wire::new(tls), presented)
    }

    /// As a new client, with HTTP/1.1.
    pub(super) async fn client(&self) -> Wire {
        self.connect(&self.rig.ca.issue(Leaf::client())).await.0
    }

    pub(super) async fn accept(&self) -> Wire {
        Wire::new(soon(self.backend.accept()).await.unwrap().0)
    }

    /// Waits until the proxy has a new certificate.
    pub(super) async fn rotate(&mut self) {
        let next = self.rig.ca.issue(Leaf::server());
        self.rig.dir.rotate(&next);
        self.proxy.running.logged_line(next.serial()).await;
    }
}

pub(super) fn revoke(rig: &Rig, revoked: &[&Issued]) {
    let next_update = Timestamp::from_unix(Timestamp::now().unix() + 3600);
    CertDir::replace(rig.path("crl.pem"), rig.ca.crl(revoked, next_update));
}

pub(super) async fn shake_hands(url: &str, config: ClientConfig) -> TlsStream<TcpStream> {
    let tcp = TcpStream::connect(url.split_once("://").unwrap().1).await.unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    soon(connector.connect("localhost".try_into().unwrap(), tcp)).await.unwrap()
}

/// A new client's connection, on which HTTP/2 has been agreed and nothing has been sent.
pub(super) async fn agree_on_http2(rig: &Rig, url: &str) -> TlsStream<TcpStream> {
    let mut config = rig.ca.issue(Leaf::client()).client_config(&rig.ca.root_pem());
    config.alpn_protocols = vec![b"h2".into()];
    shake_hands(url, config).await
}

/// One HTTP/2 connection, which nothing retries or reconnects.
pub(super) struct Http2(SendRequest<Bytes>);

impl Http2 {
    pub(super) async fn connect(rig: &Rig, url: &str) -> Self {
        let tls = agree_on_http2(rig, url).await;
        let (sender, connection) = h2::client::handshake(tls).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    pub(super) async fn get(&mut self, path: &str, cookie: &str) -> ResponseFuture {
        let request = hyper::Request::get(format!("https://localhost{path}"));
        let request = request.header("cookie", cookie).body(()).unwrap();
        soon(std::future::poll_fn(|cx| self.0.poll_ready(cx))).await.unwrap();
        self.0.send_request(request, true).unwrap().0
    }
}

pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
pub(super) const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
pub(super) const ANY: [&str; 2] = ["--allow-peer", "any"];
