//! Deriving service-identity tokens, and writing them for tasks.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use freshtls::consul::TokenFile;
use futures_util::future::join_all;

use super::*;

async fn consul_with(pki: &Pki, acl: Acl) -> ConsulAgent {
    ConsulAgent::start_with(pki, ConsulConfig { acl, ..ConsulConfig::default() }).await
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn with_consul_absent_deriving_gives_up_at_its_timeout_and_leaves_no_file() {
    let (pki, secrets) = (Pki::new(), tempfile::tempdir().unwrap());
    let nowhere = format!("https://127.0.0.1:{}", free_port());
    let consul = Consul::builder(&pki.keys("nomad").await, nowhere).build().unwrap();
    let identities = consul.service_identities("prod").timeout(Duration::from_secs(2)).build();
    let file = TokenFile::new(secrets.path().join("si_token"));
    let outcome = soon("the timeout", identities.provide("web", "a", &file)).await;
    assert_says(&fails_with(ErrorKind::Unreachable, outcome), &["refused"]);
    assert_eq!(fs::read_dir(secrets.path()).unwrap().count(), 0);
    assert_eq!(identities.health().failures(), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn with_acls_off_a_task_needs_no_token() {
    let (pki, secrets) = (Pki::new(), tempfile::tempdir().unwrap());
    let consul = consul_with(&pki, Acl::Off).await;
    let identities = consul.admin.service_identities("prod").build();
    let path = secrets.path().join("si_token");
    assert!(identities.provide("web", "a", &TokenFile::new(&path)).await.unwrap().is_none());
    assert_eq!(fs::read(path).unwrap(), b"");
    soon("the revocation", identities.revoke("web", "a").unwrap().confirmed()).await;
    let swept = identities.sweep().run(async || Ok::<_, String>(["a"])).await;
    assert_eq!(swept.unwrap(), []);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_token_stands_for_its_service_under_default_allow_and_default_deny() {
    let pki = Pki::new();
    for acl in [Acl::Allow, Acl::Deny] {
        let consul = consul_with(&pki, acl).await;
        let identities = consul.admin.service_identities("prod").build();
        let derived = identities.derive("web", "a").await.unwrap().unwrap();
        let secret = derived.secret.expose_secret();
        let stored = look_up(&consul, secret).await.unwrap();
        assert_eq!(stored["ServiceIdentities"], json!([{"ServiceName": "web"}]));

        let task = consul.admin.with_token(token(secret));
        let register = async |name| {
            task.register_service(&freshtls::consul::ServiceDefinition::new(name)).await
        };
        register("web").await.unwrap();
        fails_with(ErrorKind::TokenTooWeak, register("db").await);
        assert_eq!(task.kv_put("key", "value").await.is_ok(), acl == Acl::Allow);
        let too_weak = task.service_identities("prod").build();
        fails_with(ErrorKind::TokenTooWeak, too_weak.derive("db", "b").await);

        soon("the revocation", identities.revoke("web", "a").unwrap().confirmed()).await;
        assert_eq!(look_up(&consul, secret).await, None);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_file_needs_its_directory_is_tight_and_is_taken_up_after_a_restart() {
    let (pki, task) = (Pki::new(), tempfile::tempdir().unwrap());
    let consul = ConsulAgent::start(&pki).await;
    let path = task.path().join("secrets/si_token");
    // A new manager each time, as after a restart.
    let provide = async |file: TokenFile| {
        consul.admin.service_identities("prod").build().provide("web", "a", &file).await
    };
    let missing = fails_with(ErrorKind::Io, provide(TokenFile::new(&path)).await);
    assert_says(&missing, &["secrets/si_token", "create the task's secrets directory"]);
    assert!(identity_tokens(&consul).await.is_empty());

    fs::create_dir(task.path().join("secrets")).unwrap();
    let first = provide(TokenFile::new(&path)).await.unwrap().unwrap();
    let first = first.secret.expose_secret();
    assert_eq!(fs::read_to_string(&path).unwrap(), first);
    let own = fs::metadata(&path).unwrap();
    assert_eq!(own.mode() & 0o777, 0o400);

    // Only root can give a file away.
    let (uid, gid) = if own.uid() == 0 { (1234, 5678) } else { (own.uid(), own.gid()) };
    provide(TokenFile::new(&path).mode(0o440).owner(uid).group(gid)).await.unwrap();
    let given = fs::metadata(&path).unwrap();
    assert_eq!((given.mode() & 0o777, given.uid(), given.gid()), (0o440, uid, gid));
    assert_eq!(fs::read_to_string(&path).unwrap(), first);

    delete_token(&consul, first).await;
    provide(TokenFile::new(&path)).await.unwrap();
    assert!(look_up(&consul, &fs::read_to_string(&path).unwrap()).await.is_some());
    assert_eq!(fs::read_dir(task.path().join("secrets")).unwrap().count(), 1);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn deriving_makes_one_token_however_it_is_cancelled_raced_or_retried() {
    let pki = Pki::new();
    let mut consul = ConsulAgent::start(&pki).await;
    let identities = consul.admin.service_identities("prod").build();
    for round in 0..10 {
        let task = format!("task-{round}");
        let _ = tokio::time::timeout(Duration::from_millis(round), identities.derive("web", &task))
            .await;
        for derived in join_all((0..6).map(|_| identities.derive("web", &task))).await {
            let derived = derived.unwrap().unwrap();
            assert!(look_up(&consul, derived.secret.expose_secret()).await.is_some());
        }
    }
    assert_eq!(identity_tokens(&consul).await.len(), 10);

    consul.process.kill();
    let (derived, ()) = tokio::join!(identities.derive("web", "late"), consul.restart());
    assert!(look_up(&consul, derived.unwrap().unwrap().secret.expose_secret()).await.is_some());
    assert_eq!(identity_tokens(&consul).await.len(), 11);
}
