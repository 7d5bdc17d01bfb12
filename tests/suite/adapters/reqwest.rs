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
