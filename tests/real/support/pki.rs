//! One CA, and certificates on disk for servers and clients.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Mutex;

use freshtls::Keyloader;
use freshtls::testing::{Authority, CertDir, Issued, Leaf, Writer};

pub(crate) struct Pki {
    pub(crate) issuer: Authority,
    roots: Mutex<String>,
    /// The files behind the keyloaders of [`keys`](Self::keys).
    kept: Mutex<Vec<Identity>>,
}

impl Pki {
    pub(crate) fn new() -> Self {
        Self::named(&format!("test CA {}", fastrand::u32(..)))
    }

    pub(crate) fn named(name: &str) -> Self {
        let issuer = Authority::new(name);
        Self { roots: Mutex::new(issuer.root_pem()), issuer, kept: Mutex::default() }
    }

    /// The CA file of new identities.
    pub(crate) fn roots(&self) -> String {
        self.roots.lock().unwrap().clone()
    }

    pub(crate) fn also_trust(&self, root_pem: &str) {
        *self.roots.lock().unwrap() += &format!("\n{root_pem}\n");
    }

    /// Files for `name` and 127.0.0.1, good for a server or a client.
    pub(crate) fn identity(&self, name: &str) -> Identity {
        let dir = CertDir::new(Writer::Rename, &self.issue(name), &self.roots());
        Identity { dir, name: name.into() }
    }

    /// A keyloader for a new identity that is never rotated.
    pub(crate) async fn keys(&self, name: &str) -> Keyloader {
        let identity = self.identity(name);
        let keys = identity.keys().await;
        self.kept.lock().unwrap().push(identity);
        keys
    }

    pub(crate) fn renew(&self, identity: &Identity) {
        self.reissue(identity, &identity.name);
    }

    pub(crate) fn reissue(&self, identity: &Identity, name: &str) {
        identity.rotate(&self.issue(name));
    }

    fn issue(&self, name: &str) -> Issued {
        self.issuer.issue(Leaf::new(name).name("127.0.0.1"))
    }
}

pub(crate) struct Identity {
    dir: CertDir,
    name: String,
}

impl Identity {
    pub(crate) async fn keys(&self) -> Keyloader {
        Keyloader::builder(self.files()).start().await.unwrap()
    }

    /// Where the three files are.
    pub(crate) fn dir(&self) -> PathBuf {
        self.cert().parent().unwrap().into()
    }

    /// The three settings, as Consul and Nomad both spell them.
    pub(crate) fn hcl(&self) -> String {
        let (cert, key, ca) = (self.cert(), self.key(), self.ca());
        format!("cert_file = {cert:?}\nkey_file = {key:?}\nca_file = {ca:?}")
    }
}

impl Deref for Identity {
    type Target = CertDir;

    fn deref(&self) -> &CertDir {
        &self.dir
    }
}
