//! The keyloader, the connector, the tower service and tokens, used directly.

use std::fs;

use freshtls::http::Client;
use freshtls::testing::{Authority, Leaf};
use freshtls::tls::Connector;
use freshtls::{Consul, Error, ErrorKind, Reload, Token};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower_service::Service;

use crate::server::{Reply, Wire};
use crate::support::{Caller, World, serving, soon, until};

#[tokio::test]
async fn reload_tells_its_outcome() {
    let world = World::with(Wire::Http1, |keys| keys.without_file_events()).await;
    assert_eq!(world.keys.reload().await, Ok(Reload::Unchanged));
    let next = world.issue();
    world.dir.rotate(&next);
    assert_eq!(world.keys.reload().await, Ok(Reload::Changed));
    fs::remove_file(world.dir.key()).unwrap();
    assert_eq!(world.keys.reload().await.unwrap_err().finding().path(), Some(&*world.dir.key()));
    world.dir.rotate(&next);
    assert_eq!(world.keys.reload().await, Ok(Reload::Unchanged));
    assert_eq!(world.keys.status().health().last_error(), None);
}

#[tokio::test]
async fn a_subscriber_gets_the_latest_generation_once() {
    let world = World::new(Wire::Http1).await;
    let mut changes = world.keys.subscribe();
    assert!(changes.changed().now_or_never().is_none());
    world.rotate().await;
    let latest = world.rotate().await;
    assert_eq!(soon(changes.changed()).await.leaf().unwrap().serial(), latest);
    world.keys.reload().await.unwrap();
    assert!(changes.changed().now_or_never().is_none());
}

#[tokio::test]
async fn the_connector_takes_the_current_certificate_and_explains_a_late_refusal() {
    let world = World::new(Wire::Http1).await;
    let connector = Connector::new(&world.keys).alpn(["http/1.1"]);
    let exchange = async || {
        let tcp = TcpStream::connect(world.server.address).await?;
        let mut tls = connector.connect("localhost", tcp).await.unwrap();
        assert_eq!(tls.alpn_protocol(), Some(&b"http/1.1"[..]));
        tls.write_all(b"GET / HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n").await?;
        tls.read_to_end(&mut Vec::new()).await
    };
    for _ in 0..3 {
        let serial = world.rotate().await;
        soon(exchange()).await.unwrap();
        assert_eq!((world.server.last().serial, world.server.last().resumed), (serial, false));
    }
    world.server.reconfigure(serving(&world.ca, Leaf::server(), &[&Authority::new("stranger")]));
    let error = soon(exchange()).await.unwrap_err().downcast::<Error>().unwrap();
    assert_eq!(error.kind(), ErrorKind::CertificateRefused);
}

#[tokio::test]
async fn the_tower_service_streams_a_body_across_a_rotation() {
    for wire in [Wire::Http1, Wire::Http2] {
        let world = World::new(wire).await;
        let mut client = Client::builder(&world.keys, world.url() + "/base").build().unwrap();
        let request = || Request::post("/a?b").body(String::from("hello")).unwrap();
        world.server.script([Reply::Stream]);
        let mut body = soon(client.call(request())).await.unwrap().into_body();
        let start = soon(body.frame()).await.unwrap().unwrap().into_data().unwrap();

        let serial = world.rotate().await;
        assert_eq!(soon(client.call(request())).await.unwrap().status(), 200);
        let last = world.server.last();
        assert_eq!((last.serial, last.target.as_str()), (serial, "/base/a?b"));
        world.server.release();
        let rest = soon(body.bytes(1000)).await.unwrap();
        assert_eq!([start, rest].concat(), format!("\"{}\"", world.first).into_bytes());
    }
}

#[tokio::test]
async fn a_token_file_is_followed() {
    let world = World::new(Wire::Http1).await;
    let path = world.spare_file("token");
    fs::write(&path, "first\n").unwrap();
    let token = Token::from_file(&path).await.unwrap();
    let consul = Consul::builder(&world.keys, world.url()).token(token.clone());
    let caller = Caller::Http(consul.build().unwrap());
    caller.read().await.unwrap();
    fs::write(&path, "second\n").unwrap();
    until("the token changes", || token.health().changes() == 1).await;
    caller.read().await.unwrap();
    let tokens: Vec<_> = world.server.seen().into_iter().map(|call| call.token.unwrap()).collect();
    assert_eq!(tokens, ["first", "second"]);
}
