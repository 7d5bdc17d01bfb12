//! `freshtls renew` as the only writer of a whole cluster's certificates.

use std::time::Duration;

use freshtls::{Nomad, Options, Vault};

use super::*;

/// Takes over the files of `identity`, which are also what it calls Vault with.
fn renew(
    vault: &VaultServer,
    ids: &[PathBuf; 2],
    identity: &Identity,
    name: &str,
    more: &[String],
) -> Running {
    let mut command = freshtls(&[
        "renew",
        "--vault-pki",
        "pki/ec",
        "--common-name",
        name,
        "--alt-name",
        "127.0.0.1",
    ]);
    command
        .args(["--vault-login", "approle", "--verify-timeout", "3s", "--try-on", &vault.url()])
        .args(more);
    command.arg("--vault-role-id-file").arg(&ids[0]).arg("--vault-secret-id-file").arg(&ids[1]);
    command.arg("--out").arg(identity.dir()).args(["--key-mode", "0600"]);
    command.env("VAULT_ADDR", vault.url()).env("VAULT_CACERT", identity.ca());
    Running::start(
        command.env("VAULT_CLIENT_CERT", identity.cert()).env("VAULT_CLIENT_KEY", identity.key()),
    )
}

fn served_by(process: &Process, urls: &[String]) -> Vec<String> {
    let verify = urls.iter().map(|url| format!("--verify={url}"));
    verify.chain([format!("--pid-file={}", process.pid_file().display())]).collect()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn ten_renewals_and_a_ca_rotation_fail_no_read() {
    let pki = Pki::new();
    let (mut vault, scratch) = (VaultServer::start(&pki).await, tempfile::tempdir().unwrap());
    let ids = allow_approle(&vault, scratch.path(), json!({})).await;
    mount_pki(&vault, &pki).await;
    vault.identity.set_ca(&pki.roots());
    vault.restart().await;
    let set_ttl = async |vault: &VaultServer, ttl: &str| {
        vault
            .post("pki/roles/ec", json!({"allow_any_name": true, "key_type": "ec", "ttl": ttl}))
            .await;
    };
    set_ttl(&vault, "20s").await;
    let config = NomadConfig::default();
    let (consul, nomads) =
        tokio::join!(ConsulAgent::start(&pki), NomadServer::start_cluster(&pki, &config, 3));

    let client = pki.identity("client.global.nomad");
    let mut urls = vec![vault.url(), consul.url()];
    let mut renewers = vec![
        renew(&vault, &ids, &client, "client.global.nomad", &[]),
        renew(&vault, &ids, &vault.identity, "vault.test", &served_by(&vault.process, &urls[..1])),
        renew(
            &vault,
            &ids,
            &consul.identity,
            "server.dc1.consul",
            &served_by(&consul.process, &urls[1..]),
        ),
    ];
    for (number, nomad) in (1..).zip(&nomads) {
        let own = [
            format!("nomad://{}", nomad.address()),
            format!("https://127.0.0.1:{}", nomad.http_port),
        ];
        let flags = [served_by(&nomad.process, &own), vec![format!("--turn={number}/3")]].concat();
        renewers.push(renew(&vault, &ids, &nomad.identity, "server.global.nomad", &flags));
        urls.extend(own);
    }
    // Reads wait out an election and Vault's restarts.
    let (keys, patient) =
        (client.keys().await, Options::new().retry_window(Duration::from_secs(30)));
    let others = nomads[1..].iter().map(NomadServer::address);
    let mut nomad = nomads[0].client(&keys).options(patient.clone());
    for address in others {
        nomad = nomad.address(address);
    }
    let loads = [
        Load::start("Nomad", &nomad.build().unwrap(), async |nomad: Nomad| nomad.jobs().await),
        Load::start("Consul", &consul.client(&keys).build().unwrap(), async |consul: Consul| {
            consul.catalog_nodes().await
        }),
        Load::start(
            "Vault",
            &vault.client(&keys).options(patient).build().unwrap(),
            async |vault: Vault| vault.list("pki/roles").await,
        ),
    ];
    for times in 1..=10 {
        for renewer in &renewers[1..] {
            renewer.logged("each listener serves", times).await;
        }
    }
    set_ttl(&vault, "10m").await;
    for renewer in &renewers {
        assert!(!renewer.log().contains("ERROR"), "{}", renewer.log());
    }
    let written: Vec<_> =
        renewers.iter().map(|renewer| renewer.log().matches("got serial").count()).collect();
    for (renewer, before) in renewers.iter().zip(written) {
        renewer.logged("wrote serial", before + 1).await;
    }

    let file = |name: &str, text: &str| {
        fs::write(scratch.path().join(name), text).unwrap();
        scratch.path().join(name).display().to_string()
    };
    let old = file(
        "old.pem",
        &[client.cert(), client.key()].map(|path| fs::read_to_string(path).unwrap()).concat(),
    );
    let gate = async |flag: &str, path: &str, wanted: i32, rows: usize| {
        eventually(&format!("{flag} says no {rows} times"), async || {
            // With this long a lifetime, they would look only once a minute.
            renewers.iter().for_each(|renewer| renewer.signal(Signal::HUP));
            let mut command = with_files(&["check", flag, path], &client);
            let ended = command
                .args(urls.iter().map(|url| format!("--connect={url}")))
                .output()
                .await
                .unwrap();
            let said = String::from_utf8(ended.stdout).unwrap();
            (ended.status.code() == Some(wanted) && said.matches(" NO ").count() == rows)
                .then_some(())
                .ok_or(said)
        })
        .await;
    };
    let new_ca = file("new-ca.pem", &add_issuer(&vault, "second").await);
    vault.post("pki/config/issuers", json!({"default": "second"})).await;
    gate("--trusts", &new_ca, 2, 1).await;
    renewers[1].logged("does not accept the CA CN=second", 1).await;
    for renewer in &renewers {
        renewer.logged("refuses it", 1).await;
    }
    gate("--chains-to", &new_ca, 2, urls.len()).await;
    vault.restart().await;
    vault.process.pid_file();
    gate("--trusts", &new_ca, 0, 0).await;
    gate("--chains-to", &new_ca, 0, 0).await;
    until("the client has moved too", async || {
        keys.current().leaf().unwrap().issuer() == "CN=second"
    })
    .await;
    gate("--refuses", &old, 2, urls.len()).await;
    vault.admin.delete("pki/issuer/first").await.unwrap();
    gate("--refuses", &old, 2, 1).await;
    renewers[1].logged("still accepts the CA CN=first", 1).await;
    vault.restart().await;
    gate("--refuses", &old, 0, 0).await;
    for load in loads {
        load.finish().await;
    }
}
