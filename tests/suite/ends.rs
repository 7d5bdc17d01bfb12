//! Both ends of a connection as identities of ours, for tests of servers and of verification.

use std::path::PathBuf;

use freshtls::testing::{Authority, CertDir, Issued, Leaf, Writer};
use freshtls::tls::{Acceptor, ClientStream, Connector, Peers, ServerStream};
use freshtls::{Error, ErrorKind, Keyloader, Timestamp};
use tokio::io::{DuplexStream, duplex};

use crate::support::{NEVER, soon};

pub(crate) struct End {
    pub(crate) keys: Keyloader,
    pub(crate) dir: CertDir,
    pub(crate) first: Issued,
    ca: Authority,
    leaf: Leaf,
}

impl End {
    pub(crate) async fn new(ca: &Authority, leaf: Leaf) -> Self {
        Self::start(ca, leaf, None).await
    }

    /// A server and a client from one CA.
    pub(crate) async fn pair(ca: &Authority) -> (Self, Self) {
        (Self::new(ca, Leaf::server()).await, Self::new(ca, Leaf::client()).await)
    }

    /// With a revocation list that names nobody yet.
    pub(crate) async fn with_crl(ca: &Authority, leaf: Leaf) -> Self {
        Self::start(ca, leaf, Some(ca.crl(&[], from_now(3600)))).await
    }

    async fn start(ca: &Authority, leaf: Leaf, crl: Option<String>) -> Self {
        let first = ca.issue(leaf.clone());
        let dir = CertDir::new(Writer::Rename, &first, &ca.root_pem());
        let mut files = dir.files();
        if let Some(crl) = crl {
            CertDir::replace(dir.path().join(CRL), crl);
            files = files.crl(dir.path().join(CRL));
        }
        let keys = Keyloader::builder(files).poll_interval(NEVER).start().await.unwrap();
        Self { keys, dir, first, ca: ca.clone(), leaf }
    }

    /// Returns the new serial.
    pub(crate) async fn rotate(&self) -> String {
        let next = self.ca.issue(self.leaf.clone());
        self.dir.rotate(&next);
        soon(self.keys.reload()).await.unwrap();
        next.serial().into()
    }

    pub(crate) async fn trust(&self, cas: &[&Authority]) {
        self.dir.set_ca(&cas.iter().map(|ca| ca.root_pem()).collect::<String>());
        soon(self.keys.reload()).await.unwrap();
    }

    pub(crate) fn crl(&self) -> PathBuf {
        self.dir.path().join(CRL)
    }

    pub(crate) async fn set_crl(&self, pem: &str) {
        CertDir::replace(self.crl(), pem);
        soon(self.keys.reload()).await.unwrap();
    }

    pub(crate) fn acceptor(&self) -> Acceptor {
        Acceptor::new(&self.keys, Peers::any())
    }
}

pub(crate) struct Handshake {
    pub(crate) server: Result<ServerStream<DuplexStream>, Error>,
    pub(crate) client: Result<ClientStream<DuplexStream>, Error>,
}

impl Handshake {
    pub(crate) async fn between(server: &End, client: &End) -> Self {
        Self::with(&server.acceptor(), client, "localhost").await
    }

    pub(crate) async fn with(acceptor: &Acceptor, client: &End, name: &str) -> Self {
        let ((near, far), connector) = (duplex(1 << 16), Connector::new(&client.keys));
        let both = async { tokio::join!(acceptor.accept(far), connector.connect(name, near)) };
        let (server, client) = soon(both).await;
        Self { server, client }
    }

    #[track_caller]
    pub(crate) fn works(self) -> (ServerStream<DuplexStream>, ClientStream<DuplexStream>) {
        (self.server.unwrap(), self.client.unwrap())
    }

    #[track_caller]
    pub(crate) fn server_refuses(self, words: &str) {
        refuses(&self.server.unwrap_err(), ErrorKind::ClientUntrusted, words);
    }

    #[track_caller]
    pub(crate) fn client_refuses(self, words: &str) {
        refuses(&self.client.unwrap_err(), ErrorKind::ServerUntrusted, words);
    }
}

#[track_caller]
fn refuses(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}: {error}");
}

pub(crate) fn from_now(seconds: i64) -> Timestamp {
    Timestamp::from_unix(Timestamp::now().unix() + seconds)
}

const CRL: &str = "crl.pem";
