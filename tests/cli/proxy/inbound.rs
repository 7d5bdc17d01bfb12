//! Routes with TLS in front of a plain backend, lists of requests, and the access log.

use base64::prelude::{BASE64_STANDARD, Engine};
use freshtls::testing::{Authority, Issued, Leaf, Speaks};

use super::inbound_rig::{Inbound, revoke};
use super::rig::{Rig, TCP};
use super::wire::{get, post};
use crate::support::{finish, freshtls};

fn client_cert(client: &Issued) -> String {
    format!(":{}:", BASE64_STANDARD.encode(client.certificate().der()))
}

#[tokio::test]
async fn no_client_can_forge_or_remove_client_cert() {
    let inbound = Inbound::start("https", &["--allow-peer", "any"]).await;
    let client = inbound.rig.ca.issue(Leaf::client());
    let (mut wire, _) = inbound.connect(&client).await;
    wire.send(
        "POST / HTTP/1.1\r\nHost: app.example\r\nClient-Cert: :forged:\r\nclient_cert: :forged:\r\n\
         Client-Cert-Chain: :forged:\r\nX-Forwarded-Client-Cert: forged\r\nConnection: client-cert\r\n\
         Trailer: client-cert\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nClient-Cert: :forged:\r\n\r\n",
    )
    .await;
    let seen = inbound.accept().await.message().await;
    assert_eq!(seen.headers("client-cert"), [client_cert(&client)]);
    assert_eq!((seen.header("host"), seen.body.as_str()), (Some("app.example"), "x"));
    assert!(!format!("{seen:?}").contains("forged"), "{seen:?}");
}

#[tokio::test]
async fn http2_clients_that_share_a_backend_connection_are_each_named() {
    let inbound = Inbound::start("https", &["--allow-peer", "any"]).await;
    let mut backend = None;
    for name in ["first", "second"] {
        let client = inbound.rig.ca.issue(Leaf::new(name));
        let mut tls = client.client_config(&inbound.rig.ca.root_pem());
        tls.alpn_protocols = vec![b"h2".into()];
        let http =
            reqwest::Client::builder().no_proxy().use_preconfigured_tls(tls).build().unwrap();
        let url = inbound.proxy.address.replace("127.0.0.1", "localhost");
        let reply =
            tokio::spawn(http.get(url).header("cookie", "a=1").header("cookie", "b=2").send());
        if backend.is_none() {
            backend = Some(inbound.accept().await);
        }
        let backend = backend.as_mut().unwrap();
        let seen = backend.message().await;
        assert_eq!(seen.headers("client-cert"), [client_cert(&client)]);
        assert_eq!(seen.headers("cookie"), ["a=1; b=2"]);
        backend.send("HTTP/1.1 302 Found\r\nContent-Length: 0\r\n\r\n").await;
        let reply = reply.await.unwrap().unwrap();
        assert_eq!((reply.status().as_u16(), reply.version()), (302, reqwest::Version::HTTP_2));
    }
}

#[tokio::test]
async fn only_allowed_peers_reach_the_backend_and_a_revoked_one_is_cut_off() {
    for front in ["https", "tls"] {
        let mut inbound = Inbound::start(front, &["--allow-peer", "web.test"]).await;
        let ca = &inbound.rig.ca;
        let (web, db) = (ca.issue(Leaf::new("web.test")), ca.issue(Leaf::new("db.test")));
        for stranger in [db, Authority::new("other").issue(Leaf::new("web.test"))] {
            let (mut wire, _) = inbound.connect(&stranger).await;
            assert_eq!(wire.rest().await, "");
        }
        let (mut wire, _) = inbound.connect(&web).await;
        wire.send(get("/first")).await;
        let mut backend = inbound.accept().await;
        assert_eq!(backend.head().await.first_line, "GET /first HTTP/1.1");
        backend.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\na").await;
        assert_eq!((wire.head().await.status(), wire.exactly(1).await.as_str()), (200, "a"));

        // A rotation cuts nothing.
        let next = inbound.rig.ca.issue(Leaf::server());
        inbound.rig.dir.rotate(&next);
        inbound.proxy.running.logged_line(next.serial()).await;
        backend.send("b").await;
        assert_eq!(wire.exactly(1).await, "b");
        assert_eq!(inbound.connect(&web).await.1, next.certificate().der().to_vec());

        revoke(&inbound.rig, &[&web]);
        assert!(inbound.proxy.running.logged_line("cutting off").await.contains(web.serial()));
        assert!(wire.breaks().await);
        assert_eq!(inbound.connect(&web).await.0.rest().await, "");
    }
}

#[tokio::test]
async fn an_inbound_route_that_is_not_safe_does_not_start() {
    let rig = Rig::new();
    let (https, local) = ("https://127.0.0.1:0", "http://127.0.0.1:1");
    for (listen, to, flags, why) in [
        (https, local, &[][..], "`allow_peer`"),
        (https, local, &["--allow-peer", "*.test"], "one whole DNS name"),
        (https, local, &["--allow-peer", "any", "--allow-peer", "a"], "`any` alone"),
        (https, "http://192.0.2.1:80", &["--allow-peer", "any"], "not on this machine"),
        (https, "tcp://127.0.0.1:1", &["--allow-peer", "any"], "leads to http://"),
        (TCP, local, &[], "listen on https://"),
        (TCP, "https://127.0.0.1:1", &["--allow-peer", "any"], "has peers to allow"),
        (TCP, "tls://127.0.0.1:1", &["--allow-request", "GET /"], "sees no requests"),
    ] {
        let ended = finish(&mut rig.command(listen, to, flags)).await;
        assert!(ended.code == 2 && ended.stderr.contains(why), "{why}: {ended:?}");
    }
    let mut no_ca = freshtls(&["proxy", "--listen", https, "--to", local, "--allow-peer", "any"]);
    let ended =
        finish(no_ca.arg("--cert").arg(rig.dir.cert()).arg("--key").arg(rig.dir.key())).await;
    assert!(ended.stderr.contains("the CA of its clients"), "{ended:?}");
}

