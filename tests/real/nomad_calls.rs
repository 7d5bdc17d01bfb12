//! Nomad's typed calls, on the current release and on 1.5.6.

use std::time::{Duration, Instant};

use freshtls::nomad::Job;
use freshtls::{ErrorKind, Nomad};
use serde_json::json;

use crate::support::*;

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn current_nomad_answers_every_typed_call() {
    every_call(Release::Current, "1.11.3").await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn old_nomad_answers_every_typed_call() {
    every_call(Release::Old, "1.5.6").await;
}

async fn every_call(release: Release, version: &str) {
    let server = NomadServer::start(&Pki::new(), release).await;
    status(&server, version).await;
    jobs(&server).await;
    variables(&server.admin).await;
    nodes_and_services(&server.admin, version).await;
}

async fn status(server: &NomadServer, version: &str) {
    let nomad = &server.admin;
    nomad.ping().await.unwrap();
    assert_eq!(nomad.leader().await.unwrap(), server.address());
    assert_eq!(nomad.peers().await.unwrap(), [server.address()]);
    assert_eq!(nomad.regions().await.unwrap(), ["global"]);
    let member = &nomad.members().await.unwrap()[0];
    assert_eq!((member.address, &*member.status), (Some([127, 0, 0, 1].into()), "alive"));
    assert!(member.tags["build"].starts_with(version), "{member:?}");
    fails_with(ErrorKind::NotFound, nomad.call_json("Status.Nothing", &()).await);
    let elsewhere = fails_with(ErrorKind::Rejected, nomad.in_region("eu").jobs().await);
    assert_says(&elsewhere, &["No path to region"]);
}

async fn jobs(server: &NomadServer) {
    let nomad = &server.admin;
    let ids = |jobs: Vec<Job>| jobs.into_iter().map(|job| job.id).collect::<Vec<_>>();
    assert_eq!(nomad.jobs().await.unwrap(), []);
    assert_eq!(nomad.job("api").await.unwrap(), None);
    server.put("namespace/team", json!({"Name": "team"})).await;
    server.register_job("team", "theirs").await;
    for id in ["api", "web-1", "web-ü?"] {
        server.register_job("default", id).await;
    }

    let job = nomad.job("web-ü?").await.unwrap().unwrap();
    assert_eq!((&*job.kind, &*job.status, job.priority), ("batch", "pending", 50));
    assert_eq!(ids(nomad.jobs().prefix("web").stale().await.unwrap()), ["web-1", "web-ü?"]);
    assert_eq!(ids(nomad.jobs().filter(r#"Name == "api""#).await.unwrap()), ["api"]);
    assert_eq!(fails_with(ErrorKind::Rejected, nomad.jobs().filter("(").await).status(), Some(400));
    assert_eq!(ids(nomad.in_namespace("team").jobs().await.unwrap()), ["theirs"]);
    assert_eq!(nomad.in_namespace("*").jobs().await.unwrap().len(), 4);

    let first = nomad.jobs().page(2, None).await.unwrap();
    let last = nomad.jobs().page(2, first.next.as_deref()).await.unwrap();
    assert_eq!(ids(first.items), ["api", "web-1"]);
    assert_eq!((ids(last.items), last.next), (vec!["web-ü?".to_owned()], None));
}

async fn variables(nomad: &Nomad) {
    let absent = nomad.variable("app/db").indexed().await.unwrap();
    assert_eq!(absent.value, None);
    let (began, wait) = (Instant::now(), Duration::from_millis(300));
    let long = nomad.variable("app/db").after(absent.index, Duration::from_secs(60));
    let (changed, _) = tokio::join!(long, async {
        assert_eq!(nomad.variable("app/db").after(absent.index, wait).await.unwrap(), absent);
        assert!(began.elapsed() >= wait, "the query did not block");
        let set = json!({"Op": "set", "Var": {"Path": "app/db", "Items": {"user": "ü"}}});
        eventually("the keyring is ready", async || nomad.call_json("Variables.Apply", &set).await)
            .await
    });
    assert_eq!(changed.unwrap().value.unwrap().items["user"], "ü");
    assert_eq!(nomad.variables().await.unwrap()[0].path, "app/db");
}

/// No client agent may run, so this plays the part of one.
async fn nodes_and_services(nomad: &Nomad, version: &str) {
    assert_eq!(nomad.nodes().await.unwrap(), []);
    assert_eq!(nomad.service("web").await.unwrap(), []);
    let [id, secret, alloc] = [1, 2, 3].map(|n| format!("00000000-0000-4000-8000-00000000000{n}"));
    let as_node = nomad.with_token(token(&secret));
    let node = json!({
        "ID": id, "SecretID": secret, "Name": "worker", "Datacenter": "dc1", "Status": "ready",
        "HTTPAddr": format!("127.0.0.1:{}", free_port()), "Attributes": {"nomad.version": version},
    });
    // A node joins on its certificate alone.
    nomad.call_json("Node.Register", &json!({"Node": node, "AuthToken": ""})).await.unwrap();
    let node = &nomad.nodes().await.unwrap()[0];
    assert_eq!((&node.id, &*node.name, &*node.version), (&id, "worker", version));

    let service = json!({
        "ID": "web-1", "ServiceName": "web", "Namespace": "default", "NodeID": id, "JobID": "api",
        "Datacenter": "dc1", "AllocID": alloc, "Tags": ["blue"], "Address": "127.0.0.9", "Port": 80,
    });
    as_node.call_json("ServiceRegistration.Upsert", &json!({"Services": [service]})).await.unwrap();
    let listed = &nomad.services().await.unwrap()[0];
    assert_eq!((&*listed.namespace, &*listed.services[0].name), ("default", "web"));
    let web = &nomad.service("web").await.unwrap()[0];
    assert_eq!((&*web.address, web.port, &*web.tags[0]), ("127.0.0.9", 80, "blue"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn any_read_can_be_watched_and_variables_are_written_by_check_and_set() {
    let pki = Pki::new();
    for release in [Release::Current, Release::Old] {
        let server = NomadServer::start(&pki, release).await;
        let (nomad, web) = (&server.admin, json!({"JobID": "web"}));
        let query =
            |field| nomad.query::<Vec<serde_json::Value>>("Job.Evaluations", &web, field).unwrap();
        let mut evaluations = query("Evaluations").watch();
        assert!(evaluations.recv().await.unwrap().value.is_empty());
        server.register_job("default", "web").await;
        assert_eq!(soon("a change", evaluations.recv()).await.unwrap().value[0]["JobID"], "web");
        assert_says(&fails_with(ErrorKind::InvalidReply, query("Evals").await), &["Evaluations"]);

        let items = |value: &str| [("user".into(), value.into())].into();
        let first = eventually("the keyring is ready", async || {
            nomad.put_variable_cas("app/db", &items("a"), 0).await
        })
        .await;
        fails_with(ErrorKind::Conflict, nomad.put_variable_cas("app/db", &items("b"), 0).await);
        let second = nomad.put_variable_cas("app/db", &items("c"), first).await.unwrap();
        fails_with(ErrorKind::Conflict, nomad.delete_variable_cas("app/db", first).await);
        let stored = nomad.variable("app/db").await.unwrap().unwrap();
        assert_eq!((stored.items, stored.modify_index), (items("c"), second));
        nomad.delete_variable_cas("app/db", second).await.unwrap();
        nomad.put_variable("app/other", &items("d")).await.unwrap();
        nomad.delete_variable("app/other").await.unwrap();
        assert_eq!(nomad.variables().await.unwrap(), []);
    }
}
