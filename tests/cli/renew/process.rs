//! The process under renewal: a TLS listener that serves the files as they were at its last reload.
//!
//! The reload is a script that copies the files, so it is complete when `--exec` ends. A `StandIn`
//! will not do, as it serves only what an `Authority` has issued.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::vault::{Pair, serial_of};

pub(super) struct Process {
    pub(super) url: String,
    state: Arc<State>,
}

struct State {
    home: PathBuf,
    is_down: AtomicBool,
    clients: Mutex<Vec<String>>,
}

impl Process {
    /// Keeps its own files in `home`, and reloads from `out` beside that.
    pub(super) async fn start(home: PathBuf, pair: &Pair, ca_pem: &str) -> Self {
        write_files(&home.join("loaded/0"), pair, ca_pem);
        fs::write(home.join("reload"), RELOAD).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let state = Arc::new(State { home, is_down: false.into(), clients: Mutex::default() });
        let shared = state.clone();
        tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                tokio::spawn(shared.clone().serve(tcp));
            }
        });
        Self { url, state }
    }

    pub(super) fn reload_command(&self) -> String {
        format!("/bin/sh '{}'", self.state.home.join("reload").display())
    }

    /// While it is broken, the command fails and reloads nothing.
    pub(super) fn set_reload_broken(&self, is_broken: bool) {
        let flag = self.state.home.join("broken");
        if is_broken { fs::write(flag, "").unwrap() } else { fs::remove_file(flag).unwrap() }
    }

    /// It then hangs up at once. The port stays ours, so no other test can get it.
    pub(super) fn set_down(&self, is_down: bool) {
        self.state.is_down.store(is_down, SeqCst);
    }

    /// How often the command has run, whether or not it worked.
    pub(super) fn attempts(&self) -> usize {
        fs::read(self.state.home.join("attempts")).unwrap_or_default().len()
    }

    /// The serial that each reload has found, oldest first.
    pub(super) fn reloads(&self) -> Vec<String> {
        (1..=self.state.last_load()).map(|number| self.serial_of_load(number)).collect()
    }

    /// The serial that a client gets now.
    pub(super) fn serves(&self) -> String {
        self.serial_of_load(self.state.last_load())
    }

    /// Whether a client with this serial has had its answer.
    pub(super) fn has_answered(&self, serial: &str) -> bool {
        self.state.clients.lock().unwrap().iter().any(|client| client == serial)
    }

    fn serial_of_load(&self, number: usize) -> String {
        let cert = self.state.home.join(format!("loaded/{number}/cert.pem"));
        serial_of(&fs::read_to_string(cert).unwrap()).unwrap()
    }
}

impl State {
    fn last_load(&self) -> usize {
        fs::read_dir(self.home.join("loaded")).unwrap().count() - 1
    }

    async fn serve(self: Arc<Self>, tcp: TcpStream) -> Option<()> {
        if self.is_down.load(SeqCst) {
            return None;
        }
        let config = server_config(&self.home.join(format!("loaded/{}", self.last_load())))?;
        let mut tls = TlsAcceptor::from(Arc::new(config)).accept(tcp).await.ok()?;
        let client = tls.get_ref().1.peer_certificates()?.first()?;
        let serial = x509_parser::parse_x509_certificate(client).ok()?.1.raw_serial_as_string();
        let mut head = BufReader::new(&mut tls).lines();
        while !head.next_line().await.ok()??.is_empty() {}
        tls.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.ok()?;
        self.clients.lock().unwrap().push(serial);
        tls.shutdown().await.ok()
    }
}

/// `None` unless the three files in `directory` are whole and belong together.
pub(super) fn server_config(directory: &Path) -> Option<ServerConfig> {
    let certificates = |name| -> Option<Vec<_>> {
        CertificateDer::pem_file_iter(directory.join(name)).ok()?.map(Result::ok).collect()
    };
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates("ca.pem")?);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::from_pem_file(directory.join("key.pem")).ok()?;
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .ok()?
        .with_client_cert_verifier(verifier.build().ok()?)
        .with_single_cert(certificates("cert.pem")?, key)
        .ok()
}

pub(super) fn write_files(directory: &Path, pair: &Pair, ca_pem: &str) {
    fs::create_dir_all(directory).unwrap();
    for (name, content) in [("cert.pem", &*pair.cert), ("key.pem", &pair.key), ("ca.pem", ca_pem)] {
        fs::write(directory.join(name), content).unwrap();
    }
}

/// It prints, as many such commands do.
const RELOAD: &str = r#"
set -e
cd "$(dirname "$0")"
echo reloading
echo reloading >&2
if [ -e broken ]; then
    echo >> attempts
    exit 1
fi
echo >> attempts
mkdir -p loading
cp ../out/cert.pem ../out/key.pem ../out/ca.pem loading
mv loading "loaded/$(($(ls loaded | wc -l)))"
"#;
