//! Unmodified programs, behind `freshtls proxy`.

use std::process::Stdio;

use freshtls::Timestamp;
use freshtls::testing::{Authority, CertDir, Leaf, Writer};
use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use crate::support::*;

struct Proxy {
    _child: Child,
    log: watch::Receiver<String>,
    /// As Nomad and the command lines spell it.
    url: String,
}

impl Proxy {
    async fn start(dir: &CertDir, name: &str, to: &str, more: &[&str]) -> Self {
        let socket = dir.path().join(name).display().to_string();
        let mut command =
            with_files(&["proxy", "--listen", &format!("unix:{socket}"), "--to", to], dir);
        let mut child = command.args(more).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let (written, log) = watch::channel(String::new());
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                written.send_modify(|log| *log += &(line + "\n"));
            }
        });
        let mut proxy = Self { _child: child, log, url: format!("unix://{socket}") };
        proxy.logs("listens on").await;
        proxy
    }

    async fn logs(&mut self, phrase: &str) {
        let found = soon(phrase, self.log.wait_for(|log| log.contains(phrase))).await.is_ok();
        assert!(found, "the proxy has exited: {}", *self.log.borrow());
    }

    async fn renew(&mut self, pki: &Pki, identity: &Identity) {
        pki.renew(identity);
        let keys = identity.keys().await;
        self.logs(keys.current().leaf().unwrap().serial()).await;
    }

    /// A command line that has this proxy's address and a token, and no TLS setting.
    fn cli(&self, program: &str, token: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(Release::Current.find(program));
        command.env_clear().env("CHECKPOINT_DISABLE", "1").env("HOME", env!("CARGO_TARGET_TMPDIR"));
        let prefix = match program {
            "consul" => "CONSUL_HTTP".into(),
            other => other.to_uppercase(),
        };
        command.env(format!("{prefix}_ADDR"), &self.url).env(format!("{prefix}_TOKEN"), token);
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        command
    }
}

async fn run(mut command: Command) -> Result<String, String> {
    let output = soon("a command line", command.output()).await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text.trim().into()) } else { Err(text) }
}

