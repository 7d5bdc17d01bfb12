//! What of a request reaches the upstream, and where one request ends.

use freshtls::testing::{Answer, Seen, Speaks, StandIn};

use super::rig::{BOTH, Rig, TCP};
use super::wire::{get, post};

async fn echo(rig: &Rig, speaks: Speaks) -> StandIn {
    let echo = async |seen: Seen| {
        Answer::error(200, &format!("{} [{}]", seen.target, String::from_utf8_lossy(&seen.body)))
    };
    StandIn::builder(speaks, &rig.ca).handler(echo).start().await
}

#[tokio::test]
async fn hop_by_hop_headers_go_and_the_rest_pass_unchanged() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(TCP, &upstream.url("https"), &[]).await;
    let headers = "Connection: keep-alive, X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\n\
        Proxy-Authorization: a\r\nProxy-Connection: b\r\nX-Kept: one\r\nX-Kept: two\r\n\r\n";
    let mut client = proxy.connect().await;
    client
        .send(format!("LIST /a%2Fb/../c//d?x=%20&y HTTP/1.1\r\nHost: localhost\r\n{headers}"))
        .await;
    let mut server = upstream.accept().await;
    let request = server.message().await;
    assert_eq!(request.first_line, "LIST /a%2Fb/../c//d?x=%20&y HTTP/1.1");
    assert_eq!(format!("https://{}", request.header("host").unwrap()), upstream.url("https"));
    server.send(format!("HTTP/1.1 418 Tea\r\nContent-Length: 0\r\n{headers}")).await;
    let response = client.message().await;
    assert_eq!(response.status(), 418);
    for message in [request, response] {
        assert_eq!(message.headers("x-kept"), ["one", "two"]);
        for hop in ["x-hop", "keep-alive", "proxy-authorization", "proxy-connection"] {
            assert_eq!(message.header(hop), None, "{message:?}");
        }
    }
}

#[tokio::test]
async fn pipelined_and_split_requests_are_answered_in_order() {
    for speaks in BOTH {
        let rig = Rig::new();
        let server = echo(&rig, speaks).await;
        let proxy = rig.proxy(TCP, &server.url(), &[]).await;
        let mut client = proxy.connect().await;
        client.send(get("/1") + &post("/2", "two") + "GET /3 HTTP/1.1\r\nHo").await;
        client.message().await.is(200, "/1 []");
        client.message().await.is(200, "/2 [two]");
        client.ask("st: localhost\r\n\r\n").await.is(200, "/3 []");
        // After a request without a body, the proxy itself must keep the bytes that follow.
        client.ask(&(get("/4") + "GET /5 HTTP/1.1\r\nHo")).await.is(200, "/4 []");
        client.ask("st: localhost\r\n\r\n").await.is(200, "/5 []");
    }
}

#[tokio::test]
async fn a_body_is_never_read_as_a_request() {
    let inner = get("/inner");
    let length = format!("Content-Length: {}\r\n", inner.len());
    let chunked =
        format!("Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{inner}\r\n0\r\n\r\n", inner.len());
    let framings = [
        format!("{length}\r\n{inner}"),
        format!("Connection: content-length\r\n{length}\r\n{inner}"),
        format!("Content-Length: 3\r\n{chunked}"),
        format!("Connection: transfer-encoding\r\n{chunked}"),
        chunked,
    ];
    for speaks in BOTH {
        let rig = Rig::new();
        let server = echo(&rig, speaks).await;
        let proxy = rig.proxy(TCP, &server.url(), &[]).await;
        for method in ["POST", "GET"] {
            for framing in &framings {
                let request = format!("{method} /outer HTTP/1.1\r\nHost: localhost\r\n{framing}");
                proxy.connect().await.ask(&request).await.is(200, &format!("/outer [{inner}]"));
            }
        }
        let mut refused = proxy.connect().await;
        refused.send(post("/", &inner).replacen("localhost", "foreign.test", 1)).await;
        refused.send("GET /outer HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").await;
        assert!(refused.rest().await.starts_with("HTTP/1.1 403"));
        assert!(server.seen().iter().all(|seen| seen.target == "/outer"));
    }
}

#[tokio::test]
async fn a_client_that_expects_100_continue_is_told_to_go_on() {
    for speaks in BOTH {
        let rig = Rig::new();
        let server = echo(&rig, speaks).await;
        let proxy = rig.proxy(TCP, &server.url(), &[]).await;
        let mut client = proxy.connect().await;
        let head = "PUT / HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
        assert_eq!(client.ask(head).await.status(), 100);
        client.ask("ok").await.is(200, "[ok]");
    }
}

#[tokio::test]
async fn the_request_never_picks_the_upstream() {
    let rig = Rig::new();
    let (server, other) = (echo(&rig, Speaks::Http1).await, echo(&rig, Speaks::Http1).await);
    let proxy = rig.proxy(&rig.socket(), &server.url(), &[]).await;
    let there = other.address();
    let ask = async |line: String| {
        proxy.connect().await.ask(&format!("{line} HTTP/1.1\r\nHost: {there}\r\n\r\n")).await
    };
    ask(format!("GET https://{there}/a")).await.is(200, "/a []");
    ask(format!("GET //{there}/b")).await.is(200, &format!("//{there}/b []"));
    assert!(ask(format!("CONNECT {there}")).await.status() >= 400);
    assert_eq!((server.seen().len(), other.accepted_connections()), (2, 0));
}

#[tokio::test]
async fn a_responses_head_may_have_64_kib_over_http1_and_256_kib_over_http2() {
    let rig = Rig::new();
    for (speaks, fits, too_large) in [(Speaks::Http1, 63, 130), (Speaks::Http2, 255, 257)] {
        let padded = async |seen: Seen| {
            let kib: usize = seen.target[1..].parse().unwrap();
            Answer::json("").header("padding", &"a".repeat(kib << 10))
        };
        let server = StandIn::builder(speaks, &rig.ca).handler(padded).start().await;
        let proxy = rig.proxy(TCP, &server.url(), &[]).await;
        let mut wire = proxy.connect().await;
        let response = wire.get(&format!("/{fits}")).await;
        assert_eq!(response.header("padding").map(str::len), Some(fits << 10));
        assert_eq!(wire.ask(&post(&format!("/{too_large}"), "")).await.status(), 502);
    }
}
