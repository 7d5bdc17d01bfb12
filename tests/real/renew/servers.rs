//! Nomad, Consul and Vault can load, reload and start with what `renew` leaves.

use serde_json::json;
use tokio::process::Command;

use super::rig::*;
use crate::support::*;

const SERVER: &str =
    "--vault-pki pki/ec --common-name server.global.nomad --alt-name 127.0.0.1 --out out";

/// A server whose config directory is `out`, and that has only ECDSA suites.
pub(super) struct Nomad {
    pub(super) process: Process,
    /// Those of `renew`.
    flags: String,
}

impl Nomad {
    async fn start(rig: &Rig) -> Self {
        rig.once(SERVER, 0, &[]).await;
        Self::reading(rig, ["cert.pem", "key.pem", "ca.pem"]).await
    }

    pub(super) async fn reading(rig: &Rig, [cert, key, ca]: [&str; 3]) -> Self {
        let [http, rpc, serf, nowhere] = [(); 4].map(|()| free_port());
        let out = rig.path("out").display().to_string();
        let config = format!(
            r#"data_dir = {data:?}
            bind_addr = "127.0.0.1"
            disable_update_check = true
            ports {{ http = {http}, rpc = {rpc}, serf = {serf} }}
            advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
            server {{ enabled = true, bootstrap_expect = 1, num_schedulers = 1 }}
            consul {{ address = "127.0.0.1:{nowhere}", auto_advertise = false, server_auto_join = false }}
            tls {{
                http = true, rpc = true, verify_https_client = true
                tls_cipher_suites = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256"
                cert_file = "{out}/{cert}", key_file = "{out}/{key}", ca_file = "{out}/{ca}"
            }}"#,
            data = rig.path("data")
        );
        rig.write("out/nomad.hcl", &config);
        let arguments = ["agent", &format!("-config={out}")];
        let process = Process::start(Release::Current, "nomad", &arguments, |_| String::new());
        let pid_file = process.pid_file().display().to_string();
        let flags = format!("{SERVER} --pid-file {pid_file} --verify https://127.0.0.1:{http}");
        let mut nomad = Self { process, flags };
        nomad.until_started(1).await;
        nomad
    }

    async fn until_started(&mut self, times: usize) {
        until("Nomad has started", async || {
            self.process.assert_running();
            self.process.log().matches("cluster leadership acquired").count() >= times
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_directory_may_be_that_of_the_servers_config() {
    let rig = Rig::new().await;
    let mut nomad = Nomad::start(&rig).await;
    rig.once(&format!("{} --force", nomad.flags), 0, &["each listener serves"]).await;
    nomad.process.restart();
    nomad.until_started(2).await;

    std::fs::remove_file(rig.path("out/nomad.hcl")).unwrap();
    rig.write("out/consul.hcl", "data_dir = \"data\"\nbind_addr = \"127.0.0.1\"");
    let mut consul = Command::new(Release::Current.find("consul"));
    ends_with(consul.arg("validate").arg(rig.path("out")), 0, &[]).await;

    std::fs::remove_file(rig.path("out/consul.hcl")).unwrap();
    let [cert, key] = ["out/cert.pem", "out/key.pem"].map(|name| rig.path(name));
    let config = format!(
        "disable_mlock = true\nstorage \"inmem\" {{}}\nlistener \"tcp\" {{\naddress = \"127.0.0.1:{}\"\n\
         cluster_address = \"127.0.0.1:{}\"\ntls_cert_file = {cert:?}\ntls_key_file = {key:?}\n}}",
        free_port(),
        free_port()
    );
    rig.write("out/vault.hcl", &config);
    let arguments = ["server", &format!("-config={}", rig.path("out").display())];
    let mut vault = Process::start(Release::Current, "vault", &arguments, |_| String::new());
    until("Vault listens", async || {
        vault.assert_running();
        vault.log().contains("Vault server started")
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_role_is_not_followed_to_a_key_that_nomad_cannot_load() {
    let rig = Rig::new().await;
    let mut nomad = Nomad::start(&rig).await;
    let check = format!("check --nomad-config {}", rig.path("out").display());
    for (key_type, flag, why) in [
        ("ed25519", "ed25519", "only RSA and ECDSA"),
        ("rsa", "rsa2048", "no suite for an RSA key"),
    ] {
        rig.vault
            .post("pki/roles/ec", json!({"allow_any_name": true, "ttl": "10m", "key_type": "ec"}))
            .await;
        rig.once(&format!("{} --key-type p256", nomad.flags), 0, &[]).await;
        let before = rig.leaf("out").await;
        let role = json!({"allow_any_name": true, "ttl": "10m", "key_type": key_type});
        rig.vault.post("pki/roles/ec", role).await;
        rig.once(&format!("{} --force", nomad.flags), 1, &[why]).await;
        assert_eq!(rig.leaf("out").await, before);
        nomad.process.assert_running();

        rig.once(&format!("{SERVER} --key-type {flag}"), 0, &["wrote serial"]).await;
        let checked = soon("check", rig.command(&check).output()).await.unwrap();
        let said = String::from_utf8(checked.stdout).unwrap();
        assert!(said.contains("CRITICAL [unsupported]") && said.contains(why), "{said}");
    }
    // What `check` has foretold.
    nomad.process.restart();
    until("Nomad has refused it", async || nomad.process.log().contains("signature algorithm"))
        .await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_stolen_key_does_not_come_back_though_nomad_is_down_after_the_signal() {
    let rig = Rig::new().await;
    let mut nomad = Nomad::start(&rig).await;
    let stolen = rig.leaf("out").await;
    rig.vault.post("pki/revoke", json!({"serial_number": stolen.serial()})).await;
    let (_, verify) = nomad.flags.split_once("--verify").unwrap();
    let mut renew =
        rig.renew(&format!("{SERVER} --once --force --verify-timeout 1s --verify {verify}"));
    let kill = format!("sh -c 'kill -KILL $(cat {})'", nomad.process.pid_file().display());
    ends_with(renew.args(["--exec", &kill]), 1, &["the new one stays"]).await;
    assert_ne!(rig.leaf("out").await, stolen);

    nomad.process.restart();
    nomad.process.pid_file();
    nomad.until_started(2).await;
    rig.once(&format!("{} --force", nomad.flags), 0, &["each listener serves"]).await;
}
