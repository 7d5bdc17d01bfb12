//! A test that runs with mounts, processes and a network of its own.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use tempfile::NamedTempFile;
use tokio::process::Command;

pub(super) const INSIDE: &str = "FRESHTLS_IN_NAMESPACE";

/// Runs `test` again in a namespace, where only loopback is up. True in that second run.
pub(crate) async fn in_namespace(test: &str) -> bool {
    if std::env::var_os(INSIDE).is_some() {
        assert_isolated();
        shell("ip link set lo up").await;
        return true;
    }
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command.arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    command.args(["--ignored", "--show-output", "--exact", test]);
    let output = command.kill_on_drop(true).output().await.unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
    println!("{said}");
    false
}

/// Panics unless no packet can leave, and every process ends with this one.
pub(crate) fn assert_isolated() {
    assert_eq!(std::process::id(), 1, "this must run through in_namespace");
    let routes = std::fs::read_to_string("/proc/net/route").unwrap();
    assert!(routes.lines().count() <= 1, "there is a way out: {routes}");
}

pub(crate) async fn shell(line: &str) {
    assert!(Command::new("sh").args(["-c", line]).status().await.unwrap().success(), "{line}");
}

/// Drops packets without a word, as a dead host or a broken link does.
pub(crate) struct Firewall(());

impl Firewall {
    pub(crate) async fn new() -> Self {
        assert_isolated();
        shell(
            "nft 'add table ip test; add set ip test silent { type ipv4_addr . inet_service; };
            add chain ip test input { type filter hook input priority 0; };
            add rule ip test input ip daddr . tcp dport @silent drop;
            add rule ip test input ip saddr . tcp sport @silent drop'",
        )
        .await;
        Self(())
    }

    pub(crate) async fn set_silent(&self, end: SocketAddr, is_silent: bool) {
        let verb = if is_silent { "add" } else { "delete" };
        shell(&format!("nft '{verb} element ip test silent {{ {} . {} }}'", end.ip(), end.port()))
            .await;
    }
}

/// The namespace's `/etc/hosts`.
pub(crate) struct Hosts {
    file: NamedTempFile,
    names: Mutex<BTreeMap<String, Vec<IpAddr>>>,
}

impl Hosts {
    pub(crate) async fn new() -> Self {
        assert_isolated();
        let (file, options) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        std::fs::write(&options, "multi on\n").unwrap();
        shell(&format!("mount --bind {:?} /etc/hosts", file.path())).await;
        shell(&format!("mount --bind {:?} /etc/host.conf", options.path())).await;
        let hosts = Self { file, names: Mutex::default() };
        hosts.set("localhost", &[[127, 0, 0, 1].into()]);
        hosts
    }

    pub(crate) fn set(&self, name: &str, addresses: &[IpAddr]) {
        let mut names = self.names.lock().unwrap();
        names.insert(name.into(), addresses.into());
        let mut text = String::new();
        for (name, addresses) in names.iter() {
            for address in addresses {
                text += &format!("{address} {name}\n");
            }
        }
        // One write of one size, so that no lookup finds the file empty.
        self.file.as_file().write_all_at(format!("{text:4095}\n").as_bytes(), 0).unwrap();
    }
}
