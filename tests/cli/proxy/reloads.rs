//! A reload refuses what a start refuses, and one that succeeds ends where a start would.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, symlink};

use freshtls::testing::{CertDir, Speaks};
use rustix::process::Signal;

use super::rig::{Rig, TCP, dead_end};
use super::route_file::{route, save, socket, start};
use super::wire::{Wire, get};
use crate::support::{Running, finish, freshtls};

const NOWHERE: &str = "https://127.0.0.1:1";

/// Sends SIGHUP, and expects the file to be refused.
async fn reload_refuses(running: &mut Running, why: &str) {
    running.signal(Signal::HUP);
    let line = running.logged_line("the running routes stay").await;
    assert!(line.contains(why), "{why}: {line}");
}

async fn each_command_refuses(rig: &Rig, why: &str) {
    let file = rig.path("routes.toml");
    for command in [&["proxy", "--print-config"][..], &["check"], &["proxy"]] {
        let ended = finish(freshtls(command).args(["--config", &file])).await;
        let says_why = ended.stdout.contains(why) || ended.stderr.contains(why);
        assert!(ended.code != 0 && says_why, "{command:?}: {ended:?}");
    }
}

#[tokio::test]
async fn an_inbound_route_with_no_ca_is_refused_everywhere() {
    let rig = Rig::new();
    let (cert, key) = (rig.dir.cert(), rig.dir.key());
    let head = format!("[[route]]\nname = \"a\"\ncert = {cert:?}\nkey = {key:?}\n");
    save(&rig, &format!("{head}listen = {:?}\nto = {NOWHERE:?}\n", socket(&rig, "a")));
    let mut command = freshtls(&["proxy", "--config", &rig.path("routes.toml")]);
    // These stand for the system's roots.
    let mut running = Running::start(command.env("SSL_CERT_FILE", rig.dir.ca()));
    running.logged_line("metrics are at").await;

    let ends = format!("listen = \"https://{TCP}\"\nto = \"http://127.0.0.1:1\"\n");
    save(&rig, &format!("{head}{ends}allow_peer = \"any\"\n"));
    reload_refuses(&mut running, "the CA of its clients").await;
    assert!(fs::exists(rig.path("a.sock")).unwrap());
    each_command_refuses(&rig, "the CA of its clients").await;
}

#[tokio::test]
async fn a_mistake_in_a_waiting_route_is_refused_everywhere() {
    let rig = Rig::new();
    let sound = route(&rig, "a", NOWHERE);
    let late = format!(
        "[[route]]\nname = \"late\"\nlisten = \"https://{TCP}\"\nto = \"http://127.0.0.1:1\"\n{}",
        rig.toml().replace("key.pem", "late.pem")
    );
    let (mut running, _) = start(&rig, &format!("{sound}{late}allow_peer = \"any\"\n")).await;
    save(&rig, &(sound + &late));
    reload_refuses(&mut running, "`allow_peer`").await;
    each_command_refuses(&rig, "`allow_peer`").await;
}

#[tokio::test]
async fn a_waiting_route_that_gets_its_key_and_a_taken_port_is_refused_as_at_a_start() {
    let (rig, taken) = (Rig::new(), TcpListener::bind(TCP).unwrap());
    let (sound, late) = (route(&rig, "a", NOWHERE), route(&rig, "late", NOWHERE));
    let (mut running, _) = start(&rig, &(sound.clone() + &late.replace("key.pem", "no.pem"))).await;
    let address = taken.local_addr().unwrap().to_string();
    save(&rig, &(sound + &late.replace(&socket(&rig, "late"), &address)));
    reload_refuses(&mut running, "choose a free port").await;
}

