//! Four of `examples/agent.rs`, which scripts/real-server-tests has built.

use freshtls::http::Client;
use tokio::process::Command;

use super::*;

fn latest(agent: &Running, word: &str) -> String {
    agent.log().lines().rev().find_map(|line| line.strip_prefix(word)).unwrap().trim().into()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn four_agents_lose_no_lease_check_or_event_through_rotations_and_restarts() {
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
    let (tls, root) = (files.hcl(), ConsulAgent::ROOT_TOKEN);
    let config = format!(
        "client {{ servers = [{:?}] }}\ntls {{\n{tls}\n}}\nvault {{\nenabled = true\naddress = {:?}\n{tls}\n}}\n\
         consul {{\nssl = true\nclient_auto_join = false\naddress = {:?}\ntoken = {root:?}\n{tls}\n}}",
        nomad.address(),
        vault.url(),
        consul.url()
    );
    fs::write(files.path().join("nomad.hcl"), config).unwrap();
    let program = Path::new(env!("CARGO_BIN_EXE_freshtls")).with_file_name("examples/agent");
    let mut agents = [(); 4].map(|()| {
        let mut command = Command::new("sh");
        command
            .args(["-c", "exec \"$@\" >&2", "sh"])
            .arg(&program)
            .arg(files.path().join("nomad.hcl"));
        command
            .args(&ids)
            .arg("consul/creds/web")
            .env_clear()
            .env("NOMAD_TOKEN", NomadServer::ROOT_TOKEN);
        Running::start(command.kill_on_drop(true))
    });
    for agent in &agents {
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
