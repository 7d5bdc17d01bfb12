//! A Vault that records each request, and a host on which `renew` runs.

use std::fs;
use std::path::{Path, PathBuf};

use freshtls::testing::CertDir;
use freshtls::{Certificate, Files, Keyloader};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::credentials::{add_issuer, allow_approle, mount_pki};
use crate::support::*;

/// The flags for one certificate in `out`.
pub(crate) const WEB: &str = "--vault-pki pki/ec --common-name web.test --out out";
/// The flags for the login that [`Rig::allow_approle`] sets up.
pub(super) const APPROLE: &str =
    "--vault-login approle --vault-role-id-file role-id --vault-secret-id-file secret-id";
/// The same as keys of a table.
pub(crate) const APPROLE_KEYS: &str = r#"vault_login = "approle"
vault_role_id_file = "role-id"
vault_secret_id_file = "secret-id"
"#;

pub(crate) struct Rig {
    pub(crate) vault: VaultServer,
    pub(super) pki: Pki,
    /// What the host calls Vault with, unless a test says otherwise.
    pub(crate) bootstrap: Identity,
    /// The root of the mount's issuer `first`, in PEM.
    pub(super) first_root: String,
    dir: TempDir,
}

impl Rig {
    pub(crate) async fn new() -> Self {
        let pki = Pki::new();
        Self::around(VaultServer::start(&pki).await, pki).await
    }

    pub(super) async fn around(vault: VaultServer, pki: Pki) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let first_root = mount_pki(&vault, &pki).await;
        let options = json!({"file_path": dir.path().join("audit")});
        vault.post("sys/audit/file", json!({"type": "file", "options": options})).await;
        Self { bootstrap: pki.identity("bootstrap"), vault, pki, first_root, dir }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        CertDir::replace(self.path(name), content);
    }

    /// `freshtls` with Vault's root token. `line` is split at spaces.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = freshtls(&Vec::from_iter(line.split_whitespace()));
        command.current_dir(self.dir.path());
        command.env("VAULT_ADDR", self.vault.url()).env("VAULT_CACERT", self.bootstrap.ca());
        command.env("VAULT_CLIENT_CERT", self.bootstrap.cert());
        command.env("VAULT_CLIENT_KEY", self.bootstrap.key());
        command.env("VAULT_TOKEN", &self.vault.root_token);
        command
    }

    pub(crate) fn renew(&self, flags: &str) -> Command {
        self.command(&format!("renew {flags}"))
    }

    /// Runs `renew --once`, as [`ends_with`] does.
    pub(super) async fn once(&self, flags: &str, code: i32, phrases: &[&str]) -> String {
        ends_with(self.renew(flags).arg("--once"), code, phrases).await
    }

    /// Writes `renew.toml`, with a table for each directory. Each has the further `keys`.
    pub(super) fn write_config(&self, directories: &[&str], keys: &str) {
        let mut config = String::new();
        for name in directories {
            config += "[[certificate]]\nvault_pki = \"pki/ec\"\n";
            config += &format!("common_name = \"{name}.test\"\nout = \"{name}\"\n{keys}");
        }
        self.write("renew.toml", &config);
    }

    pub(crate) async fn leaf(&self, directory: impl AsRef<Path>) -> Certificate {
        let [cert, key, ca] = ["cert.pem", "key.pem", "ca.pem"]
            .map(|name| self.dir.path().join(&directory).join(name));
        let load = async || Keyloader::builder(Files::new(&cert, &key, &ca)).start().await;
        eventually("the files load", load).await.current().leaf().unwrap().clone()
    }

    /// Waits until `out` has another leaf than `old`.
    pub(super) async fn leaf_after(&self, old: &Certificate, daemon: &Daemon) -> Certificate {
        eventually("the leaf is replaced", async || {
            let leaf = self.leaf("out").await;
            if leaf == *old { Err(daemon.running.log()) } else { Ok(leaf) }
        })
        .await
    }

    /// The sorted subjects in the CA file of `directory`.
    pub(super) async fn roots(&self, directory: impl AsRef<Path>) -> Vec<String> {
        let files = Files::trust_only(self.dir.path().join(directory).join("ca.pem"));
        let keys = Keyloader::builder(files).start().await.unwrap();
        let mut subjects = Vec::from_iter(keys.current().roots().map(|it| it.subject().to_owned()));
        subjects.sort();
        subjects
    }

    /// Replaces the role `ec`. `settings` go on top of the usual ones.
    pub(super) async fn set_role(&self, mut settings: Value) {
        settings["allow_any_name"] = true.into();
        settings["key_type"] = "ec".into();
        settings.as_object_mut().unwrap().entry("ttl").or_insert("10m".into());
        self.vault.post("pki/roles/ec", settings).await;
    }

    /// Makes a new root the default. Vault's listener knows it from its next restart on.
    pub(super) async fn switch_to_new_root(&self, name: &str) -> String {
        let root = add_issuer(&self.vault, name).await;
        self.vault.post("pki/config/issuers", json!({"default": name})).await;
        self.pki.also_trust(&root);
        root
    }

    /// Has Vault's listener, and the bootstrap identity, trust each root there has been.
    pub(super) async fn restart_vault_with_all_roots(&mut self) {
        self.bootstrap.set_ca(&self.pki.roots());
        self.vault.identity.set_ca(&self.pki.roots());
        self.vault.restart().await;
        self.vault.process.pid_file();
    }

    /// Has Vault's listener serve a certificate from one of the roots of `pki`.
    pub(super) async fn serve_from(&mut self, issuer: &str) {
        let names = json!({"common_name": "vault.test", "ip_sans": "127.0.0.1"});
        let issued = self.vault.post(&format!("pki/issuer/{issuer}/issue/ec"), names).await;
        let pem = |name: &str| issued["data"][name].as_str().unwrap();
        CertDir::replace(self.vault.identity.cert(), pem("certificate"));
        CertDir::replace(self.vault.identity.key(), pem("private_key"));
        self.write("served-root.pem", pem("issuing_ca"));
        self.vault.process.sighup();
        self.until_vault_verifies_under(&self.path("served-root.pem")).await;
    }

    pub(super) async fn until_vault_verifies_under(&self, ca: &Path) {
        let [ca, cert, key] = [ca.into(), self.bootstrap.cert(), self.bootstrap.key()]
            .map(|it| it.display().to_string());
        let url = format!("{}/v1/sys/health", self.vault.url());
        let arguments = ["--cacert", &ca, "--cert", &cert, "--key", &key, &url];
        eventually("Vault's chain verifies", async || curl(&arguments).await).await;
    }

    /// Writes `role-id` and `secret-id`. The login may use `pki/sign/*` and no more.
    pub(crate) async fn allow_approle(&self, role: Value) {
        allow_approle(&self.vault, self.dir.path(), role).await;
    }

    /// A token that may only write to `paths`. `settings` are those of `auth/token/create`.
    pub(super) async fn token_for(&self, paths: &[&str], mut settings: Value) -> String {
        self.allow_only("limited", paths).await;
        settings["policies"] = json!(["limited"]);
        let made = self.vault.post("auth/token/create", settings).await;
        made["auth"]["client_token"].as_str().unwrap().into()
    }

    pub(super) async fn allow_only(&self, policy: &str, paths: &[&str]) {
        let mut rules = String::new();
        for path in paths {
            rules += &format!("path {path:?} {{ capabilities = [\"update\"] }}\n");
        }
        self.vault.post(&format!("sys/policies/acl/{policy}"), json!({"policy": rules})).await;
    }

    /// The requests in Vault's audit log.
    pub(super) fn requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.path("audit")).unwrap();
        let mut requests = Vec::new();
        // Vault may be in the middle of the last line.
        for line in log.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let entry: Value = serde_json::from_str(line).unwrap();
            if entry["type"] == "request" {
                requests.push(entry);
            }
        }
        requests
    }

    pub(crate) fn requests_to(&self, path: &str) -> usize {
        self.requests().iter().filter(|entry| entry["request"]["path"] == path).count()
    }

    pub(super) async fn is_revoked(&self, leaf: &Certificate) -> bool {
        let stored = self.vault.admin.read::<Value>(&format!("pki/cert/{}", leaf.serial())).await;
        stored.unwrap().unwrap().data["revocation_time"] != 0
    }
}

