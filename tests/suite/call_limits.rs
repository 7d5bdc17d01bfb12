//! How far one call searches, and how long it waits.

use freshtls::proxy::{Proxy, Route};
use freshtls::testing::{Answer, Seen, Speaks, StandIn};
use freshtls::{Consul, ErrorKind, Nomad, Options};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::Instant;

use crate::server::Wire;
use crate::support::{World, closed_port, secs, soon, until};

#[tokio::test]
async fn a_search_gives_at_most_32_servers() {
    let world = World::new(Wire::Rpc).await;
    let dead: Vec<_> = (0..32).map(|_| closed_port()).collect();
    let call_behind = async |count: usize| {
        let mut found: Vec<_> =
            dead[..count].iter().map(|port| port.local_addr().unwrap().to_string()).collect();
        found.push(world.server.address.to_string());
        let nomad = Nomad::builder(&world.keys)
            .options(Options::new().retry_window(secs(0)))
            .discover_with(move || std::future::ready(Ok::<_, String>(found.clone())));
        soon(nomad.build().unwrap().call::<String>("Job.GetJob", &())).await
    };
    assert_eq!(call_behind(31).await.unwrap(), world.first);
    assert_eq!(call_behind(32).await.unwrap_err().kind(), ErrorKind::Unreachable);
}

#[tokio::test]
async fn discovery_asks_the_local_datacenter_and_the_eight_nearest() {
    let world = World::new(Wire::Rpc).await;
    let catalog = async |seen: Seen| match seen.target.contains("/datacenters") {
        true => Answer::json(Vec::from_iter((0..12).map(|index| format!("dc{index}")))),
        false => Answer::json(json!([])),
    };
    let server = StandIn::builder(Speaks::Http2, &world.ca).handler(catalog).start().await;
    let consul = Consul::builder(&world.keys, server.url()).build().unwrap();
    let nomad = Nomad::builder(&world.keys).options(Options::new().retry_window(secs(0)));
    let error = soon(nomad.discover(&consul).build().unwrap().leader()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoServers);
    let mut asked = Vec::new();
    for seen in server.seen() {
        let mut parameters = seen.target.split(['?', '&']);
        asked.extend(parameters.find_map(|it| it.strip_prefix("dc=")).map(str::to_owned));
    }
    assert_eq!(asked[..8], Vec::from_iter((1..=8).map(|index| format!("dc{index}"))));
    assert!(!asked.contains(&"dc9".into()), "{asked:?}");
}

#[tokio::test]
async fn the_proxy_waits_11_minutes_for_a_response() {
    let world = World::new(Wire::Http1).await;
    let silent = StandIn::builder(Speaks::Http1, &world.ca).handler(|_| std::future::pending());
    let silent = silent.start().await;
    let socket = world.spare_file("proxy.sock");
    let listen = format!("unix:{}", socket.display());
    let proxy = Proxy::bind([Route::new("a", &world.keys, listen, silent.url())]).await.unwrap();
    tokio::spawn(proxy.serve(std::future::pending(), secs(0)));

    let mut client = UnixStream::connect(socket).await.unwrap();
    let sent = Instant::now();
    client.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    until("the server has the request", || !silent.seen().is_empty()).await;
    tokio::time::pause();
    let mut response = String::new();
    client.read_to_string(&mut response).await.unwrap();
    assert!(response.contains(" 504 ") && response.contains("limit is 11m"), "{response}");
    assert!(sent.elapsed() >= secs(11 * 60));
}
