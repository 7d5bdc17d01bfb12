//! The alert rules and our metrics, as Prometheus's own tool judges them.

use std::process::Stdio;

use freshtls::Timestamp;
use freshtls::http::Client;
use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::support::*;

pub(crate) async fn promtool(arguments: &[&str], input: &str) {
    let mut command = Command::new("promtool");
    command.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("promtool is needed: install Debian's prometheus");
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = soon("promtool", child.wait_with_output()).await.unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}\n{input}", String::from_utf8_lossy(&said));
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn the_alert_rules_pass_their_tests() {
    promtool(&["test", "rules", "deploy/alerts.test.yml"], "").await;
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn our_metrics_are_well_formed_and_hold_all_that_the_alerts_read() {
    let ca = Authority::new("root").intermediate("a \"quoted\" \\ issuer");
    let server = StandIn::builder(Speaks::Http1, &ca).start().await;
    let dir = CertDir::new(Writer::Rename, &ca.issue(Leaf::client()), &ca.root_pem());
    let (crl, token) = (dir.path().join("crl.pem"), dir.path().join("token"));
    CertDir::replace(&crl, ca.crl(&[], Timestamp::from_unix(Timestamp::now().unix() + 3600)));
    CertDir::replace(&token, "a-token-for-the-test");
    let keys = freshtls::Keyloader::builder(dir.files()).start().await.unwrap();
    let get = async |address: &str, path: &str| {
        let client = Client::builder(&keys, format!("http://{address}")).build()?;
        client.get(path).await?.into_body().bytes(1 << 20).await
    };
    let [listen, of_proxy, of_call, of_check, of_renew] =
        [(); 5].map(|()| format!("127.0.0.1:{}", free_port()));
    let (url, token) = (server.url(), token.display().to_string());
    let start = |arguments: &[&str], metrics: &str| {
        let mut command = with_files(arguments, &dir);
        command.args(["--metrics", metrics]).arg("--crl").arg(&crl);
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let _proxy = start(&["proxy", "--listen", &listen, "--to", &url], &of_proxy);
    let call =
        ["call", "consul", "/v1/x", "--address", &url, "--every", "1s", "--token-file", &token];
    let _call = start(&call, &of_call);
    let _renew = start(&["renew", "--exec", "/bin/true"], &of_renew);
    let _check = start(&["check", "--connect", &url, "--every", "1s"], &of_check);
    until("renew has planned", async || {
        get(&of_renew, "/health").await.is_ok_and(|page| page.starts_with(b"ok"))
    })
    .await;
    until("it has checked", async || {
        get(&of_check, "/metrics").await.is_ok_and(|page| page.windows(6).any(|it| it == b"status"))
    })
    .await;
    eventually("the proxy forwards", async || get(&listen, "/").await).await;

    let mut all = String::new();
    for address in [&of_proxy, &of_call, &of_check, &of_renew] {
        let page = eventually("metrics are served", async || get(address, "/metrics").await).await;
        let page = std::str::from_utf8(&page).unwrap();
        promtool(&["check", "metrics"], page).await;
        all += page;
    }
    let words =
        include_str!("../../deploy/alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_');
    // `renew::alerts` has the one series that only an issued certificate has.
    let is_ours = |word: &&str| word.starts_with("freshtls_") && !word.contains("renew_due");
    for name in words.filter(is_ours) {
        let is_there = all.lines().any(|line| line.split(['{', ' ']).next() == Some(name));
        assert!(is_there, "{name} is not in:\n{all}");
    }
}
