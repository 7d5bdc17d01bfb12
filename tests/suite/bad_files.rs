//! Replacements that must not be used, or not yet.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use freshtls::testing::{Authority, Issued, Leaf};
use freshtls::{Fault, Keyloader, Reload, Timestamp};
use tokio::time::sleep;

use crate::server::Wire;
use crate::support::{Load, Logs, NEVER, World, metric, ms, secs, serving, soon, until};

/// Unasked, the keyloader must report the file that `spoil` returns, once, and later recover.
async fn survives(fault: Fault, spoil: impl FnOnce(&World, &Issued) -> PathBuf) {
    let logs = Logs::capture();
    let world = World::with(Wire::Http2, |keys| keys.poll_interval(ms(20))).await;
    let file = spoil(&world, &world.issue());
    until("the failure shows", || world.keys.status().health().failures() > 0).await;
    let reported = world.keys.status().health().last_error().unwrap().to_owned();
    assert!(reported.contains(file.to_str().unwrap()), "{reported}");

    let error = world.keys.reload().await.unwrap_err();
    assert_eq!((error.fault(), error.finding().path()), (fault, Some(&*file)), "{error}");
    assert_eq!(world.caller().read().await.unwrap(), world.first);
    assert_eq!(metric(&world.keys, "last_reload_successful", ""), 0);
    assert_eq!(metric(&world.keys, "reloads_total", "failed"), 1);
    assert_eq!(logs.count("ERROR"), 1, "{}", logs.text());

    let _ = fs::remove_dir(&file);
    let good = world.issue();
    world.dir.rotate(&good);
    world.caller().until_served(good.serial()).await;
    until("it recovers", || metric(&world.keys, "last_reload_successful", "") == 1).await;
}

fn write(path: PathBuf, content: impl AsRef<[u8]>) -> PathBuf {
    fs::write(&path, content).unwrap();
    path
}

/// Writes the key, and of the chain what `cut` leaves.
fn write_cut(world: &World, next: &Issued, cut: impl FnOnce(&str) -> usize) -> PathBuf {
    let chain = next.chain_pem();
    write(world.dir.key(), next.key_pem());
    write(world.dir.cert(), &chain[..cut(&chain)])
}

fn end_of_leaf(chain: &str) -> usize {
    chain.rfind("-----BEGIN").filter(|at| *at > 0).unwrap()
}

#[tokio::test]
async fn an_empty_file_is_not_used() {
    survives(Fault::Empty, |world, _| write(world.dir.key(), "")).await;
}

#[tokio::test]
async fn an_empty_ca_file_is_not_used() {
    survives(Fault::Empty, |world, _| write(world.dir.ca(), "")).await;
}

#[tokio::test]
async fn a_chain_cut_inside_a_block_is_not_used() {
    survives(Fault::Truncated, |world, next| write_cut(world, next, |all| all.len() - 100)).await;
}

#[tokio::test]
async fn a_chain_cut_between_blocks_is_not_used() {
    survives(Fault::MissingIntermediate, |world, next| write_cut(world, next, end_of_leaf)).await;
}

#[tokio::test]
async fn garbage_is_not_used() {
    let garbage = "-----BEGIN CERTIFICATE-----\nbm90IGF0IGFsbA==\n-----END CERTIFICATE-----\n";
    survives(Fault::Malformed, |world, _| write(world.dir.cert(), garbage)).await;
}

#[tokio::test]
async fn a_certificate_for_another_key_is_not_used() {
    survives(Fault::KeyMismatch, |world, next| write(world.dir.cert(), next.chain_pem())).await;
}

#[tokio::test]
async fn a_missing_file_is_survived() {
    survives(Fault::Missing, |world, _| {
        fs::remove_file(world.dir.key()).unwrap();
        world.dir.key()
    })
    .await;
}

#[tokio::test]
async fn an_unreadable_file_is_survived() {
    // Root reads a file of any mode, but cannot read a directory as a file.
    let root = rustix::process::geteuid().is_root();
    survives(if root { Fault::Unreadable } else { Fault::PermissionDenied }, |world, _| {
        if root {
            fs::remove_file(world.dir.key()).unwrap();
            fs::create_dir(world.dir.key()).unwrap();
        } else {
            fs::set_permissions(world.dir.key(), fs::Permissions::from_mode(0o0)).unwrap();
        }
        world.dir.key()
    })
    .await;
}

