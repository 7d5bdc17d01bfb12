//! Secrets and tokens that do not end as an ordinary lease does.

use super::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_lease_on_a_kv_path_sees_a_new_version() {
    let server = VaultServer::start(&Pki::new()).await;
    server.mount_kv("new").await;
    server.post("sys/mounts/old", json!({"type": "kv"})).await;
    let follow = async |mount, path| {
        let kv = server.admin.kv(mount);
        kv.put("db", &json!({"password": "first"})).await.unwrap();
        let mut leased = server.admin.lease::<Value>(path).await.unwrap();
        kv.put("db", &json!({"password": "second"})).await.unwrap();
        assert!(soon(path, leased.changed()).await.data.to_string().contains("second"));
    };
    tokio::join!(follow("new", "new/data/db"), follow("old", "old/db"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_period_above_the_maximum_ttl_is_not_taken_for_the_end() {
    let server = VaultServer::start(&Pki::new()).await;
    server.post("sys/auth/token/tune", json!({"default_lease_ttl": 6, "max_lease_ttl": 6})).await;
    let body = json!({"period": "1h", "policies": ["default"]});
    let made = server.post("auth/token/create", body).await;
    let periodic = token(made["auth"]["client_token"].as_str().unwrap());
    let kept = server.admin.with_token(periodic).keep_token_renewed().await.unwrap();
    until("it has been renewed twice", async || {
        assert_eq!(kept.health().last_error(), None);
        kept.health().changes() >= 2
    })
    .await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_batch_token_logs_out_and_is_left_to_expire() {
    let pki = Pki::new();
    let server = VaultServer::start(&pki).await;
    let files = pki.identity("agent");
    let role = json!({"token_type": "batch"});
    let [role_id, secret_id] = allow_approle(&server, files.path(), role).await;
    let login = server.admin.approle_login(role_id, secret_id).start().await.unwrap();
    server.admin.with_token(login.clone()).log_out().await.unwrap();
    assert!(is_live(&server, &secret_of(&login)).await);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_kv_watch_sees_each_change_once_and_outlasts_a_seal() {
    type Login = std::collections::BTreeMap<String, String>;
    let server = VaultServer::start(&Pki::new()).await;
    server.mount_kv("new").await;
    server.post("sys/mounts/old", json!({"type": "kv"})).await;
    for (mount, versions) in [("new", [1, 3]), ("old", [0, 0])] {
        let kv = server.admin.kv(mount);
        let mut watch = kv.watch::<Login>("db", std::time::Duration::ZERO);
        let mut next = async || {
            let found = soon("a change", watch.recv()).await?;
            Ok(found.map(|secret| (secret.version, secret.data["password"].clone())))
        };
        assert_eq!(next().await.unwrap(), None);
        kv.put("db", &json!({"password": "first"})).await.unwrap();
        assert_eq!(next().await.unwrap(), Some((versions[0], "first".into())));
        kv.put("db", &json!({"password": 7})).await.unwrap();
        fails_with(ErrorKind::InvalidReply, next().await);

        server.post("sys/seal", json!({})).await;
        fails_with(ErrorKind::Sealed, next().await);
        server.unseal().await;
        let second = json!({"password": "second"});
        eventually("the mount is back", async || kv.put("db", &second).await).await;
        assert_eq!(next().await.unwrap(), Some((versions[1], "second".into())));
        kv.delete("db").await.unwrap();
        assert_eq!(next().await.unwrap(), None);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_leased_nomad_token_is_replaced_when_nomad_calls_it_dead() {
    let pki = Pki::new();
    let (server, nomad) =
        tokio::join!(VaultServer::start(&pki), NomadServer::start(&pki, Release::Current));
    mount_nomad(&server, &nomad).await;
    let mistaken = server.admin.lease_token("nomad/creds/agent", "token").await;
    assert_says(&fails_with(ErrorKind::InvalidReply, mistaken), &["the field \"token\""]);

    let leased = server.admin.lease_token("nomad/creds/agent", "secret_id").await.unwrap();
    let first = secret_of(&leased);
    let client = nomad.admin.with_token(leased.clone());
    server.post("sys/leases/revoke-prefix/nomad/creds", json!({"sync": true})).await;
    client.call_json("ACL.ListPolicies", &json!({})).await.unwrap();
    assert_ne!(secret_of(&leased), first);
}
