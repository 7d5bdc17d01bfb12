//! Which local users may use a route on loopback. Only root can act as another user, so the tests
//! that need one are in `tests/real`.

use freshtls::testing::Speaks;

use super::rig::{Rig, TCP};
use crate::support::finish;

#[tokio::test]
async fn the_proxys_own_user_gets_in_over_both_ip_versions() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    for listen in [TCP, "[::1]:0"] {
        let proxy = rig.proxy(listen, &server.url(), &["--allow-user", "4242"]).await;
        proxy.connect().await.get("/").await.is(200, "");
    }
}

#[tokio::test]
async fn a_value_that_could_never_match_is_refused_at_the_start() {
    let rig = Rig::new();
    let (inbound, outbound) =
        (("https://127.0.0.1:0", "http://127.0.0.1:1"), (TCP, "https://127.0.0.1:1"));
    let socket = rig.socket();
    for ((listen, to), flags, why) in [
        (inbound, &["--allow-peer", "a.test,b.test"][..], "a.test,b.test"),
        (inbound, &["--allow-peer", "spiffe://a/x,spiffe://a/y"], "one by one"),
        (inbound, &["--allow-peer", "a.test b.test"], "one by one"),
        (inbound, &["--allow-peer", "10.0.0.5"], "DNS name or URI"),
        (inbound, &["--allow-peer", "a.test:443"], "DNS name or URI"),
        (inbound, &["--allow-peer", "a.test."], "DNS name or URI"),
        (inbound, &["--allow-peer", "CN=web"], "DNS name or URI"),
        (outbound, &["--allow-host", "a.test,b.test"], "`allow_host`"),
        (outbound, &["--allow-host", "http://a.test"], "`allow_host`"),
        (outbound, &["--allow-host", "*.test"], "`allow_host`"),
        (outbound, &["--allow-origin", "a.test"], "`allow_origin`"),
        (outbound, &["--allow-origin", "https://a.test/ui"], "`allow_origin`"),
        (outbound, &["--allow-origin", "https://a.test:443"], "`allow_origin`"),
        (outbound, &["--allow-origin", "https://a.test,https://b.test"], "`allow_origin`"),
        (outbound, &["--allow-request", "CONNECT /a"], "not a request to allow"),
        (outbound, &["--allow-user", "root,nobody"], "no such user"),
        (outbound, &["--allow-user", "0", "--allow-remote"], "`allow_user`"),
        ((&socket, outbound.1), &["--allow-user", "0"], "`allow_user`"),
        (inbound, &["--allow-peer", "any", "--allow-user", "0"], "`allow_user`"),
    ] {
        let ended = finish(&mut rig.command(listen, to, flags)).await;
        assert!(ended.code == 2 && ended.stderr.contains(why), "{flags:?}: {ended:?}");
    }
}
