//! Failover, redirects, and what the client is told of a failure.

use freshtls::testing::{Answer, Authority, Seen, Speaks, StandIn};

use super::rig::{BOTH, Rig, TCP, dead_end};
use super::wire::{get, post};

#[tokio::test]
async fn a_write_fails_over_from_an_upstream_that_never_saw_it() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    let live = rig.server(Speaks::Http1).await;
    let proxy = rig.proxy(TCP, &format!("https://{dead}"), &["--to", &live.url()]).await;
    proxy.connect().await.ask(&post("/", "whole")).await.is(200, rig.first.serial());
    assert_eq!(live.seen().iter().map(|seen| &seen.body).collect::<Vec<_>>(), ["whole"]);
}

#[tokio::test]
async fn after_a_hang_up_a_read_is_repeated_and_a_write_is_not() {
    for speaks in BOTH {
        for (request, status, repeats) in [(get("/"), 200, 1), (post("/", "once"), 502, 0)] {
            let rig = Rig::new();
            let rude = StandIn::builder(speaks, &rig.ca).handler(async |_| Answer::hang_up());
            let (rude, spare) = (rude.start().await, rig.server(speaks).await);
            let proxy = rig.proxy(TCP, &rude.url(), &["--to", &spare.url()]).await;
            proxy.connect().await.ask(&request).await.is(status, "");
            assert_eq!((rude.seen().len(), spare.seen().len()), (1, repeats), "{request}");
        }
    }
}

#[tokio::test]
async fn a_502_gives_the_cause_and_leaves_the_local_connection_open() {
    let (rig, (_held, dead)) = (Rig::new(), dead_end());
    let stranger = StandIn::builder(Speaks::Http1, &Authority::new("other")).start().await;
    for (to, cause) in [(format!("https://{dead}"), "refused"), (stranger.url(), "certificate")] {
        let proxy = rig.proxy(TCP, &to, &[]).await;
        let mut client = proxy.connect().await;
        let reply = client.get("/?token=hunter2").await;
        reply.is(502, cause);
        assert!(!reply.body.contains("hunter2"), "{reply:?}");
        client.get("/").await.is(502, to.trim_start_matches("https://"));
    }
}

#[tokio::test]
async fn a_silent_upstream_is_a_504() {
    let rig = Rig::new();
    let silent = StandIn::builder(Speaks::Http2, &rig.ca).handler(|_| std::future::pending());
    let silent = silent.start().await;
    let proxy = rig.proxy(TCP, &silent.url(), &["--timeout", "300ms"]).await;
    proxy.connect().await.get("/").await.is(504, "300ms");
}

#[tokio::test]
async fn a_redirect_is_followed_only_to_listed_or_allowed_origins() {
    let rig = Rig::new();
    let active = rig.server(Speaks::Http2).await;
    let url = active.url();
    let redirect = move |seen: Seen| {
        std::future::ready(
            Answer::error(307, "").header("location", &format!("{url}{}", seen.target)),
        )
    };
    let standby = StandIn::builder(Speaks::Http1, &rig.ca).handler(redirect).start().await;
    let closed = rig.proxy(TCP, &standby.url(), &[]).await;
    closed.connect().await.ask(&post("/v1/a", "data")).await.is(502, "`allow_redirect`");
    assert_eq!(active.accepted_connections(), 0);
    for flag in ["--to", "--allow-redirect"] {
        let proxy = rig.proxy(TCP, &standby.url(), &[flag, &active.url()]).await;
        proxy.connect().await.ask(&post("/v1/a", flag)).await.is(200, rig.first.serial());
        assert_eq!(active.take_seen()[0].body, flag);
    }
}