/// The IDs under which `name` is registered.
async fn registered(consul: &ConsulAgent, name: &str) -> Vec<String> {
    let services = consul.admin.get::<Map<String, Value>>("agent/services").await.unwrap();
    let named = services.iter().filter(|(_, service)| service["Service"] == name);
    named.map(|(id, _)| id.clone()).collect()
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn after_expiry_and_a_consul_restart_only_the_proxied_nomad_registers_again() {
    let (pki, clients) = (Pki::new(), Authority::new("clients"));
    pki.also_trust(&clients.root_pem());
    let mut consul = ConsulAgent::start(&pki).await;
    // Consul must be back before Nomad's sync at 30 s, as Nomad logs only its first failure.
    let expiry = Timestamp::from_unix(Timestamp::now().unix() + 20);
    let first =
        clients.issue(Leaf::client().valid(Timestamp::from_unix(expiry.unix() - 60), expiry));
    let dir = CertDir::new(Writer::Rename, &first, &pki.roots());
    let mut proxy = Proxy::start(&dir, "consul.sock", &consul.url(), &[]).await;
    let nomad = async |name: &str, settings: String| {
        let token = ConsulAgent::ROOT_TOKEN;
        let block = format!("server_service_name = {name:?}\ntoken = {token:?}\n{settings}");
        let config = NomadConfig { consul: Some(block), ..NomadConfig::default() };
        NomadServer::start_with(&pki, &config).await
    };
    let (port, cert, key, ca) = (consul.port, dir.cert(), dir.key(), dir.ca());
    let tls = format!("ssl = true\ncert_file = {cert:?}\nkey_file = {key:?}\nca_file = {ca:?}");
    let (mut direct, proxied) = tokio::join!(
        nomad("direct", format!("address = \"127.0.0.1:{port}\"\n{tls}")),
        nomad("proxied", format!("address = {:?}", proxy.url)),
    );
    // A server registers its HTTP, RPC and gossip ports.
    for name in ["direct", "proxied"] {
        until("both are registered", async || registered(&consul, name).await.len() == 3).await;
    }

    let next = clients.issue(Leaf::client());
    dir.rotate(&next);
    proxy.logs(next.serial()).await;
    direct.process.sighup();
    until("the first certificate has expired", async || Timestamp::now() > expiry).await;
    consul.restart().await;
    for name in ["direct", "proxied"] {
        for id in registered(&consul, name).await {
            let path = format!("agent/service/deregister/{id}");
            consul.admin.request(freshtls::http::Method::PUT, &path).send().await.unwrap();
        }
    }

    until("the proxied one is back", async || registered(&consul, "proxied").await.len() == 3)
        .await;
    // Nomad may meet the close before it reads the alert.
    let refusals = [
        "remote error: tls",
        "broken pipe",
        "connection reset",
        "client conn could not be established",
    ];
    until("the direct one has tried, and is refused", async || {
        let log = direct.process.log();
        let mut syncs = log.lines().filter(|line| line.contains("consul.sync"));
        syncs.any(|line| refusals.iter().any(|refusal| line.contains(refusal)))
    })
    .await;
    assert_eq!(registered(&consul, "direct").await, [""; 0]);
    assert!(!proxied.process.log().contains("remote error: tls"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_consul_command_line_works_and_its_blocking_query_outlasts_a_rotation() {
    let pki = Pki::new();
    let (server, identity) = (ConsulAgent::start(&pki).await, pki.identity("agent"));
    let mut proxy = Proxy::start(&identity, "consul.sock", &server.url(), &[]).await;
    let consul = |proxy: &Proxy, line: &[&str]| proxy.cli("consul", ConsulAgent::ROOT_TOKEN, line);
    assert!(run(consul(&proxy, &["members"])).await.unwrap().contains(&server.node));
    run(consul(&proxy, &["kv", "put", "colour", "red"])).await.unwrap();

    let mut watcher =
        consul(&proxy, &["watch", "-type=key", "-key=colour", "-shell=false", "/bin/cat"]);
    let mut watcher = watcher.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut values = BufReader::new(watcher.stdout.take().unwrap()).lines();
    let mut next = async || soon("a value", values.next_line()).await.unwrap().unwrap();
    // The watcher prints values in base64.
    assert!(next().await.contains("cmVk"));
    proxy.renew(&pki, &identity).await;
    run(consul(&proxy, &["kv", "put", "colour", "blue"])).await.unwrap();
    assert!(next().await.contains("Ymx1ZQ=="));
    watcher.start_kill().unwrap();
    let complaints = watcher.wait_with_output().await.unwrap().stderr;
    assert_eq!(String::from_utf8_lossy(&complaints), "", "the watch had to try again");

    assert_eq!(run(consul(&proxy, &["kv", "get", "colour"])).await.unwrap(), "blue");
    let snapshot = identity.path().join("snapshot").display().to_string();
    for step in ["save", "restore"] {
        run(consul(&proxy, &["snapshot", step, &snapshot])).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn the_vault_command_line_works_across_a_rotation() {
    let pki = Pki::new();
    let (server, identity) = (VaultServer::start(&pki).await, pki.identity("agent"));
    server.mount_kv("secret").await;
    let mut proxy = Proxy::start(&identity, "vault.sock", &server.url(), &[]).await;
    let vault = |proxy: &Proxy, line: &[&str]| {
        let mut command = proxy.cli("vault", &server.root_token, line);
        command.env("VAULT_MAX_RETRIES", "0");
        run(command)
    };
    vault(&proxy, &["kv", "put", "secret/db", "user=app"]).await.unwrap();
    proxy.renew(&pki, &identity).await;
    assert_eq!(vault(&proxy, &["kv", "get", "-field=user", "secret/db"]).await.unwrap(), "app");
    assert!(vault(&proxy, &["kv", "list", "secret"]).await.unwrap().ends_with("db"));
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn a_standbys_redirect_does_not_strand_the_vault_command_line() {
    let pki = Pki::new();
    let ((active, standby), identity) =
        (VaultServer::start_pair(&pki).await, pki.identity("agent"));
    // A standby never forwards this call.
    let snapshot = identity.path().join("snapshot").display().to_string();
    let save = async |name: &str, flags: &[&str]| {
        let proxy = Proxy::start(&identity, name, &standby.url(), flags).await;
        let line = ["operator", "raft", "snapshot", "save", &snapshot];
        let mut command = proxy.cli("vault", &active.root_token, &line);
        command.env("VAULT_MAX_RETRIES", "0");
        run(command).await
    };
    let refusal = save("closed.sock", &[]).await.unwrap_err();
    assert!(refusal.contains("`allow_redirect`"), "{refusal}");
    save("open.sock", &["--allow-redirect", &active.url()]).await.unwrap();
    assert!(std::fs::metadata(snapshot).unwrap().len() > 0);
}

#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn nomad_accepts_the_system_job() {
    let pki = Pki::new();
    let (server, identity) =
        (NomadServer::start(&pki, Release::Current).await, pki.identity("cli"));
    let to = format!("https://127.0.0.1:{}", server.http_port);
    let proxy = Proxy::start(&identity, "nomad.sock", &to, &[]).await;
    let job = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/freshtls-proxy.nomad.hcl");
    let said = run(proxy.cli("nomad", NomadServer::ROOT_TOKEN, &["job", "validate", job])).await;
    // Without a server it validates less, and says so.
    assert_eq!(said.unwrap(), "Job validation successful");
}

/// "Vault's Consul storage" in docs/cure-nomad.md.
#[tokio::test]
#[ignore = "needs real servers: scripts/real-server-tests"]
async fn vault_keeps_its_consul_storage_when_its_first_certificate_is_no_longer_accepted() {
    let (pki, next) = (Pki::new(), Pki::named("next"));
    let (mut consul, files) = (ConsulAgent::start(&pki).await, pki.identity("vault.test"));
    let socket = files.path().join("consul.sock");
    let listen = format!("unix:{}", socket.display());
    let proxy = Running::start(&mut with_files(
        &["proxy", "--listen", &listen, "--to", &consul.url()],
        &files,
    ));
    proxy.logged("listens on", 1).await;
    let storage =
        format!("address = \"unix://{}\"\ntoken = {:?}", socket.display(), ConsulAgent::ROOT_TOKEN);
    let vault = VaultServer::launch(&pki, "consul", |_| storage).await.initialize().await;
    let write =
        async || vault.admin.write::<Value>("cubbyhole/a", &serde_json::json!({"a": 1})).await;
    write().await.unwrap();

    let renewed = next.issuer.issue(Leaf::client());
    files.rotate(&renewed);
    proxy.logged(renewed.serial(), 1).await;
    consul.identity.set_ca(&next.roots());
    consul.process.restart();
    eventually("Vault stores again", write).await;
}
