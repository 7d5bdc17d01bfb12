//! A test that runs with mounts, processes and a network of its own.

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
