//! A service file means to us what it means to Consul, which loads the same text as its config.

use freshtls::consul::ServiceDefinition;

use super::*;

const HCL: &str = r#"
services {
  name = "half-weighted"
  weights { passing = 5 }
  check { name = "single", ttl = "1h" }
  checks = [{ name = "listed", ttl = "1h", notes = "first", status = "passing" }]
}
services {
  name = "meshed"
  port = 80
  meta { build_id = "7" }
  tagged_addresses { lan_ipv4 { address = "127.0.0.1", port = 81 } }
  connect {
    sidecar_service {
      port = 1
      weights { warning = 3 }
      check { name = "sidecar", ttl = "1h" }
      proxy {
        config { bind_address = "127.0.0.1" }
        upstreams { destination_name = "db", local_bind_port = 9191 }
        mesh_gateway { mode = "local" }
      }
    }
  }
}
services {
  name = "probed"
  weights {}
  check {
    id = "probe"
    http = "http://127.0.0.1:1/"
    interval = "1h"
    header { x_key = ["a"] }
    tls_skip_verify = true
    output_max_size = 100
  }
}
check { name = "outside", service_id = "probed", ttl = "1h" }
"#;

/// As tools that turn HCL into JSON write it, with a list around each block.
const JSON: &str = r#"{"service": [{
  "name": "listed", "port": 80,
  "meta": [{"build_id": "7"}],
  "weights": [{"warning": 2}],
  "tagged_addresses": [{"wan": [{"address": "127.0.0.1", "port": 81}]}],
  "check": [{"id": "probe", "http": "http://127.0.0.1:1/", "interval": "1h", "header": [{"x_key": ["a"]}]}],
  "connect": [{"sidecar_service": [{"port": 1, "proxy": [{"config": [{"a_b": 1}]}]}]}]
}]}"#;

async fn services_and_checks(agent: &ConsulAgent) -> Value {
    let services: Value = agent.admin.get("agent/services").await.unwrap();
    let checks = agent.admin.agent_checks().await.unwrap().into_values();
    let checks: Vec<_> = checks.map(|check| [check.id, check.name, check.service_id]).collect();
    json!([services, checks])
}

async fn registers_as_consul_loads(file: &str) {
    let config = ConsulConfig { extra: file, ..ConsulConfig::default() };
    let agent = ConsulAgent::start_with(&Pki::new(), config).await;
    let loaded = services_and_checks(&agent).await;
    for id in agent.admin.agent_services().await.unwrap().keys().rev() {
        agent.admin.deregister_service(id).await.unwrap();
    }
    assert_eq!(services_and_checks(&agent).await, json!([{}, []]));

    let services = ServiceDefinition::parse_all(file.as_bytes()).unwrap();
    let _registration = agent.admin.keep_all_registered(services).start().await.unwrap();
    assert_eq!(services_and_checks(&agent).await, loaded);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn hcl_registers_as_consul_loads_it() {
    registers_as_consul_loads(HCL).await;
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn json_with_listed_blocks_registers_as_consul_loads_it() {
    registers_as_consul_loads(JSON).await;
}