#[tokio::test]
async fn only_listed_requests_pass() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http1).await;
    let rules = ["--allow-request", "GET /keys.json", "--allow-request", "GET /open/*"];
    let proxy = rig.proxy(TCP, &server.url(), &rules).await;
    let with =
        |header: &str| get("/keys.json").replace("\r\n\r\n", &format!("\r\n{header}\r\n\r\n"));
    let mut refused = vec![
        post("/keys.json", ""),
        with("X-HTTP-Method-Override: DELETE"),
        with("X-Original-URL: /v1/jobs"),
        with("Connection: upgrade\r\nUpgrade: websocket"),
    ];
    let paths = "/ /keys.json/ /keys.jsonx /Keys.json /open /opener /open/../v1 /open/%2e%2e/v1 \
        /open/..%2fv1 /open/%252e%252e/v1 /open/..;/v1 /open//v1 /open/a%5c..";
    refused.extend(paths.split(' ').map(get));
    for request in refused {
        proxy.connect().await.ask(&request).await.is(403, "`allow_request`");
    }
    let passed = ["/keys.json", "/open/a/b%20c"];
    for target in passed {
        proxy.connect().await.get(target).await.is(200, "");
    }
    assert_eq!(server.seen().iter().map(|seen| &seen.target).collect::<Vec<_>>(), passed);
}

#[tokio::test]
async fn the_access_log_names_the_request_and_its_peer_and_no_secret() {
    let mut inbound = Inbound::start("https", &["--allow-peer", "any", "--access-log"]).await;
    let client = inbound.rig.ca.issue(Leaf::new("web.test"));
    let (mut wire, _) = inbound.connect(&client).await;
    let target = "/v1/auth/token/lookup/hvs%2eCAESIhunter2hunter2hunter2hunter2/%0a?token=hunter2";
    wire.send(post(target, "hunter2").replace("Host:", "X-Vault-Token: hunter2\r\nHost:")).await;
    let mut backend = inbound.accept().await;
    backend.message().await;
    backend.send("HTTP/1.1 418 Teapot\r\nContent-Length: 7\r\n\r\nhunter2").await;
    let line = inbound.proxy.running.logged_line("POST").await;
    for part in ["/v1/auth/token/lookup/", "418", "web.test", client.serial()] {
        assert!(line.contains(part) && !line.contains("hunter2"), "{part}: {line}");
    }
    wire.message().await.is(418, "hunter2");
}

#[tokio::test]
async fn a_backend_learns_the_true_address_and_scheme_whatever_the_client_claims() {
    let inbound = Inbound::start("https", &["--allow-peer", "any"]).await;
    let (mut wire, _) = inbound.connect(&inbound.rig.ca.issue(Leaf::client())).await;
    wire.send(
        "GET / HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: forged\r\nX-Forwarded-For: forged\r\n\
         x_forwarded_for: forged\r\nForwarded: for=forged\r\nX-Forwarded-Proto: forged\r\n\
         X-Forwarded-Host: forged\r\nX-Real-IP: forged\r\nConnection: forwarded\r\n\r\n",
    )
    .await;
    let seen = inbound.accept().await.message().await;
    assert_eq!(seen.headers("x-forwarded-for"), ["127.0.0.1"]);
    assert_eq!(seen.headers("x-forwarded-proto"), ["https"]);
    assert_eq!(seen.headers("forwarded"), ["for=127.0.0.1;proto=https"]);
    assert!(!format!("{seen:?}").contains("forged"), "{seen:?}");
}

#[tokio::test]
async fn a_backend_gets_the_host_of_an_absolute_target_without_its_user() {
    let inbound = Inbound::start("https", &["--allow-peer", "any"]).await;
    let mut wire = inbound.client().await;
    wire.send("GET https://user:secret@api:8443/a HTTP/1.1\r\nHost: other\r\n\r\n").await;
    let seen = inbound.accept().await.message().await;
    assert_eq!(seen.headers("host"), ["api:8443"]);
    assert!(!format!("{seen:?}").contains("secret"), "{seen:?}");
}

#[tokio::test]
async fn a_rule_can_forbid_or_fix_the_query() {
    let rig = Rig::new();
    let server = rig.server(Speaks::Http2).await;
    for (rule, passed, refused) in [
        ("GET /p", &["/p"][..], &["/q", "/p?recurse"][..]),
        ("GET /p/*", &["/p/a"], &["/p/a?recurse"]),
        ("GET /p?*", &["/p", "/p?keys"], &["/q"]),
        ("GET /p?", &["/p"], &["/p?keys", "/p?a=1", "/p?;keys"]),
        (
            "GET /p?raw&index=*",
            &["/p?raw", "/p?raw&index=7", "/p?index=7&raw"],
            &["/p", "/p?index=7", "/p?raw&keys", "/p?raw=1", "/p?raw&index=7;keys", "/p?r%61w"],
        ),
    ] {
        let proxy = rig.proxy(TCP, &server.url(), &["--allow-request", rule]).await;
        for target in passed {
            proxy.connect().await.get(target).await.is(200, "");
        }
        for target in refused {
            proxy.connect().await.get(target).await.is(403, "`allow_request`");
        }
        assert_eq!(Vec::from_iter(server.take_seen().into_iter().map(|it| it.target)), passed);
    }
}
