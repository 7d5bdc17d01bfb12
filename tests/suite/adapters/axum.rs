use std::sync::Arc;

use axum::extract::ConnectInfo;
use axum::routing::any;
use axum::{Extension, Router};
use freshtls::http::Client;
use freshtls::testing::{Authority, Leaf};
use freshtls::tls::{Listener, Peer};
use freshtls::{Error, ErrorKind};
use tokio::sync::{Barrier, oneshot};
use tokio_util::sync::CancellationToken;

use super::listening::{listen, served};
use crate::ends::{End, from_now};
use crate::support::*;

/// A write, so that no retry hides a dropped call.
async fn post(client: &Client) -> Result<String, Error> {
    let request = hyper::Request::post("/").body(String::new()).unwrap();
    let body = soon(client.send(request)).await?.into_body().bytes(1024).await?;
    Ok(String::from_utf8(body.into()).unwrap())
}

fn client_for(address: std::net::SocketAddr, client: &End) -> Client {
    Client::builder(&client.keys, format!("https://{address}")).build().unwrap()
}

fn tells_the_serial() -> Router {
    let serial = async |Extension(peer): Extension<Peer>| peer.certificate.serial().to_owned();
    Router::new().route("/", any(serial))
}

#[tokio::test]
async fn axum_serves_the_new_certificate_and_handlers_see_the_peer() {
    let (server, client) = End::pair(&Authority::new("root")).await;
    let (listener, address) = listen(&server).await;
    let serial = async |ConnectInfo(peer): ConnectInfo<Peer>| peer.certificate.serial().to_owned();
    let app = Router::new().route("/", any(serial)).into_make_service_with_connect_info::<Peer>();
    tokio::spawn(axum::serve(listener, app).into_future());
    let http = client_for(address, &client);
    assert_eq!(post(&http).await.unwrap(), client.first.serial());
    let next = server.rotate().await;
    assert_eq!(served(address, &client).await, next);
    assert_eq!(post(&http).await.unwrap(), client.first.serial());
    let next = client.rotate().await;
    assert_eq!(post(&http).await.unwrap(), next);
}

#[tokio::test]
async fn serve_moves_busy_clients_to_each_new_certificate_with_no_failed_call() {
    moves_busy_clients(false).await;
    moves_busy_clients(true).await;
}

async fn moves_busy_clients(http1: bool) {
    let (server, client) = End::pair(&Authority::new("root")).await;
    let (listener, address) = listen(&server).await;
    tokio::spawn(listener.serve(tells_the_serial(), std::future::pending()));
    let builder = Client::builder(&client.keys, format!("https://{address}"));
    let http = if http1 { builder.http1_only() } else { builder }.build().unwrap();
    let calls = async {
        loop {
            assert_eq!(post(&http).await.unwrap(), client.first.serial());
        }
    };
    let rotations = async {
        for _ in 0..10 {
            let on = |state| metric(&server.keys, "connections", state);
            let moved = || on("current") > 0 && on("draining") == 0;
            until("the client is connected", moved).await;
            let next = server.rotate().await;
            until("the client has moved", moved).await;
            assert_eq!(served(address, &client).await, next);
        }
    };
    tokio::select! { () = calls => {}, () = rotations => {} }
}

#[tokio::test]
async fn serve_finishes_a_request_through_a_rotation_and_a_stop() {
    for http1 in [false, true] {
        let (server, client) = End::pair(&Authority::new("root")).await;
        let (listener, address) = listen(&server).await;
        let (gate, (stop, stopped)) = (Arc::new(Barrier::new(2)), oneshot::channel::<()>());
        let inside = gate.clone();
        let slow = move || async move {
            inside.wait().await;
            inside.wait().await;
            "done"
        };
        let app = Router::new().route("/", any(slow));
        let serving = tokio::spawn(listener.serve(app, async { drop(stopped.await) }));
        let builder = Client::builder(&client.keys, format!("https://{address}"));
        let http = if http1 { builder.http1_only() } else { builder }.build().unwrap();
        let meanwhile = async {
            gate.wait().await;
            server.rotate().await;
            stop.send(()).unwrap();
            while tokio::net::TcpStream::connect(address).await.is_ok() {
                tokio::time::sleep(ms(5)).await;
            }
            assert!(!serving.is_finished());
            gate.wait().await;
        };
        let (answer, ()) = tokio::join!(post(&http), soon(meanwhile));
        assert_eq!(answer.unwrap(), "done");
        soon(serving).await.unwrap();
    }
}

