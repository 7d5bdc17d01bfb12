//! Every way in which new files arrive: under load, with no signal and no call to `reload`.

use freshtls::ErrorKind;
use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::server::Wire;
use crate::support::{Load, World, ms, on_every_wire, secs, serving, until};

on_every_wire!(ten_rotations_a_second_fail_no_call, a_ca_rotation_fails_no_call);

const WIRES: [Wire; 3] = [Wire::Http1, Wire::Http2, Wire::Rpc];

async fn follows_three(world: World, write: impl AsyncFn(&World, &freshtls::testing::Issued)) {
    let caller = world.caller();
    let load = Load::start(&caller);
    for _ in 0..3 {
        let next = world.issue();
        write(&world, &next).await;
        caller.until_served(next.serial()).await;
    }
    load.finish().await;
    assert_eq!((world.keys.current().number(), world.keys.status().health().failures()), (4, 0));
}

async fn follows(writer: Writer) {
    for wire in WIRES {
        let world = World::written_by(writer, wire, |keys| keys).await;
        follows_three(world, async |world, next| world.dir.rotate(next)).await;
    }
}

#[tokio::test]
async fn an_atomic_rename_is_followed() {
    follows(Writer::Rename).await;
}

#[tokio::test]
async fn a_write_in_place_is_followed() {
    follows(Writer::InPlace).await;
}

#[tokio::test]
async fn a_kubernetes_swap_is_followed() {
    follows(Writer::Kubernetes).await;
}

#[tokio::test]
async fn certbot_links_are_followed() {
    follows(Writer::Certbot).await;
}

#[tokio::test]
async fn a_directory_that_is_made_again_is_followed() {
    follows(Writer::Recreate).await;
}

#[tokio::test]
async fn a_directory_that_is_gone_for_a_while_is_followed() {
    follows_three(World::new(Wire::Http2).await, async |world, next| {
        std::fs::remove_dir_all(world.dir.cert().parent().unwrap()).unwrap();
        sleep(ms(200)).await;
        world.dir.rotate(next);
    })
    .await;
}

#[tokio::test]
async fn a_key_that_lands_a_second_before_or_after_its_certificate_is_followed() {
    let lagging = |key_first: bool| async move {
        follows_three(World::new(Wire::Http2).await, async |world, next| {
            let mut files =
                [(world.dir.cert(), next.chain_pem()), (world.dir.key(), next.key_pem().into())];
            files.rotate_left(key_first.into());
            let [early, late] = files;
            CertDir::replace(early.0, early.1);
            sleep(secs(1)).await;
            CertDir::replace(late.0, late.1);
        })
        .await;
    };
    join_all([true, false].map(lagging)).await;
}

#[tokio::test]
async fn files_are_followed_without_file_events() {
    let world = World::with(Wire::Rpc, |keys| keys.without_file_events().poll_interval(ms(50)));
    follows_three(world.await, async |world, next| world.dir.rotate(next)).await;
}

async fn ten_rotations_a_second_fail_no_call(wire: Wire) {
    let world = World::written_by(Writer::InPlace, wire, |keys| keys).await;
    let caller = world.caller();
    let load = Load::start(&caller);
    let all: Vec<_> = (0..15).map(|_| world.issue()).collect();
    for next in &all {
        sleep(ms(100)).await;
        world.dir.rotate(next);
    }
    caller.until_served(all[14].serial()).await;
    load.finish().await;
    let seen = world.server.seen();
    let used = all.iter().filter(|each| seen.iter().any(|call| call.serial == each.serial()));
    assert!(used.count() >= 3, "rotations are followed while they go on");
    assert_eq!(world.keys.status().health().failures(), 0);
    until("old connections close", || world.keys.status().draining_connections() == 0).await;
}

async fn a_ca_rotation_fails_no_call(wire: Wire) {
    let world = World::new(wire).await;
    let (old, new) = (&world.ca, &Authority::new("new root"));
    let caller = world.caller();
    let load = Load::start(&caller);
    let roots = || world.keys.current().roots().count();

    world.dir.set_ca(&(old.root_pem() + &new.root_pem()));
    until("the root is added", || roots() == 2).await;
    // A handshake that began before then does not know the new root yet.
    until("old connections close", || world.keys.status().draining_connections() == 0).await;
    world.server.reconfigure(serving(new, Leaf::server(), &[old, new]));
    let moved = new.issue(Leaf::client());
    world.dir.rotate(&moved);
    caller.until_served(moved.serial()).await;
    world.dir.set_ca(&new.root_pem());
    until("the old root is removed", || roots() == 1).await;
    load.finish().await;

    world.server.reconfigure(serving(new, Leaf::server(), &[new]));
    assert_eq!(world.caller().write().await.unwrap(), moved.serial());
    world.server.reconfigure(serving(old, Leaf::server(), &[new]));
    assert_eq!(world.caller().write().await.unwrap_err().kind(), ErrorKind::ServerUntrusted);
}
