//! Each of `check`'s questions against each kind of server, where the answer is yes, no and unknown.

use std::fs;

use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::check::{answers, check, faults, text};
use crate::support::front::{self, Front};
use crate::support::*;

const NAME: &str = "client.global.nomad";

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn no_cell_of_the_table_is_falsely_yes() {
    let (pki, other) = (Pki::new(), Authority::new("other CA"));
    let (mut nomad, mut consul, mut vault) = tokio::join!(
        NomadServer::start(&pki, Release::Current),
        ConsulAgent::start(&pki),
        VaultServer::start(&pki)
    );
    let shared = pki.identity("front.test");
    let nginx = front::nginx(&shared, "ssl_verify_client on; return 200;").await;
    let haproxy = front::haproxy(&shared, "verify required", "").await;
    let servers = [
        (format!("nomad://{}", nomad.address()), &nomad.identity),
        (format!("https://127.0.0.1:{}", nomad.http_port), &nomad.identity),
        (format!("consul://127.0.0.1:{}", consul.rpc_port), &consul.identity),
        (consul.url(), &consul.identity),
        (vault.url(), &vault.identity),
        (nginx.url.clone(), &shared),
        (haproxy.url.clone(), &shared),
    ]
    .map(|(url, identity)| (url, text(identity.cert())));
    let (ours, second) = (pki.identity(NAME), pki.identity(NAME));
    let stranger = CertDir::new(Writer::Rename, &other.issue(Leaf::new(NAME)), &pki.roots());
    let distrustful =
        CertDir::new(Writer::Rename, &other.issue(Leaf::new(NAME)), &other.root_pem());

    // Each question is put so that `yes` makes its answer yes, and `no` makes it no.
    let ask = async |url: &str, us: &CertDir, cert: &str, yes: &CertDir, no: &CertDir, ca: &str| {
        let mut command = with_files(&["check", "--timeout", "30s", "--connect", url], us);
        command.args(["--serves", cert, "--serves-ca", ca, "--trusts", ca, "--chains-to", ca]);
        command.arg("--accepts").arg(yes.cert()).arg("--accepts-key").arg(yes.key());
        command.arg("--refuses").arg(no.cert()).arg("--refuses-key").arg(no.key());
        let (code, report) = check(command).await;
        (code, QUESTIONS.map(|question| answers(&report, question)).concat())
    };
    let (own_ca, other_ca) = (text(ours.ca()), text(distrustful.ca()));
    for (url, cert) in &servers {
        let (code, said) = ask(url, &ours, cert, &second, &stranger, &own_ca).await;
        assert_eq!((code == 2, said.as_str()), (false, "yyyyyyyyy"), "{url}");
        let said = ask(url, &stranger, &text(ours.cert()), &stranger, &second, &other_ca).await;
        assert_eq!(said, (2, "ynynnnnnn".into()), "{url}");
        // What a server that we cannot verify says of us counts for nothing.
        let said = ask(url, &distrustful, cert, &second, &stranger, &own_ca).await;
        // Under TLS 1.3 its list of CAs comes before its certificate, and so is known.
        assert!(said.0 == 2 && ["n??y???y?", "n??yy??y?"].contains(&&*said.1), "{url}: {said:?}");
    }

    for process in [&mut nomad.process, &mut consul.process, &mut vault.process] {
        process.kill();
    }
    tokio::join!(nginx.stop(), haproxy.stop());
    for (url, cert) in &servers {
        let said = ask(url, &ours, cert, &second, &stranger, &own_ca).await;
        assert_eq!(said, (2, "?????????".into()), "{url}");
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_server_that_judges_after_the_handshake_is_never_taken_to_accept_a_stranger() {
    let (pki, other) = (Pki::new(), Authority::new("other CA"));
    let (shared, ours) = (pki.identity("front.test"), pki.identity(NAME));
    let stranger = CertDir::new(Writer::Rename, &other.issue(Leaf::new(NAME)), &other.root_pem());
    let own_page = "ssl_verify_client on; error_page 495 496 =403 @no; \
        location @no { return 403; } location / { return 200; }";
    let hangs_up = "ssl_verify_client optional_no_ca; if ($ssl_client_verify != SUCCESS) { return 444; } return 200;";
    let lenient = "verify optional crt-ignore-err all ca-ignore-err all";
    let denies = "http-request deny unless { ssl_c_used } { ssl_c_verify 0 }";
    // The answers are to `mutual`, `accepts`, `refuses` and `trusts`.
    let cases: [(Front, &str); 6] = [
        (front::nginx(&shared, own_page).await, "???n"),
        (front::nginx(&shared, hangs_up).await, "???n"),
        (front::haproxy(&shared, lenient, denies).await, "???n"),
        (front::nginx(&shared, "ssl_verify_client optional; return 200;").await, "nnyn"),
        (front::haproxy(&shared, "verify optional", "").await, "nnyn"),
        (front::nginx(&shared, "return 200;").await, "nyny"),
    ];
    let (cert, key) = (text(stranger.cert()), text(stranger.key()));
    for (index, (server, wanted)) in cases.iter().enumerate() {
        let mut command = with_files(&["check", "--connect", &server.url], &ours);
        command.args(["--accepts", &cert, "--accepts-key", &key, "--trusts", &text(stranger.ca())]);
        command.args(["--refuses", &cert, "--refuses-key", &key]);
        let (code, report) = check(command).await;
        let said = ["mutual", "accepts", "refuses", "trusts"].map(|it| answers(&report, it));
        assert_eq!((code, said.concat().as_str()), (2, *wanted), "case {index}");
        assert_eq!(answers(&report, "lets_us_in"), "y", "case {index}");
    }
    // It lets in a client with no certificate, and still refuses one from a CA that it lacks.
    let mut command = with_files(&["check", "--connect", &cases[4].0.url], &ours);
    command.arg("--trusts").arg(stranger.ca());
    assert_eq!(answers(&check(command).await.1, "trusts"), "?");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn nomads_refusal_of_a_name_does_not_show_that_a_ca_is_gone() {
    let pki = Pki::new();
    let nomad = NomadServer::start(&pki, Release::Current).await;
    let (ours, cli) = (pki.identity(NAME), pki.identity("cli.global.nomad"));
    let url = format!("nomad://{}", nomad.address());
    let mut command = with_files(&["check", "--connect", &url], &ours);
    command.arg("--refuses").arg(cli.cert()).arg("--refuses-key").arg(cli.key());
    assert_eq!(answers(&check(command).await.1, "refuses"), "?");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_vault_that_discovery_cannot_see_is_a_warning_until_the_user_says_there_is_none() {
    let pki = Pki::new();
    let (consul, vault) = tokio::join!(ConsulAgent::start(&pki), VaultServer::start(&pki));
    let ours = pki.identity("agent");
    fs::set_permissions(ours.key(), std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    let port: u16 = vault.url().rsplit_once(':').unwrap().1.parse().unwrap();
    let service = json!({"Name": "vault", "Address": "127.0.0.1", "Port": port});
    consul.put("agent/service/register", service).await;
    until("it is listed", async || consul.admin.catalog_service("vault").await.unwrap().len() == 1)
        .await;
    let blind = consul.create_token(r#"node_prefix "" { policy = "read" }"#).await;
    let run = async |token: &str, more: &[&str]| {
        let mut command: Command =
            with_files(&[&["check", "--discover", "--json"], more].concat(), &ours);
        command.arg("--trusts").arg(ours.ca());
        command.env("CONSUL_HTTP_ADDR", consul.url()).env("CONSUL_HTTP_TOKEN", token);
        let ended = command.output().await.unwrap();
        (ended.status.code().unwrap(), serde_json::from_slice::<Value>(&ended.stdout).unwrap())
    };
    let (code, report) = run(&blind, &[]).await;
    assert_eq!((code, faults(&report)), (1, vec!["unconfirmed"]), "{report}");
    assert!(report.to_string().contains("2 of Consul and 0 of Vault"), "{report}");
    assert_eq!(run(&blind, &["--no-vault"]).await.0, 0);
    let (code, report) = run(ConsulAgent::ROOT_TOKEN, &[]).await;
    assert_eq!((code, answers(&report, "trusts")), (0, "yyy".into()), "{report}");
}

const QUESTIONS: [&str; 9] = [
    "verifies",
    "lets_us_in",
    "mutual",
    "serves",
    "serves_ca",
    "trusts",
    "accepts",
    "chains_to",
    "refuses",
];
