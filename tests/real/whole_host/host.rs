//! A Nomad server that is started as a test says, and the commands of its host.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::Signal;
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::*;

/// It comes to 127.0.0.1.
pub(super) const TEMPLATE: &str =
    r#"{{ GetAllInterfaces | include "type" "IPv4" | attr "address" }}"#;

pub(super) struct Host {
    pub(super) dir: TempDir,
    pub(super) own: Identity,
    nomad: Option<Running>,
}

#[derive(Debug)]
pub(super) struct Ended {
    pub(super) code: i32,
    pub(super) said: String,
}

impl Host {
    pub(super) fn new(pki: &Pki) -> Self {
        assert_isolated();
        let host = Self {
            dir: tempfile::tempdir().unwrap(),
            own: private(pki, "server.global.nomad"),
            nomad: None,
        };
        fs::create_dir(host.path("nomad.d")).unwrap();
        let base = format!(
            r#"data_dir = {data:?}
            bind_addr = {TEMPLATE:?}
            disable_update_check = true
            advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
            server {{ enabled = true, bootstrap_expect = 1, num_schedulers = 1 }}
            tls {{
                http = true, rpc = true, verify_https_client = true
                {files}
            }}"#,
            data = host.path("data"),
            files = host.own.hcl()
        );
        host.write("nomad.d/base.hcl", &base);
        host
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(super) fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Stops it first, if it runs.
    pub(super) async fn start_nomad(&mut self, flags: &[String], variables: &[(&str, &str)]) {
        if let Some(mut nomad) = self.nomad.take() {
            nomad.child.kill().await.unwrap();
        }
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "exec \"$0\" \"$@\" >&2"]).arg(Release::Current.find("nomad"));
        command.args(["agent", "-config", "nomad.d"]).args(flags).current_dir(&self.dir);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").envs(variables.to_vec());
        let nomad = Running::start(command.kill_on_drop(true));
        nomad.logged("cluster leadership acquired", 1).await;
        self.nomad = Some(nomad);
    }

    pub(super) async fn reload_nomad(&self) {
        let nomad = self.nomad.as_ref().unwrap();
        let before = nomad.log().matches("Reloading configuration").count();
        nomad.signal(Signal::HUP);
        nomad.logged("Reloading configuration", before + 1).await;
    }

    /// Steps 2 and 3 of the cure. Returns the proxy, and what step 2 has printed.
    pub(super) async fn start_proxy(&self) -> (Running, String) {
        let [config, routes] = ["nomad.d", "routes.toml"].map(|name| self.path(name));
        let mut print = freshtls(&["proxy", "--print-config"]);
        print.arg("--nomad-config").arg(config).arg("--output").arg(&routes);
        let printed = run(print.arg("--socket-dir").arg(self.dir.path())).await;
        assert_eq!(printed.code, 0, "{}", printed.said);
        let proxy = Running::start(
            freshtls(&["proxy", "--metrics", "127.0.0.1:9469", "--config"]).arg(routes),
        );
        proxy.logged("metrics are at", 1).await;
        (proxy, printed.said)
    }
}

/// The first block of that name in what the cure has printed, as it would be pasted.
pub(super) fn printed_block(printed: &str, head: &str) -> String {
    let (_, rest) =
        printed.split_once(&format!("\n{head} {{\n")).unwrap_or_else(|| panic!("{printed}"));
    rest.split_once("\n}").unwrap().0.into()
}

/// An identity whose key only its owner may read.
pub(super) fn private(pki: &Pki, name: &str) -> Identity {
    let identity = pki.identity(name);
    hide_key(&identity);
    identity
}

pub(super) fn hide_key(identity: &Identity) {
    fs::set_permissions(identity.key(), Permissions::from_mode(0o600)).unwrap();
}

pub(super) fn renew(pki: &Pki, identity: &Identity) {
    pki.renew(identity);
    hide_key(identity);
}

pub(super) async fn run(command: &mut Command) -> Ended {
    let output = soon("the command", command.output()).await.unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    Ended { code: output.status.code().unwrap(), said }
}

/// Repeats `command` until it exits with `code`, and has `words` in its first line.
pub(super) async fn until_verdict(command: &mut Command, code: i32, words: &str) -> String {
    eventually(&format!("it exits with {code} and says {words:?}"), async || {
        let ended = run(command).await;
        let first = ended.said.lines().next().unwrap_or_default();
        if ended.code == code && first.contains(words) { Ok(ended.said) } else { Err(ended) }
    })
    .await
}

/// One run of `freshtls check` with no argument.
pub(super) async fn assert_verdict(code: i32, words: &str) {
    let Ended { code: found, said } = run(&mut freshtls(&["check"])).await;
    assert!(found == code && said.lines().next().unwrap().contains(words), "{words:?}:\n{said}");
}
