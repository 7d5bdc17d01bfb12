//! A Nomad client agent behind the proxy. Each test has a namespace with no network but loopback.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use freshtls::testing::CertDir;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::*;

/// Runs a task that copies its rendered template to `out/ID`.
async fn start_task(nomad: &NomadServer, out: &Path, id: &str, template: &str, more: Value) {
    let out = out.join(id).display().to_string();
    let copy = format!("cp local/value {out}.new && mv {out}.new {out}");
    let mut task = json!({
        "Name": "task", "Driver": "raw_exec", "Config": {"command": "/bin/sh", "args": ["-c", copy]},
        "Resources": {"CPU": 10, "MemoryMB": 10},
        "Templates": [{"DestPath": "local/value", "EmbeddedTmpl": template}],
    });
    task.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    // Nomad must not hide a failure by trying again.
    let group = json!({
        "Name": "group", "Tasks": [task], "EphemeralDisk": {"SizeMB": 150},
        "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": false},
    });
    let job = json!({"ID": id, "Type": "batch", "Datacenters": ["dc1"], "TaskGroups": [group]});
    nomad.put("jobs", json!({"Job": job})).await;
}

async fn output_of(out: &Path, id: &str) -> String {
    eventually(&format!("task {id} has run"), async || fs::read_to_string(out.join(id))).await
}

async fn statuses(nomad: &NomadServer) -> Vec<String> {
    let all: Vec<Value> =
        serde_json::from_slice(&nomad.send("GET", "allocations", vec![]).await).unwrap();
    all.iter().map(|allocation| allocation["ClientStatus"].as_str().unwrap().into()).collect()
}

/// The proxy on a socket that the test holds, as systemd would.
async fn activate(socket: &OwnedFd, routes: &Path) -> Running {
    let shell =
        "exec 3<&0 </dev/null; LISTEN_FDS=1 LISTEN_PID=$$ exec \"$0\" proxy --config \"$1\"";
    let mut command = Command::new("sh");
    command.args(["-c", shell, env!("CARGO_BIN_EXE_freshtls")]).arg(routes).kill_on_drop(true);
    let proxy = Running::start(command.stdin(socket.try_clone().unwrap()));
    proxy.logged("listens on", 1).await;
    proxy
}

