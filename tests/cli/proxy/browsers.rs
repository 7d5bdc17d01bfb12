//! What a browser sends through a route on TCP, and what the upstream makes of it.

use freshtls::testing::{Answer, Speaks, StandIn};

use super::rig::{BOTH, Rig, TCP, dead_end};

const PAGE: &str = "https://ui.example";

fn get_with(target: &str, headers: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: localhost:4646\r\n{headers}\r\n")
}

#[tokio::test]
async fn a_websocket_of_the_upstreams_own_page_has_an_origin_that_matches_its_host() {
    let rig = Rig::new();
    let upstream = rig.scripted(&[]).await;
    let proxy = rig.proxy(TCP, &upstream.url("https"), &[]).await;
    let mut browser = proxy.connect().await;
    let headers = "Origin: http://localhost:4646\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n";
    browser.send(get_with("/exec", headers)).await;
    let seen = upstream.accept().await.head().await;
    assert_eq!(seen.headers("origin"), [format!("https://{}", seen.header("host").unwrap())]);
}

#[tokio::test]
async fn the_origin_names_the_server_that_a_request_has_failed_over_to() {
    for speaks in BOTH {
        let (rig, (_held, dead)) = (Rig::new(), dead_end());
        let (first, second) = (rig.server(speaks).await, rig.server(speaks).await);
        let (first_url, second_url) = (first.url(), second.url());
        let flags = ["--to", &first_url, "--to", &second_url, "--allow-origin", PAGE];
        let proxy = rig.proxy(TCP, &format!("https://{dead}"), &flags).await;
        let request = get_with("/", &format!("Origin: {PAGE}\r\n"));
        proxy.connect().await.ask(&request).await.is(200, "");
        let (used, other) = if first.seen().is_empty() { (second, first) } else { (first, second) };
        assert_eq!(used.seen()[0].headers["origin"], used.url());

        drop(used);
        proxy.connect().await.ask(&request).await.is(200, "");
        proxy.connect().await.get("/").await.is(200, "");
        assert_eq!(other.seen()[0].headers["origin"], other.url());
        assert!(!other.seen()[1].headers.contains_key("origin"));
    }
}

#[tokio::test]
async fn a_cors_reply_names_the_origin_of_the_page() {
    let rig = Rig::new();
    let server = StandIn::builder(Speaks::Http2, &rig.ca).handler(async |seen| {
        let origin = seen.headers["origin"].to_str().unwrap();
        let allowed = if seen.target == "/public" { "*" } else { origin };
        Answer::json("{}").header("access-control-allow-origin", allowed)
    });
    let server = server.start().await;
    let proxy = rig.proxy(TCP, &server.url(), &["--allow-origin", PAGE]).await;
    let mut browser = proxy.connect().await;
    for (target, allowed) in [("/", PAGE), ("/public", "*")] {
        let reply = browser.ask(&get_with(target, &format!("Origin: {PAGE}\r\n"))).await;
        assert_eq!(reply.headers("access-control-allow-origin"), [allowed]);
    }
    browser.ask(&get_with("/", "Origin: https://other.example\r\n")).await.is(403, "Origin");
    let origins = Vec::from_iter(server.seen().into_iter().map(|it| it.headers["origin"].clone()));
    assert_eq!(origins, [server.url(), server.url()]);
}

#[tokio::test]
async fn another_site_may_link_to_the_ui_and_to_nothing_else() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    let proxy = rig.proxy(TCP, &server.url(), &[]).await;
    for (method, target, mode, place, passes) in [
        ("GET", "/ui/", "navigate", "document", true),
        ("GET", "/", "navigate", "document", true),
        ("GET", "/ui/settings/tokens?code=a&state=b", "navigate", "document", true),
        ("GET", "/v1/agent/self", "navigate", "document", false),
        ("GET", "/ui/../v1/agent/self", "navigate", "document", false),
        ("GET", "/ui/%2e%2e/v1/agent/self", "navigate", "document", false),
        ("GET", "/uis", "navigate", "document", false),
        ("GET", "/ui/", "navigate", "iframe", false),
        ("GET", "/ui/", "no-cors", "image", false),
        ("POST", "/ui/", "navigate", "document", false),
    ] {
        let request = format!(
            "{method} {target} HTTP/1.1\r\nHost: localhost\r\nSec-Fetch-Site: cross-site\r\n\
             Sec-Fetch-Mode: {mode}\r\nSec-Fetch-Dest: {place}\r\n\r\n"
        );
        let status = proxy.connect().await.ask(&request).await.status();
        let expected = if passes { (200, 1) } else { (403, 0) };
        assert_eq!((status, server.take_seen().len()), expected, "{request}");
    }
}
