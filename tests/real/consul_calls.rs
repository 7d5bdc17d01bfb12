//! Consul's typed calls.

use std::time::{Duration, Instant};

use freshtls::ErrorKind;
use freshtls::consul::{CheckDefinition, CheckStatus, ServiceDefinition};
use serde_json::{Value, json};

use crate::support::*;

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn consul_keys_can_be_written_listed_swapped_and_awaited() {
    let server = ConsulAgent::start(&Pki::new()).await;
    let consul = &server.admin;

    let odd = ["odd/100%", "odd/a b+c", "odd/a%2Fb", "odd/q?x=1&y#z", "odd/ünï;✓"];
    for key in odd {
        consul.kv_put(key, vec![0, 0xff]).await.unwrap();
        let pair = consul.kv_get(key).await.unwrap().unwrap();
        assert_eq!((pair.key.as_str(), pair.value), (key, vec![0, 0xff]));
    }
    assert_eq!(consul.kv_keys("odd/").stale().await.unwrap(), odd);
    assert_eq!(consul.kv_list("").consistent().await.unwrap().len(), odd.len());
    assert_eq!(consul.kv_list("absent/").await.unwrap(), []);
    consul.kv_delete(odd[0]).await.unwrap();
    assert_eq!(consul.kv_get(odd[0]).await.unwrap(), None);
    fails_with(ErrorKind::InvalidInput, consul.kv_get("../agent/self").await);

    assert!(consul.kv_put_cas("lock", "", 0).await.unwrap());
    assert!(!consul.kv_put_cas("lock", "second", 0).await.unwrap());
    let first = consul.kv_get("lock").await.unwrap().unwrap();
    assert_eq!(first.value, b"");
    assert!(consul.kv_put_cas("lock", "third", first.modify_index).await.unwrap());
    assert!(!consul.kv_delete_cas("lock", first.modify_index).await.unwrap());
    let third = consul.kv_get("lock").await.unwrap().unwrap();
    assert!(consul.kv_delete_cas("lock", third.modify_index).await.unwrap());

    let absent = consul.kv_get("later").indexed().await.unwrap();
    let (began, wait) = (Instant::now(), Duration::from_millis(300));
    let (changed, ()) = tokio::join!(consul.kv_get("later").after(absent.index, MINUTE), async {
        assert_eq!(consul.kv_get("later").after(absent.index, wait).await.unwrap(), absent);
        assert!(began.elapsed() >= wait, "the query did not block");
        consul.kv_put("later", "here").await.unwrap();
    });
    assert_eq!(changed.unwrap().value.unwrap().value, b"here");
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn services_registered_with_a_client_agent_reach_the_catalog() {
    let pki = Pki::new();
    let config = || ConsulConfig { acl: Acl::Off, ..ConsulConfig::default() };
    let server = ConsulAgent::start_with(&pki, config()).await;
    let agent =
        ConsulAgent::start_with(&pki, ConsulConfig { client_of: Some(&server), ..config() }).await;
    let (consul, second) = (&agent.admin, Duration::from_secs(1));

    let (id, own_port) = ("web 1?#", format!("127.0.0.1:{}", server.port));
    let web = ServiceDefinition::new("web").id(id).address("127.0.0.9").port(80).tag("blue");
    let web = web.field("Meta", json!({"v": "1"})).check(CheckDefinition::ttl("ttl 1?#", MINUTE));
    consul
        .register_service(&web.check(CheckDefinition::tcp("tcp", &own_port, second)))
        .await
        .unwrap();
    let service = &consul.agent_services().await.unwrap()[id];
    assert_eq!((service.name.as_str(), service.port, service.meta["v"].as_str()), ("web", 80, "1"));
    until("web is listed", async || consul.service_health("web").await.unwrap().len() == 1).await;
    assert_eq!(consul.healthy_service("web").await.unwrap(), []);

    consul.update_ttl("ttl 1?#", CheckStatus::Passing, "fine").await.unwrap();
    let check = &consul.agent_checks().await.unwrap()["ttl 1?#"];
    assert_eq!(
        (check.status, &*check.output, &*check.service_id),
        (CheckStatus::Passing, "fine", id)
    );
    until("web is healthy", async || consul.healthy_service("web").await.unwrap().len() == 1).await;
    assert_eq!(consul.healthy_service("web").await.unwrap()[0].host(), "127.0.0.9");
    assert_eq!(consul.catalog_services().await.unwrap()["web"], ["blue"]);
    assert_eq!(consul.catalog_service("web").tag("blue").await.unwrap()[0].node, agent.node);
    assert_eq!(consul.catalog_service("web").tag("green").await.unwrap(), []);

    let closed = format!("http://127.0.0.1:{}/", free_port());
    consul.register_check(&CheckDefinition::http("alone", &closed, second)).await.unwrap();
    assert_eq!(consul.agent_checks().await.unwrap()["alone"].status, CheckStatus::Critical);
    consul.deregister_check("alone").await.unwrap();
    fails_with(ErrorKind::NotFound, consul.update_ttl("alone", CheckStatus::Passing, "").await);
    consul.deregister_service(id).await.unwrap();
    until("web is gone", async || consul.catalog_service("web").await.unwrap().is_empty()).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn consul_describes_itself_and_gets_the_datacenter_and_namespace() {
    let pki = Pki::new();
    let config = ConsulConfig { acl: Acl::Allow, ..ConsulConfig::default() };
    let server = ConsulAgent::start_with(&pki, config).await;
    let consul = freshtls::Consul::builder(&pki.keys("agent").await, server.url());
    let consul = consul.server_name("server.dc1.consul").build().unwrap();

    assert!(consul.leader().await.unwrap().starts_with("127.0.0.1:"));
    let own = consul.agent_self().await.unwrap().config;
    assert_eq!((&*own.datacenter, &own.node_name, own.server), ("dc1", &server.node, true));
    assert_eq!(consul.datacenters().await.unwrap(), ["dc1"]);
    assert_eq!(consul.get::<Vec<String>>("/v1/status/peers").await.unwrap().len(), 1);
    fails_with(ErrorKind::NotFound, consul.query::<Value>("no/such/path").await);

    assert_eq!(consul.in_datacenter("dc1").catalog_nodes().await.unwrap()[0].address, "127.0.0.1");
    let elsewhere = consul.in_datacenter("dc2").catalog_nodes().await;
    assert_says(&fails_with(ErrorKind::Rejected, elsewhere), &["No path to datacenter"]);
    let enterprise = consul.in_namespace("team").kv_get("key").await;
    assert_says(&fails_with(ErrorKind::Rejected, enterprise), &["Enterprise"]);
}
