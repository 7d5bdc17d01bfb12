use freshtls::reqwest::Client;
use freshtls::testing::{Answer, Authority, Leaf, Speaks, StandIn};

use crate::ends::End;
use crate::support::*;

#[tokio::test]
async fn pooled_connections_are_reused_until_a_rotation_and_then_closed() {
    for speaks in [Speaks::Http1, Speaks::Http2] {
        let ca = Authority::new("root");
        let server = StandIn::builder(speaks, &ca).start().await;
        let end = End::new(&ca, Leaf::client()).await;
        let client = Client::new(&end.keys, |builder| builder.user_agent("ours")).unwrap();
        let call = async || {
            let reply = soon(client.current().unwrap().post(server.url()).send()).await.unwrap();
            reply.error_for_status().unwrap().bytes().await.unwrap();
            server.seen().pop().unwrap()
        };
        let (first, second) = (call().await, call().await);
        assert_eq!((&*second.serial, second.connection), (end.first.serial(), first.connection));
        let next = end.rotate().await;
        let third = call().await;
        assert_eq!((third.serial, third.resumed), (next, false));
        assert_eq!(third.headers["user-agent"], "ours");
        until("the old connection is closed", || server.open_connections() == 1).await;
    }
}

#[tokio::test]
async fn redirects_are_not_followed_and_nothing_is_sent_in_plain() {
    let ca = Authority::new("root");
    let elsewhere = StandIn::builder(Speaks::Http1, &ca).start().await;
    let target = elsewhere.url();
    let redirect = move |_| std::future::ready(Answer::error(307, "").header("location", &target));
    let server = StandIn::builder(Speaks::Http1, &ca).handler(redirect).start().await;
    let end = End::new(&ca, Leaf::client()).await;
    let client = Client::new(&end.keys, |builder| builder).unwrap().current().unwrap();
    assert_eq!(soon(client.get(server.url()).send()).await.unwrap().status(), 307);
    soon(client.get(format!("http://{}", elsewhere.address())).send()).await.unwrap_err();
    assert_eq!(elsewhere.accepted_connections(), 0);
}

#[tokio::test]
async fn the_choice_of_an_http_version_is_obeyed() {
    use reqwest::{ClientBuilder, Version};
    let ca = Authority::new("root");
    let server = StandIn::builder(Speaks::Http2, &ca).start().await;
    let end = End::new(&ca, Leaf::client()).await;
    let version_with = async |choice: fn(ClientBuilder) -> ClientBuilder| {
        let client = Client::new(&end.keys, choice).unwrap().current().unwrap();
        soon(client.get(server.url()).send()).await.unwrap().version()
    };
    assert_eq!(version_with(|builder| builder).await, Version::HTTP_2);
    assert_eq!(version_with(ClientBuilder::http1_only).await, Version::HTTP_11);
    assert_eq!(version_with(ClientBuilder::http2_prior_knowledge).await, Version::HTTP_2);
}

#[tokio::test]
async fn a_shared_cookie_jar_outlasts_a_rotation() {
    let ca = Authority::new("root");
    let greet = async |_| Answer::json("hello").header("set-cookie", "session=1");
    let server = StandIn::builder(Speaks::Http2, &ca).handler(greet).start().await;
    let end = End::new(&ca, Leaf::client()).await;
    let jar = std::sync::Arc::new(reqwest::cookie::Jar::default());
    let client =
        Client::new(&end.keys, move |builder| builder.cookie_provider(jar.clone())).unwrap();
    soon(client.current().unwrap().get(server.url()).send()).await.unwrap();
    let next = end.rotate().await;
    soon(client.current().unwrap().get(server.url()).send()).await.unwrap();
    let seen = server.seen().pop().unwrap();
    assert_eq!((seen.serial, seen.headers["cookie"].as_bytes()), (next, &b"session=1"[..]));
}
