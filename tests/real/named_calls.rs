//! An error says which call has failed on which server, and quotes no secret in doing so.

use std::collections::BTreeMap;

use freshtls::http::Method;
use freshtls::{Error, ErrorKind};
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn assert_names(error: &Error, call: &str, port: u16) {
    let server = format!("127.0.0.1:{port}");
    assert_says(error, &[&format!("({call})"), &server]);
    assert!(error.server().is_some_and(|named| named.contains(&server)), "{error:?}");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vault_errors_name_the_call() {
    let server = VaultServer::start(&Pki::new()).await;
    let admin = &server.admin;
    server.mount_kv("secret").await;
    admin.kv("secret").put("app", &json!({"port": "hunter2"})).await.unwrap();
    let rules = r#"path "secret/data/app" { capabilities = ["read"] }"#;
    server.post("sys/policies/acl/app", json!({"policy": rules})).await;
    let created = server.post("auth/token/create", json!({"policies": ["app"]})).await;
    let app = admin.with_token(token(created["auth"]["client_token"].as_str().unwrap()));

    let wrong_mount =
        fails_with(ErrorKind::NotFound, admin.kv("secrets").get::<Value>("app").await);
    assert_names(&wrong_mount, "GET /v1/secrets/data/app", server.port);
    let stray =
        fails_with(ErrorKind::TokenTooWeak, app.kv("secret").get::<Value>("data/app").await);
    assert_names(&stray, "GET /v1/secret/data/data/app", server.port);
    let denied = fails_with(ErrorKind::TokenTooWeak, app.kv("secret").put("app", &json!({})).await);
    assert_names(&denied, "POST /v1/secret/data/app", server.port);

    let read = app.kv("secret").get::<BTreeMap<String, u16>>("app").await;
    let wrong_struct = fails_with(ErrorKind::InvalidReply, read);
    assert_names(&wrong_struct, "GET /v1/secret/data/app", server.port);
    assert!(!wrong_struct.to_string().contains("hunter2"), "{wrong_struct}");
    let wrong_lease =
        fails_with(ErrorKind::InvalidReply, app.lease::<u16>("secret/data/app").await);
    assert_says(&wrong_lease, &["secret/data/app"]);

    let quoted = admin.read::<Value>("other/auth/token/lookup/hunter2").await;
    let quoted = fails_with(ErrorKind::NotFound, quoted);
    assert!(!format!("{quoted:?}").contains("hunter2"), "{quoted}");

    let accessor = created["auth"]["accessor"].as_str().unwrap();
    for (path, shown) in [
        (format!("auth/token/lookup/{}", server.root_token), "auth/token/lookup/[REDACTED]"),
        (format!("auth/token/lookup-accessor/{accessor}"), "auth/token/lookup-accessor/[REDACTED]"),
        ("team/auth/token/revoke/hunter2".into(), "team/auth/token/revoke/[REDACTED]"),
        ("sys/leases/revoke/db/creds/app/hunter2".into(), "sys/leases/revoke/[REDACTED]"),
        ("sys/renew/db/creds/app/hunter2".into(), "sys/renew/[REDACTED]"),
        (format!("secret/data/{}", server.root_token), "secret/data/[REDACTED]"),
        ("secret/data/other?code=hunter2".into(), "secret/data/other"),
    ] {
        let request = app.request(Method::PUT, &path);
        let debug = format!("{request:?}");
        let error = request.send().await.unwrap_err();
        assert_names(&error, &format!("PUT /v1/{shown}"), server.port);
        let text = format!("{debug} {error} {error:?}");
        for secret in [&server.root_token, accessor, "hunter2"] {
            assert!(!text.contains(secret), "{text}");
        }
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn consul_errors_name_the_call() {
    let server = ConsulAgent::start(&Pki::new()).await;
    let weak = server.admin.with_token(token(&server.create_token("").await));
    let denied = fails_with(ErrorKind::TokenTooWeak, weak.kv_put("app/port", "1").await);
    assert_names(&denied, "PUT /v1/kv/app/port", server.port);
    let unknown = fails_with(ErrorKind::NotFound, server.admin.query::<Value>("nothing").await);
    assert_names(&unknown, "GET /v1/nothing", server.port);
    let read = server.admin.get::<u16>("catalog/nodes").await;
    assert_names(&fails_with(ErrorKind::InvalidReply, read), "GET /v1/catalog/nodes", server.port);

    for (path, shown) in [
        (format!("acl/token/{}", ConsulAgent::ROOT_TOKEN), "acl/token/[REDACTED]"),
        ("acl/info/hunter2".into(), "acl/info/[REDACTED]"),
        ("acl/tokens?secret=hunter2".into(), "acl/tokens"),
    ] {
        let error = weak.get::<u16>(&path).await.unwrap_err();
        assert_names(&error, &format!("GET /v1/{shown}"), server.port);
        let text = format!("{error:?}");
        assert!(!text.contains("hunter2") && !text.contains(ConsulAgent::ROOT_TOKEN), "{text}");
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn nomad_errors_name_the_call() {
    let server = NomadServer::start(&Pki::new(), Release::Current).await;
    let secret = server.create_token(r#"node { policy = "read" }"#).await;
    let weak = server.admin.with_token(token(&secret));
    let denied = fails_with(ErrorKind::TokenTooWeak, weak.job("web").await);
    assert_names(&denied, "Job.GetJob web", server.port);
    let denied = fails_with(ErrorKind::TokenTooWeak, weak.delete_variable("app/db").await);
    assert_names(&denied, "Variables.Apply app/db", server.port);
    let read = weak.call::<u16>("Status.Leader", &()).await;
    assert_names(&fails_with(ErrorKind::InvalidReply, read), "Status.Leader", server.port);
    let read = weak.query::<u16>("Node.List", &(), "Nodes").unwrap().await;
    assert_names(&fails_with(ErrorKind::InvalidReply, read), "Node.List", server.port);
}
