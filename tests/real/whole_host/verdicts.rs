//! What `check` says of Consul, Vault and `renew`, from a container, and from a laptop.

use std::fs;

use tokio::process::Command;

use super::host::*;
use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn each_server_and_renew_are_found_and_judged() {
    if !in_namespace("whole_host::verdicts::each_server_and_renew_are_found_and_judged").await {
        return;
    }
    assert_verdict(3, "no agent is seen on this host").await;
    let pki = Pki::new();
    let mut consul =
        ConsulAgent::start_with(&pki, ConsulConfig { acl: Acl::Off, ..Default::default() }).await;
    hide_key(&consul.identity);
    // Its clients have another CA than the one that has issued its certificate.
    let (public, client) = (Pki::named("public"), private(&pki, "vault"));
    let served = private(&public, "vault.test");
    let mut vault = Process::start(
        Release::Current,
        "vault",
        &["server", "-config=config.hcl"],
        |_| {
            let [cert, key, ca] = [client.cert(), client.key(), client.ca()];
            format!(
                "disable_mlock = true\napi_addr = \"https://127.0.0.1:8200\"\n\
             storage \"consul\" {{\naddress = \"127.0.0.1:8501\"\nscheme = \"https\"\n\
             tls_cert_file = {cert:?}\ntls_key_file = {key:?}\ntls_ca_file = {ca:?}\n}}\n\
             listener \"tcp\" {{\ntls_cert_file = {:?}\ntls_key_file = {:?}\ntls_client_ca_file = {ca:?}\n\
             tls_require_and_verify_client_cert = true\n}}",
                served.cert(),
                served.key()
            )
        },
    );
    let check = &mut freshtls(&["check"]);
    let said = until_verdict(check, 0, "Vault (process").await;
    for port in ["https://127.0.0.1:8200", "https://127.0.0.1:8501", "consul://127.0.0.1:8300"] {
        assert!(said.contains(port), "{said}");
    }

    renew(&pki, &consul.identity);
    assert_verdict(2, "127.0.0.1:8501 presents serial").await;
    consul.process.sighup();
    until_verdict(check, 0, "OK").await;
    renew(&public, &served);
    assert_verdict(2, "127.0.0.1:8200 presents serial").await;
    vault.sighup();
    until_verdict(check, 0, "OK").await;

    let mut command =
        with_files(&["renew", "--exec", "/bin/false", "--metrics", "127.0.0.1:9470"], &served);
    let mut renewer = Running::start(&mut command);
    until_verdict(check, 1, "reports of default: the command \"/bin/false\" has ended").await;
    renewer.terminate().await;
    renew(&pki, &client);
    assert_verdict(1, "Vault (process").await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn from_a_container_the_ports_are_asked_and_the_rest_is_unconfirmed() {
    if !in_namespace(
        "whole_host::verdicts::from_a_container_the_ports_are_asked_and_the_rest_is_unconfirmed",
    )
    .await
    {
        return;
    }
    let pki = Pki::new();
    let _consul = ConsulAgent::start(&pki).await;
    let (mut host, client) = (Host::new(&pki), private(&pki, "client"));
    let base = fs::read_to_string(host.path("nomad.d/base.hcl")).unwrap();
    host.write("nomad.d/base.hcl", &base.replace(&format!("{TEMPLATE:?}"), "\"127.0.0.1\""));
    let block = format!("address = \"127.0.0.1:8501\"\nssl = true\n{}", client.hcl());
    host.write("nomad.d/consul.hcl", &format!("consul {{\n{block}\n}}"));
    let check = &mut Command::new("unshare");
    check.args(["--pid", "--fork", "--mount-proc", env!("CARGO_BIN_EXE_freshtls"), "check"]);
    check.arg(host.path("nomad.d"));
    until_verdict(check, 0, "Nomad is not running here").await;
    host.start_nomad(&[], &[]).await;
    until_verdict(check, 1, "its process cannot be seen from here").await;
    renew(&pki, &host.own);
    until_verdict(check, 2, "127.0.0.1:4646 presents serial").await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn on_a_laptop_the_verdict_is_whether_nomad_works() {
    if !in_namespace("whole_host::verdicts::on_a_laptop_the_verdict_is_whether_nomad_works").await {
        return;
    }
    let pki = Pki::new();
    let mut host = Host::new(&pki);
    host.start_nomad(&[], &[]).await;
    let (person, stranger) =
        (private(&pki, "cli.global.nomad"), private(&Pki::named("other"), "cli"));
    let text = |path: std::path::PathBuf| path.display().to_string();
    let [ca, cert, key] = [person.ca(), person.cert(), person.key()].map(text);
    let [other_ca, other_cert, other_key] =
        [stranger.ca(), stranger.cert(), stranger.key()].map(text);
    let address = "https://127.0.0.1:4646";
    for (address, ca, cert, key, name, works) in [
        (address, &*ca, &*cert, &*key, "", true),
        (address, &ca, &cert, &key, "server.global.nomad", true),
        (address, &ca, &cert, &key, "another.name", false),
        (address, &other_ca, &cert, &key, "", false),
        (address, "", &cert, &key, "", false),
        (address, &ca, &other_cert, &other_key, "", false),
        (address, &ca, "", "", "", false),
        ("http://127.0.0.1:4646", &ca, &cert, &key, "", false),
        ("https://127.0.0.1:4999", &ca, &cert, &key, "", false),
    ] {
        let variables = [
            ("NOMAD_ADDR", address),
            ("NOMAD_CACERT", ca),
            ("NOMAD_CLIENT_CERT", cert),
            ("NOMAD_CLIENT_KEY", key),
            ("NOMAD_TLS_SERVER_NAME", name),
        ];
        let mut nomad = Command::new(Release::Current.find("nomad"));
        let official = run(nomad.arg("status").env_clear().envs(variables)).await;
        let mut check = Command::new("unshare");
        check.args(["--pid", "--fork", "--mount-proc", env!("CARGO_BIN_EXE_freshtls"), "check"]);
        let ours = run(check.envs(variables)).await;
        assert_eq!(
            [official.code == 0, ours.code == 0],
            [works; 2],
            "{variables:?}\n{}",
            ours.said
        );
        assert!(!ours.said.contains("client.global.nomad"), "{}", ours.said);
        if works {
            let fleet = run(check.arg("--discover")).await;
            assert!(fleet.code == 0 && fleet.said.contains("1 of Nomad"), "{}", fleet.said);
        }
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_token_of_vault_login_is_used_and_judged() {
    if !in_namespace("whole_host::verdicts::the_token_of_vault_login_is_used_and_judged").await {
        return;
    }
    let pki = Pki::new();
    let (vault, person) = (VaultServer::start(&pki).await, private(&pki, "person"));
    hide_key(&vault.identity);
    let home = tempfile::tempdir().unwrap();
    let command = |arguments: &[&str]| {
        let mut command = freshtls(arguments);
        command
            .env("HOME", home.path())
            .env("VAULT_ADDR", vault.url())
            .env("VAULT_CACERT", person.ca());
        command.env("VAULT_CLIENT_CERT", person.cert()).env("VAULT_CLIENT_KEY", person.key());
        command
    };
    for (token, works) in [(&*vault.root_token, true), ("hvs.gone", false)] {
        fs::write(home.path().join(".vault-token"), token).unwrap();
        let called = run(&mut command(&["call", "vault", "sys/mounts"])).await;
        let checked = run(&mut command(&["check"])).await;
        assert_eq!([called.code == 0, checked.code == 0], [works; 2], "{called:?} {checked:?}");
        assert_eq!(checked.said.contains("vault login"), !works, "{}", checked.said);
    }
}
