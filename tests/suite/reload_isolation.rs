//! Nothing but its own source can stop an identity from reloading, and its end is announced.

use std::sync::mpsc;

use freshtls::testing::Authority;
use freshtls::tls::{Connector, Listener};
use futures_util::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};

use crate::ends::End;
use crate::process::{assert_passed, in_child_named};
use crate::server::Wire;
use crate::support::{Logs, World, soon, until};

#[tokio::test]
async fn reloads_that_are_not_polled_hold_up_no_other() {
    let world = World::with(Wire::Http2, |keys| keys.without_file_events()).await;
    let mut paused: Vec<_> = (0..200).map(|_| Box::pin(world.keys.reload())).collect();
    for reload in &mut paused {
        assert!(reload.now_or_never().is_none());
    }
    let serial = world.rotate().await;
    assert_eq!(world.caller().read().await.unwrap(), serial);
}

#[test]
fn a_reload_and_a_lookup_go_on_while_every_blocking_thread_hangs() {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.max_blocking_threads(1).enable_all().build().unwrap();
    runtime.block_on(async {
        let world = World::new(Wire::Http2).await;
        let (_release, released) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv());
        let serial = world.rotate().await;
        let url = format!("https://localhost:{}", world.server.address.port());
        let client = freshtls::http::Client::builder(&world.keys, url).build().unwrap();
        soon(client.get("/")).await.unwrap();
        assert_eq!(world.server.last().serial, serial);
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_subscriber_gets_no_generation_twice() {
    let world = World::with(Wire::Http1, |keys| keys.without_file_events()).await;
    let mut changes = world.keys.subscribe();
    let follower = tokio::spawn(async move {
        let mut last = 1;
        while last < 101 {
            let number = changes.changed().await.number();
            assert!(number > last, "{number} came after {last}");
            last = number;
        }
    });
    for _ in 0..100 {
        world.rotate().await;
    }
    soon(follower).await.unwrap();
}

#[tokio::test]
async fn the_log_tells_when_the_certificate_in_use_nears_its_expiry_and_passes_it() {
    let logs = Logs::capture();
    let world = World::new(Wire::Http1).await;
    let dying = world.issue_valid(-3600, 4);
    world.dir.rotate(&dying);
    until("it has expired", || logs.count(") expired at") > 0).await;
    let text = logs.text();
    let lines: Vec<_> = text.lines().filter(|line| line.contains("certificate in use")).collect();
    let [warning, error] = lines[..] else { panic!("{text}") };
    assert!(warning.contains("WARN") && warning.contains(dying.serial()), "{warning}");
    assert!(error.contains("ERROR") && error.contains(dying.serial()), "{error}");
}

#[tokio::test]
async fn a_listener_leaves_descriptors_for_reloads() {
    let test = "reload_isolation::a_listener_leaves_descriptors_for_reloads";
    if let Some(child) = in_child_named(test).await {
        return assert_passed(&child);
    }
    let (server, client) = End::pair(&Authority::new("root")).await;
    let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, connector) = (tcp.local_addr().unwrap(), Connector::new(&client.keys));
    let mut listener = Listener::new(tcp, server.acceptor());
    tokio::spawn(async move {
        let mut idle = Vec::new();
        loop {
            idle.push(listener.accept().await);
        }
    });
    let limit = Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut crowd = Vec::new();
    while let Ok(tcp) = TcpStream::connect(address).await
        && let Ok(tls) = connector.connect("localhost", tcp).await
    {
        crowd.push(tls);
    }
    assert!(crowd.len() > 50, "{}", crowd.len());
    let spare: Result<Vec<_>, _> = (0..32).map(|_| std::fs::File::open("/dev/null")).collect();
    let _spare = spare.unwrap();
    server.rotate().await;
}
