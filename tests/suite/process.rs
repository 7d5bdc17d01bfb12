//! What is process-wide: signals and globals. Each test runs again alone, in a child process.

use std::process::Output;

use freshtls::Keyloader;
use rustix::process::{Signal, getpid, kill_process};
use rustls::crypto::CryptoProvider;
use tokio::process::Command;

use crate::server::Wire;
use crate::support::{Load, NEVER, World, ms, soon};

const CHILD: &str = "FRESHTLS_SUITE_CHILD";

/// In the parent, how the child that ran `test` ended. In that child, `None`.
async fn in_child(test: &str) -> Option<Output> {
    in_child_named(&format!("process::{test}")).await
}

/// The same, for a test of any module.
pub(crate) async fn in_child_named(test: &str) -> Option<Output> {
    if std::env::var_os(CHILD).is_some() {
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]).env(CHILD, "1");
    Some(soon(command.kill_on_drop(true).output()).await.unwrap())
}

pub(crate) fn assert_passed(child: &Output) {
    let ran = String::from_utf8_lossy(&child.stdout).contains("1 passed");
    assert!(child.status.success() && ran, "{child:?}");
}

pub(crate) fn hang_up() {
    kill_process(getpid(), Signal::HUP).unwrap();
}

async fn use_every_client() -> Vec<World> {
    let mut worlds = Vec::new();
    for wire in [Wire::Http1, Wire::Http2, Wire::Rpc] {
        let world = World::new(wire).await;
        let serial = world.rotate().await;
        assert_eq!(world.caller().read().await.unwrap(), serial);
        worlds.push(world);
    }
    worlds
}

#[tokio::test]
async fn no_globals_neither_crypto_provider_nor_subscriber() {
    if let Some(child) = in_child("no_globals_neither_crypto_provider_nor_subscriber").await {
        return assert_passed(&child);
    }
    let _worlds = use_every_client().await;
    assert!(CryptoProvider::get_default().is_none());
    tracing::subscriber::set_global_default(tracing_subscriber::registry()).unwrap();
}

#[tokio::test]
async fn no_globals_sighup_is_not_caught_unless_asked() {
    if let Some(child) = in_child("no_globals_sighup_is_not_caught_unless_asked").await {
        return assert_passed(&child);
    }
    let worlds = use_every_client().await;
    assert!(!catches_sighup());
    let asking = Keyloader::builder(worlds[0].dir.files()).reload_on_sighup();
    let _keys = asking.start().await.unwrap();
    assert!(catches_sighup());
}

/// Asks the kernel. Sending the signal would tell nothing under `nohup`, where it is ignored.
fn catches_sighup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    u64::from_str_radix(caught.trim(), 16).unwrap() >> (Signal::HUP.as_raw() - 1) & 1 == 1
}

#[tokio::test]
async fn a_subscriber_that_is_installed_later_gets_the_logs() {
    if let Some(child) = in_child("a_subscriber_that_is_installed_later_gets_the_logs").await {
        assert_passed(&child);
        return assert!(String::from_utf8_lossy(&child.stdout).contains("loaded a certificate"));
    }
    let world = World::new(Wire::Http1).await;
    tracing_subscriber::fmt().init();
    world.rotate().await;
}

#[tokio::test]
async fn a_hundred_sighups_a_second_reload_every_keyloader_and_fail_no_call() {
    let test = "a_hundred_sighups_a_second_reload_every_keyloader_and_fail_no_call";
    if let Some(child) = in_child(test).await {
        return assert_passed(&child);
    }
    let by_signal_only = |keys: freshtls::KeyloaderBuilder| {
        keys.without_file_events().poll_interval(NEVER).reload_on_sighup()
    };
    let world = World::with(Wire::Http2, by_signal_only).await;
    let other = by_signal_only(Keyloader::builder(world.dir.files())).start().await.unwrap();
    let mut changes = other.subscribe();
    let caller = world.caller();
    let load = Load::start(&caller);
    tokio::spawn(async {
        for _ in 0..3000 {
            hang_up();
            tokio::time::sleep(ms(10)).await;
        }
    });
    for _ in 0..10 {
        let next = world.issue();
        world.dir.rotate(&next);
        caller.until_served(next.serial()).await;
        assert_eq!(soon(changes.changed()).await.leaf().unwrap().serial(), next.serial());
    }
    load.finish().await;
    assert_eq!((world.keys.current().number(), world.server.accepted()), (11, 11));
}
