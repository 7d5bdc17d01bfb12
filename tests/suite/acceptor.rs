//! The server's side: who gets in, and for how long.

use std::io::ErrorKind::{ConnectionAborted, WouldBlock};

use freshtls::ErrorKind;
use freshtls::testing::{Authority, Leaf};
use freshtls::tls::{Acceptor, Connector, Listener, Peers};
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::net::{TcpListener, TcpStream};

use crate::ends::{End, Handshake};
use crate::support::*;

#[tokio::test]
async fn a_rotated_certificate_is_served_from_the_next_handshake() {
    let ca = Authority::new("root").intermediate("issuer");
    let (server, client) = End::pair(&ca).await;
    let acceptor = server.acceptor();
    let config = std::sync::Arc::new(client.first.client_config(&ca.root_pem()));
    let served = async || {
        let (near, far) = duplex(1 << 16);
        let connector = tokio_rustls::TlsConnector::from(config.clone());
        let connect = connector.connect("localhost".try_into().unwrap(), near);
        let (ours, theirs) = tokio::join!(acceptor.accept(far), connect);
        let (mut ours, mut theirs) = (ours.unwrap(), theirs.unwrap());
        // A read would also take in a session ticket.
        ours.write_u8(1).await.unwrap();
        theirs.read_u8().await.unwrap();
        serial_of(&theirs.get_ref().1.peer_certificates().unwrap()[0])
    };
    assert_eq!(soon(served()).await, server.first.serial());
    let next = server.rotate().await;
    assert_eq!(soon(served()).await, next);
}

#[tokio::test]
async fn a_removed_ca_is_refused_from_the_next_handshake() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let (server, stays) = End::pair(&ours).await;
    let (leaves, acceptor) = (End::new(&theirs, Leaf::client()).await, server.acceptor());
    leaves.trust(&[&ours, &theirs]).await;
    server.trust(&[&ours, &theirs]).await;
    Handshake::with(&acceptor, &leaves, "localhost").await.works();
    server.trust(&[&ours]).await;
    Handshake::with(&acceptor, &leaves, "localhost").await.server_refuses("is not in this file");
    Handshake::with(&acceptor, &stays, "localhost").await.works();
    assert_eq!(metric(&server.keys, "handshakes_total", "untrusted"), 1);
}

#[tokio::test]
async fn a_retired_connection_is_told_so_and_keeps_working() {
    let (server, client) = End::pair(&Authority::new("root")).await;
    let (mut ours, mut theirs) = Handshake::between(&server, &client).await.works();
    assert!(ours.retired().now_or_never().is_none());
    server.rotate().await;
    soon(ours.retired()).await;
    ours.write_u8(7).await.unwrap();
    assert_eq!(soon(theirs.read_u8()).await.unwrap(), 7);
    assert_eq!(metric(&server.keys, "connections", "draining"), 1);
    drop(ours);
    assert_eq!(metric(&server.keys, "connections", "draining"), 0);
}

#[tokio::test]
async fn the_drain_deadline_ends_a_waiting_read_and_the_first_write_after_it() {
    let (server, client) = End::pair(&Authority::new("root")).await;
    let acceptor = server.acceptor().drain_deadline(ms(100));
    let (mut ours, _theirs) = Handshake::with(&acceptor, &client, "localhost").await.works();
    let (read, _) = soon(async { tokio::join!(ours.read_u8(), server.rotate()) }).await;
    assert_eq!(read.unwrap_err().kind(), ConnectionAborted);
    assert_eq!(ours.write_u8(1).await.unwrap_err().kind(), ConnectionAborted);
}

#[tokio::test]
async fn a_silent_peer_is_timed_out() {
    let server = End::new(&Authority::new("root"), Leaf::server()).await;
    let (_near, far) = duplex(64);
    let outcome = soon(server.acceptor().handshake_timeout(ms(50)).accept(far)).await;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test]
async fn silent_peers_block_nobody_and_the_oldest_gives_way_at_the_limit() {
    crate::descriptors::raise_limit();
    let (server, client) = End::pair(&Authority::new("root")).await;
    let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut listener = Listener::new(tcp, server.acceptor().handshake_timeout(NEVER));
    let address = listener.local_addr().unwrap();
    let accepted = tokio::spawn(async move { (listener.accept().await.0, listener) });
    let mut silent = Vec::new();
    for _ in 0..1024 {
        silent.push(TcpStream::connect(address).await.unwrap());
    }
    let tcp = TcpStream::connect(address).await.unwrap();
    let from = tcp.local_addr().unwrap();
    let _tls = soon(Connector::new(&client.keys).connect("localhost", tcp)).await.unwrap();
    let (stream, _listener) = soon(accepted).await.unwrap();
    assert_eq!(stream.peer().certificate.serial(), client.first.serial());
    assert_eq!(stream.peer().address, Some(from));
    assert_eq!(soon(silent[0].read(&mut [0])).await.unwrap(), 0);
    assert_eq!(silent[1].try_read(&mut [0]).unwrap_err().kind(), WouldBlock);
}

#[tokio::test]
async fn only_named_peers_get_in_and_a_wildcard_stands_for_none() {
    let ca = Authority::new("root");
    let server = End::new(&ca, Leaf::server()).await;
    let peers = Peers::named(["Web.example.org", "spiffe://example.org/api", "*.example.org"]);
    let acceptor = Acceptor::new(&server.keys, peers);
    let attempt = async |name| {
        let client = End::new(&ca, Leaf::new("other").name(name)).await;
        Handshake::with(&acceptor, &client, "localhost").await
    };
    for name in ["web.example.org", "spiffe://example.org/api"] {
        attempt(name).await.works();
    }
    for name in [
        "db.example.org",
        "*.example.org",
        "spiffe://example.org/api/x",
        "spiffe://example.org/API",
    ] {
        attempt(name).await.server_refuses("none of its names");
    }
}
