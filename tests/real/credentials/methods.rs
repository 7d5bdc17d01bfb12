//! Logins other than by certificate, any lease, and replies that hold more than data.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use freshtls::Timestamp;
use freshtls::testing::CertDir;
use hyper::HeaderMap;
use rcgen::{KeyPair, PublicKeyData, SigningKey};

use super::*;

fn jwt(key: &KeyPair, subject: &str) -> String {
    let now = Timestamp::now().unix();
    let claims = json!({"sub": subject, "aud": "vault", "iat": now, "exp": now + 600});
    let signed = [json!({"alg": "EdDSA"}), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(key.sign(signed.as_bytes()).unwrap()))
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn approle_reads_its_files_at_each_login_until_it_is_ended() {
    let pki = Pki::new();
    let (server, files) = (VaultServer::start(&pki).await, pki.identity("agent"));
    let [role_id, secret_id] =
        allow_approle(&server, files.path(), json!({"secret_id_num_uses": 1})).await;
    let login = server.admin.approle_login(&role_id, &secret_id).start().await.unwrap();
    let (vault, mut changes) = (server.admin.with_token(login.clone()), login.subscribe());

    server.post("auth/token/revoke", json!({"token": secret_of(&login)})).await;
    fails_with(ErrorKind::TokenDead, vault.read::<Value>("auth/token/lookup-self").await);
    assert!(login.health().last_error().unwrap().contains("cannot log in at auth/approle"));
    new_secret_id(&server, &secret_id).await;
    assert!(is_live(&server, soon("a new login", changes.changed()).await.expose_secret()).await);

    new_secret_id(&server, &secret_id).await;
    vault.log_out().await.unwrap();
    fails_with(ErrorKind::TokenDead, vault.read::<Value>("auth/token/lookup-self").await);
    let body =
        json!({"role_id": "the-role-id", "secret_id": fs::read_to_string(&secret_id).unwrap()});
    let by_hand =
        server.admin.write::<()>("auth/approle/login", &body).await.unwrap().unwrap().auth.unwrap();
    assert!(
        by_hand.policies.contains(&"agent".into())
            && is_live(&server, by_hand.token.expose_secret()).await
    );
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_command_line_logs_in_by_each_method() {
    let pki = Pki::new();
    let (server, files) = (VaultServer::start(&pki).await, pki.identity("agent"));
    allow_approle(&server, files.path(), json!({})).await;
    let key = KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let public = base64::prelude::BASE64_STANDARD.encode(key.subject_public_key_info());
    // With no cluster to review a token, the JWT method stands in for Kubernetes: the request is the same.
    for mount in ["jwt-nomad", "kubernetes"] {
        server.post(&format!("sys/auth/{mount}"), json!({"type": "jwt"})).await;
        let keys = format!("-----BEGIN PUBLIC KEY-----\n{public}\n-----END PUBLIC KEY-----");
        server
            .post(
                &format!("auth/{mount}/config"),
                json!({"jwt_validation_pubkeys": keys, "jwt_supported_algs": "EdDSA"}),
            )
            .await;
        server
            .post(
                &format!("auth/{mount}/role/web"),
                json!({"role_type": "jwt", "user_claim": "sub", "bound_audiences": "vault"}),
            )
            .await;
    }
    fs::write(files.path().join("jwt"), jwt(&key, "task")).unwrap();
    for (flags, code, says) in [
        ("cert", 0, "auth/cert/login"),
        (
            "approle --vault-role-id-file role-id --vault-secret-id-file secret-id",
            0,
            "auth/approle/login",
        ),
        (
            "jwt --vault-login-mount jwt-nomad --vault-role web --vault-jwt-file jwt",
            0,
            "auth/jwt-nomad/login",
        ),
        ("kubernetes --vault-role web --vault-jwt-file jwt", 0, "auth/kubernetes/login"),
        ("jwt --vault-role web --vault-jwt-file jwt", 1, "check the mount"),
        (
            "approle --vault-role-id-file secret-id --vault-secret-id-file role-id",
            1,
            "invalid role",
        ),
        ("approle --vault-role-id-file lost", 1, "lost: the file does not exist"),
        ("approle", 2, "vault_role_id_file"),
        ("token", 2, "no token"),
    ] {
        let mut command = with_files(&["call", "vault", "auth/token/lookup-self"], &files);
        command.arg("--vault-login").args(flags.split(' '));
        let ended =
            command.env("BAO_ADDR", server.url()).current_dir(files.path()).output().await.unwrap();
        let said = String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap();
        assert!(ended.status.code() == Some(code) && said.contains(says), "{flags}: {said}");
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_periodic_token_from_a_file_outlives_its_period_and_a_capped_one_warns() {
    let pki = Pki::new();
    let (server, files) = (VaultServer::start(&pki).await, pki.identity("agent"));
    let create = async |mut body: Value| {
        body["policies"] = json!(["default"]);
        server.post("auth/token/create", body).await["auth"]["client_token"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let (periodic, path) = (create(json!({"period": "6s"})).await, files.path().join("token"));
    CertDir::replace(&path, &periodic);
    let kept = server
        .admin
        .with_token(Token::from_file(&path).await.unwrap())
        .keep_token_renewed()
        .await
        .unwrap();
    until("it has been renewed twice", async || kept.health().changes() >= 2).await;
    assert!(is_live(&server, &periodic).await);

    let capped = create(json!({"ttl": "8s", "explicit_max_ttl": "10s"})).await;
    CertDir::replace(&path, &capped);
    until("its end is in sight", async || kept.health().last_error().is_some()).await;
    assert!(secret_of(&kept) == capped && is_live(&server, &capped).await);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_dynamic_secret_moves_to_the_login_that_a_rotation_brings() {
    let pki = Pki::new();
    let (server, consul) = tokio::join!(VaultServer::start(&pki), ConsulAgent::start(&pki));
    allow_login(&server, &pki.roots(), 600, 600).await;
    mount_consul(&server, &consul, 600, 600).await;
    let files = pki.identity("agent");
    let vault = server.client(&files.keys().await).build().unwrap();
    let login = vault.cert_login().start().await.unwrap();
    let mut leased =
        vault.with_token(login.clone()).lease::<Value>("consul/creds/web").await.unwrap();
    let (old_login, first) = (secret_of(&login), leased.current());
    pki.renew(&files);
    let second = soon("another secret", leased.changed()).await;
    server.post("auth/token/revoke", json!({"token": old_login})).await;
    until("the first has died with its token", async || !is_leased(&server, &first.lease_id).await)
        .await;
    assert!(look_up(&consul, second.data["token"].as_str().unwrap()).await.is_some());
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn wrapped_replies_version_1_secrets_and_raw_bytes_are_not_lost() {
    let pki = Pki::new();
    let (server, files) = (VaultServer::start(&pki).await, pki.identity("agent"));
    server.post("sys/mounts/old", json!({"type": "kv"})).await;
    let (kv, data) = (server.admin.kv("old"), json!({"user": "app"}));
    kv.put("db", &data).await.unwrap();
    assert_eq!(server.admin.list("old").await.unwrap(), ["db"]);
    assert_eq!(
        (kv.get::<Value>("db").await.unwrap().unwrap().data, kv.list("").await.unwrap()),
        (data.clone(), vec!["db".into()])
    );
    fails_with(ErrorKind::InvalidInput, kv.put_cas("db", &json!({"user": "x"}), 0).await);

    let wrapping = server
        .admin
        .with_headers(HeaderMap::from_iter([("x-vault-wrap-ttl".parse().unwrap(), 60.into())]));
    let wrapped = wrapping.read::<Value>("old/db").await.unwrap().unwrap().wrapping.unwrap();
    let body = json!({"token": wrapped.token.expose_secret()});
    assert_eq!(
        server.admin.write::<Value>("sys/wrapping/unwrap", &body).await.unwrap().unwrap().data,
        data
    );
    fails_with(ErrorKind::InvalidReply, wrapping.list("old").await);

    mount_pki(&server, &pki).await;
    let call = || with_files(&["call", "vault", "pki/ca", "--address", &server.url()], &files);
    let der = server.admin.request(Method::GET, "pki/ca").send().await.unwrap();
    assert_eq!(call().arg("--raw").output().await.unwrap().stdout, **der.bytes());
    let plain = call().output().await.unwrap();
    assert!(plain.status.code() == Some(1) && plain.stdout.is_empty(), "{plain:?}");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn userpass_and_ldap_get_the_users_name_in_their_path() {
    let pki = Pki::new();
    let (server, files) = (VaultServer::start(&pki).await, pki.identity("agent"));
    let password = files.path().join("password");
    fs::write(&password, "\u{feff}correct hörse battery\r\n").unwrap();
    server.post("sys/auth/userpass", json!({"type": "userpass"})).await;
    server.post("auth/userpass/users/a.b", json!({"password": "correct hörse battery"})).await;
    let login = |mount| server.admin.login(mount).field_file("password", &password);
    let token = login("userpass").field("username", "a.b").start().await.unwrap();
    assert!(is_live(&server, &secret_of(&token)).await);
    assert_says(&login("userpass").start().await.unwrap_err(), &["the field `username`"]);

    // With no directory to ask, a login that has reached the method fails with its words.
    server.post("sys/auth/ldap", json!({"type": "ldap"})).await;
    let nowhere = format!("ldap://127.0.0.1:{}", free_port());
    server.post("auth/ldap/config", json!({"url": nowhere, "userdn": "dc=test"})).await;
    let error = login("ldap").field("username", "a@corp.test").start().await.unwrap_err();
    assert_says(&error, &["failed to connect"]);
}
