use freshtls::testing::{Answer, Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use rustix::process::Signal;

use crate::support::{Running, finish, freshtls, plain_get, until, with_files};

#[tokio::test]
async fn a_repeating_call_follows_rotations_survives_sighup_and_stops_cleanly() {
    for (product, speaks, target) in [
        ("consul", Speaks::Http2, "/v1/x"),
        ("vault", Speaks::Http1, "x"),
        ("nomad", Speaks::NomadRpc, "Status.Leader"),
    ] {
        let ca = Authority::new("ca");
        let server = StandIn::builder(speaks, &ca).start().await;
        let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
        let address = if product == "nomad" { server.address().to_string() } else { server.url() };
        let arguments = [
            "call",
            product,
            target,
            "--address",
            &address,
            "--every",
            "10ms",
            "--metrics",
            "127.0.0.1:0",
        ];
        let mut running = Running::start(&mut with_files(&arguments, &dir));
        let metrics = running.logged("metrics are at http://").await;
        let next = ca.issue(Leaf::client());
        dir.rotate(&next);
        running.signal(Signal::HUP);
        until("the server sees the new serial", async || {
            server.last_serial().as_deref() == Some(next.serial())
        })
        .await;
        let page = plain_get(&metrics, "/metrics").await;
        assert!(
            page.contains(&format!("freshtls_generation{{identity=\"{product}\"}} 2"))
                && page.contains(next.serial()),
            "{page}"
        );
        running.signal(Signal::TERM);
        assert_eq!(running.exit_code().await, Some(0));
    }
}

#[tokio::test]
async fn replies_are_lines_and_the_exit_code_tells_of_any_failure() {
    let ca = Authority::new("ca");
    let answer = async |seen: freshtls::testing::Seen| match seen.target.as_str() {
        "/v1/bad" => Answer::error(403, "ACL not found: hunter2"),
        _ => Answer::error(200, "{\n  \"a\": 1\n}\n"),
    };
    let server = StandIn::builder(Speaks::Http1, &ca).handler(answer).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let url = server.url();

    let good = finish(&mut with_files(
        &["call", "consul", "kv/a", "--address", &url, "--data", "[1]", "--count", "2"],
        &dir,
    ))
    .await;
    assert_eq!(
        (good.code, good.stdout.as_str(), good.stderr.as_str()),
        (0, "{\"a\":1}\n{\"a\":1}\n", "")
    );
    let seen = server.take_seen();
    assert_eq!(
        (seen[1].method.as_str(), &seen[1].body[..], seen[1].connection),
        ("PUT", &b"[1]"[..], 1)
    );

    let bad = finish(
        with_files(&["call", "consul", "bad", "--log-level", "trace"], &dir)
            .env("CONSUL_HTTP_ADDR", &url)
            .env("CONSUL_HTTP_TOKEN", "hunter2"),
    )
    .await;
    assert_eq!((bad.code, bad.stdout.as_str()), (1, ""));
    assert_eq!(server.seen()[0].headers["x-consul-token"], "hunter2");
    assert!(
        bad.stderr.contains("ACL not found") && !bad.stderr.contains("hunter2"),
        "{}",
        bad.stderr
    );
}

#[tokio::test]
async fn mistakes_in_the_arguments_exit_with_2() {
    let ca = Authority::new("ca");
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    for arguments in [
        &["call", "consul", "x", "--address", "ftp://x"][..],
        &["call", "consul", "x", "--every", "0s"],
        &["call", "consul", "x", "--every", "18446744073709551615s1000ms"],
        &["call", "nomad", "Status.Ping"],
        &["call", "nomad", "Status.Ping", "--address", "127.0.0.1:1", "--data", "{"],
    ] {
        assert_eq!(finish(&mut with_files(arguments, &dir)).await.code, 2, "{arguments:?}");
    }
    let missing = finish(&mut freshtls(&[
        "call",
        "vault",
        "x",
        "--address",
        "https://127.0.0.1:1",
        "--ca",
        "/no/such.pem",
    ]))
    .await;
    assert!(missing.code == 1 && missing.stderr.contains("/no/such.pem"), "{missing:?}");
}

#[tokio::test]
async fn a_system_proxy_is_never_used() {
    let ca = Authority::new("ca");
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let proxy = StandIn::builder(Speaks::Http1, &ca).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let mut command = with_files(&["call", "vault", "x", "--address", &server.url()], &dir);
    for name in ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "VAULT_PROXY_ADDR"] {
        command.env(name, format!("http://{}", proxy.address()));
    }
    let ended = finish(&mut command).await;
    ended.assert_code(0);
    assert_eq!((server.seen().len(), proxy.accepted_connections()), (1, 0));
    assert!(ended.stderr.contains("VAULT_PROXY_ADDR"), "{ended:?}");
}

#[tokio::test]
async fn a_call_that_a_signal_cuts_short_is_no_success() {
    use futures_util::{StreamExt, stream};
    let ca = Authority::new("ca");
    let endless = async |_| Answer::stream(stream::iter(["part".into()]).chain(stream::pending()));
    let server = StandIn::builder(Speaks::Http2, &ca).handler(endless).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let url = server.url();
    for flags in [&["--raw"][..], &[], &["--raw", "--every", "1s"]] {
        for signal in [Signal::TERM, Signal::INT] {
            let call = ["call", "consul", "/v1/snapshot", "--address", &url];
            let mut running = Running::start(&mut with_files(&[&call, flags].concat(), &dir));
            until("it has asked", async || !server.take_seen().is_empty()).await;
            running.signal(signal);
            running.logged_line("stopped before").await;
            assert_eq!(running.exit_code().await, Some(1), "{flags:?}");
        }
    }
}
