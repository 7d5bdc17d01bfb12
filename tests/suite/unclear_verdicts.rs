//! A connection that is reset says nothing of our certificate.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use freshtls::Options;
use freshtls::testing::{Authority, Leaf};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::server::Wire;
use crate::support::*;

#[tokio::test]
async fn a_reset_test_connection_ends_no_fall_back_and_loses_no_key() {
    let (logs, world) = (Logs::capture(), World::new(Wire::Http2).await);
    let (address, resets) = relay_to(world.server.address).await;
    let caller = Caller::new(Wire::Http2, &world.keys, &[address], Options::new().fall_back(NEVER));
    caller.write().await.unwrap();
    // More renewals than are kept unproven.
    for round in 0..6 {
        refused_renewal(&world).await;
        assert_eq!(caller.write().await.unwrap(), world.first);
        if round == 3 {
            resets.store(1, SeqCst);
            until("a test is reset", || resets.load(SeqCst) == 0).await;
            let refused = metric(&world.keys, "handshakes_total", "refused");
            until("the next test is refused", || {
                assert_eq!(metric(&world.keys, "fallback_active", ""), 1);
                metric(&world.keys, "handshakes_total", "refused") > refused
            })
            .await;
        }
    }
    assert_eq!(logs.count("now accepts"), 0);
}

#[tokio::test]
async fn three_resets_in_a_row_end_a_refusal_and_the_proven_key_is_still_there() {
    let (logs, world) = (Logs::capture(), World::new(Wire::Http2).await);
    let (address, resets) = relay_to(world.server.address).await;
    let caller = Caller::new(Wire::Http2, &world.keys, &[address], Options::new().fall_back(NEVER));
    caller.write().await.unwrap();
    for _ in 0..5 {
        refused_renewal(&world).await;
        caller.write().await.unwrap();
    }
    resets.store(3, SeqCst);
    until("the refusal ends", || logs.count("with no objection") == 1).await;
    assert_eq!((resets.load(SeqCst), logs.count("now accepts")), (0, 0));
    refused_renewal(&world).await;
    assert_eq!(caller.write().await.unwrap(), world.first);
}

#[tokio::test]
async fn a_client_that_replaces_another_keeps_the_key_that_its_server_has_accepted() {
    let world = World::new(Wire::Http2).await;
    let first = world.caller_with(Options::new().fall_back(NEVER));
    first.write().await.unwrap();
    let second = world.caller_with(Options::new().fall_back(NEVER));
    drop(first);
    for _ in 0..6 {
        refused_renewal(&world).await;
    }
    assert_eq!(second.write().await.unwrap(), world.first);
}

async fn refused_renewal(world: &World) {
    world.dir.rotate(&Authority::new("new").issue(Leaf::client()));
    soon(world.keys.reload()).await.unwrap();
}

/// While the count is above zero, it resets each connection once the client has finished its handshake.
async fn relay_to(server: SocketAddr) -> (SocketAddr, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let resets = Arc::new(AtomicUsize::new(0));
    let left = resets.clone();
    tokio::spawn(async move {
        loop {
            let mut client = listener.accept().await.unwrap().0;
            let mut upstream = TcpStream::connect(server).await.unwrap();
            let left = left.clone();
            tokio::spawn(async move {
                if left.load(SeqCst) == 0 {
                    return drop(tokio::io::copy_bidirectional(&mut client, &mut upstream).await);
                }
                pass_until_client_is_done(&mut client, &mut upstream).await;
                socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
                left.fetch_sub(1, SeqCst);
            });
        }
    });
    (address, resets)
}

/// Under TLS 1.3 the client's first encrypted record comes after it has verified the server.
async fn pass_until_client_is_done(client: &mut TcpStream, upstream: &mut TcpStream) {
    const ENCRYPTED: u8 = 23;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_upstream, mut to_upstream) = upstream.split();
    let up = async {
        let mut head = [0; 5];
        while from_client.read_exact(&mut head).await.is_ok() && head[0] != ENCRYPTED {
            let mut record = vec![0; u16::from_be_bytes([head[3], head[4]]).into()];
            from_client.read_exact(&mut record).await.unwrap();
            to_upstream.write_all(&[&head[..], &record].concat()).await.unwrap();
        }
    };
    tokio::select! {
        () = up => {}
        _ = tokio::io::copy(&mut from_upstream, &mut to_client) => {}
    }
}
