//! One host of the cluster: a loopback address, and an /etc, /opt and /run of its own.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::net::UnixDatagram;
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};

use super::pages::adapt;
use crate::support::Release;

pub(super) struct Host {
    pub(super) name: &'static str,
    pub(super) address: &'static str,
    /// `vault`, `nomad` or `consul`.
    pub(super) server: &'static str,
    root: PathBuf,
    /// The operator's directory. All hosts share it, which stands for copying files between them.
    desk: PathBuf,
    /// The lines so far that have set variables in the operator's shell.
    variables: RefCell<String>,
    patience: Duration,
}

impl Host {
    pub(super) fn new(
        dir: &Path,
        name: &'static str,
        address: &'static str,
        patience: Duration,
    ) -> Self {
        let server = name.split('-').next().unwrap();
        let (root, desk, variables) = (dir.join(name), dir.join("desk"), RefCell::default());
        let host = Self { name, address, server, root, desk, variables, patience };
        fs::create_dir_all(&host.desk).unwrap();
        fs::create_dir_all(host.path(&format!("/opt/{server}/data"))).unwrap();
        host.write("/etc/hosts", &fs::read_to_string("/etc/hosts").unwrap());
        // A user namespace has only one ID to give files to.
        host.write("/etc/passwd", &format!("root:x:0:0::/run:/bin/sh\n{server}:x:0:0::/:\n"));
        host.write("/etc/group", "root:x:0:\n");
        host.install_programs();
        host.install_units();
        host
    }

    /// Where a path of this host is for the test.
    pub(super) fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub(super) fn tls_file(&self, name: &str) -> PathBuf {
        self.path(&format!("/etc/{}.d/tls/{name}", self.server))
    }

    pub(super) fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    pub(super) fn log(&self, unit: &str) -> String {
        let log = fs::read(self.path(&format!("/run/{unit}.log"))).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    /// Runs commands that must succeed at once.
    pub(super) async fn run(&self, script: &str) -> String {
        println!("{}$ {}", self.name, script.lines().last().unwrap());
        let (is_ok, output) = self.attempt(script).await;
        assert!(is_ok, "on {}:\n{script}\n{output}", self.name);
        for line in script.lines() {
            if ["export ", "set -a", "cluster="].iter().any(|start| line.starts_with(start)) {
                *self.variables.borrow_mut() += &format!("{line}\n");
            }
        }
        output
    }

    /// Repeats a command until it exits with 0.
    pub(super) async fn repeat(&self, script: &str) -> String {
        self.repeat_until(script, |is_ok, _| is_ok).await
    }

    /// Repeats a command until `is_wanted` likes its success and its output.
    pub(super) async fn repeat_until(
        &self,
        script: &str,
        is_wanted: impl Fn(bool, &str) -> bool,
    ) -> String {
        println!("{}$ {}", self.name, script.lines().last().unwrap());
        let (start, mut last) = (Instant::now(), String::new());
        loop {
            let (is_ok, output) = self.attempt(script).await;
            let verdict = output.lines().next().unwrap_or_default();
            if verdict != last {
                println!("  after {} s: {verdict}", start.elapsed().as_secs());
                last = verdict.to_owned();
            }
            if is_wanted(is_ok, &output) {
                return output;
            }
            assert!(start.elapsed() < self.patience, "on {}:\n{script}\n{output}", self.name);
            sleep(Duration::from_millis(500)).await;
        }
    }

    pub(super) async fn attempt(&self, script: &str) -> (bool, String) {
        let mounts = "for dir in etc opt run; do mount --bind \"$0/$dir\" /$dir; done";
        let script = format!("exec 2>&1\n{mounts}\n{}{script}", self.variables.borrow());
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script]).arg(&self.root).current_dir(&self.desk);
        command.env_clear().env("PATH", "/run/bin:/usr/bin:/bin").env("HOME", "/run");
        command.stdin(Stdio::null()).kill_on_drop(true);
        let ended = timeout(self.patience, command.output()).await;
        let ended = ended.unwrap_or_else(|_| panic!("this hangs:\n{script}")).unwrap();
        (ended.status.success(), String::from_utf8_lossy(&ended.stdout).into_owned())
    }

    fn install_programs(&self) {
        let scripts =
            [("systemctl", include_str!("systemctl.sh")), ("vault", include_str!("vault.sh"))];
        for (name, script) in scripts {
            let path = format!("/run/bin/{name}");
            self.write(&path, script);
            fs::set_permissions(self.path(&path), Permissions::from_mode(0o755)).unwrap();
        }
        symlink(env!("CARGO_BIN_EXE_freshtls"), self.path("/run/bin/freshtls")).unwrap();
        fs::create_dir(self.path("/run/real")).unwrap();
        for program in BTreeSet::from([self.server, "vault"]) {
            let link = self.path(&format!("/run/real/{program}"));
            symlink(Release::Current.find(program), link).unwrap();
        }
    }

    fn install_units(&self) {
        let arguments = match self.server {
            "vault" => "server -config=/etc/vault.d/vault.hcl",
            "nomad" => "agent -config=/etc/nomad.d",
            _ => "agent -config-dir=/etc/consul.d",
        };
        let server = self.server;
        self.write(
            &format!("/etc/units/{server}"),
            &format!("exec /run/real/{server} {arguments}"),
        );

        let unit = include_str!("../../../deploy/freshtls-renew.service");
        let value = |key| unit.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        let file = value("EnvironmentFile=").trim_start_matches('-');
        let command = adapt(value("ExecStart=/usr/bin/"), "127.0.0.1", self.address);
        self.write("/etc/units/freshtls-renew", &format!("set -a\n. {file}\nexec {command}"));
        self.listen_for_readiness("freshtls-renew");
        if server == "vault" {
            self.listen_for_readiness("vault");
        }
    }

    fn listen_for_readiness(&self, unit: &str) {
        let socket = UnixDatagram::bind(self.path(&format!("/run/{unit}.notify"))).unwrap();
        let mark = self.path(&format!("/run/{unit}.ready"));
        tokio::spawn(async move {
            let mut message = [0; 1024];
            while let Ok(length) = socket.recv(&mut message).await {
                if String::from_utf8_lossy(&message[..length]).contains("READY=1") {
                    fs::write(&mark, "").unwrap();
                }
            }
        });
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for unit in [self.server, "freshtls-renew"] {
            let log = self.log(unit);
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(20)..].join("\n");
            eprintln!("--- end of the log of {unit} on {}\n{tail}", self.name);
        }
    }
}
