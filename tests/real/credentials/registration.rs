//! Registrations that stay true when their token dies.

use std::time::{Duration, Instant};

use freshtls::consul::ServiceDefinition;
use freshtls::testing::CertDir;

use super::*;

fn definition(name: &str) -> Value {
    json!({"Name": name, "Port": 80, "Check": {"CheckID": name, "TTL": "10m", "Status": "passing"}})
}

fn service(name: &str) -> ServiceDefinition {
    ServiceDefinition::parse_all(definition(name).to_string().as_bytes()).unwrap().remove(0)
}

async fn server_and_agent(pki: &Pki) -> (ConsulAgent, ConsulAgent) {
    let server = ConsulAgent::start(pki).await;
    let config = ConsulConfig { client_of: Some(&server), ..ConsulConfig::default() };
    let agent = ConsulAgent::start_with(pki, config).await;
    (server, agent)
}

async fn set_check(agent: &ConsulAgent, id: &str, status: &str) {
    agent.put(&format!("agent/check/update/{id}"), json!({"Status": status})).await;
}

/// Runs `freshtls register` for "web", with the token file `token` beside the identity.
fn register(agent: &ConsulAgent, files: &Identity, first: &str, fallback: Option<&str>) -> Running {
    let write = |name: &str, content: &str| {
        fs::write(files.path().join(name), content).unwrap();
        files.path().join(name)
    };
    let mut command = freshtls(&["register", "--address", &agent.url()]);
    command.arg(write("web.json", &definition("web").to_string()));
    command.arg("--cert").arg(files.cert()).arg("--key").arg(files.key());
    command.arg("--ca").arg(files.ca()).arg("--token-file").arg(write("token", first));
    if let Some(fallback) = fallback {
        command.arg("--fallback-token-file").arg(write("fallback", fallback));
    }
    Running::start(&mut command)
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn ours_follows_its_check_and_leaves_on_sigterm_where_a_plain_registration_goes_stale() {
    let pki = Pki::new();
    let (server, agent) = server_and_agent(&pki).await;
    let (catalog, files) = (&server.admin, pki.identity("web"));
    let new_token = async || server.create_token(WEB_RULES).await;
    let (first, second, fallback) = (new_token().await, new_token().await, new_token().await);
    agent.admin.with_token(token(&first)).register_service(&service("plain")).await.unwrap();
    let mut ours = register(&agent, &files, &first, Some(&fallback));
    until_status(catalog, "plain", "passing").await;
    until_status(catalog, "web", "passing").await;

    let changed = Instant::now();
    CertDir::replace(files.path().join("token"), &second);
    ours.logged("made the registration", 2).await;
    println!("registered again {:?} after the token changed", changed.elapsed());
    delete_token(&server, &first).await;
    set_check(&agent, "plain", "critical").await;
    set_check(&agent, "web", "critical").await;
    until_status(catalog, "web", "critical").await;
    until("the agent fails to sync", async || agent.process.log().contains("blocked by ACLs"))
        .await;
    assert_eq!(catalog_status(catalog, "plain").await.unwrap(), "passing");

    delete_token(&server, &second).await;
    assert_eq!(ours.terminate().await, Some(0), "{}", ours.log());
    assert!(catalog.catalog_service("web").await.unwrap().is_empty());
    assert_eq!(catalog_status(catalog, "plain").await.unwrap(), "passing");
    assert!([first, second, fallback].iter().all(|secret| !ours.log().contains(secret)));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_fallback_keeps_the_catalog_true_and_a_service_that_the_agent_lost_comes_back() {
    let pki = Pki::new();
    let (server, mut agent) = server_and_agent(&pki).await;
    let new_token = async || server.create_token(WEB_RULES).await;
    let (first, fallback) = (new_token().await, new_token().await);
    let (own, sender) = Token::pushed("own", first.clone()).unwrap();
    let builder = agent.admin.with_token(own).keep_registered(service("web"));
    let registration = builder.fallback_token(token(&fallback)).start().await.unwrap();
    until_status(&server.admin, "web", "passing").await;

    agent.process.kill();
    for state in ["data/services", "data/checks"] {
        fs::remove_dir_all(agent.process.dir().join(state)).unwrap();
    }
    agent.restart().await;
    until("it is registered again", async || registration.health().changes() == 1).await;
    assert!(agent.admin.agent_checks().await.unwrap().contains_key("web"));
    until_status(&server.admin, "web", "passing").await;

    delete_token(&server, &first).await;
    set_check(&agent, "web", "critical").await;
    until_status(&server.admin, "web", "critical").await;
    until("the dead token shows", async || {
        registration.health().last_error().is_some_and(|error| error.contains("ACL not found"))
    })
    .await;

    // A token may stay dead for days, and each look at it loads the servers.
    let (since, before) = (Instant::now(), registration.health().failures());
    until("it has looked often", async || registration.health().failures() >= before + 12).await;
    assert!(since.elapsed() > Duration::from_secs(4), "no backoff: {:?}", since.elapsed());

    sender.set(new_token().await, None).unwrap();
    until("it recovers", async || registration.health().last_error().is_none()).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_removal_says_why_it_has_no_live_token_or_cannot_be_confirmed() {
    let pki = Pki::new();
    let (server, agent) = server_and_agent(&pki).await;
    let (only, files) = (server.create_token(WEB_RULES).await, pki.identity("web"));
    let mut ours = register(&agent, &files, &only, None);
    until_status(&server.admin, "web", "passing").await;
    delete_token(&server, &only).await;
    assert_eq!(ours.terminate().await, Some(1));
    assert!(ours.log().contains("no live token (`fallback_token_file`)"), "{}", ours.log());

    let blind = server.create_token(r#"service "api" { policy = "write" }"#).await;
    let builder = agent.admin.with_token(token(&blind)).keep_registered(service("api"));
    let removal = builder.start().await.unwrap().deregister().await;
    assert_says(&fails_with(ErrorKind::Unconfirmed, removal), &["not confirmed", "node:read"]);
    assert!(!agent.admin.agent_services().await.unwrap().contains_key("api"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_removal_spares_the_same_id_on_another_node() {
    let pki = Pki::new();
    let server = ConsulAgent::start(&pki).await;
    let theirs = json!({"Node": "other", "Address": "127.0.0.1", "Service": {"Service": "web"}});
    server.put("catalog/register", theirs).await;
    // It can neither learn its own node's name nor see that node.
    let rules = r#"service "web" { policy = "write" } node "other" { policy = "write" }"#;
    let consul = server.admin.with_token(token(&server.create_token(rules).await));
    let registration = consul.keep_registered(ServiceDefinition::new("web")).start().await.unwrap();

    let removal = registration.deregister().await;
    let listed = server.admin.catalog_service("web").await.unwrap();
    assert!(listed.iter().any(|instance| instance.node == "other"), "{listed:?}");
    assert_says(&fails_with(ErrorKind::Unconfirmed, removal), &["agent:read"]);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn maintenance_and_anothers_check_outlast_a_new_token_a_new_definition_and_a_new_process() {
    let pki = Pki::new();
    let agent = ConsulAgent::start(&pki).await;
    let files = pki.identity("web");
    let path = files.path().join("web.json");
    let write = |ids: &[&str]| {
        let checks = |prefix: &str| -> Vec<Value> {
            ids.iter().map(|id| json!({"id": format!("{prefix}{id}"), "ttl": "1h"})).collect()
        };
        let sidecar = json!({"sidecar_service": {"checks": checks("sidecar-")}});
        let web = json!({"name": "web", "port": 80, "checks": checks(""), "connect": sidecar});
        CertDir::replace(&path, json!({"service": web}).to_string());
    };
    let checks = async || {
        let all = agent.admin.agent_checks().await.unwrap();
        all.into_keys().collect::<Vec<_>>().join(" ")
    };
    let others = "_other _service_maintenance:web _service_maintenance:web-sidecar-proxy";
    write(&["a", "b", "c"]);
    let (own, sender) = Token::pushed("own", agent.create_token(WEB_RULES).await).unwrap();
    let builder = agent.admin.with_token(own).keep_file_registered(&path);
    let registration = builder.start().await.unwrap();
    for id in ["web", "web-sidecar-proxy"] {
        let path = format!("agent/service/maintenance/{id}?enable=true");
        agent.admin.request(Method::PUT, &path).send().await.unwrap();
    }
    let other = json!({"ID": "_other", "Name": "disk", "ServiceID": "web", "TTL": "1h"});
    agent.admin.request(Method::PUT, "agent/check/register").json(&other).send().await.unwrap();

    sender.set(agent.create_token(WEB_RULES).await, None).unwrap();
    until("it is registered again", async || registration.health().changes() == 1).await;
    assert_eq!(checks().await, format!("{others} a b c sidecar-a sidecar-b sidecar-c"));

    write(&["a", "b"]);
    until("the change is made", async || registration.health().changes() == 2).await;
    assert_eq!(checks().await, format!("{others} a b sidecar-a sidecar-b"));

    drop(registration);
    let fixed = json!({"Name": "web", "Check": {"TTL": "1h"}, "Connect": {"SidecarService": {}}});
    let fixed = ServiceDefinition::parse_all(fixed.to_string().as_bytes()).unwrap().remove(0);
    drop(agent.admin.keep_registered(fixed).start().await.unwrap());
    // A new process cannot tell the named checks of an earlier one from another program's.
    let defaults = "service:web service:web-sidecar-proxy:1 service:web-sidecar-proxy:2";
    assert_eq!(checks().await, format!("{others} a b {defaults} sidecar-a sidecar-b"));

    // Only a service's own definition gets IDs of this form.
    let _registration =
        agent.admin.keep_registered(ServiceDefinition::new("web")).start().await.unwrap();
    assert!(!checks().await.split(' ').any(|id| id == "service:web"));
}