#[tokio::test]
async fn an_expired_certificate_is_not_used() {
    survives(Fault::Expired, |world, _| {
        world.dir.rotate(&world.issue_valid(-100, -10));
        world.dir.cert()
    })
    .await;
}

#[tokio::test]
async fn a_lasting_failure_is_logged_once_however_often_it_is_looked_at() {
    let logs = Logs::capture();
    let world = World::new(Wire::Http1).await;
    world.dir.rotate(&world.issue_valid(-100, -10));
    // The message tells the time, so it differs from one second to the next.
    let until_then = Timestamp::now().unix() + 2;
    while Timestamp::now().unix() < until_then {
        world.keys.reload().await.unwrap_err();
        sleep(ms(50)).await;
    }
    assert_eq!((logs.count("ERROR"), world.keys.status().health().failures()), (1, 1));
}

#[tokio::test]
async fn a_certificate_that_is_not_valid_yet_is_held_until_it_is_due() {
    let world = World::new(Wire::Http2).await;
    let caller = world.caller();
    let load = Load::start(&caller);
    let early = world.issue_valid(4, 600);
    world.dir.rotate(&early);
    assert_eq!(world.keys.reload().await.unwrap_err().fault(), Fault::NotYetValid);
    // The server would refuse it before then, which would fail the load.
    caller.until_served(early.serial()).await;
    load.finish().await;
    assert!(world.keys.current().leaf().unwrap().not_before() <= Timestamp::now());
}

#[tokio::test]
async fn a_half_written_chain_never_reaches_the_server() {
    let world = World::new(Wire::Http1).await;
    let caller = world.caller();
    let load = Load::start(&caller);
    let other = Authority::new("another root").intermediate("another issuer");
    world.server.reconfigure(serving(&world.ca, Leaf::server(), &[&world.ca, &other]));
    for next in [world.issue(), other.issue(Leaf::client())] {
        write_cut(&world, &next, end_of_leaf);
        // The writer stalls for much longer than files take to settle.
        sleep(ms(400)).await;
        write(world.dir.cert(), next.chain_pem());
        caller.until_served(next.serial()).await;
    }
    load.finish().await;
    assert!(world.server.seen().iter().all(|call| call.chain_length == 2));
    assert_eq!((world.keys.current().number(), world.keys.status().health().failures()), (3, 0));
}

#[tokio::test]
async fn a_mismatch_that_passes_is_no_failure() {
    let logs = Logs::capture();
    let world = World::new(Wire::Http1).await;
    let next = world.issue();
    write(world.dir.cert(), next.chain_pem());
    sleep(ms(400)).await;
    write(world.dir.key(), next.key_pem());
    world.caller().until_served(next.serial()).await;
    assert_eq!(metric(&world.keys, "reloads_total", "failed"), 0);
    assert_eq!(logs.count("ERROR") + logs.count("WARN"), 0, "{}", logs.text());
}

#[tokio::test]
async fn start_waits_for_files_only_when_asked_and_only_so_long() {
    let logs = Logs::capture();
    let world = World::with(Wire::Http1, |keys| keys.without_file_events()).await;
    fs::remove_file(world.dir.cert()).unwrap();
    let builder = Keyloader::builder(world.dir.files()).poll_interval(NEVER);
    assert_eq!(soon(builder.clone().start()).await.unwrap_err().fault(), Fault::Missing);
    let impatient = builder.clone().wait_for_files(ms(100));
    assert_eq!(soon(impatient.start()).await.unwrap_err().fault(), Fault::Missing);

    let before = logs.count("waiting for");
    let starting = tokio::spawn(builder.wait_for_files(secs(60)).start());
    until("it waits", || logs.count("waiting for") > before).await;
    let next = world.issue();
    world.dir.rotate(&next);
    let keys = soon(starting).await.unwrap().unwrap();
    assert_eq!(keys.current().leaf().unwrap().serial(), next.serial());
    assert_eq!(keys.reload().await.unwrap(), Reload::Unchanged);
}
