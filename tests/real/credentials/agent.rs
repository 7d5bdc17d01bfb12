//! Four of `examples/agent.rs`, which scripts/real-server-tests has built.

use freshtls::http::Client;
use tokio::process::Command;

use super::*;

fn latest(agent: &Running, word: &str) -> String {
    agent.log().lines().rev().find_map(|line| line.strip_prefix(word)).unwrap().trim().into()
}

/// For a moment after their start, Consul and Nomad refuse even Vault's good token. Vault passes
/// that on as a refusal, which ends an agent's wait.
async fn held_during(agents: &[Running], start: impl Future<Output = ()>) {
    for agent in agents {
        agent.signal(Signal::STOP);
    }
    start.await;
    for agent in agents {
        agent.signal(Signal::CONT);
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn four_agents_start_before_their_servers_and_lose_no_lease_check_or_event() {
    let pki = Pki::new();
    let (mut nomad, mut consul, mut vault) = tokio::join!(
        NomadServer::start(&pki, Release::Current),
        ConsulAgent::start(&pki),
        VaultServer::start(&pki)
    );
    let files = pki.identity("client.global.nomad");
    let ids =
        allow_approle(&vault, files.path(), json!({"token_ttl": 20, "token_max_ttl": 25})).await;
    mount_consul(&vault, &consul, 20, 600).await;
    mount_nomad(&vault, &nomad).await;
    vault.mount_kv("secret").await;
    let tls = files.hcl();
    let config = format!(
        "client {{ servers = [{:?}] }}\ntls {{\n{tls}\n}}\nvault {{\nenabled = true\naddress = {:?}\n{tls}\n}}\n\
         consul {{\nssl = true\nclient_auto_join = false\naddress = {:?}\n{tls}\n}}",
        nomad.address(),
        vault.url(),
        consul.url()
    );
    fs::write(files.path().join("nomad.hcl"), config).unwrap();
    let program = Path::new(env!("CARGO_BIN_EXE_freshtls")).with_file_name("examples/agent");
    for process in [&mut nomad.process, &mut consul.process, &mut vault.process] {
        process.kill();
    }
    let mut agents = [(); 4].map(|()| {
        let mut command = Command::new("sh");
        command
            .args(["-c", "exec \"$@\" >&2", "sh"])
            .arg(&program)
            .arg(files.path().join("nomad.hcl"));
        // With no database at hand, the first of these stands in for its password.
        let paths = ["consul/creds/web", "consul/creds/web", "nomad/creds/agent"];
        command.args(&ids).args(paths).env_clear();
        Running::start(command.kill_on_drop(true))
    });
    // Each server comes up only after the agents have missed it. Vault needs the other two.
    for agent in &agents {
        agent.logged("waiting for a server", 1).await;
    }
    vault.restart().await;
    until("Vault has failed to reach Consul", async || {
        agents.iter().all(|agent| agent.log().contains("/v1/acl/token"))
    })
    .await;
    held_during(&agents, consul.restart()).await;
    for agent in &agents {
        agent.logged("lease consul/", 1).await;
        agent.logged(&format!("127.0.0.1:{}", nomad.http_port), 1).await;
    }
    held_during(&agents, nomad.restart()).await;
    for agent in &agents {
        agent.logged("no api key", 1).await;
        agent.logged("mode ", 1).await;
    }
    let first_lease = latest(&agents[0], "lease");

    let mut round = 0;
    while round < 20 || is_leased(&vault, &first_lease).await {
        pki.renew(&files);
        match round {
            5 => consul.restart().await,
            10 => vault.restart().await,
            15 => nomad.restart().await,
            _ => {}
        }
        nomad.register_job("default", &format!("{round}-job")).await;
        consul.admin.kv_put("agent/mode", format!("{round}-mode")).await.unwrap();
        for agent in &agents {
            agent.logged(&format!("job {round}-job"), 1).await;
            agent.logged(&format!("mode {round}-mode"), 1).await;
            assert!(is_leased(&vault, &latest(agent, "lease")).await, "{}", agent.log());
            let keys = files.keys().await;
            let client =
                Client::builder(&keys, format!("https://127.0.0.1:{}", latest(agent, "port")))
                    .build()
                    .unwrap();
            let body = client.get("/").await.unwrap().into_body().bytes(100).await.unwrap();
            assert_eq!(body, format!("hello, {}", keys.current().leaf().unwrap().serial()));
        }
        assert_eq!(consul.admin.healthy_service("agent").await.unwrap().len(), 4);
        round += 1;
    }
    for version in 1..=2 {
        vault.admin.kv("secret").put("agent/api-key", &json!({"key": version})).await.unwrap();
        for agent in &agents {
            agent.logged(&format!("api key version {version}"), 1).await;
        }
    }
    assert!(!consul.process.log().contains("missed TTL"));
    for agent in &mut agents {
        assert_eq!(agent.terminate().await, Some(0), "{}", agent.log());
        assert_eq!(
            agent.log().lines().filter(|line| line.starts_with("job ")).count(),
            round,
            "{}",
            agent.log()
        );
        until("its lease has ended with its login", async || {
            !is_leased(&vault, &latest(agent, "lease")).await
        })
        .await;
    }
    assert_eq!(consul.admin.catalog_service("agent").await.unwrap(), []);
}