/// Asserts the exit code and the phrases, and returns all that it has logged.
pub(crate) async fn ends_with(command: &mut Command, code: i32, phrases: &[&str]) -> String {
    let ended = soon("the command", command.output()).await.unwrap();
    let said = String::from_utf8(ended.stderr).unwrap();
    let line = Vec::from_iter(command.as_std().get_args());
    assert_eq!(ended.status.code(), Some(code), "{line:?}\n{said}");
    for phrase in phrases {
        assert!(said.contains(phrase), "{line:?} does not say {phrase:?}:\n{said}");
    }
    said
}

/// A `renew` that keeps running, and its pages.
pub(super) struct Daemon {
    pub(super) running: Running,
    address: String,
}

impl Daemon {
    pub(super) fn start(command: &mut Command) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        Self { running: Running::start(command.args(["--metrics", &address])), address }
    }

    pub(super) async fn metrics(&self) -> Result<String, String> {
        curl(&[&format!("http://{}/metrics", self.address)]).await
    }

    pub(super) async fn is_healthy(&self) -> bool {
        self.until_status("there is a status", |_| true).await;
        curl(&[&format!("http://{}/health", self.address)]).await.is_ok()
    }

    pub(super) async fn until_healthy(&self) {
        eventually("it is healthy", async || {
            if self.is_healthy().await { Ok(()) } else { Err(self.running.log()) }
        })
        .await;
    }

    /// Waits until the status of the first certificate meets `condition`.
    pub(super) async fn until_status(&self, what: &str, condition: impl Fn(&Value) -> bool) {
        eventually(what, async || {
            let page = curl(&[&format!("http://{}/status", self.address)]).await;
            let page = page.map_err(|error| format!("{error}\n{}", self.running.log()))?;
            let status: Value = serde_json::from_str(&page).unwrap();
            if condition(&status["certificates"][0]) {
                return Ok(());
            }
            Err(format!("{status}\n{}", self.running.log()))
        })
        .await;
    }

    pub(super) async fn until_error(&self, step: &str, phrase: &str) {
        let says = |status: &Value| status["steps"][step]["error"].to_string().contains(phrase);
        self.until_status(&format!("the step {step} says {phrase:?}"), says).await;
    }
}
