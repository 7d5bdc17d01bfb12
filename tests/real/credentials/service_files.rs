//! `freshtls register` with Consul's own forms of a service, and what a restart of Consul does.

use freshtls::testing::CertDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

const HCL: &str = r#"
service {
  name = "web"
  port = 80
  enable_tag_override = true
  meta = { build_id = 7 }
  tagged_addresses "wan_ipv4" { address = "127.0.0.2", port = 81 }
  weights { passing = 5, warning = 1 }
  check {
    id  = "alive"
    ttl = "3s"
    failures_before_critical = 2
    deregister_critical_service_after = "1h"
  }
  check { ttl = "3s" }
}
"#;

async fn passing_checks(agent: &ConsulAgent) -> Vec<String> {
    let all = agent.admin.agent_checks().await.unwrap().into_values();
    all.map(|check| format!("{} {:?}", check.id, check.status)).collect()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn services_follow_their_file_and_their_ttl_checks_keep_passing() {
    let pki = Pki::new();
    let (agent, files) = (ConsulAgent::start(&pki).await, pki.identity("web"));
    let path = files.path().join("services.hcl");
    CertDir::replace(&path, format!("\u{feff}{}", HCL.replace('\n', "\r\n")));
    let mut command = with_files(&["register", "--heartbeat", "--address", &agent.url()], &files);
    let mut running =
        Running::start(command.arg(&path).env("CONSUL_HTTP_TOKEN", ConsulAgent::ROOT_TOKEN));
    until("both pass", async || {
        passing_checks(&agent).await == ["alive Passing", "service:web:2 Passing"]
    })
    .await;
    let web: Value = agent.admin.get("agent/service/web").await.unwrap();
    let facts = [
        &web["Meta"]["build_id"],
        &web["TaggedAddresses"]["wan_ipv4"]["Port"],
        &web["EnableTagOverride"],
    ];
    assert_eq!(json!(facts), json!(["7", 81, true]));

    CertDir::replace(&path, "service {");
    running.logged("has no closing brace", 1).await;
    let two = json!({"services": [{"name": "web"}, {"name": "db", "checks": [{"id": "fit", "ttl": "3s"}]}]});
    CertDir::replace(&path, two.to_string());
    until("the old checks are gone", async || passing_checks(&agent).await == ["fit Passing"])
        .await;
    agent.admin.deregister_check("fit").await.unwrap();
    until("a lost check is back", async || passing_checks(&agent).await == ["fit Passing"]).await;
    CertDir::replace(&path, json!({"service": two["services"][1]}).to_string());
    running.logged("service \"web\" is removed", 1).await;
    assert_eq!(agent.admin.catalog_service("web").await.unwrap(), []);
    assert!(!agent.process.log().contains("missed TTL"));
    assert_eq!(running.terminate().await, Some(0));
    assert!(agent.admin.agent_services().await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_valid_token_is_never_called_dead_while_consul_restarts() {
    let pki = Pki::new();
    let mut agent = ConsulAgent::start(&pki).await;
    let keys = pki.keys("web").await;
    let valid = token(&agent.create_token(WEB_RULES).await);
    let client = agent.client(&keys).token(valid).options(no_retries()).build().unwrap();
    agent.process.restart();
    until("it answers", async || {
        let outcome = client.agent_services().await;
        assert!(outcome.as_ref().err().is_none_or(freshtls::Error::is_transient), "{outcome:?}");
        outcome.is_ok()
    })
    .await;
    // Consul can answer for a valid token before it has left its legacy mode.
    let unknown = client.with_token(token("22222222-2222-4333-8444-555555555555"));
    until("it judges an unknown token", async || {
        !unknown.agent_services().await.is_err_and(|error| error.is_transient())
    })
    .await;
    let dead = fails_with(ErrorKind::TokenDead, unknown.agent_services().await);
    assert_eq!(dead.server_message(), Some("ACL not found"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_key_shows_its_lock_and_a_stream_is_printed_as_it_comes() {
    let pki = Pki::new();
    let (agent, files) = (ConsulAgent::start(&pki).await, pki.identity("web"));
    let session = agent.put("session/create", json!({})).await["ID"].as_str().unwrap().to_owned();
    agent.put(&format!("kv/leader?acquire={session}"), json!(1)).await;
    let pair = agent.admin.kv_get("leader").await.unwrap().unwrap();
    assert_eq!((pair.session, pair.lock_index), (Some(session), 1));

    let mut command = with_files(
        &["call", "consul", "agent/monitor?loglevel=debug", "--raw", "--address", &agent.url()],
        &files,
    );
    let child = command
        .env("CONSUL_HTTP_TOKEN", ConsulAgent::ROOT_TOKEN)
        .stdout(std::process::Stdio::piped())
        .spawn();
    let mut child = child.unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let noise = until("it is printed", async || agent.admin.leader().await.is_err());
    tokio::select! { line = lines.next_line() => assert!(line.unwrap().unwrap().contains("agent")), () = noise => panic!("Consul has stopped") }
}