/// Step 2 of docs/cure-nomad.md. Returns what it prints.
async fn save_routes(dir: &Path, nomad_config: &str) -> String {
    fs::write(dir.join("nomad.hcl"), nomad_config).unwrap();
    let mut command = freshtls(&["proxy", "--nomad-config", "nomad.hcl", "--socket-dir", "."]);
    let ended =
        command.args(["--print-config", "--output", "routes.toml"]).current_dir(dir).output();
    let ended = ended.await.unwrap();
    assert!(ended.status.success(), "{ended:?}");
    String::from_utf8(ended.stdout).unwrap()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_task_starts_every_second_through_rotations_reloads_and_restarts() {
    if !in_namespace(
        "client_agent::a_task_starts_every_second_through_rotations_reloads_and_restarts",
    )
    .await
    {
        return;
    }
    let (pki, scratch) = (Pki::new(), tempfile::tempdir().unwrap());
    let (mut consul, identity) = (ConsulAgent::start(&pki).await, pki.identity("agent"));
    consul.admin.kv_put("colour", "red").await.unwrap();
    let (dir, routes) = (scratch.path(), scratch.path().join("routes.toml"));
    let before = NomadConfig::registered_in(&consul, &identity).consul.unwrap();
    // The block that Nomad runs with is the one that the cure prints.
    let printed = save_routes(dir, &format!("consul {{\n{before}\n}}")).await;
    let block = printed.split_once("consul {").unwrap().1.split_once('}').unwrap().0;
    let block = format!("{block}\ntoken = {:?}", ConsulAgent::ROOT_TOKEN);
    assert!(save_routes(dir, &format!("consul {{\n{block}\n}}")).await.contains("is unchanged"));
    let (saved, socket) =
        (fs::read_to_string(&routes).unwrap(), UnixListener::bind(dir.join("consul.sock")));
    let socket = socket.unwrap().into();
    let mut proxy = activate(&socket, &routes).await;
    // Nomad 1.11.3 places no task beside this old a Consul.
    let config =
        NomadConfig { release: Release::Old, consul: Some(block), ..NomadConfig::client() };
    let nomad = NomadServer::start_with(&pki, &config).await;
    let template = r#"{{ key "colour" }}"#;
    let follow = format!(
        "while sleep 0.1; do cp local/value {0}.new; mv {0}.new {0}; done",
        dir.join("long").display()
    );
    start_task(&nomad, dir, "long", template, json!({"Config": {"command": "/bin/sh", "args": ["-c", follow]},
        "Templates": [{"DestPath": "local/value", "EmbeddedTmpl": template, "ChangeMode": "noop"}]})).await;
    assert_eq!(output_of(dir, "long").await, "red");

    let (started, mut slowest_stop) = (std::cell::Cell::new(0), Duration::ZERO);
    let tasks = async {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        loop {
            seconds.tick().await;
            start_task(&nomad, dir, &started.get().to_string(), template, Value::Null).await;
            started.set(started.get() + 1);
        }
    };
    let disturbances = async {
        for round in 0..5 {
            for reload in 0..2 {
                pki.renew(&identity);
                proxy.logged(identity.keys().await.current().leaf().unwrap().serial(), 1).await;
                CertDir::replace(
                    &routes,
                    format!("{saved}max_connections = {}\n", 1000 + 2 * round + reload),
                );
                proxy.signal(Signal::HUP);
                proxy.logged("listens on", reload + 2).await;
                output_of(dir, &started.get().to_string()).await;
            }
            let stopping = std::time::Instant::now();
            assert_eq!(proxy.terminate().await, Some(0));
            slowest_stop = slowest_stop.max(stopping.elapsed());
            assert!(!proxy.log().contains("WARN"), "{}", proxy.log());
            proxy = activate(&socket, &routes).await;
        }
    };
    tokio::select! { () = disturbances => {}, _ = tasks => {} }

    for id in 0..started.get() {
        assert_eq!(output_of(dir, &id.to_string()).await, "red");
    }
    assert!(!statuses(&nomad).await.contains(&"failed".into()));
    let log = nomad.process.log();
    let complaints: Vec<_> = log
        .lines()
        .filter(|line| line.contains("(view)") || line.contains("consul.sync"))
        .collect();
    assert_eq!(complaints, [""; 0], "no call had to be tried again");
    consul.restart().await;
    consul.admin.kv_put("colour", "blue").await.unwrap();
    until("the running task sees it", async || output_of(dir, "long").await == "blue").await;
    println!("{} tasks, none failed; the slowest stop took {slowest_stop:?}", started.get());
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_task_logs_in_to_vault_which_fetches_the_keys_through_a_listed_route() {
    if !in_namespace(
        "client_agent::a_task_logs_in_to_vault_which_fetches_the_keys_through_a_listed_route",
    )
    .await
    {
        return;
    }
    let (pki, scratch) = (Pki::new(), tempfile::tempdir().unwrap());
    let (vault, identity) = (VaultServer::start(&pki).await, pki.identity("agent"));
    let (dir, routes) = (scratch.path(), scratch.path().join("routes.toml"));
    let before =
        format!("vault {{\nenabled = true\naddress = {:?}\n{}\n}}", vault.url(), identity.hcl());
    let printed = save_routes(dir, &before).await;
    let block = printed.split_once("vault {").unwrap().1.split_once('}').unwrap().0;
    let proxy =
        activate(&UnixListener::bind(dir.join("vault.sock")).unwrap().into(), &routes).await;
    let extra = format!(
        "vault {{\nenabled = true{block}\ndefault_identity {{ aud = [\"vault.io\"], ttl = \"1h\" }}\n}}"
    );
    let nomad =
        NomadServer::start_with(&pki, &NomadConfig { extra, ..NomadConfig::client() }).await;

    let (listen, to) =
        (format!("127.0.0.1:{}", free_port()), format!("https://127.0.0.1:{}", nomad.http_port));
    let route = ["proxy", "--listen", &listen, "--to", &to, "--access-log"];
    let keys = Running::start(
        with_files(&route, &identity).args(["--allow-request", "GET /.well-known/jwks.json"]),
    );
    keys.logged("listens on", 1).await;
    vault.mount_kv("secret").await;
    vault.post("secret/data/db", json!({"data": {"user": "app"}})).await;
    vault
        .post(
            "sys/policy/db",
            json!({"policy": r#"path "secret/data/db" { capabilities = ["read"] }"#}),
        )
        .await;
    vault.post("sys/auth/jwt-nomad", json!({"type": "jwt"})).await;
    let role = json!({"role_type": "jwt", "bound_audiences": ["vault.io"], "user_claim": "nomad_job_id", "token_policies": ["db"], "token_period": "30m"});
    let source = json!({"jwks_url": format!("http://{listen}/.well-known/jwks.json"), "default_role": "tasks"});
    vault.post("auth/jwt-nomad/config", source).await;
    vault.post("auth/jwt-nomad/role/tasks", role).await;

    for id in ["first", "second"] {
        let template = r#"{{ with secret "secret/data/db" }}{{ .Data.data.user }}{{ end }}"#;
        start_task(&nomad, dir, id, template, json!({"Vault": {}})).await;
        assert_eq!(output_of(dir, id).await, "app");
        pki.renew(&identity);
        proxy.logged(identity.keys().await.current().leaf().unwrap().serial(), 1).await;
    }
    keys.logged("GET \"/.well-known/jwks.json\" 200", 1).await;
    let rest = curl(&[&format!("http://{listen}/v1/status/leader")]).await.unwrap_err();
    assert!(rest.contains("403"), "{rest}");
    let ca = identity.ca().display().to_string();
    let direct =
        curl(&["--cacert", &ca, &format!("{to}/.well-known/jwks.json")]).await.unwrap_err();
    assert!(direct.contains("certificate required"), "{direct}");
}