#[tokio::test]
async fn a_socket_whose_path_is_respelled_through_a_link_stays_open() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    symlink(".", rig.path("link")).unwrap();
    let plain = route(&rig, "a", &server.url());
    let (mut running, _) = start(&rig, &plain).await;
    // A second name keeps the inode's number from being used again.
    fs::hard_link(rig.path("a.sock"), rig.path("first")).unwrap();
    let inode = |name| fs::metadata(rig.path(name)).unwrap().ino();

    save(&rig, &plain.replace("a.sock", "link/a.sock"));
    running.signal(Signal::HUP);
    let line = running.logged_line("link/a.sock").await;
    assert!(line.contains("route a listens"), "{line}");
    Wire::connect(&socket(&rig, "a")).await.get("/").await.is(200, rig.first.serial());
    assert_eq!(inode("a.sock"), inode("first"));

    save(&rig, &(plain + &route(&rig, "b", NOWHERE).replace("b.sock", "link/a.sock")));
    reload_refuses(&mut running, "route \"a\" listens there").await;
}

#[tokio::test]
async fn two_new_routes_on_one_socket_are_told_of_each_other() {
    let (rig, reserved) = (Rig::new(), dead_end());
    symlink(".", rig.path("link")).unwrap();
    let first = route(&rig, "a", NOWHERE);
    let (mut running, _) = start(&rig, &first).await;
    let on = |name, address: &str| route(&rig, name, NOWHERE).replace(&socket(&rig, name), address);

    let linked = socket(&rig, "b").replace("b.sock", "link/b.sock");
    save(&rig, &(first.clone() + &route(&rig, "b", NOWHERE) + &on("c", &linked)));
    reload_refuses(&mut running, "route \"b\" listens there").await;

    // The port is held, so this passes only if the routes are compared before either listens.
    let port = reserved.0.local_addr().unwrap().port();
    let (by_number, by_name) = (format!("127.0.0.1:{port}"), format!("localhost:{port}"));
    save(&rig, &(first + &on("b", &by_number) + &on("c", &by_name)));
    reload_refuses(&mut running, "route \"b\" listens there").await;
}

#[tokio::test]
async fn no_route_can_share_the_port_that_another_was_given() {
    let rig = Rig::new();
    let on = |name, address: &str| route(&rig, name, NOWHERE).replace(&socket(&rig, name), address);
    save(&rig, &on("a", TCP));
    let mut running =
        Running::start(&mut freshtls(&["proxy", "--config", &rig.path("routes.toml")]));
    let given = running.logged_word(" listens on ").await;
    save(&rig, &(on("a", TCP) + &on("b", &given)));
    reload_refuses(&mut running, "route \"a\" listens there").await;
}

#[tokio::test]
async fn the_size_limit_is_the_same_at_a_start_and_at_sighup() {
    const LIMIT: usize = 512 << 10;
    let rig = Rig::new();
    let file = rig.path("routes.toml");
    let save_padded = |name, size: usize| {
        let text = route(&rig, name, NOWHERE);
        CertDir::replace(&file, "#".repeat(size - text.len() - 1) + "\n" + &text);
    };
    save_padded("a", LIMIT);
    let mut running = Running::start(&mut freshtls(&["proxy", "--config", &file]));
    running.logged_line("route a listens").await;
    save_padded("b", LIMIT);
    running.signal(Signal::HUP);
    running.logged_line("route b listens").await;

    save_padded("c", LIMIT + 1);
    reload_refuses(&mut running, "512 KiB").await;
    each_command_refuses(&rig, "512 KiB").await;
}

#[tokio::test]
async fn a_client_that_waits_for_room_is_served_by_the_changed_route() {
    let rig = Rig::new();
    let (old, new) = (rig.scripted(&[]).await, rig.server(Speaks::Http2).await);
    let full = route(&rig, "a", &old.url("https")) + "max_connections = 1\n";
    let (running, _) = start(&rig, &full).await;
    let mut busy = Wire::connect(&socket(&rig, "a")).await;
    busy.send(get("/")).await;
    let mut waiting = Wire::connect(&socket(&rig, "a")).await;
    waiting.send(get("/")).await;
    // The handshake takes the proxy's one thread several turns, so it has accepted both by now.
    let mut held = old.accept().await;
    held.head().await;

    save(&rig, &route(&rig, "a", &new.url()));
    running.signal(Signal::HUP);
    waiting.message().await.is(200, rig.first.serial());
}
