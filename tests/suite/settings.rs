//! Flags, then a Nomad agent's config, then the environment.

use std::path::PathBuf;

use freshtls::Fault;
use freshtls::config::Product::{Consul, Nomad, Vault};
use freshtls::config::{ClientSettings, Settings};
use freshtls::http::Method;
use freshtls::proxy::Route;
use freshtls::testing::{Authority, CertDir, Leaf, Speaks, StandIn, Writer};
use secrecy::ExposeSecret;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::ends::End;
use crate::fixtures::Scratch;
use crate::process::{assert_passed, hang_up, in_child_named};
use crate::support::{ms, secs, soon};

/// `variables` are as in a shell, and each config is one file.
fn settings(variables: &str, configs: &[&str]) -> Settings {
    let dir = Scratch::new();
    let start =
        Settings::from_vars(variables.split_whitespace().map(|it| it.split_once('=').unwrap()));
    configs.iter().fold(start, |all, text| all.nomad_config(dir.write("agent.hcl", text)).unwrap())
}

fn token(settings: &ClientSettings) -> Option<&str> {
    settings.token.as_ref().map(ExposeSecret::expose_secret)
}

#[test]
fn flags_beat_the_config_which_beats_the_environment() {
    for (product, block) in [(Nomad, "tls {"), (Consul, "consul { ssl = true"), (Vault, "vault {")]
    {
        let variables = "X_CACERT=env X_CAPATH=no X_CLIENT_CERT=env X_CLIENT_KEY=env"
            .replace('X', &product.name().to_uppercase());
        let config =
            format!(r#"{block} ca_file = "config" cert_file = "config" key_file = "config" }}"#);
        let files = |settings: Settings| {
            let resolved = settings.resolve(product).unwrap();
            [resolved.ca, resolved.cert, resolved.key].map(Option::unwrap_or_default)
        };
        assert_eq!(files(settings(&variables, &[])), ["env"; 3].map(PathBuf::from));
        assert_eq!(files(settings(&variables, &[&config])), ["config"; 3].map(PathBuf::from));
        // A key from a lower source would not match the flag's certificate.
        let mut flags = ClientSettings::default();
        flags.cert = Some("flag".into());
        let all = settings(&variables, &[&config]).explicit(product, flags);
        assert_eq!(files(all), ["config", "flag", ""].map(PathBuf::from));
    }
}

#[test]
fn addresses_follow_each_products_own_rules() {
    for (product, variables, config, address) in [
        (Consul, "CONSUL_HTTP_ADDR=", "", "http://127.0.0.1:8500"),
        (Consul, "CONSUL_HTTP_ADDR=c:1", "", "http://c:1"),
        (Consul, "CONSUL_HTTP_ADDR=c:1 CONSUL_HTTP_SSL=T", "", "https://c:1"),
        (Consul, "CONSUL_HTTP_ADDR=http://c:1 CONSUL_HTTP_SSL=1", "", "https://c:1"),
        (Consul, "CONSUL_HTTP_ADDR=HTTP://c:1 CONSUL_HTTP_SSL=1", "", "https://c:1"),
        (Consul, "CONSUL_HTTP_ADDR=https://c:1/p CONSUL_HTTP_SSL=false", "", "https://c:1/p"),
        (Consul, "CONSUL_HTTP_ADDR=c:1", r#"consul { address = "d:2" ssl = true }"#, "https://d:2"),
        (Consul, "CONSUL_HTTP_ADDR=c:1", r#"consul { name = "b" address = "d:2" }"#, "http://c:1"),
        (Vault, "", "", "https://127.0.0.1:8200"),
        (Vault, "VAULT_ADDR=https://v VAULT_AGENT_ADDR=unix:///a", "", "unix:///a"),
        (Vault, "VAULT_ADDR=https://v", "vault {}", "https://vault.service.consul:8200"),
        (Nomad, "NOMAD_ADDR=https://n", r#"client { servers = ["::1"] }"#, "::1"),
    ] {
        let resolved = settings(variables, &[config]).resolve(product).unwrap();
        assert_eq!(resolved.addresses, [address], "{variables} {config}");
    }
}

#[test]
fn the_consul_blocks_files_count_only_with_ssl() {
    let config = r#"consul { ssl = true ca_file = "ca" cert_file = "c" key_file = "k" }"#;
    let resolved = settings("", &[config]).resolve(Consul).unwrap();
    assert_eq!((resolved.ca, resolved.cert), (Some("ca".into()), Some("c".into())));
    let plain = settings("", &[&config.replace("true", "false")]).resolve(Consul).unwrap();
    assert_eq!((plain.ca, plain.cert), (None, None));
}

#[test]
fn a_directory_merges_in_name_order_by_nomads_rules() {
    let dir = Scratch::new();
    dir.write(
        "d/1.hcl",
        r#"region = "one" tls { ca_file = "one" }
        consul { ssl = true address = "c:1" token = "one" }
        client { servers = ["a"] server_join { retry_join = ["old"] } }"#,
    );
    dir.write(
        "d/2.json",
        r#"{"region": "two", "tls": [{"ca_file": ""}], "consul": {"ssl": false},
        "client": {"servers": ["b"], "server_join": {"retry_join": ["provider=aws", "new"]}}}"#,
    );
    for ignored in ["d/.#3.hcl", "d/3.hcl~", "d/3.txt", "d/below.hcl/3.hcl"] {
        dir.write(ignored, "not a config");
    }
    let merged = settings("", &[]).nomad_config(dir.path("d")).unwrap();
    let (nomad, consul) = (merged.resolve(Nomad).unwrap(), merged.resolve(Consul).unwrap());
    assert_eq!(nomad.addresses, ["a", "b", "new"]);
    assert_eq!((nomad.region, nomad.ca), (Some("two".into()), Some("one".into())));
    assert_eq!((&*consul.addresses[0], token(&consul)), ("http://c:1", Some("one")));
}

#[test]
fn every_way_to_skip_verification_is_refused_with_what_to_do() {
    for (product, variables, config, named) in [
        (Nomad, "NOMAD_SKIP_VERIFY=true", "", "NOMAD_SKIP_VERIFY"),
        (Consul, "CONSUL_HTTP_SSL_VERIFY=false", "", "CONSUL_HTTP_SSL_VERIFY"),
        (Consul, "CONSUL_HTTP_SSL_VERIFY=yes", "", "CONSUL_HTTP_SSL_VERIFY"),
        (Consul, "", "consul {\nverify_ssl = false }", "line 2: consul.verify_ssl"),
        (Vault, "VAULT_SKIP_VERIFY=1", "", "VAULT_SKIP_VERIFY"),
        (Vault, "", "vault { tls_skip_verify = \"true\" }", "line 1: vault.tls_skip_verify"),
    ] {
        let error = settings(variables, &[config]).resolve(product).unwrap_err();
        assert_eq!(error.fault(), Fault::Setting);
        assert!(error.finding().cause().starts_with(named), "{error}");
        assert!(error.finding().fix().contains("another name"), "{error}");
    }
    let verifying =
        settings("NOMAD_SKIP_VERIFY=0 CONSUL_HTTP_SSL_VERIFY=1 VAULT_SKIP_VERIFY=f", &[]);
    for product in [Nomad, Consul, Vault] {
        verifying.resolve(product).unwrap();
    }
}

#[test]
fn a_mistake_names_its_file_and_line_but_no_token() {
    let dir = Scratch::new();
    for (config, cause) in [
        ("consul {\n token = hunter2\n}", "line 2: expected a value"),
        ("consul {\n token = \"hunter2\n}", "line 2: this string has no closing"),
        ("\n\nvault {\n token = \"hunter2\"", "line 3: this block has no closing"),
        ("/*\n*/ consul {\r\n ssl = \"hunter2\" }", "line 3: ssl must be true or false"),
        ("a = <<E\nhunter2\nE\ntls { certfile = \"\" }", "line 4: tls has no setting"),
        ("tls {}\ntls {}", "line 2: a file may have only one tls"),
        ("{\n\"consul\": {\"token\": [\"hunter2\"]}}", "line 2: token must be a single"),
    ] {
        let file = dir.write("agent.hcl", config);
        let error = settings("", &[]).nomad_config(&file).unwrap_err();
        assert_eq!(error.finding().path(), Some(&*file));
        assert!(error.finding().cause().starts_with(cause), "{error}");
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
    }
}

#[test]
fn debug_shows_no_token() {
    let config = r#"consul { token = "hunter2" auth = "u:hunter2" }
        client { server_join { retry_join = ["provider=aws secret_access_key=hunter2"] } }"#;
    let all = settings("NOMAD_TOKEN=hunter2 VAULT_TOKEN=hunter2", &[config]);
    for product in [Nomad, Consul, Vault] {
        let resolved = all.resolve(product).unwrap();
        assert_eq!(token(&resolved), Some("hunter2"));
        assert!(!format!("{all:?} {resolved:?}").contains("hunter2"));
    }
}

#[tokio::test]
async fn debug_shows_no_secret_from_an_address() {
    let keys = End::new(&Authority::new("root"), Leaf::client()).await.keys;
    for address in ["https://u:hunter2@a", "https://a/?token=hunter2"] {
        let mut explicit = ClientSettings::default();
        explicit.addresses = vec!["https://plain".into(), address.into()];
        explicit.allow_redirects = vec![address.into()];
        for shown in [
            format!("{explicit:?}"),
            format!("{:?}", freshtls::Nomad::builder(&keys).address("plain").address(address)),
            format!("{:?}", freshtls::Consul::builder(&keys, "plain").address(address)),
            format!("{:?}", freshtls::Vault::builder(&keys, "plain").allow_redirect(address)),
            format!(
                "{:?}",
                Route::new("r", &keys, "unix:s", "plain").upstream(address).allow_redirect(address)
            ),
        ] {
            assert!(shown.contains("plain\"") && !shown.contains("hunter2"), "{shown}");
        }
    }
}

#[tokio::test]
async fn a_unix_address_speaks_http_on_that_socket() {
    let dir = Scratch::new();
    let listener = tokio::net::UnixListener::bind(dir.path("s")).unwrap();
    let serve = async {
        let mut socket = BufReader::new(listener.accept().await.unwrap().0);
        let mut head = String::new();
        while socket.read_line(&mut head).await.unwrap() > 2 {}
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\n\"a\"").await.unwrap();
        head.to_lowercase()
    };
    let variables = format!(
        "CONSUL_HTTP_ADDR=unix://{} CONSUL_HTTP_TOKEN=loses CONSUL_HTTP_TOKEN_FILE={}",
        dir.path("s").display(),
        dir.write("token", "wins\n").display()
    );
    let consul = settings(&variables, &[]).consul().await.unwrap();
    let (head, leader) = soon(async { tokio::join!(serve, consul.leader()) }).await;
    assert_eq!(leader.unwrap(), "a");
    assert!(head.contains("host: localhost\r\n") && head.contains("wins\r\n"), "{head}");
}

#[tokio::test]
async fn one_config_gives_three_identities_that_one_sighup_reloads() {
    let test = "settings::one_config_gives_three_identities_that_one_sighup_reloads";
    if let Some(child) = in_child_named(test).await {
        return assert_passed(&child);
    }
    let (mut sides, mut blocks) = (Vec::new(), Vec::new());
    for speaks in [Speaks::NomadRpc, Speaks::Http2, Speaks::Http1] {
        let ca = Authority::new("root");
        let (server, first) =
            (StandIn::builder(speaks, &ca).start().await, ca.issue(Leaf::client()));
        let dir = CertDir::new(Writer::Rename, &first, &ca.root_pem());
        let files = format!(
            "ca_file = {:?} cert_file = {:?} key_file = {:?}",
            dir.ca(),
            dir.cert(),
            dir.key()
        );
        blocks.push(match speaks {
            Speaks::NomadRpc => {
                format!("tls {{ {files} }} client {{ servers = [\"{}\"] }}", server.address())
            }
            Speaks::Http2 => format!(
                "consul {{ {files} ssl = true client_auto_join = false address = \"{}\" }}",
                server.address()
            ),
            _ => format!("vault {{ {files} address = {:?} }}", server.url()),
        });
        let links = Scratch::new();
        std::fs::hard_link(dir.cert(), links.path("cert")).unwrap();
        std::fs::hard_link(dir.key(), links.path("key")).unwrap();
        sides.push((ca, server, dir, first, links));
    }
    let clients = settings("", &[&blocks.join("\n")]).reload_on_sighup().clients().await.unwrap();
    let seen = async || -> [String; 3] {
        [
            soon(clients.nomad.call("Job.GetJob", &())).await.unwrap(),
            soon(clients.consul.get("kv/a")).await.unwrap(),
            soon(clients.vault.request(Method::GET, "a").send()).await.unwrap().json().unwrap(),
        ]
    };
    assert_eq!(seen().await, [0, 1, 2].map(|side| sides[side].3.serial()));

    // Only the signal may tell: the clock stops short of the next poll, and a write through a
    // hard link elsewhere gives no file event.
    tokio::time::pause();
    let next_poll = Instant::now() + secs(1);
    let keys = [clients.nomad.keyloader(), clients.consul.keyloader(), clients.vault.keyloader()];
    for keys in keys {
        keys.reload().await.unwrap();
    }
    let next = [0, 1, 2].map(|side| sides[side].0.issue(Leaf::client()));
    for ((.., links), next) in sides.iter().zip(&next) {
        links.write("cert", next.leaf_pem());
        links.write("key", next.key_pem());
    }
    hang_up();
    while keys.iter().any(|keys| keys.current().number() == 1) {
        spawn_blocking(|| std::thread::sleep(ms(50))).await.unwrap();
        tokio::time::advance(ms(5)).await;
        assert!(Instant::now() < next_poll, "the signal did not reload every identity");
    }
    tokio::time::resume();
    assert_eq!(seen().await, [0, 1, 2].map(|side| next[side].serial()));
}

#[tokio::test]
async fn no_token_goes_to_another_host_in_the_clear_where_the_settings_ask_for_tls() {
    for variables in [
        "CONSUL_HTTP_ADDR=consul.test:8501 CONSUL_CACERT=ca.pem",
        "CONSUL_HTTP_ADDR=http://consul.test:8500 CONSUL_CLIENT_CERT=a CONSUL_CLIENT_KEY=b",
        "CONSUL_HTTP_ADDR=consul.test:8501 CONSUL_TLS_SERVER_NAME=server.dc1.consul",
    ] {
        let error = settings(variables, &[]).consul().await.unwrap_err().to_string();
        assert!(error.contains("in the clear") && error.contains("https://consul.test"), "{error}");
    }
    let vault = settings("VAULT_ADDR=http://vault.test:8200 VAULT_CACERT=ca.pem", &[]);
    assert!(vault.vault().await.unwrap_err().to_string().contains("in the clear"));
    let mut plain = ClientSettings::default();
    plain.addresses = vec!["http://consul.test:8500".into()];
    let with_ssl = settings("CONSUL_HTTP_SSL=true", &[]).explicit(Consul, plain);
    assert!(with_ssl.consul().await.unwrap_err().to_string().contains("in the clear"));
    for variables in
        ["CONSUL_HTTP_ADDR=consul.test:8500", "CONSUL_HTTP_ADDR=localhost:8500 CONSUL_CACERT=a"]
    {
        settings(variables, &[]).consul().await.unwrap();
    }

    let end = End::new(&Authority::new("root"), Leaf::client()).await;
    let secure = || freshtls::Vault::builder(&end.keys, "https://a.test");
    for mixed in [secure().address("http://b.test"), secure().allow_redirect("http://b.test")] {
        assert!(mixed.build().unwrap_err().to_string().contains("in the clear"));
    }
    secure().address("http://127.0.0.1:8100").address("unix:///run/vault.sock").build().unwrap();
}
