//! The files in `certs-test/`, and identities that are put together from bytes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use freshtls::http::Client;
use freshtls::testing::{Authority, Leaf, Speaks, StandIn};
use freshtls::{Error, Files, Keyloader, LoadError};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::TempDir;

use crate::support::{serial_of, soon};

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("certs-test").join(name)
}

pub(crate) fn text(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}

/// Read without the code under test.
pub(crate) fn serial(name: &str) -> String {
    serial_of(&CertificateDer::from_pem_file(fixture(name)).unwrap())
        .trim_start_matches("00:")
        .into()
}

pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    pub(crate) fn files(&self, [cert, key, ca]: [impl AsRef<[u8]>; 3]) -> Files {
        Files::new(self.write("cert", cert), self.write("key", key), self.write("ca", ca))
    }
}

pub(crate) async fn load(files: Files) -> Result<Keyloader, LoadError> {
    soon(Keyloader::builder(files).without_file_events().settle_time(Duration::ZERO).start()).await
}

/// The serial that the server saw on a new connection.
pub(crate) async fn handshake(keys: &Keyloader, server: &StandIn) -> Result<String, Error> {
    soon(Client::builder(keys, server.url()).build()?.get("/")).await?;
    Ok(server.take_seen().pop().unwrap().serial)
}

/// A server below `ca` that also trusts the fixtures' CA.
pub(crate) async fn server(ca: &Authority) -> StandIn {
    let server = StandIn::builder(Speaks::Http1, ca).start().await;
    server.reconfigure(&ca.issue(Leaf::server()), &(ca.root_pem() + &text("ca.crt")));
    server
}

pub(crate) fn der(pem: &str) -> Vec<u8> {
    CertificateDer::from_pem_slice(pem.as_bytes()).unwrap().to_vec()
}

pub(crate) fn base64(bytes: impl AsRef<[u8]>) -> String {
    base64::Engine::encode(&base64::engine::general_purpose::STANDARD, bytes)
}

/// `pem` with the trust settings that openssl wrote into `ca-<settings>.crt`.
pub(crate) fn trusted(pem: &str, settings: &str) -> String {
    let model = der(&text(&format!("ca-{settings}.crt")).replace("TRUSTED ", ""));
    let body = base64([&der(pem), &model[der(&text("ca.crt")).len()..]].concat());
    format!("-----BEGIN TRUSTED CERTIFICATE-----\n{body}\n-----END TRUSTED CERTIFICATE-----\n")
}
