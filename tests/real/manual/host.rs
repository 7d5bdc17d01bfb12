//! The host that the manual is written for: the usual ports, /etc/nomad.d, and files in the working directory.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::json;
use tokio::process::Command;

use super::page::{Example, Page};
use crate::credentials::mount_pki;
use crate::support::*;

pub(super) struct Host {
    pub(super) pki: Pki,
    pub(super) nomad: NomadServer,
    pub(super) consul: ConsulAgent,
    pub(super) vault: VaultServer,
    /// What Nomad calls Consul and Vault with.
    pub(super) agent: Identity,
    /// In the working directory.
    pub(super) ours: Identity,
    /// The commands so far that have set variables.
    prelude: String,
    daemons: Vec<Running>,
}

impl Host {
    /// Call this only in a namespace.
    pub(super) async fn start() -> Self {
        assert_isolated();
        shell("mount -t tmpfs none /etc && mount -t tmpfs none /run && mkdir /run/bin").await;
        let names = "127.0.0.1 localhost vault.internal nomad.internal nomad-1.internal\n";
        fs::write("/etc/hosts", names).unwrap();
        fs::write("/etc/passwd", "root:x:0:0::/run:/bin/sh\n").unwrap();
        symlink(env!("CARGO_BIN_EXE_freshtls"), "/run/bin/freshtls").unwrap();
        symlink(Release::Current.find("vault"), "/run/bin/vault").unwrap();
        // `renew` runs only `systemctl reload nomad`. The pages' own uses are in `run`.
        let reload = "#!/bin/sh\nkill -HUP $(cat /etc/nomad.d/pid)\n";
        fs::write("/run/bin/systemctl", reload).unwrap();
        shell("chmod +x /run/bin/systemctl").await;

        let pki = Pki::named("Old CA");
        let mut vault = VaultServer::start(&pki).await;
        mount_pki(&vault, &pki).await;
        for role in ["pki/roles/nomad", "pki/roles/nomad-client"] {
            vault.post(role, json!({"allow_any_name": true, "ttl": "1h", "key_type": "ec"})).await;
        }
        pki.reissue(&vault.identity, "vault.internal");
        vault.identity.set_ca(&pki.roots());
        vault.restart().await;
        let (consul, agent) = (ConsulAgent::start(&pki).await, pki.identity("agent"));
        let address = r#"address = "https://vault.internal:8200""#;
        let extra = format!("vault {{\nenabled = true\n{address}\n{}\n}}", agent.hcl());
        let config = NomadConfig { extra, ..NomadConfig::registered_in(&consul, &agent) };
        let nomad = NomadServer::start_with(&pki, &config).await;
        symlink(nomad.process.dir(), "/etc/nomad.d").unwrap();
        symlink(nomad.identity.dir(), "/etc/nomad.d/tls").unwrap();
        let ours = pki.identity("client.global.nomad");
        fs::copy(nomad.process.pid_file(), ours.dir().join("nomad.pid")).unwrap();
        Self { pki, nomad, consul, vault, agent, ours, prelude: String::new(), daemons: Vec::new() }
    }

    /// Gives Nomad a certificate from Vault that is due for renewal.
    pub(super) async fn issue_to_nomad(&mut self) {
        let role = json!({"allow_any_name": true, "ttl": "20m", "key_type": "ec", "not_before_duration": "2h"});
        self.vault.post("pki/roles/aged", role).await;
        let names = json!({"common_name": "server.global.nomad", "ip_sans": "127.0.0.1"});
        let issued = self.vault.post("pki/issue/aged", names).await;
        let field = |name: &str| issued["data"][name].as_str().unwrap();
        fs::write(self.nomad.identity.cert(), field("certificate")).unwrap();
        fs::write(self.nomad.identity.key(), field("private_key")).unwrap();
        self.nomad.process.sighup();
        eventually("Nomad serves it", async || {
            let line =
                "freshtls check --nomad-config /etc/nomad.d --json | grep '\"serves\": *true'";
            let ended = self.command(line).output().await.unwrap();
            if ended.status.success() { Ok(()) } else { Err(ended) }
        })
        .await;
    }

