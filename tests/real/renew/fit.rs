//! A host keeps its file names, its programs and its way of logging in.

use std::fs;
use std::os::unix::fs::MetadataExt;

use freshtls::{Certificate, Files, Keyloader};
use serde_json::json;
use tokio::process::Command;

use super::rig::*;
use super::servers::Nomad;
use crate::support::*;

const NAMES: [&str; 3] = ["server.pem", "server-key.pem", "nomad-ca.pem"];

async fn leaf_of(rig: &Rig, directory: &str) -> Certificate {
    let [cert, key, ca] = NAMES.map(|name| rig.path(directory).join(name));
    let load = async || Keyloader::builder(Files::new(&cert, &key, &ca)).start().await;
    eventually("the files load", load).await.current().leaf().unwrap().clone()
}

/// It writes [`NAMES`] to `out`.
fn vault_agent(rig: &Rig) -> Process {
    let (url, out, token) = (rig.vault.url(), rig.path("out"), rig.path("token"));
    let (cert, key, ca) = (rig.bootstrap.cert(), rig.bootstrap.key(), rig.bootstrap.ca());
    let mut config = format!(
        r#"vault {{ address = "{url}", ca_cert = {ca:?}, client_cert = {cert:?}, client_key = {key:?} }}
        auto_auth {{
            method "token_file" {{ config = {{ token_file_path = {token:?} }} }}
        }}
        "#
    );
    let issue = r#"secret "pki/issue/ec" "common_name=server.global.nomad" "alt_names=localhost" "ip_sans=127.0.0.1""#;
    for (name, field) in NAMES.into_iter().zip(["certificate", "private_key", "issuing_ca"]) {
        let text = format!("{{{{ with {issue} }}}}{{{{ .Data.{field} }}}}{{{{ end }}}}");
        let path = out.join(name);
        config += &format!("template {{ destination = {path:?}, contents = {text:?} }}\n");
    }
    Process::start(Release::Current, "vault", &["agent", "-config=config.hcl"], |_| config)
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_host_moves_from_vault_agent_with_the_printed_config_and_a_new_host_takes_the_same() {
    let rig = Rig::new().await;
    rig.write("token", &rig.vault.root_token);
    let agent = vault_agent(&rig);
    let before = leaf_of(&rig, "out").await;
    let nomad = Nomad::reading(&rig, NAMES).await;
    let nomads_config = fs::read(rig.path("out/nomad.hcl")).unwrap();

    let pid_file = nomad.process.pid_file().display().to_string();
    let out = rig.path("out").display().to_string();
    let mut print = freshtls(&["renew", "--print-config", "--nomad-config", &out]);
    let printed = print.args(["--pid-file", &pid_file]).output().await.unwrap();
    assert!(printed.status.success(), "{printed:?}");
    let config = format!("vault_pki = \"pki/ec\"\n{}", String::from_utf8_lossy(&printed.stdout));
    rig.write("renew.toml", &config);
    drop(agent);

    rig.once("--config renew.toml", 0, &[]).await;
    assert_eq!(leaf_of(&rig, "out").await, before, "{config}");
    rig.once("--config renew.toml --force", 0, &["each listener serves"]).await;
    let after = leaf_of(&rig, "out").await;
    assert_ne!(after, before);
    assert_eq!(after.names(), before.names());
    assert_eq!(fs::read(rig.path("out/nomad.hcl")).unwrap(), nomads_config);

    rig.write("new.toml", &config.replace(&out, "new"));
    ends_with(&mut rig.renew("--config new.toml --write-only"), 0, &[]).await;
    assert_eq!(leaf_of(&rig, "new").await.names(), before.names());
    assert_eq!(fs::metadata(rig.path("new").join(NAMES[1])).unwrap().mode() & 0o077, 0);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn haproxy_starts_from_the_bundle_and_openssl_reads_the_keystore() {
    let rig = Rig::new().await;
    rig.write("password", "open sesame\n");
    let names = "--bundle-name both.pem --pkcs12-name store.p12 --pkcs12-password-file password";
    let mut first_run = rig.renew(&format!("{WEB} --alt-name 127.0.0.1 {names} --write-only"));
    ends_with(&mut first_run, 0, &[]).await;

    let (port, bundle) = (free_port(), rig.path("out/both.pem").display().to_string());
    let config = format!(
        "global\nmaxconn 16\nfrontend web\nmode http\ntimeout client 30s\n\
         bind 127.0.0.1:{port} ssl crt {bundle}\nhttp-request return status 200\n"
    );
    rig.write("haproxy.cfg", &config);
    let mut haproxy = Command::new("haproxy");
    let _haproxy =
        Running::start(haproxy.arg("-f").arg(rig.path("haproxy.cfg")).kill_on_drop(true));
    let (ca, url) = (rig.path("out/ca.pem"), format!("https://127.0.0.1:{port}"));
    let arguments = ["--cacert", ca.to_str().unwrap(), &url];
    eventually("haproxy serves it", async || curl(&arguments).await).await;

    let mut openssl = Command::new("openssl");
    openssl.args(["pkcs12", "-nodes", "-passin", "pass:open sesame", "-in"]);
    openssl.arg(rig.path("out/store.p12")).arg("-out").arg(rig.path("unpacked.pem"));
    ends_with(&mut openssl, 0, &[]).await;
    let files = Files::new(rig.path("unpacked.pem"), rig.path("unpacked.pem"), ca);
    let unpacked = Keyloader::builder(files).start().await.unwrap().current();
    assert_eq!(unpacked.leaf(), Some(&rig.leaf("out").await));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vault_login_by_another_method_gives_the_token_for_all_tables() {
    let rig = Rig::new().await;
    rig.allow_only("signs", &["pki/sign/ec"]).await;
    rig.vault.post("sys/auth/userpass", json!({"type": "userpass"})).await;
    let user = json!({"password": "word", "token_policies": "signs"});
    rig.vault.post("auth/userpass/users/host", user).await;
    let vault = Release::Current.find("vault").display().to_string();
    let login = format!("{vault} login -method=userpass -token-only username=host password=word");
    rig.write_config(&["one", "two"], "");
    let tables = fs::read_to_string(rig.path("renew.toml")).unwrap();
    rig.write("renew.toml", &format!("vault_token_command = {login:?}\n{tables}"));
    let mut command = rig.renew("--config renew.toml --once");
    let said = ends_with(command.env_remove("VAULT_TOKEN").env("HOME", rig.path("")), 0, &[]).await;
    assert!(!said.contains("hvs."), "{said}");
    assert_eq!(rig.requests_to("auth/userpass/login/host"), 1);
    assert_eq!(rig.requests_to("pki/sign/ec"), 2);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_certificate_needs_no_common_name() {
    let rig = Rig::new().await;
    rig.set_role(json!({"require_cn": false})).await;
    for _ in 0..2 {
        rig.once("--vault-pki pki/ec --out out", 0, &[]).await;
    }
    assert_eq!(rig.leaf("out").await.subject(), "");
    assert_eq!(rig.requests_to("pki/sign/ec"), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_single_use_secret_id_is_enough_for_a_first_boot_and_the_unit() {
    let rig = Rig::new().await;
    rig.allow_approle(json!({"secret_id_num_uses": 1})).await;
    let flags = format!("{WEB} {APPROLE}");
    ends_with(rig.renew(&flags).arg("--write-only"), 0, &[]).await;
    let first = rig.leaf("out").await;
    let daemon = Daemon::start(rig.renew(&flags).arg("--force"));
    rig.leaf_after(&first, &daemon).await;
    assert_eq!(rig.requests_to("auth/approle/login"), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn under_a_quota_that_blocks_the_issuance_goes_before_the_poll() {
    let rig = Rig::new().await;
    for name in ["second", "third", "fourth"] {
        crate::credentials::add_issuer(&rig.vault, name).await;
    }
    rig.set_role(json!({"ttl": "20s", "not_before_duration": "1s"})).await;
    let quota = json!({"path": "pki/", "rate": 3, "block_interval": "2s"});
    rig.vault.post("sys/quotas/rate-limit/pki", quota).await;
    let daemon = Daemon::start(&mut rig.renew(WEB));
    let first = rig.leaf("out").await;
    let second = rig.leaf_after(&first, &daemon).await;
    assert!(second.not_before() < first.not_after(), "{}", daemon.running.log());
}