#[tokio::test]
async fn serve_puts_a_revoked_client_off_its_pooled_connection() {
    let ca = Authority::new("root");
    let server = End::with_crl(&ca, Leaf::server()).await;
    let client = End::new(&ca, Leaf::client()).await;
    let (listener, address) = listen(&server).await;
    tokio::spawn(listener.serve(tells_the_serial(), std::future::pending()));
    let http = client_for(address, &client);
    post(&http).await.unwrap();
    server.set_crl(&ca.crl(&[&client.first], from_now(3600))).await;
    until("it is closed", || server.keys.status().draining_connections() == 0).await;
    let error = post(&http).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CertificateRefused, "{error}");
}

#[tokio::test]
async fn serve_gives_a_revoked_client_no_last_request() {
    let ca = Authority::new("root");
    let server = End::with_crl(&ca, Leaf::server()).await;
    let client = End::new(&ca, Leaf::client()).await;
    let (listener, address) = listen(&server).await;
    tokio::spawn(listener.serve(tells_the_serial(), std::future::pending()));
    let url = format!("https://{address}");
    let http = Client::builder(&client.keys, url).http1_only().build().unwrap();
    post(&http).await.unwrap();
    server.set_crl(&ca.crl(&[&client.first], from_now(3600))).await;
    tokio::task::yield_now().await;
    post(&http).await.unwrap_err();
}

#[tokio::test]
async fn serve_cuts_a_request_that_outlasts_the_drain_deadline_at_a_stop() {
    let (server, client) = End::pair(&Authority::new("root")).await;
    let tcp = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let http = client_for(tcp.local_addr().unwrap(), &client);
    let listener = Listener::new(tcp, server.acceptor().drain_deadline(ms(50)));
    let stop = CancellationToken::new();
    let stopper = stop.clone();
    let endless = move || async move {
        stopper.cancel();
        std::future::pending::<()>().await;
    };
    let serving = listener.serve(Router::new().route("/", any(endless)), stop.cancelled());
    let ((), answer) = tokio::join!(soon(serving), post(&http));
    assert_eq!(answer.unwrap_err().kind(), ErrorKind::ConnectionLost);
}

#[tokio::test]
async fn axums_own_server_takes_no_request_from_a_revoked_client() {
    for http1 in [false, true] {
        let ca = Authority::new("root");
        let server = End::with_crl(&ca, Leaf::server()).await;
        let client = End::new(&ca, Leaf::client()).await;
        let (listener, address) = listen(&server).await;
        tokio::spawn(
            axum::serve(listener, Router::new().route("/", any(async || ""))).into_future(),
        );
        let builder = Client::builder(&client.keys, format!("https://{address}"));
        let http = if http1 { builder.http1_only() } else { builder }.build().unwrap();
        post(&http).await.unwrap();
        server.set_crl(&ca.crl(&[&client.first], from_now(3600))).await;
        post(&http).await.unwrap_err();
    }
}

#[tokio::test]
async fn serve_finishes_an_expired_clients_request_and_takes_no_other() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let (ca, end) = (Authority::new("root"), from_now(3));
    let server = End::new(&ca, Leaf::server()).await;
    let client = End::new(&ca, Leaf::client().valid(from_now(-30), end)).await;
    let (listener, address) = listen(&server).await;
    let (entered, mut entries) = tokio::sync::mpsc::unbounded_channel();
    let release = CancellationToken::new();
    let released = release.clone();
    let slow = async move || {
        entered.send(()).unwrap();
        released.cancelled().await;
        "done"
    };
    tokio::spawn(listener.serve(Router::new().route("/", any(slow)), std::future::pending()));

    // A raw client, which ignores the server's GOAWAY.
    let tcp = tokio::net::TcpStream::connect(address).await.unwrap();
    let connector = freshtls::tls::Connector::new(&client.keys).alpn(["h2"]);
    let mut tls = connector.connect("localhost", tcp).await.unwrap();
    let get = |stream: u8| [0, 0, 6, 1, 5, 0, 0, 0, stream, 0x82, 0x87, 0x84, 1, 1, b'a'];
    tls.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
    tls.write_all(&get(1)).await.unwrap();
    soon(entries.recv()).await;
    crate::withdrawal::until_past(end).await;
    tls.write_all(&get(3)).await.unwrap();
    let mut until_frame = async |kind: u8, stream: u8| loop {
        let mut head = [0; 9];
        tls.read_exact(&mut head).await.unwrap();
        tls.read_exact(&mut vec![0; head[2].into()]).await.unwrap();
        if (head[3], head[8]) == (kind, stream) {
            break;
        }
    };
    const DATA: u8 = 0;
    const HEADERS: u8 = 1;
    soon(until_frame(HEADERS, 3)).await;
    assert!(entries.is_empty());
    release.cancel();
    soon(until_frame(DATA, 1)).await;
}