    pub(super) fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.ours.dir().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    /// Runs each command of the page. `before` does what the text between them asks of the reader.
    pub(super) async fn follow(&mut self, name: &str, before: impl AsyncFn(&mut Self, &str)) {
        self.follow_examples(Page::read(name).examples(), before).await;
    }

    pub(super) async fn follow_examples(
        &mut self,
        examples: Vec<Example>,
        before: impl AsyncFn(&mut Self, &str),
    ) {
        assert!(!examples.is_empty(), "there is no command");
        for example in examples {
            println!("$ {}", example.command);
            before(self, &example.command).await;
            for identity in [&self.ours, &self.agent, &self.nomad.identity] {
                fs::set_permissions(identity.key(), Permissions::from_mode(0o600)).unwrap();
            }
            self.run(&example).await;
        }
        self.prelude.clear();
        self.stop_daemons().await;
    }

    pub(super) async fn stop_daemons(&mut self) {
        for mut daemon in self.daemons.drain(..) {
            assert_eq!(daemon.terminate().await, Some(0), "{}", daemon.log());
            assert!(!daemon.log().contains("Vault warns"), "{}", daemon.log());
        }
    }

    async fn run(&mut self, example: &Example) {
        // We are root here.
        let line = example.command.trim_start_matches("sudo ");
        if let Some(unit) = line.strip_prefix("systemctl enable --now ") {
            return self.start_daemon(&exec_start(unit)).await;
        }
        if NOT_RUN.iter().any(|start| line.starts_with(start)) {
            return;
        }
        if ["export ", "set -a", "cluster="].iter().any(|start| line.starts_with(start)) {
            return self.prelude += &format!("{line}\n");
        }
        let daemon = line.strip_suffix(" &");
        if let Some(line) = daemon {
            self.start_daemon(line).await;
        }
        let what = format!("`{line}` does what the page shows");
        let output = eventually(&what, async || {
            let (mut output, mut has_failed) = (String::new(), false);
            if daemon.is_none() {
                let ended = self.command(&format!("exec 2>&1; {line}")).output().await.unwrap();
                output = String::from_utf8_lossy(&ended.stdout).into_owned();
                has_failed = !ended.status.success();
            }
            output.extend(self.daemons.last().map(Running::log));
            let is_as_shown = has_failed == example.is_failure() && example.matches(&output);
            if is_as_shown { Ok(output) } else { Err(output) }
        });
        println!("{}", output.await);
    }

    async fn start_daemon(&mut self, line: &str) {
        let daemon = Running::start(&mut self.command(&format!("exec {line}")));
        daemon.logged(if line.contains("freshtls proxy") { "listens on" } else { "INFO" }, 1).await;
        self.daemons.push(daemon);
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(format!("{}{line}", self.prelude)).current_dir(self.ours.dir());
        command.env_clear().env("PATH", "/run/bin:/usr/bin:/bin").env("HOME", "/run");
        command.env("NOMAD_TOKEN", NomadServer::ROOT_TOKEN);
        command.env("CONSUL_HTTP_TOKEN", ConsulAgent::ROOT_TOKEN);
        command.env("VAULT_TOKEN", &self.vault.root_token).env("VAULT_CACERT", self.ours.ca());
        command.env("VAULT_CLIENT_CERT", self.ours.cert()).env("VAULT_CLIENT_KEY", self.ours.key());
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }
}

/// The command of a unit in deploy/.
fn exec_start(unit: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("deploy/{unit}.service"));
    let text = fs::read_to_string(path).unwrap().replace("\\\n", "");
    text.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/")).unwrap().into()
}

/// These need a service manager, or build and install. The release workflow runs the latter.
const NOT_RUN: [&str; 3] = ["systemctl ", "scripts/package", "dpkg "];
