//! A host: a directory, a Vault, a process, and the commands that join them.

use std::fs;
use std::path::PathBuf;

use freshtls::testing::Leaf;
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use super::process::{Process, server_config, write_files};
use super::vault::{Pair, Vault, serial_of};
use crate::support::{Ended, Running, finish, freshtls, plain_get, until};

pub(super) const FILE_NAMES: [&str; 3] = ["cert.pem", "key.pem", "ca.pem"];
/// An age in seconds at which a leaf of an hour is due.
pub(super) const DUE: i64 = 2800;

pub(super) struct Rig {
    pub(super) vault: Vault,
    pub(super) process: Process,
    /// What the process has started with.
    pub(super) first: Pair,
    directory: TempDir,
}

impl Rig {
    /// The process runs, and there is no `out` yet.
    pub(super) async fn new() -> Self {
        Self::with_leaf_of_age(30).await
    }

    /// `out` has the plain files of another tool, and the process serves them.
    pub(super) async fn with_plain_files(age: i64) -> Self {
        let rig = Self::with_leaf_of_age(age).await;
        write_files(&rig.path("out"), &rig.first, rig.vault.root_pem());
        rig
    }

    /// One run has issued a certificate, and has had the process reload once.
    pub(super) async fn after_first_run() -> Self {
        let rig = Self::new().await;
        rig.once(&[]).await.assert_code(0);
        rig
    }

    async fn with_leaf_of_age(age: i64) -> Self {
        let (directory, vault) = (tempfile::tempdir().unwrap(), Vault::start().await);
        let client = vault.listener_ca.issue(Leaf::client());
        let client = Pair { cert: client.chain_pem(), key: client.key_pem().into() };
        write_files(&directory.path().join("login"), &client, &vault.listener_ca.root_pem());
        let first = vault.pair(age);
        let process =
            Process::start(directory.path().join("process"), &first, vault.root_pem()).await;
        Self { vault, process, first, directory }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(super) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub(super) fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub(super) fn names_in(&self, directory: &str) -> Vec<String> {
        let mut names = Vec::new();
        for entry in fs::read_dir(self.path(directory)).unwrap() {
            names.push(entry.unwrap().file_name().into_string().unwrap());
        }
        names.sort();
        names
    }

    /// The serial in `out/cert.pem`, or an empty string.
    pub(super) fn on_disk(&self) -> String {
        serial_of(&self.read("out/cert.pem")).unwrap_or_default()
    }

    pub(super) fn first_serial(&self) -> String {
        serial_of(&self.first.cert).unwrap()
    }

    /// Whether the three names in `out` are links to one whole set.
    pub(super) fn has_whole_set(&self, out: &str) -> bool {
        let out = self.path(out);
        FILE_NAMES.iter().all(|name| out.join(name).is_symlink()) && server_config(&out).is_some()
    }

    /// `renew` with a way into Vault, and no other settings.
    pub(super) fn bare(&self, flags: &[&str]) -> Command {
        let mut command = freshtls(&["renew"]);
        command.args(flags).current_dir(&self.directory);
        command.env("VAULT_ADDR", self.vault.server.url());
        command.env("VAULT_CACERT", self.path("login/ca.pem"));
        command.env("VAULT_CLIENT_CERT", self.path("login/cert.pem"));
        command.env("VAULT_CLIENT_KEY", self.path("login/key.pem"));
        command
    }

    /// `renew` that writes to `out`, and knows of no process.
    pub(super) fn writing(&self, flags: &[&str]) -> Command {
        let mut command = self.bare(flags);
        command.args(["--vault-pki", "pki/web", "--out", "out"]);
        command.args(["--common-name", "localhost", "--alt-name", "127.0.0.1"]);
        command
    }

    /// `renew` that also reloads the process, and verifies it.
    pub(super) fn renew(&self, flags: &[&str]) -> Command {
        let mut command = self.writing(flags);
        command.args(["--exec", &self.process.reload_command(), "--verify", &self.process.url]);
        command
    }

    pub(super) async fn once(&self, flags: &[&str]) -> Ended {
        finish(self.renew(flags).arg("--once")).await
    }
}

/// A table of the config that asks for the same names as [`Rig::writing`].
pub(super) fn table(name: &str, further_lines: &str) -> String {
    format!(
        "[[certificate]]\nname = \"{name}\"\nvault_pki = \"pki/web\"\ncommon_name = \"localhost\"\n\
         alt_name = [\"127.0.0.1\"]\n{further_lines}\n"
    )
}

/// A `renew` that keeps running, with its health and status.
pub(super) struct Service {
    pub(super) running: Running,
    admin: String,
}

impl Service {
    pub(super) async fn start(mut command: Command) -> Self {
        let mut running = Running::start(command.args(["--metrics", "127.0.0.1:0"]));
        let admin = running.logged("metrics are at http://").await;
        Self { running, admin }
    }

    /// The status code of `/health`.
    pub(super) async fn health(&self) -> u16 {
        plain_get(&self.admin, "/health").await.split(' ').nth(1).unwrap().parse().unwrap()
    }

    pub(super) async fn until_healthy(&self) {
        until("/health says 200", async || self.health().await == 200).await;
    }

    pub(super) async fn status(&self) -> Value {
        let response = plain_get(&self.admin, "/status").await;
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    /// The steps of the first certificate that have an error now.
    pub(super) async fn failing_steps(&self) -> Vec<String> {
        let mut failing = Vec::new();
        for (name, step) in self.status().await["certificates"][0]["steps"].as_object().unwrap() {
            if !step["error"].is_null() {
                failing.push(name.clone());
            }
        }
        failing
    }
}
