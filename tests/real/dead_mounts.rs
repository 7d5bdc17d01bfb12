//! A mount that hangs under one route stops no other route, and no SIGHUP.

use std::fs;
use std::path::PathBuf;

use freshtls::testing::{CertDir, Leaf, Speaks, StandIn};
use freshtls::{Consul, Keyloader};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::net::UnixListener;

use crate::host_faults::{get, identity, mount_dead};
use crate::support::*;

struct Host {
    files: CertDir,
    server: StandIn,
    dir: TempDir,
}

impl Host {
    async fn new() -> Self {
        let ((ca, files), dir) = (identity(), tempfile::tempdir().unwrap());
        fs::create_dir(dir.path().join("mount")).unwrap();
        Self { files, server: StandIn::builder(Speaks::Http1, &ca).start().await, dir }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Its socket is at the path `name`.
    fn route(&self, name: &str) -> String {
        let (cert, key, ca) = (self.files.cert(), self.files.key(), self.files.ca());
        format!(
            "[[route]]\nname = {name:?}\nlisten = \"unix:{}\"\nto = {:?}\n\
             cert = {cert:?}\nkey = {key:?}\nca = {ca:?}\n",
            self.path(name).display(),
            self.server.url()
        )
    }

    fn start(&self, routes: &str) -> Running {
        CertDir::replace(self.path("routes.toml"), routes);
        Running::start(freshtls(&["proxy", "--config"]).arg(self.path("routes.toml")))
    }

    /// Reloads `routes` with a new route beside them, which must then serve.
    async fn add(&self, proxy: &Running, routes: &str, name: &str) {
        CertDir::replace(self.path("routes.toml"), self.route(name) + routes);
        proxy.signal(Signal::HUP);
        self.serves(proxy, name).await;
    }

    async fn serves(&self, proxy: &Running, name: &str) {
        proxy.logged(&format!("route {name} listens"), 1).await;
        self.server.take_seen();
        let reply = soon("a reply", get(&self.path(name))).await;
        assert!(reply.starts_with("HTTP/1.1 200") && self.server.seen().len() == 1, "{reply}");
    }
}

fn threads(proxy: &Running) -> usize {
    fs::read_dir(format!("/proc/{}/task", proxy.child.id().unwrap())).unwrap().count()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn files_that_hang_hold_up_one_route_and_few_threads() {
    if !in_namespace("dead_mounts::files_that_hang_hold_up_one_route_and_few_threads").await {
        return;
    }
    let host = Host::new().await;
    let _daemon = mount_dead(&host.path("mount")).await;
    let key = host.files.key().display().to_string();
    let routes = host.route("stuck").replace(&key, "mount/key.pem") + &host.route("sound");
    let mut proxy = host.start(&routes);
    host.serves(&proxy, "sound").await;
    host.add(&proxy, &routes, "early").await;
    assert!(!proxy.log().contains("has hung"), "they waited for the read: {}", proxy.log());

    proxy.logged("has hung", 1).await;
    let before = threads(&proxy);
    // Each SIGHUP has the waiting route try again.
    for round in 0..20 {
        host.add(&proxy, &routes, &format!("round{round}")).await;
    }
    assert!(threads(&proxy) < before + 10, "from {before} to {}", threads(&proxy));
    assert_eq!(proxy.terminate().await, Some(0));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_socket_that_cannot_be_made_holds_up_one_route() {
    if !in_namespace("dead_mounts::a_socket_that_cannot_be_made_holds_up_one_route").await {
        return;
    }
    let host = Host::new().await;
    let mut daemon = mount_dead(&host.path("mount")).await;
    let routes = host.route("mount/stuck") + &host.route("sound");
    let proxy = host.start(&routes);
    host.serves(&proxy, "sound").await;
    host.add(&proxy, &routes, "early").await;
    assert!(!proxy.log().contains("has not answered"), "they waited: {}", proxy.log());
    proxy.logged("has not answered", 1).await;
    host.add(&proxy, &routes, "later").await;

    shell(&format!("umount --lazy --no-canonicalize {:?}", host.path("mount"))).await;
    daemon.child.kill().await.unwrap();
    host.serves(&proxy, "mount/stuck").await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_socket_that_cannot_be_removed_holds_up_no_route() {
    if !in_namespace("dead_mounts::a_socket_that_cannot_be_removed_holds_up_no_route").await {
        return;
    }
    let host = Host::new().await;
    let routes = host.route("mount/stuck") + &host.route("sound");
    let mut proxy = host.start(&routes);
    host.serves(&proxy, "mount/stuck").await;
    let _daemon = mount_dead(&host.path("mount")).await;
    host.add(&proxy, &routes, "beside").await;
    host.add(&proxy, &host.route("sound"), "instead").await;
    proxy.logged("route mount/stuck is removed", 1).await;
    host.add(&proxy, &host.route("sound"), "later").await;
    host.serves(&proxy, "sound").await;
    assert_eq!(proxy.terminate().await, Some(0));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_backend_that_cannot_be_found_holds_up_only_its_own_clients() {
    let name = "dead_mounts::a_backend_that_cannot_be_found_holds_up_only_its_own_clients";
    if !in_namespace(name).await {
        return;
    }
    let (host, pki) = (Host::new().await, Pki::new());
    let _backend = UnixListener::bind(host.path("mount/backend")).unwrap();
    let (front, client) = (pki.identity("localhost"), pki.identity("client"));
    let (cert, key, ca) = (front.cert(), front.key(), front.ca());
    let routes = format!(
        "[[route]]\nname = \"front\"\nlisten = \"https://127.0.0.1:8443\"\nto = \"unix:{}\"\n\
         allow_peer = \"any\"\ncert = {cert:?}\nkey = {key:?}\nca = {ca:?}\n{}",
        host.path("mount/backend").display(),
        host.route("sound")
    );
    let proxy = host.start(&routes);
    proxy.logged("listens on", 2).await;
    let _daemon = mount_dead(&host.path("mount")).await;

    let (keys, before) = (client.keys().await, threads(&proxy));
    let client = freshtls::http::Client::builder(&keys, "https://127.0.0.1:8443").build().unwrap();
    let call = async |_| {
        let request = freshtls::http::Request::get("/").body(String::new()).unwrap();
        client.send(request).await.unwrap().status()
    };
    let calls = futures_util::future::join_all((0..30).map(call));
    let others = async {
        until("a connect hangs", async || hanging(&proxy) > 0).await;
        host.serves(&proxy, "sound").await;
        host.add(&proxy, &routes, "added").await;
    };
    let (statuses, ()) = tokio::join!(soon("the calls", calls), others);
    assert!(statuses.iter().all(|status| status.is_server_error()), "{statuses:?}");
    assert!(threads(&proxy) < before + 15, "from {before} to {}", threads(&proxy));
}

/// The threads that wait for a file system.
fn hanging(proxy: &Running) -> usize {
    let mut count = 0;
    for thread in fs::read_dir(format!("/proc/{}/task", proxy.child.id().unwrap())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap_or_default();
        count += usize::from(status.contains("State:\tD"));
    }
    count
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_list_whose_read_hangs_holds_back_no_certificate() {
    if !in_namespace("dead_mounts::a_list_whose_read_hangs_holds_back_no_certificate").await {
        return;
    }
    let ((ca, files), dir) = (identity(), tempfile::tempdir().unwrap());
    let (mount, list) = (dir.path().join("mount"), dir.path().join("mount/crl.pem"));
    fs::create_dir(&mount).unwrap();
    fs::write(&list, ca.crl(&[], ca.issue(Leaf::client()).certificate().not_after())).unwrap();
    let keys = Keyloader::builder(files.files().crl(&list)).start().await.unwrap();
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let consul = Consul::builder(&keys, server.url()).build().unwrap();
    let rotate = async || {
        let next = ca.issue(Leaf::client());
        files.rotate(&next);
        until("the server sees the renewal", async || {
            consul.leader().await.unwrap();
            server.last_serial().as_deref() == Some(next.serial())
        })
        .await;
    };

    let _daemon = mount_dead(&mount).await;
    rotate().await;
    assert_eq!(keys.status().health().last_error(), None, "it has waited for the read");
    until("the fault shows", async || keys.status().health().last_error().is_some()).await;
    rotate().await;
    let status = keys.status();
    assert!(status.health().last_error().unwrap().contains("crl.pem has hung"));
    assert!(status.generation().crl_next_update().is_some());
}
