//! Child processes, their logs and their ports.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use freshtls::testing::CertDir;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::namespace::INSIDE;

/// Which of the script's two installations a program comes from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Release {
    #[default]
    Current,
    /// Nomad 1.5.6.
    Old,
}

impl Release {
    pub(crate) fn find(self, program: &str) -> PathBuf {
        let root = std::env::var_os("FRESHTLS_SERVERS")
            .expect("FRESHTLS_SERVERS is not set: run these tests with scripts/real-server-tests");
        let prefix = match self {
            Self::Current => "current",
            Self::Old => "old",
        };
        let path = Path::new(&root).join(prefix).join("bin").join(program);
        assert!(path.is_file(), "{} is missing: run scripts/real-server-tests", path.display());
        path
    }
}

/// A program that runs in a directory of its own, where its settings are `config.hcl`.
pub(crate) struct Process {
    command: Command,
    child: Child,
    dir: TempDir,
}

impl Process {
    /// `config` is given the directory, for the paths of data.
    pub(crate) fn start(
        release: Release,
        program: &str,
        arguments: &[&str],
        config: impl FnOnce(&Path) -> String,
    ) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("config.hcl"), config(dir.path())).unwrap();
        let log = File::create(dir.path().join("log")).unwrap();
        let mut command = Command::new(release.find(program));
        // A developer's own CONSUL_HTTP_ADDR or VAULT_TOKEN must not reach a test server.
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", dir.path());
        command.env("CHECKPOINT_DISABLE", "1").current_dir(dir.path()).args(arguments);
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        Self { child: command.spawn().unwrap(), command, dir }
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Writes its present ID to a file, and returns that file's path.
    pub(crate) fn pid_file(&self) -> PathBuf {
        fs::write(self.dir().join("pid"), self.child.id().to_string()).unwrap();
        self.dir().join("pid")
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir().join("log")).unwrap_or_default()).into_owned()
    }

    /// Ends it as a crash would, with no farewell to its peers or clients.
    pub(crate) fn kill(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }

    /// Kills it, and starts it again on the same ports and data.
    pub(crate) fn restart(&mut self) {
        self.kill();
        self.child = self.command.spawn().unwrap();
    }

    pub(crate) fn sighup(&mut self) {
        // This also keeps the signal from a stranger who has been given the ID since.
        self.assert_running();
        kill_process(Pid::from_child(&self.child), Signal::HUP).unwrap();
    }

    pub(crate) fn assert_running(&mut self) {
        let exit = self.child.try_wait().unwrap();
        assert_eq!(exit, None, "{:?} has exited", self.command.get_program());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(20)..].join("\n");
            eprintln!("--- end of the log of {:?}\n{tail}", self.command.get_program());
        }
    }
}

pub(crate) fn freshtls(arguments: &[&str]) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_freshtls"));
    command.args(arguments).env_clear().kill_on_drop(true).stdin(Stdio::null());
    command
}

pub(crate) fn with_files(arguments: &[&str], dir: &CertDir) -> tokio::process::Command {
    let mut command = freshtls(arguments);
    command.arg("--cert").arg(dir.cert()).arg("--key").arg(dir.key()).arg("--ca").arg(dir.ca());
    command
}

/// What it prints, or else its complaint.
pub(crate) async fn curl(arguments: &[&str]) -> Result<String, String> {
    let mut command = tokio::process::Command::new("curl");
    command.args([
        "--disable",
        "--silent",
        "--show-error",
        "--fail",
        "--noproxy",
        "*",
        "--max-time",
        "30",
    ]);
    let output = command.args(arguments).output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// A loopback port that stays ours even while its server is down.
///
/// It lies below the ephemeral range, so no outgoing connection takes it. Other runs of these
/// tests skip it because we hold its twin, 10,000 lower, until we exit.
pub(crate) fn free_port() -> u16 {
    static TWINS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    let claim = |port: u16| {
        let twin = UdpSocket::bind((Ipv4Addr::LOCALHOST, port - 10_000)).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
        Some((port, twin))
    };
    let (port, twin) = (21_000..31_000).find_map(claim).expect("no loopback port is free");
    TWINS.lock().unwrap().push(twin);
    port
}

/// In a namespace, the first server of its kind gets the port that the manual names.
pub(crate) fn usual_port(port: u16) -> u16 {
    static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    if std::env::var_os(INSIDE).is_some() && TAKEN.lock().unwrap().insert(port) {
        port
    } else {
        free_port()
    }
}
