//! `--fall-back`, for what cannot be sent a second time.

use freshtls::testing::{Authority, CertDir, Leaf, Speaks};
use serde_json::Value;

use super::rig::{Proxy, Rig, TCP};
use crate::support::{freshtls, plain_get, until};

const STREAMED: &str =
    "PUT / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nonce\r\n0\r\n\r\n";

#[tokio::test]
async fn the_first_streamed_body_and_the_first_tunnel_after_a_refused_renewal_go_through() {
    for (scheme, speaks) in
        [("https", Speaks::Http1), ("https", Speaks::Http2), ("tls", Speaks::Http1)]
    {
        let (rig, new_ca) = (Rig::new(), Authority::new("new"));
        let server = rig.server(speaks).await;
        let to = format!("{scheme}://{}", server.address());
        let mut proxy = rig.proxy(TCP, &to, &["--fall-back", "1h", "--metrics", TCP]).await;
        let admin = proxy.running.logged("metrics are at http://").await;
        let next = new_ca.issue(Leaf::client());
        rig.dir.rotate(&next);
        proxy.running.logged_line(next.serial()).await;

        proxy.connect().await.ask(STREAMED).await.is(200, rig.first.serial());
        assert_eq!(server.take_seen().iter().map(|seen| &seen.body).collect::<Vec<_>>(), ["once"]);
        let line = proxy.running.logged_line("refuses the current certificate").await;
        assert!(line.contains(next.serial()) && line.contains(rig.first.serial()), "{line}");
        let page = plain_get(&admin, "/status").await;
        let status: Value = serde_json::from_str(page.split_once("\r\n\r\n").unwrap().1).unwrap();
        let refusal = &status["routes"][0]["identity"]["refused_by"][0];
        assert_eq!(refusal["server"], server.address().to_string());
        assert_eq!(refusal["fall_back"]["serial"], rig.first.serial());

        server.reconfigure(&rig.ca.issue(Leaf::server()), &new_ca.root_pem());
        proxy.running.logged_line("now accepts").await;
        proxy.connect().await.ask(STREAMED).await.is(200, next.serial());
    }
}

#[tokio::test]
async fn a_certificate_that_was_accepted_long_ago_is_tested_before_a_tunnel_gets_it() {
    let (rig, second_ca) = (Rig::new(), Authority::new("second"));
    let server = rig.server(Speaks::Http1).await;
    let to = format!("tls://{}", server.address());
    let mut proxy = rig.proxy(TCP, &to, &["--fall-back", "1h"]).await;
    proxy.connect().await.get("/").await.is(200, rig.first.serial());

    // The server gets no call during one whole change of CA, and lags behind the next.
    let (second, third) =
        (second_ca.issue(Leaf::client()), Authority::new("third").issue(Leaf::client()));
    server.reconfigure(&rig.ca.issue(Leaf::server()), &second_ca.root_pem());
    for next in [&second, &third] {
        rig.dir.rotate(next);
        proxy.running.logged_line(next.serial()).await;
    }
    proxy.connect().await.get("/").await.is(200, second.serial());
}

#[tokio::test]
async fn a_route_falls_back_only_if_it_has_the_key() {
    for (key, status) in [("", 502), ("fall_back = \"1h\"", 200)] {
        let rig = Rig::new();
        let server = rig.server(Speaks::Http2).await;
        let route =
            format!("[[route]]\nlisten = {TCP:?}\nto = {:?}\n{}{key}", server.url(), rig.toml());
        CertDir::replace(rig.path("routes.toml"), route);
        let arguments = ["proxy", "--config", &rig.path("routes.toml"), "--metrics", TCP];
        let mut proxy = Proxy::start(&mut freshtls(&arguments)).await;
        let admin = proxy.running.logged("metrics are at http://").await;
        let next = Authority::new("new").issue(Leaf::client());
        rig.dir.rotate(&next);
        proxy.running.logged_line(next.serial()).await;
        proxy.connect().await.get("/").await.is(status, "");
        // A restart would not cure a refusal.
        assert!(plain_get(&admin, "/health").await.starts_with("HTTP/1.1 200"));
        until("the gauge shows it", async || {
            plain_get(&admin, "/metrics")
                .await
                .contains("freshtls_cert_refused{identity=\"default\"} 1")
        })
        .await;
    }
}
