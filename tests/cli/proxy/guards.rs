//! The proxy lends its identity, so it is closed by default and has limits.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use freshtls::testing::Speaks;
use rustix::process::{getegid, geteuid};
use tokio::io::AsyncWriteExt;

use super::rig::{Proxy, Rig, TCP, dead_end};
use super::wire::{get, post};
use crate::support::{after, finish};

#[tokio::test]
async fn a_socket_is_private_whatever_the_umask_unless_told_otherwise() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    let (to, me) = (format!("https://{dead}"), (geteuid().as_raw(), getegid().as_raw()));
    // Only root can give a file away.
    let other = if geteuid().is_root() { (1234, 5678) } else { me };
    let (owner, group) = (other.0.to_string(), other.1.to_string());
    let flags = ["--socket-mode", "0660", "--socket-owner", &owner, "--socket-group", &group];
    for (name, flags, mode, ids) in [("a", &[][..], 0o600, me), ("b", &flags, 0o660, other)] {
        let command = rig.command(&format!("unix:{}", rig.path(name)), &to, flags);
        let _proxy = Proxy::start(&mut after("umask 0", &command)).await;
        let file = fs::metadata(rig.path(name)).unwrap();
        assert_eq!((file.mode() & 0o7777, (file.uid(), file.gid())), (mode, ids));
    }
}

#[tokio::test]
async fn a_stale_socket_is_replaced_and_a_live_one_is_not() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    drop(std::os::unix::net::UnixListener::bind(rig.path("proxy.sock")).unwrap());
    let proxy = rig.proxy(&rig.socket(), &server.url(), &[]).await;
    let second = finish(&mut rig.command(&rig.socket(), &server.url(), &[])).await;
    assert!(second.code != 0 && second.stderr.contains("proxy.sock"), "{second:?}");
    proxy.connect().await.get("/").await.is(200, rig.first.serial());
}

#[tokio::test]
async fn another_kind_of_file_is_never_replaced() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    fs::write(rig.path("file"), "precious").unwrap();
    symlink("file", rig.path("link")).unwrap();
    for path in [rig.path("file"), rig.path("link")] {
        let (listen, to) = (format!("unix:{path}"), format!("https://{dead}"));
        let ended = finish(&mut rig.command(&listen, &to, &[])).await;
        assert!(ended.code != 0 && ended.stderr.contains("not a socket"), "{ended:?}");
        assert_eq!(fs::read_to_string(path).unwrap(), "precious");
    }
}

#[tokio::test]
async fn an_address_beyond_loopback_is_refused_without_the_flag() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    // The port is taken, so even a broken guard opens nothing.
    let taken = std::net::TcpListener::bind(TCP).unwrap();
    let listen = format!("0.0.0.0:{}", taken.local_addr().unwrap().port());
    let ended = finish(&mut rig.command(&listen, &format!("https://{dead}"), &[])).await;
    assert!(ended.code != 0 && ended.stderr.contains("`allow_remote`"), "{ended:?}");
}

#[tokio::test]
async fn a_foreign_host_or_origin_is_refused_unless_allowed() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let flags = ["--allow-host", "mine.test", "--allow-origin", "https://ui.test"];
    let proxy = rig.proxy(TCP, &server.url(), &flags).await;
    for (host, status) in [
        (proxy.address.as_str(), 200),
        ("LOCALHOST:8500", 200),
        ("[::1]:8500", 200),
        ("mine.test:8500", 200),
        ("localhost\r\nOrigin: https://ui.test", 200),
        ("foreign.test", 403),
        ("localhost.foreign.test", 403),
        ("127.0.0.1.foreign.test", 403),
        ("localhost\r\nOrigin: https://foreign.test", 403),
        ("localhost\r\nOrigin: https://ui.test.foreign.test", 403),
        ("localhost\r\nOrigin: null", 403),
    ] {
        let reply =
            proxy.connect().await.ask(&format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;
        assert_eq!(reply.status(), status, "{host}");
        assert_eq!(server.take_seen().len(), usize::from(status == 200), "{host}");
    }
}

#[tokio::test]
async fn a_head_that_is_too_large_is_refused() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let proxy = rig.proxy(&rig.socket(), &server.url(), &[]).await;
    let with = |size| format!("GET / HTTP/1.1\r\nHost: a\r\nX-Big: {}\r\n\r\n", "a".repeat(size));
    proxy.connect().await.ask(&with(16_000)).await.is(200, "");
    let mut client = proxy.connect().await;
    // The proxy may hang up before the last byte is written.
    let _ = client.0.write_all(with(70_000).as_bytes()).await;
    assert_eq!((client.head().await.status(), server.seen().len()), (431, 1));
}

#[tokio::test]
async fn a_head_may_have_100_fields() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    let proxy = rig.proxy(&rig.socket(), &server.url(), &[]).await;
    let with =
        |count: usize| format!("GET / HTTP/1.1\r\nHost: a\r\n{}\r\n", "X: y\r\n".repeat(count - 1));
    proxy.connect().await.ask(&with(100)).await.is(200, "");
    proxy.connect().await.ask(&with(101)).await.is(431, "");
    assert_eq!(server.seen().len(), 1);
}

#[tokio::test]
async fn the_head_of_an_http1_response_may_have_64_kib() {
    let rig = Rig::new();
    let upstream = rig.scripted(&["http/1.1"]).await;
    for (size, status) in [(63 << 10, 200), (130 << 10, 502)] {
        let proxy = rig.proxy(TCP, &upstream.url("https"), &[]).await;
        let mut client = proxy.connect().await;
        client.send(post("/", "")).await;
        let mut server = upstream.accept().await;
        server.message().await;
        let head =
            format!("HTTP/1.1 200 OK\r\nContent-Length: 0\r\nX-Big: {}\r\n\r\n", "a".repeat(size));
        // The proxy may hang up before the last byte is written.
        let _ = server.0.write_all(head.as_bytes()).await;
        let _ = server.0.flush().await;
        assert_eq!(client.head().await.status(), status, "{size}");
    }
}

#[tokio::test]
async fn a_slow_head_is_cut_off_but_a_kept_alive_connection_may_idle() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let proxy = rig.proxy(TCP, &server.url(), &["--header-timeout", "1s"]).await;
    let mut idle = proxy.connect().await;
    idle.get("/").await.is(200, "");
    let (mut slow, mut mute) = (proxy.connect().await, proxy.connect().await);
    slow.get("/").await.is(200, "");
    slow.send("GET / HTTP/1.1\r\nHo").await;
    let mut pipelined = proxy.connect().await;
    pipelined.send(get("/") + "GET / HTTP/1.1\r\nHo").await;
    pipelined.message().await.is(200, "");
    assert!(!pipelined.rest().await.contains("200"));
    assert!(!slow.rest().await.contains("200"));
    assert!(!mute.rest().await.contains("200"));
    idle.get("/").await.is(200, "");
}

#[tokio::test]
async fn a_client_over_the_connection_limit_waits_for_a_place() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let proxy = rig.proxy(TCP, &server.url(), &["--max-connections", "1"]).await;
    let mut first = proxy.connect().await;
    first.get("/first").await.is(200, "");
    let mut second = proxy.connect().await;
    second.send(get("/second")).await;
    for _ in 0..20 {
        first.get("/first").await.is(200, "");
    }
    assert!(server.seen().iter().all(|seen| seen.target == "/first"));
    drop(first);
    second.message().await.is(200, "");
}
