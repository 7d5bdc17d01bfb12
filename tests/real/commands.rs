//! `freshtls call` and `freshtls check --connect`, as an operator types them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;
use tokio::process::Command;

use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn call_writes_and_reads_on_all_three_and_discovers_nomad() {
    let pki = Pki::new();
    let (consul, vault) = tokio::join!(ConsulAgent::start(&pki), VaultServer::start(&pki));
    let client = pki.identity("client.global.nomad");
    let config = NomadConfig::registered_in(&consul, &client);
    let nomad = NomadServer::start_with(&pki, &config).await;
    nomad.register_job("default", "web").await;
    vault.mount_kv("kv").await;
    until("Nomad is in Consul", async || {
        consul.admin.healthy_service("nomad").await.is_ok_and(|found| found.len() == 3)
    })
    .await;

    let call = async |arguments: &[&str]| {
        let mut command = with_files(&[&["call"], arguments].concat(), &client);
        command.env("CONSUL_HTTP_ADDR", consul.url()).env("VAULT_ADDR", vault.url());
        command.env("CONSUL_HTTP_TOKEN", ConsulAgent::ROOT_TOKEN);
        command.env("VAULT_TOKEN", &vault.root_token).env("NOMAD_TOKEN", NomadServer::ROOT_TOKEN);
        command.env("CONSUL_CLIENT_CERT", client.cert()).env("CONSUL_CLIENT_KEY", client.key());
        let (code, reply) = json_line(command.env("CONSUL_CACERT", client.ca())).await;
        assert_eq!(code, 0, "{arguments:?}");
        reply
    };
    assert_eq!(call(&["consul", "kv/mode", "--data", "[1]"]).await, true);
    assert_eq!(call(&["consul", "/v1/kv/mode?raw"]).await[0], 1);
    call(&["vault", "kv/data/app", "--data", r#"{"data": {"a": "b"}}"#]).await;
    assert_eq!(call(&["vault", "kv/data/app"]).await["data"]["data"]["a"], "b");
    let job = call(&["nomad", "Job.GetJob", "--data", r#"{"JobID": "web"}"#, "--discover"]).await;
    assert_eq!(job["Job"]["Datacenters"][0], "nowhere");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn check_tells_why_each_server_and_we_refuse_each_other() {
    let pki = Pki::new();
    let (consul, vault, nomad) = tokio::join!(
        ConsulAgent::start(&pki),
        VaultServer::start(&pki),
        NomadServer::start(&pki, Release::Current)
    );
    let rpc = format!("nomad://{}", nomad.address());
    let check = async |identity: &Identity, arguments: &[&str]| {
        let arguments = [&["check", "--json", "--connect"], arguments].concat();
        let (code, report) = json_line(&mut with_files(&arguments, identity)).await;
        let findings = report["identities"][0]["findings"].as_array().unwrap().iter();
        let critical = findings.filter(|finding| finding["severity"] == "critical");
        (code, critical.map(|finding| finding["fault"].clone()).collect::<Vec<_>>())
    };

    let (good, elsewhere) = (pki.identity("client.global.nomad"), Pki::new());
    fs::set_permissions(good.key(), Permissions::from_mode(0o600)).unwrap();
    let distrustful = elsewhere.identity("client.global.nomad");
    elsewhere.also_trust(&pki.roots());
    let stranger = elsewhere.identity("client.global.nomad");
    for url in [&consul.url(), &vault.url(), &rpc] {
        assert_eq!(check(&good, &[url]).await, (0, vec![]), "{url}");
        for (identity, arguments, fault) in [
            (&stranger, &[url.as_str()][..], "refused"),
            (&distrustful, &[url], "unknown_issuer"),
            (&good, &[url, "--server-name", "other.internal"], "name_mismatch"),
        ] {
            assert_eq!(check(identity, arguments).await, (2, vec![fault.into()]), "{url}");
        }
    }
    let (code, faults) = check(&pki.identity("cli.global.nomad"), &[&rpc]).await;
    assert!(code == 2 && faults.contains(&"nomad_name".into()), "{faults:?}");
}

async fn json_line(command: &mut Command) -> (i32, Value) {
    let output = soon("its exit", command.output()).await.unwrap();
    let line = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code().unwrap(), line)
}
