//! `freshtls check` on running servers: did a reload take, and is a CA rotation safe?

use std::fs;
use std::path::Path;

use freshtls::testing::{Authority, CertDir, Issued, Leaf, Writer};
use serde_json::Value;
use tokio::process::Command;

use crate::support::*;

/// The exit code and the report. The text form is printed, for docs/rotating-a-ca.md.
pub(crate) async fn check(mut command: Command) -> (i32, Value) {
    command
        .env("NOMAD_TOKEN", NomadServer::ROOT_TOKEN)
        .env("CONSUL_HTTP_TOKEN", ConsulAgent::ROOT_TOKEN);
    println!("{}", String::from_utf8_lossy(&command.output().await.unwrap().stdout));
    let ended = command.arg("--json").output().await.unwrap();
    (
        ended.status.code().unwrap(),
        serde_json::from_slice(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}")),
    )
}

fn each<'a>(report: &'a Value, part: &'a str) -> impl Iterator<Item = &'a Value> {
    report["identities"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(move |identity| identity[part].as_array().unwrap())
}

pub(crate) fn faults(report: &Value) -> Vec<&str> {
    let all = each(report, "findings").filter(|finding| finding["severity"] != "note");
    all.map(|finding| finding["fault"].as_str().unwrap())
        .filter(|fault| *fault != "key_exposed")
        .collect()
}

/// A letter for each server: yes, no or unknown.
pub(crate) fn answers(report: &Value, question: &str) -> String {
    let letter = |server: &Value| {
        server["answers"][question].as_bool().map_or('?', |is_so| if is_so { 'y' } else { 'n' })
    };
    each(report, "servers").map(letter).collect()
}

pub(crate) fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_nomad_that_was_not_signalled_is_stale_and_its_consul_client_likely_stays_so() {
    let pki = Pki::new();
    let (consul, for_consul) = (ConsulAgent::start(&pki).await, pki.identity("agent"));
    let mut nomad =
        NomadServer::start_with(&pki, &NomadConfig::registered_in(&consul, &for_consul)).await;
    let config = text(nomad.process.dir().join("config.hcl"));
    let run = async |more: &[&str]| {
        check(freshtls(&[&["check", "--nomad-config", &config], more].concat())).await
    };
    let (_, report) = run(&[]).await;
    assert_eq!(
        (faults(&report), answers(&report, "serves"), answers(&report, "lets_us_in")),
        (vec![], "yy?".into(), "yyy".into())
    );

    pki.renew(&nomad.identity);
    let (code, report) = run(&[]).await;
    assert_eq!((code, faults(&report)), (2, vec!["stale", "stale"]));
    assert_eq!(faults(&run(&["--grace", "1h"]).await.1), [""; 0]);
    let mut by_hand =
        with_files(&["check", "--connect", &format!("nomad://{}", nomad.address())], &for_consul);
    by_hand.arg("--serves").arg(nomad.identity.cert());
    assert!(faults(&check(by_hand).await.1).contains(&"stale"));

    pki.renew(&for_consul);
    nomad.process.sighup();
    until("only its Consul client is behind", async || {
        faults(&run(&[]).await.1) == ["likely_stale"]
    })
    .await;
    nomad.restart().await;
    until("it has registered itself", async || {
        consul.admin.catalog_service("nomad").await.unwrap().len() == 3
    })
    .await;
    let (_, report) = run(&["--discover"]).await;
    let urls: Vec<_> =
        each(&report, "servers").map(|server| server["url"].as_str().unwrap()).collect();
    assert_eq!((faults(&report), answers(&report, "mutual")), (vec![], "yyyy".into()), "{urls:?}");
    assert!(urls[3].starts_with("consul://"), "{urls:?}");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn discovery_finds_every_server_and_a_dead_one_is_never_safe() {
    let pki = Pki::new();
    let mut servers = NomadServer::start_cluster(&pki, &NomadConfig::default(), 3).await;
    let (cli, seed) =
        (pki.identity("client.global.nomad"), format!("nomad://{}", servers[0].address()));
    let command = || {
        with_files(&["check", "--discover", "--connect", &seed, "--trusts", &text(cli.ca())], &cli)
    };
    assert_eq!(answers(&check(command()).await.1, "trusts"), "yyy");
    let no_token = String::from_utf8(command().output().await.unwrap().stdout).unwrap();
    assert!(no_token.starts_with("CRITICAL: cannot discover"), "{no_token}");
    servers[2].process.kill();
    eventually("the dead one shows", async || {
        let (code, report) = check(command()).await;
        let said = answers(&report, "trusts");
        (code == 2 && said.len() == 3 && said.matches('?').count() == 1).then_some(()).ok_or(report)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn consuls_grpc_and_rpc_ports_let_us_in_and_show_their_certificates() {
    let (pki, grpc) = (Pki::new(), free_port());
    let extra = format!("ports {{ grpc = {grpc} }}\nconnect {{ enabled = true }}");
    let consul =
        ConsulAgent::start_with(&pki, ConsulConfig { extra: &extra, ..Default::default() }).await;
    let (ours, rpc) = (pki.identity("agent"), consul.rpc_port);
    for url in [
        format!("https://127.0.0.1:{grpc}"),
        format!("tls://127.0.0.1:{grpc}"),
        format!("tls://localhost:{rpc}"),
        format!("consul://127.0.0.1:{rpc}"),
        consul.url(),
    ] {
        let (_, report) = check(with_files(
            &["check", "--connect", &url, "--serves", &text(consul.identity.cert())],
            &ours,
        ))
        .await;
        // This Consul's gRPC port asks for no certificate, whatever `verify_incoming` says.
        let open = Vec::from_iter(url.ends_with(&format!(":{grpc}")).then_some("accepts_anybody"));
        assert_eq!(
            (faults(&report), answers(&report, "serves"), answers(&report, "lets_us_in")),
            (open, "y".into(), "y".into()),
            "{url}"
        );
    }
    let stranger =
        CertDir::new(Writer::Rename, &Authority::new("other").issue(Leaf::client()), &pki.roots());
    let (_, report) =
        check(with_files(&["check", "--connect", &format!("tls://127.0.0.1:{rpc}")], &stranger))
            .await;
    assert_eq!(answers(&report, "lets_us_in"), "n");
}

/// The steps of docs/rotating-a-ca.md.
#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn each_gate_of_a_ca_rotation_says_no_and_then_yes() {
    let (pki, new) = (Pki::new(), Authority::new("New CA"));
    let (mut nomad, mut consul, mut vault) = tokio::join!(
        NomadServer::start(&pki, Release::Current),
        ConsulAgent::start(&pki),
        VaultServer::start(&pki)
    );
    let issue = |name: &str| -> Issued { new.issue(Leaf::new(name).name("127.0.0.1")) };
    let (ours, old) = (pki.identity("client.global.nomad"), pki.identity("client.global.nomad"));
    let candidate = CertDir::new(Writer::Rename, &issue("client.global.nomad"), &new.root_pem());
    let (new_ca, both) = (text(candidate.ca()), pki.roots() + &new.root_pem());
    let urls = [
        format!("nomad://{}", nomad.address()),
        format!("https://127.0.0.1:{}", nomad.http_port),
        consul.url(),
        format!("consul://127.0.0.1:{}", consul.rpc_port),
        vault.url(),
    ];
    let says = async |question: &str, flags: &[&str], wanted: &str| {
        eventually(&format!("{question} is {wanted}"), async || {
            let mut command = with_files(&[&["check"], flags].concat(), &ours);
            command.args(urls.iter().map(|url| format!("--connect={url}")));
            let (code, report) = check(command).await;
            (answers(&report, question) == wanted && (code == 2) == wanted.contains('n'))
                .then_some(())
                .ok_or(report)
        })
        .await;
    };
    let (cert, key) = (text(candidate.cert()), text(candidate.key()));
    let (hint, proof) = (["--trusts", &new_ca], ["--accepts", &cert, "--accepts-key", &key]);
    says("trusts", &hint, "nnnnn").await;
    says("accepts", &proof, "nnnnn").await;
    for identity in [&nomad.identity, &consul.identity, &vault.identity, &ours] {
        identity.set_ca(&both);
    }
    for process in [&mut nomad.process, &mut consul.process, &mut vault.process] {
        process.sighup();
    }
    says("trusts", &hint, "yyyyn").await;
    let (_, report) = check(with_files(
        &["check", "--connect", &vault.url(), "--serves", &text(vault.identity.cert())],
        &ours,
    ))
    .await;
    assert_eq!((faults(&report), answers(&report, "serves_ca")), (vec!["stale"], "n".into()));
    vault.restart().await;
    says("trusts", &hint, "yyyyy").await;
    says("accepts", &proof, "yyyyy").await;

    says("chains_to", &["--chains-to", &new_ca], "nnnnn").await;
    nomad.identity.rotate(&issue("server.global.nomad"));
    consul.identity.rotate(&issue("server.dc1.consul"));
    vault.identity.rotate(&issue("vault.test"));
    ours.rotate(&issue("client.global.nomad"));
    for process in [&mut nomad.process, &mut consul.process, &mut vault.process] {
        process.sighup();
    }
    says("chains_to", &["--chains-to", &new_ca], "yyyyy").await;

    let (cert, key) = (text(old.cert()), text(old.key()));
    let retired = ["--refuses", &cert, "--refuses-key", &key];
    says("refuses", &retired, "nnnnn").await;
    for identity in [&nomad.identity, &consul.identity, &vault.identity, &ours] {
        identity.set_ca(&fs::read_to_string(&new_ca).unwrap());
    }
    for process in [&mut nomad.process, &mut consul.process, &mut vault.process] {
        process.sighup();
    }
    says("refuses", &retired, "yyyyn").await;
    vault.restart().await;
    says("refuses", &retired, "yyyyy").await;
}
