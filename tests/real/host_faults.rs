//! A silent resolver and a dead mount, each in a namespace that the test makes.

use std::fs;
use std::path::Path;

use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UdpSocket, UnixStream};
use tokio::process::Command;

use crate::support::*;

pub(crate) async fn get(socket: &Path) -> String {
    let mut stream = UnixStream::connect(socket).await.unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

async fn proxy(dir: &CertDir, socket: &Path, to: &str) -> Running {
    let listen = format!("unix:{}", socket.display());
    let arguments = ["proxy", "--listen", &listen, "--to", to, "--server-name", "localhost"];
    let proxy = Running::start(&mut with_files(&arguments, dir));
    proxy.logged("listens on", 1).await;
    proxy
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_silent_resolver_stops_no_reload_and_no_call() {
    if !in_namespace("host_faults::a_silent_resolver_stops_no_reload_and_no_call").await {
        return;
    }
    let (ca, dir) = identity();
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let resolver = UdpSocket::bind("127.0.0.1:53").await.unwrap();
    for (name, text) in [
        ("hosts", "127.0.0.1 upstream.test\n"),
        ("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n"),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
        shell(&format!("mount --bind {:?} /etc/{name}", dir.path().join(name))).await;
    }
    let socket = dir.path().join("proxy.sock");
    let to = format!("https://upstream.test:{}", server.address().port());
    let proxy = proxy(&dir, &socket, &to).await;
    assert!(get(&socket).await.starts_with("HTTP/1.1 200"));

    fs::write(dir.path().join("hosts"), "").unwrap();
    for _ in 0..2 {
        let next = ca.issue(Leaf::client());
        dir.rotate(&next);
        proxy.logged(next.serial(), 1).await;
        let calls = futures_util::future::join_all((0..100).map(|_| get(&socket)));
        for response in soon("the calls", calls).await {
            assert!(response.contains(next.serial()), "{response}");
        }
    }
    let questions = std::iter::from_fn(|| resolver.try_recv(&mut [0; 512]).ok()).count();
    assert!((1..=4).contains(&questions), "one lookup asks for two kinds of address: {questions}");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_read_that_hangs_on_a_dead_mount_is_a_failed_reload() {
    if !in_namespace("host_faults::a_read_that_hangs_on_a_dead_mount_is_a_failed_reload").await {
        return;
    }
    let ((ca, dir), elsewhere) = (identity(), tempfile::tempdir().unwrap());
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let socket = elsewhere.path().join("proxy.sock");
    let proxy = proxy(&dir, &socket, &server.url()).await;

    let mut daemon = mount_dead(dir.path()).await;
    proxy.signal(rustix::process::Signal::HUP);
    proxy.logged("has hung for 10 s", 1).await;
    assert!(get(&socket).await.starts_with("HTTP/1.1 200"));

    daemon.child.kill().await.unwrap();
    shell(&format!("umount --lazy --no-canonicalize {:?}", dir.path())).await;
    let next = ca.issue(Leaf::client());
    dir.rotate(&next);
    until("it reloads again", async || get(&socket).await.contains(next.serial())).await;
}

pub(crate) fn identity() -> (Authority, CertDir) {
    let ca = Authority::new("ca");
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    (ca, dir)
}

/// A file system whose daemon never answers, for as long as the shell holds its device.
pub(crate) async fn mount_dead(path: &Path) -> Running {
    assert_isolated();
    let options = "fd=3,rootmode=40000,user_id=0,group_id=0";
    let line = format!(
        "exec 3<>/dev/fuse && mount -i -t fuse -o {options} dead {path:?} && echo mounted >&2 && exec sleep 100"
    );
    let daemon = Running::start(Command::new("sh").args(["-c", &line]).kill_on_drop(true));
    daemon.logged("mounted", 1).await;
    daemon
}
